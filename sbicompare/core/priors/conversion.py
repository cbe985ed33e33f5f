"""Users' torch and SciPy distributions as blocks of a prior."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch import distributions as td

from sbicompare.core.errors import InputError
from sbicompare.core.priors.bijected import BijectedBlock, convert_to_float64
from sbicompare.core.priors.blocks import Block, GaussianBlock, Marginals, QuantileBlock
from sbicompare.core.priors.transformed import TransformedBlock
from sbicompare.core.priors.truncated import TruncatedNormal
from sbicompare.core.randomness.seeding import resolve_seed

SCIPY_EQUIVALENTS: dict[type, tuple[tuple[str, ...], Callable[..., Any]]] = {
    td.Normal: (("loc", "scale"), stats.norm),
    td.Uniform: (("low", "high"), lambda low, high: stats.uniform(low, high - low)),
    td.Beta: (("concentration1", "concentration0"), stats.beta),
    td.Gamma: (("concentration", "rate"), lambda shape, rate: stats.gamma(shape, scale=1 / rate)),
    td.InverseGamma: (("concentration", "rate"), lambda shape, rate: stats.invgamma(shape, scale=rate)),
    td.Exponential: (("rate",), lambda rate: stats.expon(scale=1 / rate)),
    td.LogNormal: (("loc", "scale"), lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc))),
    td.HalfNormal: (("scale",), lambda scale: stats.halfnorm(scale=scale)),
    td.HalfCauchy: (("scale",), lambda scale: stats.halfcauchy(scale=scale)),
    td.Cauchy: (("loc", "scale"), stats.cauchy),
    td.Laplace: (("loc", "scale"), stats.laplace),
    td.StudentT: (("df", "loc", "scale"), stats.t),
    td.Weibull: (("scale", "concentration"), lambda scale, shape: stats.weibull_min(shape, scale=scale)),
    TruncatedNormal: (
        ("loc", "scale", "low", "high"),
        lambda loc, scale, low, high: stats.truncnorm((low - loc) / scale, (high - loc) / scale, loc, scale),
    ),
}
"""For each torch class, the names of its arguments and a function from them to a frozen SciPy distribution."""


def make_block(distribution: Any, format_1_space: bool = False) -> Block:
    """The block for a continuous torch or SciPy distribution. Raises InputError with the cause otherwise.

    In the unbounded space of format-1 fits, a transformed distribution is not a standard normal.
    """
    if isinstance(distribution, td.Distribution):
        return _make_torch_block(distribution, format_1_space)
    if marginals := make_scipy_marginals(distribution):
        return QuantileBlock(marginals)
    if isinstance(distribution, type(stats.multivariate_normal())):
        factor, singular = torch.linalg.cholesky_ex(torch.tensor(distribution.cov))
        if singular:
            raise InputError("its covariance is singular")
        return GaussianBlock(torch.tensor(distribution.mean), factor)
    if isinstance(distribution, type(stats.dirichlet([1, 1]))):
        return BijectedBlock(td.Dirichlet(torch.tensor(distribution.alpha, dtype=torch.float64)))
    if isinstance(distribution, type(stats.multivariate_t())):
        return BijectedBlock(_ScipyVectorDistribution(distribution))
    raise InputError(
        f"{distribution!r} is not a continuous distribution, such as torch's Normal(0, 1) or "
        "scipy.stats.norm(0, 1). To hold a parameter at one value, use fix()"
    )


def make_scipy_marginals(distribution: Any) -> Marginals | None:
    """For a continuous univariate distribution of either SciPy interface: `stats.norm(0, 1)` or `stats.Normal()`."""
    if isinstance(getattr(distribution, "dist", None), stats.rv_continuous):
        return Marginals.from_frozen(distribution)
    # A discrete distribution's density is infinite on its support.
    if hasattr(distribution, "iccdf") and np.isfinite(distribution.pdf(distribution.icdf(0.4))).all():
        functions = (getattr(distribution, name) for name in ("cdf", "ccdf", "icdf", "iccdf", "logpdf"))
        return Marginals(*functions, distribution.support(), isinstance(distribution, stats.Uniform))  # type: ignore[call-arg]
    return None


class _ScipyVectorDistribution(td.Distribution):
    support = td.constraints.real_vector

    def __init__(self, frozen: Any) -> None:
        super().__init__(event_shape=torch.Size([frozen.dim]), validate_args=False)
        self.frozen = frozen

    def sample(self, sample_shape: Any = ()) -> Tensor:
        values = self.frozen.rvs(math.prod(sample_shape), random_state=np.random.default_rng(resolve_seed(None)))
        return torch.tensor(values).reshape(*sample_shape, -1)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.tensor(self.frozen.logpdf(value.numpy())).reshape(value.shape[:-1])


def _has_methods_of(distribution: td.Distribution, base: type) -> bool:
    """Whether it is an instance of `base` that overrides none of its sampling or density."""
    methods = ("sample", "rsample", "log_prob")
    return isinstance(distribution, base) and all(
        getattr(type(distribution), name) is getattr(base, name) for name in methods
    )


def unwrap_independent(distribution: Any) -> Any:
    """The base of any `Independent` wrappers, which only change the shape of `log_prob`."""
    while _has_methods_of(distribution, td.Independent):
        distribution = distribution.base_dist
    return distribution


def _make_torch_block(distribution: Any, format_1_space: bool = False) -> Block:
    distribution = unwrap_independent(distribution)
    _check_arguments(distribution)
    _check_precision(distribution)
    if _has_methods_of(distribution, td.Normal):
        return GaussianBlock(distribution.loc.flatten(), distribution.scale.flatten().diag())
    if _has_methods_of(distribution, td.MultivariateNormal) and not distribution.batch_shape:
        return GaussianBlock(distribution.loc, distribution.scale_tril)
    if type(distribution) in SCIPY_EQUIVALENTS and type(distribution) is not td.Weibull:
        names, make_frozen = SCIPY_EQUIVALENTS[type(distribution)]
        arguments = (getattr(distribution, name).detach().double().flatten().numpy() for name in names)
        return QuantileBlock(Marginals.from_frozen(make_frozen(*arguments)), convert_to_float64(distribution))
    if not format_1_space and (block := _make_transformed_block(distribution)):
        return block
    try:
        return BijectedBlock(distribution)
    except NotImplementedError as error:
        raise InputError(f"{type(distribution).__name__} is not continuous, or does not declare its support") from error


def _make_transformed_block(distribution: Any) -> Block | None:
    is_transformed = type(distribution) in (td.Weibull, td.Gumbel, td.Pareto, td.Kumaraswamy)
    if not (is_transformed or _has_methods_of(distribution, td.TransformedDistribution)):
        return None
    converted = convert_to_float64(distribution)
    base, transform = unwrap_independent(converted.base_dist), td.ComposeTransform(converted.transforms)
    if type(base) not in SCIPY_EQUIVALENTS or not transform.bijective or transform.domain.event_dim:
        return None
    block = TransformedBlock(_make_torch_block(base), transform, base.batch_shape)
    return block if (block.low < block.high).all() else None


def _check_arguments(distribution: Any) -> None:
    if isinstance(distribution, td.Uniform) and (distribution.low == distribution.high).any():
        raise InputError("its bounds are equal, at least in their dtype. To hold a parameter at one value, use fix()")
    if isinstance(distribution, td.Uniform) and (distribution.low > distribution.high).any():
        raise InputError("its lower bound is above its upper bound")
    if type(distribution) in SCIPY_EQUIVALENTS or isinstance(distribution, td.Dirichlet):
        for name, constraint in distribution.arg_constraints.items():
            value = getattr(distribution, name)
            if not (constraint.check(value).all() and value.isfinite().all()):
                raise InputError(f"its {name} cannot be {value.tolist()}")


def _check_precision(distribution: Any) -> None:
    """Torch rounds Python numbers to float32, which can move a narrow prior by more than its width."""
    if isinstance(distribution, td.Uniform):
        location, width = distribution.low, distribution.high - distribution.low
    elif isinstance(distribution, td.Normal | td.Cauchy | td.Laplace | td.StudentT):
        location, width = distribution.loc, distribution.scale
    else:
        return
    if location.dtype != torch.float32:
        return
    for value, scale in zip(location.flatten().tolist(), width.flatten().tolist()):
        spacing = float(np.spacing(np.float32(abs(value))))
        exact = float(f"{value:.3g}") == value or (value.is_integer() and scale >= spacing)
        if spacing > 0.1 * scale and not exact:
            raise InputError(
                f"torch stored its location as the float32 {value!r}, which is too coarse for a width of {scale:g}. "
                "Give it float64 tensors, or use scipy.stats"
            )

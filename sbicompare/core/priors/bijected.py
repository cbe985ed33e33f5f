"""Any continuous torch distribution, through a bijection from an unbounded space onto its support."""

import math
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

from sbicompare.core.errors import InputError
from sbicompare.core.priors.blocks import Block, compute_standard_normal_log_prob
from sbicompare.core.randomness.seeding import use_seed

_SCALING_SAMPLES = 2000
"""The unbounded space of saved fits depends on this, and on the seed of those samples."""
_TEST_SAMPLES = 4000
_TEST_STEPS = 20
_MAX_T_STATISTIC = 5.0
_CONSISTENT_CLASSES = (td.Dirichlet, td.Chi2, td.LogisticNormal, td.MultivariateNormal, td.LowRankMultivariateNormal)
"""Their `sample` and `log_prob` are known to agree, so they are not tested."""


def convert_to_float64(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy of a distribution or transform whose tensors are float64, with argument validation off."""
    copies = {} if copies is None else copies
    if isinstance(value, Tensor):
        return value.detach().double() if value.is_floating_point() else value
    if type(value) in (list, tuple):
        return type(value)(convert_to_float64(part, copies) for part in value)
    if not isinstance(value, td.Distribution | td.Transform):
        return value
    if id(value) not in copies:
        converted = copies[id(value)] = object.__new__(type(value))
        vars(converted).update({name: convert_to_float64(part, copies) for name, part in vars(value).items()})
        if isinstance(converted, td.Distribution):
            converted._validate_args = False
            for name, part in vars(converted).items():
                if isinstance(part, Tensor) and name in ("loc", "scale", "low", "high"):
                    vars(converted)[name] = part.double()
    return copies[id(value)]


def _get_support(distribution: Any) -> Any:
    """The declared support or, for a mixture, the smallest box around its components' supports."""
    if not isinstance(distribution, td.MixtureSameFamily):
        return distribution.support
    support = _get_support(distribution.component_distribution)
    if support.is_discrete:
        return support
    scalar = support
    while isinstance(scalar, constraints.independent):
        scalar = scalar.base_constraint
    low = torch.as_tensor(getattr(scalar, "lower_bound", -math.inf)).min()
    high = torch.as_tensor(getattr(scalar, "upper_bound", math.inf)).max()
    if low.isfinite():
        return constraints.interval(low, high) if high.isfinite() else constraints.greater_than(low)
    return constraints.less_than(high) if high.isfinite() else support


class BijectedBlock(Block):
    """theta = T(centre + spread z), where T is torch's bijection onto the support.

    The density may be zero in parts of the declared support, and need not be normalised.
    """

    covers_range = False

    def __init__(self, distribution: td.Distribution) -> None:
        self.distribution = convert_to_float64(distribution)
        self.support = _get_support(self.distribution)
        self.transform = td.biject_to(self.support)
        if isinstance(distribution, td.TransformedDistribution) and distribution.transforms:
            # Torch declares the last transform's whole range as the support, which is often too wide.
            inner = td.biject_to(_get_support(self.distribution.base_dist))
            self.transform = td.ComposeTransform([inner, *self.distribution.transforms])
        with use_seed(0):
            samples = distribution.sample((_SCALING_SAMPLES,)).double()
        self.shape, self.dtype, self.log_normaliser = samples.shape[1:], torch.float64, 0.0
        try:
            self.distribution.log_prob(samples)
        except RuntimeError:  # it holds float32 weights that the conversion cannot reach
            self.dtype = torch.float32
        unconstrained = self.transform.inv(samples)
        self.unconstrained_shape = unconstrained.shape[1:]
        self.size, self.dimension = self.shape.numel(), self.unconstrained_shape.numel()
        levels = torch.tensor([0.16, 0.5, 0.84], dtype=torch.float64)
        lower, self.centre, upper = unconstrained.reshape(len(samples), -1).nanquantile(levels, dim=0)
        self.spread = (upper - lower) / 2
        if type(distribution) not in _CONSISTENT_CLASSES:
            with use_seed(0, "prior test"):
                z = self._sample_within_support()
                self._check_invariance(z)
                self.log_normaliser = self._estimate_log_normaliser(z)
        self.low, self.high = self._find_bounds()

    def _undo_scaling(self, z: Tensor) -> Tensor:
        return (self.centre + self.spread * z).reshape(-1, *self.unconstrained_shape)

    def to_unbounded(self, theta: Tensor) -> Tensor:
        unconstrained = self.transform.inv(theta.reshape(-1, *self.shape))
        return (unconstrained.reshape(len(theta), -1) - self.centre) / self.spread

    def from_unbounded(self, z: Tensor) -> Tensor:
        return self.transform(self._undo_scaling(z)).reshape(len(z), -1)

    def log_prob(self, theta: Tensor) -> Tensor:
        values = theta.reshape(-1, *self.shape)
        inside = self.support.check(values).reshape(len(theta), -1).all(1)
        log_prob = torch.full((len(theta),), -math.inf, dtype=torch.float64)
        if inside.any():
            terms = self.distribution.log_prob(values[inside].to(self.dtype))
            log_prob[inside] = terms.reshape(len(terms), -1).sum(1).double() - self.log_normaliser
        return log_prob.nan_to_num(-math.inf, -math.inf, -math.inf)

    def log_prob_unbounded(self, z: Tensor) -> Tensor:
        unconstrained = self._undo_scaling(z)
        theta = self.transform(unconstrained)
        jacobian = self.transform.log_abs_det_jacobian(unconstrained, theta).reshape(len(z), -1).sum(1)
        log_prob = self.log_prob(theta.reshape(len(z), -1)) + jacobian + self.spread.log().sum()
        return log_prob.nan_to_num(-math.inf, -math.inf, -math.inf)

    def sample(self, row_count: int) -> Tensor:
        return self.distribution.sample((row_count,)).reshape(row_count, -1).double()

    def _find_bounds(self) -> tuple[Tensor, Tensor]:
        limits = torch.tensor([[-math.inf], [math.inf]], dtype=torch.float64)
        if self.size != self.dimension:
            return limits[0].expand(self.size), limits[1].expand(self.size)
        # Torch clamps the sigmoid, so a finite bound is where the map stops moving.
        far, farther = (self.from_unbounded(limits.sign().expand(2, self.size) * z) for z in (1e4, 1e5))
        ends = farther.where(
            torch.isclose(far, farther, rtol=1e-6), (farther - self.from_unbounded(0 * far.sign())) * math.inf
        )
        ends = ends.where(~ends.isnan(), limits)
        return ends.amin(0), ends.amax(0)

    def _sample_within_support(self) -> Tensor:
        """Samples in the unbounded space. A few may round onto a bound, where they have no density."""
        theta = self.sample(_TEST_SAMPLES)
        z = self.to_unbounded(theta)
        valid = self.log_prob(theta).isfinite() & self.log_prob_unbounded(z).isfinite()
        if valid.double().mean() < 0.998:
            raise InputError(
                f"{1 - valid.double().mean():.1%} of its samples, such as {theta[~valid][0].tolist()}, are outside "
                "its declared support or have no finite log_prob"
            )
        return z[valid]

    def _check_invariance(self, start: Tensor) -> None:
        """If `sample` follows `log_prob`, Metropolis steps on `log_prob` leave the samples' distribution unchanged."""
        z, log_prob = start, self.log_prob_unbounded(start)
        start_log_prob = log_prob
        for step in range(_TEST_STEPS):
            proposal = z + torch.randn_like(z) * 2.4 / math.sqrt(self.dimension) * 0.3 ** (step % 3)
            proposal_log_prob = self.log_prob_unbounded(proposal)
            accepted = torch.rand_like(log_prob).log() < proposal_log_prob - log_prob
            z, log_prob = proposal.where(accepted[:, None], z), proposal_log_prob.where(accepted, log_prob)

        def compute_statistics(z: Tensor, log_prob: Tensor) -> Tensor:
            outside = (z < start.amin(0)) | (z > start.amax(0))
            bounded = (z / 2).tanh()
            level = ((log_prob - start_log_prob.median()) / (start_log_prob.std() + 1e-6)).tanh()
            return torch.column_stack([bounded, bounded.square(), level, outside.any(1) * 1.0])

        changes = compute_statistics(z, log_prob) - compute_statistics(start, start_log_prob)
        # By chance, 2 of n points lie outside the range of n others, in each dimension.
        changes[:, -1] -= 2 * self.dimension / len(z)
        t_statistics = changes.mean(0) * math.sqrt(len(z)) / (changes.std(0) + 1e-9)
        t_statistics[-1].clamp_(min=0)
        if t_statistics.abs().max() > _MAX_T_STATISTIC:
            raise InputError(
                "its sample() and log_prob() describe different distributions. Check both, and that log_prob is "
                "-inf wherever sample() never goes"
            )

    def _estimate_log_normaliser(self, z: Tensor) -> float:
        """By bridge sampling from a normal fit (Meng and Wong, Statistica Sinica 6, 1996); 0 if within its error."""
        mean, factor = z.mean(0), torch.linalg.cholesky(torch.atleast_2d(z.T.cov()))
        whitened = torch.linalg.solve_triangular(factor, (z - mean).T, upper=False).T
        log_means, variance = [], 0.0
        for sign, noise in ((0.5, torch.randn_like(z)), (-0.5, whitened)):
            log_normal = compute_standard_normal_log_prob(noise) - factor.diagonal().log().sum()
            terms = sign * (self.log_prob_unbounded(mean + noise @ factor.T) - log_normal)
            log_means.append(float(terms.logsumexp(0)))
            variance += float(terms.softmax(0).var()) * len(terms)
        estimate = log_means[0] - log_means[1]
        return estimate if abs(estimate) > 0.1 + _MAX_T_STATISTIC * math.sqrt(variance) else 0.0

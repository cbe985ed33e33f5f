"""Weighted draws in natural units, with what they cost."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
lazy import pandas

from sbicompare.core.errors import InferenceError, InputError, require_extra, validate_integer
from sbicompare.core.formatting import format_with_precision
from sbicompare.core.numerics.arrays import as_tensor
from sbicompare.core.numerics.chains import compute_bulk_ess
from sbicompare.core.numerics.weights import compute_kish_ess, compute_quantiles, merge_duplicates, resample_systematic
from sbicompare.core.randomness.seeding import use_seed

_SUMMARY_LEVELS = (0.025, 0.5, 0.975)


class Posterior:
    """Draws [n, parameters], with optional weights [n].

    Arguments:
        names: The parameters' names.
        draws: In natural units. They are stored as float64.
        weights: Not negative, and normalised here. By default they are equal.
        chains: The number of Markov chains of one length that `draws` holds, one after another.
        ess: The effective sample size. By default it is measured from the chains or the weights.
        info: Whatever else the method recorded, as JSON values.

    Attributes:
        derived: The value [n] at each draw of a model file's derived quantities that depend on the parameters alone.
        simulations, seconds: The cost of the run.
        warnings: Reasons why the result may be unreliable.
    """

    def __init__(
        self,
        names: Sequence[str],
        draws: Any,
        weights: Any = None,
        *,
        chains: int | None = None,
        ess: float | None = None,
        info: dict[str, Any] | None = None,
    ) -> None:
        self.names = tuple(names)
        self.draws = as_tensor(draws, "draws")
        if self.draws.ndim != 2 or self.draws.shape[1] != len(self.names) or not len(self.draws):
            raise InputError(f"draws must be [rows, {len(self.names)}], not {list(self.draws.shape)}.")
        if not self.draws.isfinite().all():
            raise InferenceError("The posterior has draws that are NaN or infinite.")
        rows = len(self.draws)
        weights = as_tensor(torch.ones(rows) if weights is None else weights, "weights", torch.float64)
        if weights.shape != (rows,) or (weights < 0).any() or not 0 < weights.sum() < torch.inf:
            raise InputError(f"weights must be {rows} finite numbers, none negative and not all zero.")
        self.weights: Tensor = weights / weights.sum()
        self.chains = chains
        self.ess = self._measure_ess() if ess is None else float(ess)
        self.info = info or {}
        self.derived: dict[str, Tensor] = {}
        self.simulations = 0
        self.seconds = 0.0
        self.warnings: list[str] = []

    @property
    def log_evidence(self) -> float | None:
        """log p(x), the marginal likelihood of the observation, if the method estimates it."""
        return self.info.get("log_evidence")

    @property
    def log_evidence_error(self) -> float | None:
        """The standard error of `log_evidence`."""
        return self.info.get("log_evidence_error")

    def _measure_ess(self) -> float:
        if self.chains:
            return float(compute_bulk_ess(self.draws.T.unflatten(1, (self.chains, -1))).min())
        return float(compute_kish_ess(merge_duplicates(self.draws, self.weights)[1]))

    @property
    def mean(self) -> Tensor:
        """The weighted mean, [parameters]."""
        return self.weights @ self.draws

    @property
    def std(self) -> Tensor:
        """The weighted standard deviation, [parameters]."""
        return (self.weights @ (self.draws - self.mean).square()).sqrt()

    def quantile(self, levels: Any) -> Tensor:
        """Weighted quantiles [*levels.shape, parameters], for `levels` from 0 to 1."""
        return compute_quantiles(self.draws, levels, self.weights)

    def get_summary(self) -> Any:
        """A DataFrame with a row for each parameter and then each derived quantity, indexed by name.

        Its columns are the weighted "mean" and "sd", and the quantiles "2.5%", "50%" and "97.5%".
        """
        names, values, means, sds = self._compute_moments()
        quantiles = compute_quantiles(values, _SUMMARY_LEVELS, self.weights)
        columns = ["mean", "sd", *(f"{100 * level:g}%" for level in _SUMMARY_LEVELS)]
        return pandas.DataFrame(
            torch.vstack([means, sds, quantiles]).T.numpy(), pandas.Index(names, name="name"), columns
        )

    def _compute_moments(self) -> tuple[list[str], Tensor, Tensor, Tensor]:
        """The names, the values [n, k], the means and the sds of the parameters and the derived quantities."""
        derived, weights = self.derived, self.weights
        values = torch.column_stack([self.draws, *derived.values()])
        means = weights @ values
        return [*self.names, *derived], values, means, (weights @ (values - means).square()).sqrt()

    def sample(self, rows: int, seed: int | None = None) -> Tensor:
        """Equally weighted draws [rows, parameters], in random order, with as few duplicates as possible."""
        rows = validate_integer("The number of draws", rows)
        distinct, weights = merge_duplicates(self.draws, self.weights)
        with use_seed(seed, "posterior"):
            # A chain is thinned evenly along its length; other draws may have any order.
            order = torch.arange(len(distinct)) if self.chains else torch.randperm(len(distinct))
            return distinct[order[resample_systematic(weights[order], rows)][torch.randperm(rows)]]

    def to_pandas(self, rows: int = 4000, seed: int | None = 0) -> Any:
        """A DataFrame of equally weighted draws, with a column for each parameter."""
        return pandas.DataFrame(self.sample(rows, seed).numpy(), columns=list(self.names))

    def to_arviz(self, rows: int = 4000, seed: int | None = 0) -> Any:
        """An ArviZ DataTree: the chains as they ran, or else `rows` equally weighted draws."""
        arviz = require_extra("arviz", "arviz", "to_arviz")
        draws = self.draws.unflatten(0, (self.chains, -1)) if self.chains else self.sample(rows, seed)[None]
        return arviz.from_dict({"posterior": dict(zip(self.names, draws.permute(2, 0, 1).numpy()))})

    def __repr__(self) -> str:
        names, _, means, sds = self._compute_moments()
        width = max(map(len, names))
        cost = f"ESS {self.ess:,.0f}, {self.simulations:,} simulations, {self.seconds:.1f} s"
        lines = [f"Posterior ({cost})", f"{'':{width}}  {'mean':>10}  {'sd':>10}"]
        for name, mean, std in zip(names, means.tolist(), sds.tolist()):
            lines.append(f"{name:{width}}  {format_with_precision(mean, std / 10):>10}  {std:10.3g}")
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])

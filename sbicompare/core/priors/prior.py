"""A prior over named parameters."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from sbicompare.core.errors import InputError, validate_integer
from sbicompare.core.numerics.arrays import as_tensor
from sbicompare.core.priors.blocks import Block, compute_standard_normal_log_prob
from sbicompare.core.priors.conditional import Conditional
from sbicompare.core.priors.conversion import make_block
from sbicompare.core.priors.torch_prior import TorchPrior
from sbicompare.core.randomness.seeding import use_seed

_TRIAL_ROWS = 97
"""Samples on which a conditional entry is tried. A prime, so that no entry's size is mistaken for it."""


class Prior:
    """Named entries, in float64. An entry `w` of three values gives the parameters w_1, w_2 and w_3.

    The prior owns the map to the unbounded space in which methods work, where points are called `z`.

    Arguments:
        distributions: For each entry, a continuous torch or SciPy distribution, or a function from earlier
            entries to a torch distribution, such as `lambda low: Uniform(low, 1)`.
        constants: The values [size] of fixed entries that such functions read.
        format_1_space: Whether to use the unbounded space in which format-1 fits were trained.
    """

    def __init__(
        self,
        distributions: Mapping[str, Any],
        constants: Mapping[str, Tensor] = frozendict(),
        format_1_space: bool = False,
    ) -> None:
        if not distributions:
            raise InputError("A prior needs at least one free parameter.")
        self.distributions, self._constants = dict(distributions), dict(constants)
        self._format_1_space = format_1_space
        self.members: dict[str, tuple[str, ...]] = {}
        """The parameters of each entry."""
        self._entries: dict[str, Block | Conditional] = {}
        blocks = [self._add_entry(name, distribution) for name, distribution in distributions.items()]
        self.names = tuple(name for members in self.members.values() for name in members)
        if len(set(self.names)) < len(self.names):
            raise InputError(f"Parameter names must differ, but they are {', '.join(self.names)}.")
        self._sizes = [block.size for block in blocks]
        self._dimensions = [block.dimension for block in blocks]
        self.dimension = sum(self._dimensions)
        independent = [isinstance(entry, Block) for entry in self._entries.values()]
        self.uniform = torch.tensor(
            [block.uniform and flag for block, flag in zip(blocks, independent) for _ in range(block.dimension)]
        )
        """Which dimensions of z belong to independent uniform parameters."""
        self.covers_range = all(block.covers_range for block in blocks)
        """Whether the density is known to be positive at the image of every z."""
        self.is_box = self.covers_range and all(independent)
        """Whether the density is known to be positive everywhere within `bounds`."""
        real_line = torch.tensor([[-math.inf], [math.inf]], dtype=torch.float64)
        self.bounds = torch.cat(
            [
                torch.stack([block.low, block.high]) if flag else real_line.expand(2, block.size)
                for block, flag in zip(blocks, independent)
            ],
            1,
        )
        """[2, parameters]: a lower and an upper bound on each parameter."""

    def _add_entry(self, name: str, distribution: Any) -> Block:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"A parameter's name must be text, not {name!r}.")
        with _name_entry_in_errors(name):
            if callable(distribution) and not isinstance(distribution, type) and not hasattr(distribution, "rvs"):
                distribution = Conditional.from_function(distribution)
            if isinstance(distribution, Conditional):
                for parent in distribution.parents:
                    if parent not in self._entries and parent not in self._constants:
                        raise InputError(f"it depends on {parent!r}, which is not an earlier entry")
                with use_seed(0):
                    block = self._get_block(distribution, self._sample_entries(_TRIAL_ROWS), _TRIAL_ROWS)
                self._entries[name] = distribution
            else:
                block = self._entries[name] = make_block(distribution, self._format_1_space)
        numbered = tuple(f"{name}_{index + 1}" for index in range(block.size))
        self.members[name] = (name,) if block.size == 1 else numbered
        return block

    def __repr__(self) -> str:
        return f"Prior({self.distributions})"

    def _get_block(self, entry: Block | Conditional, earlier: Mapping[str, Tensor], row_count: int) -> Block:
        if isinstance(entry, Block):
            return entry
        values = {name: value.expand(row_count, -1) for name, value in self._constants.items()} | dict(earlier)
        return entry.make_block([values[parent] for parent in entry.parents], row_count)

    def _build_entries(self, row_count: int, build: Callable[[int, Block], Tensor]) -> dict[str, Tensor]:
        """Each entry's values [row_count, size], from `build(index, block)` in order."""
        values: dict[str, Tensor] = {}
        for index, (name, entry) in enumerate(self._entries.items()):
            with _name_entry_in_errors(name):
                values[name] = build(index, self._get_block(entry, values, row_count))
        return values

    def _sample_entries(self, row_count: int) -> dict[str, Tensor]:
        return self._build_entries(row_count, lambda _, block: block.sample(row_count))

    def sample(self, rows: int, seed: int | None = None) -> Tensor:
        """Draws [rows, parameters]."""
        rows = validate_integer("The number of draws", rows)
        with use_seed(seed, "prior"):
            return torch.cat(list(self._sample_entries(rows).values()), 1)

    def sample_unbounded(self, *shape: int) -> Tensor:
        """Draws [*shape, dimension] in the unbounded space."""
        return self.to_unbounded(self.sample(math.prod(shape))).reshape(*shape, -1)

    def log_prob(self, theta: Any) -> Tensor:
        """The log density [...] of theta [..., parameters]: -inf outside the support."""
        theta = as_tensor(theta, "theta")
        terms = self._map_entries(theta, lambda block, part: block.log_prob(part)[:, None], fill=-math.inf)
        return terms.sum(-1).nan_to_num(-math.inf, math.inf, -math.inf)

    def to_unbounded(self, theta: Tensor) -> Tensor:
        """z [..., dimension] for theta [..., parameters]."""
        return self._map_entries(theta, lambda block, part: block.to_unbounded(part), fill=math.nan)

    def _map_entries(self, theta: Tensor, apply: Callable[[Block, Tensor], Tensor], fill: float) -> Tensor:
        """`apply` on each entry. A conditional entry gives `fill` in rows where an earlier one has no density."""
        parts = dict(zip(self._entries, _split_columns(theta, self._sizes)))
        results, rows = [], torch.ones(math.prod(theta.shape[:-1]), dtype=torch.bool)
        conditional = any(isinstance(entry, Conditional) for entry in self._entries.values())
        for name, entry in self._entries.items():
            if not conditional:
                results.append(apply(self._get_block(entry, {}, len(rows)), parts[name]))
                continue
            # With no rows left, prior samples give the result its width.
            earlier = {key: part[rows] for key, part in parts.items()} if rows.any() else self._sample_trial_rows()
            with _name_entry_in_errors(name):
                block = self._get_block(entry, earlier, len(earlier[name]))
            values, selected = apply(block, earlier[name]), rows.nonzero()[:, 0]
            result = torch.full((len(rows), values.shape[1]), fill, dtype=torch.float64)
            results.append(result.index_put((selected,), values[: len(selected)]))
            rows[selected] = block.log_prob(earlier[name])[: len(selected)] > -math.inf
        return torch.cat(results, 1).reshape(*theta.shape[:-1], -1)

    def _sample_trial_rows(self) -> dict[str, Tensor]:
        with use_seed(0):
            return self._sample_entries(_TRIAL_ROWS)

    def from_unbounded(self, z: Tensor) -> Tensor:
        """theta [..., parameters] for z [..., dimension]."""
        parts = _split_columns(z, self._dimensions)
        values = self._build_entries(len(parts[0]), lambda index, block: block.from_unbounded(parts[index]))
        return torch.cat(list(values.values()), 1).reshape(*z.shape[:-1], -1)

    def log_prob_unbounded(self, z: Tensor) -> Tensor:
        """The log density [...] of z [..., dimension], Jacobian included."""
        terms = [
            entry.log_prob_unbounded(part) if isinstance(entry, Block) else compute_standard_normal_log_prob(part)
            for entry, part in zip(self._entries.values(), _split_columns(z, self._dimensions))
        ]
        return torch.stack(terms, 1).sum(1).reshape(z.shape[:-1])

    def is_possible(self, theta: Tensor) -> Tensor:
        """Whether the density is positive, as [...], for theta [..., parameters]."""
        if self.is_box:
            return ((theta >= self.bounds[0]) & (theta <= self.bounds[1])).all(-1)
        return self.log_prob(theta) > -math.inf

    def with_format_1_space(self) -> Prior:
        """The same distribution, with the unbounded space in which format-1 fits were trained."""
        return Prior(self.distributions, self._constants, format_1_space=True)

    def to_torch(self, centre: Tensor | float = 0.0, scale: Tensor | float = 1.0) -> Distribution:
        """One float32 torch distribution of (theta - centre) / scale, with event shape [parameters], as sbi expects."""
        return TorchPrior(self.sample, self.log_prob, self.bounds, centre, scale)


def _split_columns(values: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    if values.shape[-1:] != (sum(widths),):
        raise InputError(f"Expected {sum(widths)} parameters a row, but got shape {list(values.shape)}.")
    return values.double().reshape(-1, sum(widths)).split(widths, 1)


@contextmanager
def _name_entry_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"The prior of {name!r} cannot be used: {str(error).rstrip('.')}.") from error

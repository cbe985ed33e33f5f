"""What a task's data are, and which entries were observed."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from sbicompare.core.errors import InputError

Structure = Literal["vector", "series", "set"]
Values = Literal["counts", "positive", "real"]


@dataclass(frozen=True, eq=False)
class Layout:
    """The form of one dataset.

    A series runs along the first axis, as do the exchangeable trials of a set. Further axes are channels.

    Attributes:
        observed: Of the shape of one dataset; False where the observation is missing.
        values: One kind for all channels, or one for each. Without any, methods infer it from the simulations.
        times: The time of each row of a series.
        columns: The name of each channel.
        time_description: As `Task.time_description`.
    """

    observed: Tensor
    structure: Structure = "vector"
    values: tuple[Values, ...] = ()
    times: tuple[float, ...] | None = None
    columns: tuple[str, ...] = ()
    time_description: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one dataset."""
        return tuple(self.observed.shape)

    @property
    def complete(self) -> bool:
        """Whether no value is missing."""
        return bool(self.observed.all())

    def entries(self, x: Tensor) -> Tensor:
        """The observed entries of datasets [n, *shape], as [n, entries]."""
        flat = x.flatten(1)
        return flat if self.complete else flat[:, self.observed.flatten()]

    def is_valid(self, x: Tensor) -> Tensor:
        """[n]: whether each of datasets [n, *shape] succeeded, by being finite wherever the observation is."""
        return self.entries(x).isfinite().all(1)

    def fill_missing(self, x: Tensor) -> Tensor:
        """Datasets with 0 for missing values, for code that needs the whole shape."""
        return x if self.complete else x.where(self.observed, 0.0)

    def mask_missing(self, x: Tensor) -> Tensor:
        """Datasets [n, *shape] with NaN wherever the observation is missing.

        Raises InputError if the simulator itself varies what is missing, as by padding trials with NaN. That
        pattern is then data, and masking would discard it.
        """
        if self.complete:
            return x
        patterns = x[self.is_valid(x)][:, ~self.observed].isnan()
        if (patterns != patterns[:1]).any():
            raise InputError(
                "The simulator returns NaN in a varying number of the entries that the observation lacks, as when "
                "trials are padded. NaN in an observation means missing at random, so their number would be ignored. "
                "Pad both with a number such as 0, and add the count or a mask as a further channel."
            )
        return x.where(self.observed, torch.nan)

    def get_declared_mask(self, kind: Values) -> Tensor:
        """Which entries of a dataset are declared to be of this kind."""
        return torch.tensor([value == kind for value in self.values] or [False]).expand(self.shape)

    def check_values(self, observation: Tensor) -> None:
        """Raise InputError for the first value that is infinite, or not of its declared kind."""
        not_a_count = (observation < 0) | (observation != observation.round())
        for invalid, description in (
            (observation.isinf(), "is not finite"),
            (self.get_declared_mask("counts") & not_a_count, "is not a count (a whole number, 0 or more)"),
            (self.get_declared_mask("positive") & (observation <= 0), "is not positive"),
        ):
            if len(indices := (invalid & self.observed).nonzero()):
                index = indices[0].tolist()
                value = float(observation[tuple(index)])
                raise InputError(f"In {self._describe_location(index)} of the data, {value:g} {description}.")

    def _describe_location(self, index: list[int]) -> str:
        location = f"row {index[0] + 1}" + (f" (time {self.times[index[0]]:g})" if self.times else "")
        if len(index) == 2:
            location += f", column {self.columns[index[1]] if self.columns else index[1] + 1}"
        return location

    def get_signature(self) -> dict[str, Any]:
        """What a fit depends on, as JSON. Saved fits hold these keys."""
        return {
            "shape": list(self.shape),
            "structure": self.structure,
            "times": list(self.times or ()),
            "gaps": (~self.observed).flatten().nonzero().flatten().tolist(),
        }

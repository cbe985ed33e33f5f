"""Calls a user's simulator in seeded blocks, in this process or in workers."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, InputError, ProcessError, RepeatedNoiseError
from sbicompare.core.numerics.arrays import as_tensor
from sbicompare.core.numerics.precision import is_dtype_error, round_to_float32
from sbicompare.core.randomness.seeding import split_seed_blocks
from sbicompare.data.outputs import order_simulator_output
from sbicompare.engine.executors import start_local_workers
from sbicompare.models.noise_audit import NoiseAudit, audit_noise
from sbicompare.models.user_code import UserCode

_UNBATCHED_BLOCK_SIZE = 10
_TEST_ROWS = 16


class SimulatorRunner:
    """Runs `function(theta, *arguments)`, where theta is [n, parameters] or, unless `batched`, [parameters].

    Each block of rows has its own seed, so the result does not depend on the number of `workers`.
    """

    def __init__(
        self, names: tuple[str, ...], function: Callable[..., Any], batched: bool = True, workers: int = 1
    ) -> None:
        self.names, self.function, self.batched, self.workers = names, function, batched, workers
        self.columns: tuple[str, ...] = ()
        """The order of the channels, for output that has names."""
        self._code, self._audited_size, self._needs_float32 = UserCode(function), 0, False

    def simulate(self, theta: Tensor, seed: int, first: int, *arguments: Any) -> Tensor:
        """Datasets [n, ...] for theta [n, parameters], which are the rows from `first` of the seed's stream."""
        blocks = self._split_blocks(len(theta), first)
        sizes = [len(theta[block]) if self.batched else 1 for block in blocks]
        audited = sizes.index(max(sizes)) if max(sizes) > self._audited_size else None
        x, audit = self._simulate_blocks(theta, seed, first, arguments, audited)
        if audit:
            self._check_noise(audit, theta, arguments)
            self._audited_size = max(sizes)
        return x

    def _split_blocks(self, row_count: int, first: int) -> list[slice]:
        if self.batched:
            return split_seed_blocks(row_count, first)
        return [slice(start, start + _UNBATCHED_BLOCK_SIZE) for start in range(0, row_count, _UNBATCHED_BLOCK_SIZE)]

    def _simulate_blocks(
        self, theta: Tensor, seed: int, first: int, arguments: tuple[Any, ...], audited: int | None = None
    ) -> tuple[Tensor, NoiseAudit | None]:
        calls = [
            partial(self._simulate_block, theta[block].clone(), seed, first + block.start, arguments, index == audited)
            for index, block in enumerate(self._split_blocks(len(theta), first))
        ]
        with start_local_workers(self.workers if self.workers > 1 else 0, reuse=True) as workers:
            workers.synchronise_modules(self.function)
            try:
                results = workers.map(calls)
            except ProcessError as error:
                raise ProcessError(f"The simulator failed. {error}") from error
        x = _concatenate_batches([batch for batches, _ in results for batch in batches])
        return x, None if audited is None else results[audited][1]

    def _simulate_block(
        self, theta: Tensor, seed: int, start: int, arguments: tuple[Any, ...], audited: bool
    ) -> tuple[list[Tensor], NoiseAudit | None]:
        batch_size, snapshot = len(theta) if self.batched else 1, self._code.snapshot
        rows = round_to_float32(theta) if self._needs_float32 else theta
        try:
            with (
                self._code.use_seed(seed, start),
                audit_noise(snapshot.generators, batch_size) if audited else nullcontext() as audit,
            ):
                batches = (
                    [self._call_simulator(rows, arguments)]
                    if self.batched
                    else [self._call_simulator(row, arguments)[None] for row in rows]
                )
        except _Float32RequiredError:
            self._needs_float32 = True
            return self._simulate_block(theta, seed, start, arguments, audited)
        if self.batched and batches[0].shape[:1] != (len(theta),):
            raise InputError(
                f"The simulator was given {len(theta)} rows of parameters and returned shape {list(batches[0].shape)}. "
                "If it takes one parameter vector at a time, pass batched=False."
            )
        if audit and "seed" in snapshot.numba_names:
            audit.may_fix_seed = True
        return batches, audit

    def _call_simulator(self, theta: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        try:
            with torch.no_grad():
                output = self.function(theta.clone(), *arguments)  # it may change its argument in place
        except SystemExit as error:
            raise ProcessError(
                f"The simulator called sys.exit({error.code!r}) {self._describe_rows(theta)}."
            ) from error
        except InputError:
            raise
        except Exception as error:
            if theta.dtype == torch.float64 and is_dtype_error(error):
                raise _Float32RequiredError from error
            location = self._describe_rows(self._isolate_failure(theta, arguments))
            raise InferenceError(f"The simulator raised {type(error).__name__}: {error} ({location}).") from error
        # It may reuse its output buffer on the next call.
        return as_tensor(order_simulator_output(output, self.columns), "The simulator's output").clone()

    def _isolate_failure(self, theta: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        """The smallest batch that still raises, by bisection."""

        def raises_error(rows: Tensor) -> bool:
            try:
                self.function(rows.clone(), *arguments)
            except Exception:
                return True
            return False

        while theta.ndim == 2 and len(theta) > 1:
            failing_half = next(filter(raises_error, theta.chunk(2)), None)
            if failing_half is None:
                break
            theta = failing_half
        return theta

    def _describe_rows(self, theta: Tensor) -> str:
        rows = theta.reshape(-1, len(self.names))
        if len(rows) == 1:
            return "at " + ", ".join(f"{name}={value:.12g}" for name, value in zip(self.names, rows[0].tolist()))
        ranges = zip(self.names, rows.amin(0).tolist(), rows.amax(0).tolist())
        listed = ", ".join(f"{name} from {low:g} to {high:g}" for name, low, high in ranges)
        return f"on a batch of {len(rows)} rows, with {listed}; if it takes one at a time, pass batched=False"

    def _check_noise(self, audit: NoiseAudit, theta: Tensor, arguments: tuple[Any, ...]) -> None:
        """Test a suspicion with a few further simulations, and raise RepeatedNoiseError if it is confirmed."""

        def simulate_twice(rows: Tensor) -> Tensor:
            return torch.stack([self._simulate_blocks(rows, seed, 0, arguments)[0] for seed in (0, 1)]).nan_to_num(0.0)

        if audit.may_fix_seed and torch.equal(*simulate_twice(theta[:1])):
            first, second = simulate_twice(theta[:_TEST_ROWS])
            if torch.equal(first, second) and first.any():
                raise RepeatedNoiseError(
                    "The simulator sets its own seed, so every call repeats the same noise and posteriors would be far "
                    "too narrow. Remove the seeding, or draw the seed from a global generator, as in "
                    "np.random.default_rng(np.random.randint(2**31))."
                )
        if audit.may_share_noise:
            x = simulate_twice(theta[:1].expand(4 * _TEST_ROWS, -1))
            if (x == x[:, :1]).all() and not torch.equal(*x):
                raise RepeatedNoiseError(
                    "All rows of a batch share their noise, so posteriors would be far too narrow. Draw noise for each "
                    "row, as in torch.randn(len(theta), 3), or pass batched=False."
                )


class _Float32RequiredError(Exception):
    """The simulator raised a dtype error on float64 parameters, as a float32 matrix or network does."""


def _concatenate_batches(batches: list[Tensor]) -> Tensor:
    """Batches as one. A scalar NaN stands for a failed dataset of any shape."""
    failed = [batch.ndim == 1 and bool(batch.isnan().all()) for batch in batches]
    shapes = {tuple(batch.shape[1:]) for batch, is_failed in zip(batches, failed) if not is_failed} or {()}
    if len(shapes) > 1:
        raise InputError(f"The simulator's datasets must have one shape, but they have {sorted(shapes)[:3]}.")
    shape = shapes.pop()
    return torch.cat(
        [batch.new_full((len(batch), *shape), torch.nan) if flag else batch for batch, flag in zip(batches, failed)]
    )

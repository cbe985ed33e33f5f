"""The command-line options, result cache and table output of every script in benchmarks/ and experiments/."""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas
import torch

import sbicompare as sc
from sbicompare.core.storage import get_versions, write_atomically
from sbicompare.inference.method_config import MethodConfig
from sbicompare.study.run_directory import write_table
from sbicompare.tasks.identity import compute_digest, hash_package

ROOT = Path(__file__).resolve().parent.parent
Row = dict[str, Any]
QUICK_ESS = 400
"""The ESS of posteriors under --quick, which is the minimum that `sc.reference` accepts."""
_METHODS_WITH_EFFORT = ("npe", "nle", "nre", "snpe", "snle", "snre")


@dataclass(frozen=True)
class Harness:
    """The settings of one run of a script. Its repr lists those that affect results, and is part of each cache key.

    Attributes:
        quick: Whether this is a smoke test, whose sizes are too small to measure anything.
        peer_data: The directory of published posteriors and scores, if one was given.
        parts: The selected parts of the script.
        output_directory: Where tables and figures are written.
        cache_directory: Where each result is stored as it finishes, so that an interrupted run resumes.
    """

    quick: bool
    peer_data: Path | None
    parts: Sequence[str] = field(repr=False)
    output_directory: Path = field(repr=False)
    cache_directory: Path = field(repr=False)

    DEFAULT_OUTPUT: ClassVar[str] = "benchmarks/tables"
    DEFAULT_QUICK_OUTPUT: ClassVar[str] = "runs/quick-tables"
    DEFAULT_CACHE: ClassVar[str] = "runs/benchmarks"

    @classmethod
    def from_command_line(
        cls, description: str | None, parts: Sequence[str] = (), uses_peer_data: bool = False
    ) -> Self:
        """Parse `sys.argv`, create the output directory, and limit torch to one thread.

        Args:
            description: The text of --help.
            parts: The choices of --parts. All of them run by default.
            uses_peer_data: Whether the script reads --peer-data. Others ignore it, so all take the same options.
        """
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--quick", action="store_true", help=f"a smoke test, into {cls.DEFAULT_QUICK_OUTPUT}")
        if parts:
            parser.add_argument("--parts", nargs="+", choices=parts)
        parser.add_argument("--peer-data", type=Path, help="published posteriors and scores, in tristan/ and sbibm/")
        parser.add_argument("--output-directory", type=Path, help=f"by default {cls.DEFAULT_OUTPUT}")
        parser.add_argument("--cache-directory", type=Path, help=f"by default {cls.DEFAULT_CACHE}")
        parser.set_defaults(parts=parts, cache_directory=ROOT / cls.DEFAULT_CACHE)
        options = parser.parse_args()
        if options.peer_data and not options.peer_data.is_dir():
            parser.error(f"--peer-data {options.peer_data} is not a directory")
        if uses_peer_data and not options.peer_data:
            print("No --peer-data: published observations and posteriors are left out.")
        default_output = ROOT / (cls.DEFAULT_QUICK_OUTPUT if options.quick else cls.DEFAULT_OUTPUT)
        output_directory = options.output_directory or default_output
        output_directory.mkdir(parents=True, exist_ok=True)
        torch.set_num_threads(1)
        peer_data = options.peer_data.resolve() if uses_peer_data and options.peer_data else None
        return cls(options.quick, peer_data, options.parts, output_directory, options.cache_directory)

    @property
    def budget(self) -> int:
        """The standard number of simulations."""
        return 1000 if self.quick else 10_000

    @property
    def seeds(self) -> range:
        """The seeds of a repeated measurement."""
        return range(1 if self.quick else 3)

    @property
    def sbibm_directory(self) -> Path | None:
        """sbibm's published observations, references and scores, if --peer-data was given."""
        return self.peer_data / "sbibm" if self.peer_data else None

    def configure_method(self, name: str, **options: Any) -> MethodConfig:
        """`sc.method(name, **options)`. Under --quick it has one network, little training and few draws."""
        if self.quick:
            options["ess"] = QUICK_ESS
            if name in _METHODS_WITH_EFFORT:
                options |= {"ensemble": 1, "effort": 0.05}
        return sc.method(name, **options)

    def compute_reference(self, task: sc.Task | str = "seit4l") -> sc.Posterior:
        """`sc.reference(task)`, by default for the 1971 outbreak. Under --quick its ESS is `QUICK_ESS`."""
        return sc.reference(task, ess=QUICK_ESS) if self.quick else sc.reference(task)

    def compute_error(self, posterior: sc.Posterior) -> float:
        """The sliced Wasserstein distance of `posterior` from the outbreak's reference, in posterior sds.

        Unlike C2ST, it does not saturate, and a small ESS does not bias it downwards.
        """
        return sc.errors(self.compute_reference(), posterior).sliced_wasserstein

    def call_cached[Result, **Parameters](
        self, function: Callable[Parameters, Result], *arguments: Parameters.args, **keywords: Parameters.kwargs
    ) -> Result:
        """Call `function`, whose result must be JSON values, or read that result from the cache.

        The key is the function's name, its arguments, the settings, sbicompare's source and the libraries' versions.
        The script's own source is not in it, so that a figure can be restyled without measuring again.
        """
        call = [getattr(each, "__name__", repr(each)) for each in (self, function, *arguments, keywords)]
        key = compute_digest(call, hash_package(), get_versions())
        path = self.cache_directory / f"{function.__name__}-{key}.json"
        if not path.exists():
            text = json.dumps(function(*arguments, **keywords))
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(text)
        return json.loads(path.read_text())

    def write_table(self, name: str, rows: Sequence[Row] | pandas.DataFrame) -> None:
        """Write `rows` to `name`.csv and `name`.tex in the output directory, and print them."""
        frame = pandas.DataFrame(rows)
        write_table(self.output_directory / name, frame)
        print(f"\n{name}\n{frame.to_string(index=False, float_format='{:.4g}'.format)}", flush=True)

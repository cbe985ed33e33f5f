"""What the paper's figures add to the harness of benchmarks/: studies and figure output."""

import string
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import sbicompare as sc
from sbicompare.plots.style import use_style
from sbicompare.results.scorecard import Results

sys.path.append(str(Path(__file__).resolve().parent.parent / "benchmarks"))
from harness import Harness, Row

__all__ = ["DEFAULT_METHODS", "ERROR_LABEL", "Experiment", "Row", "plot_over_seeds"]

DEFAULT_METHODS = ("rejection-abc", "smc-abc", "npe", "nle", "nre")
ERROR_LABEL = "sliced Wasserstein error\n(posterior sds)"


def plot_over_seeds(axes: Axes, runs: pandas.DataFrame, group_by: str, x: str, y: str, **style: Any) -> None:
    """Plot the mean of column `y` against that of `x` for each value of `group_by`, in a band over the range of `y`."""
    groups = runs.groupby(runs[group_by].to_numpy())
    style = {"marker": "o", "markersize": 3, **style}
    axes.plot(groups[x].mean(), groups[y].mean(), **style)
    axes.fill_between(groups[x].mean(), groups[y].min(), groups[y].max(), color=style["color"], alpha=0.2, linewidth=0)


class Experiment(Harness):
    """The harness of a script that writes to figures/."""

    DEFAULT_OUTPUT = "figures"
    DEFAULT_QUICK_OUTPUT = "runs/quick-figures"
    DEFAULT_CACHE = "runs/experiments"

    def load_task(self, name: str) -> sc.Task:
        """A built-in task, for a study with C2ST.

        Under --quick it carries a cheap, low-ESS reference, which the study labels "published".
        """
        task = sc.get_task(name)
        if self.quick:
            task.published_reference = self.compute_reference(task)
        return task

    def run_study(
        self, tasks: Any, methods: Sequence[str], budgets: Any, metrics: Any = "c2st", **options: Any
    ) -> Results:
        """Run `sc.Study` with these arguments, in a store that all experiments share, and print each failure.

        Under --quick it runs in this process, and a failure raises RuntimeError.
        """
        study = sc.Study(tasks, [self.configure_method(name) for name in methods], budgets, metrics=metrics, **options)
        results = sc.run(study, self.cache_directory / "studies", workers=0 if self.quick else None, pieces_only=True)
        for row in results.rows:
            if row["status"] == "failed":
                print("Failed: {task}, {method}, {budget}, {observation}, seed {seed}: {reason}".format(**row))
        if self.quick and results.failed:
            raise RuntimeError(f"A posterior or a score failed:\n{results}")
        return results

    def save_figure(self, name: str, figure: Figure | None, label_panels: bool = True) -> None:
        """Write `name`.png and `name`.pdf in the output directory, with a letter on each panel if `label_panels`."""
        if figure is None:
            raise RuntimeError(f"The figure {name!r} has no results to show.")
        with use_style():
            if label_panels:
                for axes, letter in zip(figure.axes, string.ascii_lowercase):
                    axes.annotate(letter, (0, 1), (-14, 6), "axes fraction", "offset points", weight="bold", size=9)
            figure.savefig(self.output_directory / f"{name}.png", dpi=200)
            figure.savefig(self.output_directory / f"{name}.pdf", metadata={"CreationDate": None})

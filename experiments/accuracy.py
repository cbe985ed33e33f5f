"""Figure 3. Accuracy on the outbreak against simulations and against seconds, for our defaults and sbi's."""

import pandas
from common import DEFAULT_METHODS, Experiment

from sbicompare.plots.figures import accuracy_figure

GRID = [
    ((*DEFAULT_METHODS, "npe-stock"), [1000, 10_000], 3),
    (("snpe", "snle", "snre"), [10_000], 3),
    (("nle-stock", "nre-stock"), [10_000], 1),
    (("rejection-abc", "smc-abc"), [100_000], 3),
    (("npe", "nle", "nre"), [100_000], 1),
]
"""Methods, budgets and the number of seeds. The slowest runs have one seed."""
QUICK_GRID = [(("rejection-abc", "smc-abc", "npe"), [500, 1000], 1), (("npe-stock",), [500], 1)]


def main() -> None:
    """Write the figure, and the table of means over seeds."""
    experiment, rows = Experiment.from_command_line(__doc__), []
    task = experiment.load_task("seit4l")
    for methods, budgets, seed_count in QUICK_GRID if experiment.quick else GRID:
        rows += experiment.run_study(task, methods, budgets, seeds=range(seed_count)).rows
    experiment.save_figure("accuracy", accuracy_figure(rows))
    runs = pandas.DataFrame(rows).query("status == 'ok' and not reference").astype({"budget": int})
    summary = runs.groupby(["budget", "method"], as_index=False).agg(
        seeds=("seed", "count"),
        c2st=("c2st", "mean"),
        sd=("c2st", "std"),
        ess=("ess", "mean"),
        seconds=("seconds", "mean"),
    )
    experiment.write_table("accuracy", summary)


if __name__ == "__main__":
    main()

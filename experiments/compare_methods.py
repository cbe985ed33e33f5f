"""Figure 2. Every default method beside PMMH, on three parameters and on all six: marginals and corner plots."""

from common import DEFAULT_METHODS, Experiment

from sbicompare.plots.figures import corner_figure, marginals_figure

COLUMNS = ("task", "method", "c2st", "mean_error", "sd_error", "ess")


def main() -> None:
    """Write two figures for each task, and the table of scores."""
    experiment, rows = Experiment.from_command_line(__doc__), []
    suffixes = {"seit4l": ""} if experiment.quick else {"seit4l-3": "_3", "seit4l": ""}
    methods = ("rejection-abc", "npe") if experiment.quick else DEFAULT_METHODS
    for task_name, suffix in suffixes.items():
        results = experiment.run_study(experiment.load_task(task_name), methods, experiment.budget)
        (comparison,) = results.comparisons
        experiment.save_figure(f"compare_methods{suffix}", marginals_figure(comparison), label_panels=False)
        experiment.save_figure(f"corner{suffix}", corner_figure(comparison), label_panels=False)
        rows += results.rows
    experiment.write_table("compare_methods", [{name: row[name] for name in COLUMNS} for row in rows])


if __name__ == "__main__":
    main()

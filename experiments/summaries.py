"""Figure 6. Summaries and distances in ABC: their number, their scaling, and the error left as epsilon goes to 0."""

from typing import Any

import pandas
from common import ERROR_LABEL, Experiment, Row, plot_over_seeds
from matplotlib.figure import Figure

import sbicompare as sc
from sbicompare.plots.style import PALETTE, get_line_style, make_panel_grid, set_log_scale, use_style
from sbicompare.tasks.builtin.epidemics import basic_summaries

ACCEPTED_COUNT = 300
SUMMARY_OPTIONS: dict[str, dict[str, Any]] = {
    "total": {"summaries": lambda x: basic_summaries(x)[:, :1]},
    "and peak": {"summaries": lambda x: basic_summaries(x)[:, :2]},
    "and its day": {"summaries": lambda x: basic_summaries(x)[:, :3]},
    "and 2nd wave": {"summaries": "basic"},
    "59 counts": {},
    "6 learned": {"learn": True},
}
DISTANCES = {"unscaled L2": lambda x, y: (x - y).norm(dim=1), "L2": "l2", "L1": "l1", "Mahalanobis": "mahalanobis"}
SWEEP_LABELS = {"total": "the total alone", "and 2nd wave": "all four summaries"}
"""The summaries whose error is measured over a range of budgets, and their labels."""


def measure_rejection(experiment: Experiment, summaries: str, distance: str, budget: int, seed: int) -> Row:
    """The error of textbook rejection ABC that accepts `ACCEPTED_COUNT` of `budget` simulations.

    `summaries` is a key of `SUMMARY_OPTIONS`, and `distance` of `DISTANCES`.
    """
    method = sc.method("rejection-abc", distance=DISTANCES[distance], quantile=ACCEPTED_COUNT / budget, textbook=True)
    error = experiment.compute_error(sc.infer("seit4l", method, budget, seed, **SUMMARY_OPTIONS[summaries]))
    return {"summaries": summaries, "distance": distance, "budget": budget, "error": error}


def estimate_limit_error(experiment: Experiment, summaries: str) -> float:
    """The error of NPE on `summaries`, which estimates that of ABC at epsilon = 0."""
    method = experiment.configure_method("npe", ensemble=1, **SUMMARY_OPTIONS[summaries])
    return experiment.compute_error(sc.infer("seit4l", method, 2 * experiment.budget, 0))


@use_style()
def plot_errors(frame: pandas.DataFrame, budget: int, limit_errors: dict[str, float]) -> Figure:
    """The errors in `frame` by summaries and by distance at `budget`, and by acceptance rate beside `limit_errors`."""
    figure, (summary_axes, distance_axes, sweep_axes) = make_panel_grid(3, 3, 2.4, sharey=True)
    at_budget, abc_colour = frame[frame.budget == budget], get_line_style("rejection-abc")["color"]
    by_distance = at_budget.query("summaries == 'and 2nd wave'").sort_values("distance")
    summary_axes.plot(
        "summaries", "error", "o", data=at_budget.query("distance == 'L2'"), markersize=3, color=abc_colour
    )
    distance_axes.plot("distance", "error", "o", data=by_distance, markersize=3, color=abc_colour)
    for (name, label), colour in zip(SWEEP_LABELS.items(), (PALETTE[8], abc_colour)):
        runs = frame.query("summaries == @name and distance == 'L2'")
        plot_over_seeds(sweep_axes, runs, "budget", "acceptance", "error", label=label, color=colour)
        sweep_axes.axhline(limit_errors[name], color=colour, linestyle=":")
    sweep_axes.plot([], [], ":", color="grey", label="the limit, by NPE")
    summary_axes.set(
        title="Which summaries", xlabel="summaries", ylabel=ERROR_LABEL, ylim=(0, 1.08 * frame.error.max())
    )
    distance_axes.set(title="Which distance, on the four", xlabel="distance")
    sweep_axes.set(title="As epsilon goes to 0", xlabel="acceptance rate")
    set_log_scale(sweep_axes, "x")
    sweep_axes.invert_xaxis()
    sweep_axes.legend(loc="lower left")
    for axes in (summary_axes, distance_axes):
        axes.tick_params("x", rotation=40, labelrotation_mode="xtick")
    return figure


def main() -> None:
    """Write the figure, and the table of means over seeds."""
    experiment = Experiment.from_command_line(__doc__)
    budget, factors = 5 * experiment.budget, (0.3, 1) if experiment.quick else (0.1, 0.3, 1, 3, 10)
    cases = [(name, "L2", budget) for name in SUMMARY_OPTIONS] + [("and 2nd wave", name, budget) for name in DISTANCES]
    cases += [(name, "L2", round(factor * budget)) for name in SWEEP_LABELS for factor in factors]
    frame = pandas.DataFrame(
        experiment.call_cached(measure_rejection, experiment, *case, seed)
        for case in dict.fromkeys(cases)
        for seed in experiment.seeds
    )
    frame["acceptance"] = ACCEPTED_COUNT / frame.budget
    limit_errors = {name: experiment.call_cached(estimate_limit_error, experiment, name) for name in SWEEP_LABELS}
    experiment.save_figure("summaries", plot_errors(frame, budget, limit_errors))
    groups = frame.groupby(["summaries", "distance", "budget"], as_index=False, sort=False)
    experiment.write_table("summaries", groups.mean())


if __name__ == "__main__":
    main()

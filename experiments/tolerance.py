"""Figure 5. Rejection ABC's acceptance rate and error against epsilon, from exact matching to the prior."""

import pandas
from common import ERROR_LABEL, Experiment, Row, plot_over_seeds
from matplotlib.figure import Figure
from scipy import stats
from torch.distributions import Binomial, Uniform

import sbicompare as sc
from sbicompare.plots.style import PALETTE, add_legend_below, get_line_style, make_panel_grid, set_log_scale, use_style

COIN = sc.Task("coin", {"p": Uniform(0.0, 1.0)}, lambda p: Binomial(20, p).sample(), [14], values="counts")
EPSILONS = (0, 1, 2, 4, 6, 10, 14)
QUANTILES = (0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 0.99)


def measure_coin(budget: int, epsilon: int, seed: int) -> Row:
    """Rejection ABC within `epsilon` heads of 14 in 20 tosses, scored against the exact posterior, Beta(15, 7)."""
    reference = sc.Posterior(["p"], stats.beta(15, 7).rvs((100_000, 1), random_state=0))
    posterior = sc.infer(COIN, "rejection-abc", budget, seed, epsilon=epsilon, distance=lambda x, y: (x - y).abs())
    error = sc.errors(reference, posterior).sliced_wasserstein
    return {"task": "coin", "adjusted": False, "level": epsilon, **posterior.info, "error": error}


def measure_outbreak(experiment: Experiment, budget: int, quantile: float, adjust: bool, seed: int) -> Row:
    """Rejection ABC on four summaries, accepting the nearest `quantile`, with regression adjustment if `adjust`."""
    method = sc.method("rejection-abc", summaries="basic", quantile=quantile, adjust=adjust, smooth=False)
    posterior = sc.infer("seit4l", method, budget, seed)
    error = experiment.compute_error(posterior)
    return {"task": "outbreak", "adjusted": adjust, "level": quantile, **posterior.info, "error": error}


@use_style()
def plot_tolerance(frame: pandas.DataFrame) -> Figure:
    """A column for each task in `frame`: the acceptance rate above, and the error below."""
    figure, grid = make_panel_grid(4, 2, 1.8, sharex="col")
    columns = {"coin": grid[0::2], "outbreak": grid[1::2]}
    plain_style = {"label": "plain", "color": get_line_style("rejection-abc")["color"]}
    adjusted_style = {"label": "with regression adjustment", "color": PALETTE[8]}
    for (task_name, adjusted), runs in frame.groupby(["task", "adjusted"]):
        acceptance_axes, error_axes = columns[task_name]
        plot_over_seeds(error_axes, runs, "level", "epsilon", "error", **(adjusted_style if adjusted else plain_style))
        if not adjusted:
            plot_over_seeds(acceptance_axes, runs, "level", "epsilon", "acceptance", **plain_style)
    grid[0].set(title="14 heads in 20 tosses", ylabel="acceptance rate")
    grid[1].set(title="The outbreak, on four summaries")
    for axes in grid[:2]:
        set_log_scale(axes, "y")
    grid[2].set(xlabel="epsilon (heads)", ylabel=ERROR_LABEL, ylim=(0, None))
    grid[3].set(xlabel="epsilon (prior predictive sds)", ylim=(0, None), xlim=(0, None))
    add_legend_below(figure, grid[3])
    return figure


def main() -> None:
    """Write the figure, and the table of means over seeds."""
    experiment = Experiment.from_command_line(__doc__)
    budget, seeds = 10 * experiment.budget, experiment.seeds
    rows = [experiment.call_cached(measure_coin, budget, epsilon, seed) for epsilon in EPSILONS for seed in seeds]
    rows += [
        experiment.call_cached(measure_outbreak, experiment, budget, quantile, adjust, seed)
        for quantile in (QUANTILES[1::2] if experiment.quick else QUANTILES)
        for adjust in (False, True)
        for seed in seeds
    ]
    frame = pandas.DataFrame(rows)
    experiment.save_figure("tolerance", plot_tolerance(frame))
    groups = frame.groupby(["task", "adjusted", "level"], as_index=False)
    experiment.write_table("tolerance", groups[["epsilon", "acceptance", "error"]].mean())


if __name__ == "__main__":
    main()

"""Figure 8. Amortised against sequential as more observations share one budget, and a new prior with no retraining."""

import time

import pandas
from common import Experiment, Row, plot_over_seeds
from matplotlib.figure import Figure

import sbicompare as sc
from sbicompare.plots import plot_marginal
from sbicompare.plots.style import add_legend_below, get_line_style, make_panel_grid, set_log_scale, use_style

NEW_PRIOR = {"R_0": sc.TruncatedNormal(4, 1, low=1)}
R_0_LIMITS = (1, 12)


def compute_new_reference(experiment: Experiment) -> sc.Posterior:
    """The outbreak's reference posterior under `NEW_PRIOR`."""
    return experiment.compute_reference(sc.get_task("seit4l").with_prior(**NEW_PRIOR))


def measure_amortised(experiment: Experiment, method: str) -> Row:
    """The seconds that `method` takes to train and per observation, and its C2ST and draws under `NEW_PRIOR`."""
    task = sc.get_task("seit4l")
    fit = sc.fit(task, experiment.configure_method(method), experiment.budget, 0)
    observations = task.simulate(task.prior.sample(3, 1), 1)
    start_time = time.perf_counter()
    fit.posteriors(observations, seed=0)
    posterior_seconds = (time.perf_counter() - start_time) / len(observations)
    posterior = fit.with_prior(**NEW_PRIOR).posterior(seed=0)
    return {
        "training_seconds": fit.seconds,
        "posterior_seconds": posterior_seconds,
        "new_prior_c2st": sc.c2st(compute_new_reference(experiment), posterior, against_itself=False).accuracy,
        "new_prior_draws": posterior.sample(4000, 0).tolist(),
    }


def time_sequential(experiment: Experiment, method: str, budget: int) -> float:
    """The seconds that `method` takes for one observation with `budget` simulations."""
    return sc.infer("seit4l", experiment.configure_method(method), budget, 0).seconds


@use_style()
def plot_amortisation(experiment: Experiment, frame: pandas.DataFrame, fits: dict[str, Row]) -> Figure:
    """The C2ST and seconds in `frame` against the number of observations, and R_0 from `fits` under `NEW_PRIOR`."""
    figure, (accuracy_axes, cost_axes, prior_axes) = make_panel_grid(3, 3, 2.2)
    for method, runs in frame.groupby("method"):
        style = get_line_style(method, marked=True)
        plot_over_seeds(accuracy_axes, runs, "count", "count", "c2st", label=method, **style)
        plot_over_seeds(cost_axes, runs, "count", "count", "seconds", **style)
    accuracy_axes.set(
        xlabel=f"observations sharing {experiment.budget:,} simulations", ylabel="C2ST on the outbreak", ylim=(0.48, 1)
    )
    cost_axes.set(xlabel="observations", ylabel="seconds for all of them")
    set_log_scale(cost_axes, "y")
    first, new = experiment.compute_reference(), compute_new_reference(experiment)
    plot_marginal(prior_axes, first, "R_0", R_0_LIMITS, color="grey", linestyle=":", label="pmmh, first prior")
    plot_marginal(prior_axes, new, "R_0", R_0_LIMITS, fill=True, color="black", linewidth=0.8, label="pmmh, new prior")
    for method, fit in fits.items():
        posterior = sc.Posterior(new.names, fit["new_prior_draws"])
        plot_marginal(prior_axes, posterior, "R_0", R_0_LIMITS, **get_line_style(method))
    prior_axes.set(title="A new prior, Normal(4, 1)", ylabel="density", ylim=(0, None))
    add_legend_below(figure, accuracy_axes, prior_axes)
    return figure


def main() -> None:
    """Write the figure, and the table of means over seeds."""
    experiment, rows = Experiment.from_command_line(__doc__), []
    amortised, sequential = (["npe"], ["smc-abc"]) if experiment.quick else (["npe", "nle"], ["snle", "smc-abc"])
    task = experiment.load_task("seit4l")
    fits = {method: experiment.call_cached(measure_amortised, experiment, method) for method in amortised}
    for count in (1, 2) if experiment.quick else (1, 4, 10):
        budget_per_observation = experiment.budget // count
        # Times are measured in this process, because a study's workers compete for the cores.
        seconds = {method: fit["training_seconds"] + count * fit["posterior_seconds"] for method, fit in fits.items()}
        for method in sequential:
            seconds[method] = count * experiment.call_cached(
                time_sequential, experiment, method, budget_per_observation
            )
        for methods, budget in ((amortised, experiment.budget), (sequential, budget_per_observation)):
            runs = experiment.run_study(task, methods, budget, seeds=experiment.seeds).rows
            rows += [row | {"count": count, "seconds": seconds[row["method"]]} for row in runs if not row["reference"]]
    frame = pandas.DataFrame(rows)
    experiment.save_figure("amortisation", plot_amortisation(experiment, frame, fits))
    table = frame.groupby(["method", "count"], as_index=False)[["c2st", "seconds"]].mean()
    table["new_prior_c2st"] = table.method.map({method: fit["new_prior_c2st"] for method, fit in fits.items()})
    experiment.write_table("amortisation", table)


if __name__ == "__main__":
    main()

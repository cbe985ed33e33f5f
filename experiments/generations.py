"""Figure 7. Textbook SMC-ABC on the outbreak, generation by generation, against rejection at the same tolerance."""

import pandas
from common import Experiment, Row, plot_over_seeds
from matplotlib.figure import Figure

import sbicompare as sc
from sbicompare.plots.style import add_legend_below, get_line_style, make_panel_grid, use_style

PARAMETER = "alpha"
"""The parameter whose posterior sd is plotted."""


def measure_generations(budget: int, generation_count: int, seed: int) -> list[Row]:
    """Two rows for each generation: SMC-ABC's, and that of rejection ABC at its epsilon, with three times `budget`.

    The "cost" is simulations per effective draw, and the "sd" is that of `PARAMETER`.
    """
    task, rows = sc.get_task("seit4l"), []
    smc, rejection = (sc.method(name, summaries="basic", textbook=True) for name in ("smc-abc", "rejection-abc"))
    history = sc.infer(task, smc, budget, seed, generations=generation_count).info["history"]
    index = task.prior.names.index(PARAMETER)
    for generation, record in enumerate(history, 1):
        posterior = sc.infer(task, rejection, 3 * budget, seed, epsilon=record["epsilon"])
        row = {"generation": generation, "epsilon": record["epsilon"]}
        rows += [
            row | {"method": "smc-abc", "cost": record["simulations"] / record["ess"], "sd": record["std"][index]},
            row
            | {"method": "rejection-abc", "cost": posterior.simulations / posterior.ess}
            | {"sd": float(posterior.std[index])},
        ]
    return rows


@use_style()
def plot_generations(frame: pandas.DataFrame, reference: sc.Posterior) -> Figure:
    """The epsilon, cost and sd in `frame`, with the sd of `reference` as a line."""
    figure, (epsilon_axes, cost_axes, sd_axes) = make_panel_grid(3, 3, 2.1)
    plot_over_seeds(epsilon_axes, frame, "generation", "generation", "epsilon", **get_line_style("smc-abc"))
    for method, runs in frame.groupby("method"):
        plot_over_seeds(cost_axes, runs, "generation", "epsilon", "cost", label=method, **get_line_style(method))
        plot_over_seeds(sd_axes, runs, "generation", "generation", "sd", **get_line_style(method))
    sd_axes.axhline(float(reference.std[reference.names.index(PARAMETER)]), label="pmmh", **get_line_style("pmmh"))
    epsilon_axes.set(xlabel="generation", ylabel="epsilon (prior predictive sds)", ylim=(0, None))
    cost_axes.set(xlabel="epsilon", ylabel="simulations per effective draw", ylim=(0, None))
    cost_axes.invert_xaxis()
    sd_axes.set(xlabel="generation", ylabel=f"posterior sd of {PARAMETER}", ylim=(0, None))
    add_legend_below(figure, cost_axes, sd_axes)
    return figure


def main() -> None:
    """Write the figure, and the table of means over seeds."""
    experiment, rows = Experiment.from_command_line(__doc__), []
    for seed in experiment.seeds:
        rows += experiment.call_cached(measure_generations, 5 * experiment.budget, 3 if experiment.quick else 8, seed)
    frame = pandas.DataFrame(rows)
    experiment.save_figure("generations", plot_generations(frame, experiment.compute_reference()))
    experiment.write_table("generations", frame.groupby(["method", "generation"], as_index=False).mean())


if __name__ == "__main__":
    main()

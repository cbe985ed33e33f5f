"""Figure 1. The 1971 outbreak, with prior and posterior predictive bands."""

from common import Experiment

import sbicompare as sc
from sbicompare.plots import plot_predictive
from sbicompare.plots.style import PALETTE, add_legend_below, make_panel_grid, use_style


def main() -> None:
    """Write the figure, and the table of posterior quantiles."""
    experiment, task = Experiment.from_command_line(__doc__), sc.get_task("seit4l")
    posterior = experiment.compute_reference(task)
    checks = {"prior": sc.predictive(task, seed=0), "posterior (PMMH)": sc.predictive(task, posterior, seed=0)}
    with use_style():
        figure, grid = make_panel_grid(2, 2, 2.2, sharey=True)
        for axes, (name, check) in zip(grid, checks.items()):
            plot_predictive(axes, task.layout, task.observation, check, color=PALETTE[0])
            axes.set(title=f"Simulations from the {name}", xlabel="day (1 is 13 August 1971)", ylabel="reported cases")
            axes.label_outer()
        add_legend_below(figure, grid[0])
    experiment.save_figure("outbreak", figure)
    quantiles = posterior.to_pandas().quantile([0.5, 0.025, 0.975]).T.set_axis(["median", "2.5%", "97.5%"], axis=1)
    experiment.write_table("outbreak", quantiles.reset_index(names="parameter"))


if __name__ == "__main__":
    main()

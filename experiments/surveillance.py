"""Figure 9. The surveillance model scored without a reference, and the plain model fitted to data from it."""

from common import Experiment
from matplotlib.figure import Figure

import sbicompare as sc
from sbicompare.plots import plot_marginal, plot_predictive, plot_sbc
from sbicompare.plots.style import add_legend_below, get_line_style, make_panel_grid, use_style
from sbicompare.results.scorecard import Comparison

TRUE_PARAMETERS = {"R_0": 6.4, "D_lat": 1.3, "D_inf": 2.1, "alpha": 0.47, "D_imm": 11.8, "rho": 0.69}
"""The outbreak's posterior means, with late reports, few of them at weekends, and a mild response."""
TRUE_PARAMETERS |= {"delay": 2.0, "weekend": 0.9, "response": 1.0}
SBC_COLUMNS = ("sbc_passed", "sbc_p", "lowest_coverage_90", "contraction")
COLUMNS = ("task", "method", *SBC_COLUMNS, "predictive_misfits", "warnings")


@use_style()
def plot_models(well_specified: Comparison, misspecified: Comparison) -> Figure:
    """Each method's contraction under the true model, and NPE's predictions, SBC and D_lat under both models."""
    figure, grid = make_panel_grid(6, 3, 2.0)
    contraction_axes, marginal_axes, observation = grid[0], grid[3], well_specified.observation
    for entry in well_specified.entries:
        assert entry.sbc
        contraction, colour = entry.sbc.contraction, get_line_style(entry.method)["color"]
        label = f"{entry.method} ({'passes' if entry.sbc.passed else 'fails'} SBC)"
        contraction_axes.plot(contraction.values(), list(contraction), "o", markersize=3, label=label, color=colour)
    contraction_axes.set(title="Surveillance: contraction", xlabel="posterior contraction")
    contraction_axes.invert_yaxis()
    for comparison, name, (predictive_axes, sbc_axes), linestyle in (
        (well_specified, "Surveillance", grid[1:3], "-"),
        (misspecified, "Plain", grid[4:], "--"),
    ):
        (entry,) = (entry for entry in comparison.entries if entry.method == "npe")
        assert entry.posterior and entry.predictive and entry.sbc
        plot_predictive(predictive_axes, well_specified.layout, observation, entry.predictive)
        predictive_axes.set(title=f"{name}: predictions", xlabel="day", ylim=(0, 1.8 * float(observation.max())))
        plot_sbc(sbc_axes, entry.sbc)
        sbc_axes.set_title(f"{name}: SBC {'passes' if entry.sbc.passed else 'fails'}")
        colour = get_line_style("npe")["color"]
        plot_marginal(marginal_axes, entry.posterior, "D_lat", label=name.lower(), color=colour, linestyle=linestyle)
    marginal_axes.axvline(TRUE_PARAMETERS["D_lat"], color="black", linewidth=0.8, label="truth")
    marginal_axes.set(title="The latent period, by model", xlabel="D_lat (days)", ylabel="density")
    marginal_axes.set_ylim(0, 1.45 * marginal_axes.get_ylim()[1])
    marginal_axes.legend(loc="upper right")
    add_legend_below(figure, contraction_axes, grid[1])
    return figure


def main() -> None:
    """Write the figure, and the table of SBC results and predictive checks."""
    experiment, task = Experiment.from_command_line(__doc__), sc.get_task("seit4l-surveillance")
    observation = task.simulate([[TRUE_PARAMETERS[name] for name in task.prior.names]], seed=0)[0]
    methods = ("prior", "npe") if experiment.quick else ("prior", "rejection-abc", "npe", "nle")
    metrics = ["sbc", "predictive"]
    options = {"observations": [observation], "datasets": 20 if experiment.quick else 200}
    (well_specified,) = experiment.run_study(task, methods, experiment.budget, metrics, **options).comparisons
    (misspecified,) = experiment.run_study("seit4l", ["npe"], experiment.budget, metrics, **options).comparisons
    experiment.save_figure("surveillance", plot_models(well_specified, misspecified))
    rows = well_specified.rows + misspecified.rows
    experiment.write_table("surveillance", [{name: row[name] for name in COLUMNS} for row in rows])


if __name__ == "__main__":
    main()

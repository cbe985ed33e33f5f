"""Figure 10. The ten sbibm tasks beside the published scores, and other packages on two of them.

Other packages are left out unless their environments exist: see docs/external-packages.md.
"""

from collections.abc import Sequence
from pathlib import Path

import pandas
from common import DEFAULT_METHODS, Experiment
from matplotlib.figure import Figure

import sbicompare as sc
from sbicompare.methods.external.adapter import ExternalMethod
from sbicompare.plots.style import add_legend_below, get_line_style, make_panel_grid, use_style
from sbicompare.tasks.registry import BENCHMARK

MIN_ESS = 200
"""An external method's score is annotated below this ESS, where C2ST is biased towards 0.5."""
PUBLISHED_NAMES = dict(zip(DEFAULT_METHODS, ("REJ-ABC", "SMC-ABC", "NPE", "NLE", "NRE")))
EXTERNAL_MARKERS = {"bayesflow": "s", "pyabc": "D", "sbijax": "^"}


def compute_scores(
    experiment: Experiment, tasks: Sequence[str], methods: Sequence[str], observations: list[int], peers: Path | None
) -> pandas.DataFrame:
    """The C2ST and ESS of each method on each task and observation, which is a published one if `peers` is given.

    A failed run has a C2ST of 1, the worst, so that it counts in the mean.
    """
    results = experiment.run_study(tasks, methods, experiment.budget, observations=observations, peer_data=peers)
    return results.to_pandas().query("not reference")[["task", "method", "c2st", "ess"]].fillna({"c2st": 1.0})


def find_external_methods() -> list[str]:
    """The names of the external methods whose packages are installed."""
    installed = []
    for name in EXTERNAL_MARKERS:
        algorithm = sc.method(name).algorithm
        assert isinstance(algorithm, ExternalMethod)
        if algorithm.version is None:
            print(f"{name} is not installed for {algorithm.python}, so it is left out.")
        else:
            installed.append(name)
    return installed


def read_published_scores(directory: Path | None) -> pandas.DataFrame:
    """sbibm's C2ST at 10,000 simulations on observations 1 to 3, from `directory`. Without one, no rows."""
    if directory is None:
        return pandas.DataFrame(columns=["task", "algorithm", "c2st"])
    return pandas.read_csv(directory / "published_c2st.csv").query("budget == 10000 and observation <= 3")


@use_style()
def plot_scores(scores: pandas.DataFrame, external: pandas.DataFrame, published: pandas.DataFrame) -> Figure:
    """A panel for each task: our `scores` as dots, the `published` ones as crosses, and those of `external` methods."""
    tasks = scores.task.unique()
    figure, grid = make_panel_grid(len(tasks), 5, 1.9, sharey=True)
    for axes, task in zip(grid, tasks):
        for index, method in enumerate(DEFAULT_METHODS):
            style = {"color": get_line_style(method)["color"], "markersize": 3, "linestyle": ""}
            values = scores[(scores.task == task) & (scores.method == method)].c2st
            axes.plot([index - 0.15] * len(values), values, marker="o", label=method, **style)
            values = published[(published.task == task) & (published.algorithm == PUBLISHED_NAMES[method])].c2st
            axes.plot([index + 0.15] * len(values), values, marker="x", **style)
        external_rows = external[external.task == task].sort_values("method")
        for index, row in enumerate(external_rows.itertuples()):
            x, marker = len(DEFAULT_METHODS) + 0.5 * index, EXTERNAL_MARKERS[row.method]
            axes.plot(x, row.c2st, marker, color="black", markersize=3.5, fillstyle="none", label=row.method)
            if row.ess < MIN_ESS:
                axes.annotate(f"ESS {row.ess:.0f}", (x, row.c2st + 0.025), ha="center", size=5.5)
        axes.set(xticks=[], xlim=(-0.6, 6.5 if len(external_rows) else 4.6), ylim=(0.48, 1.01))
        if axes.get_subplotspec().is_first_col():
            axes.set_ylabel("C2ST")
        axes.set_title(task, fontsize=7)
    if len(published):
        grid[-1].plot([], [], "x", color="grey", markersize=3, label="published, same method")
    add_legend_below(figure, *grid)
    return figure


def main() -> None:
    """Write the figure, the table of mean C2ST by task, and the table of other packages."""
    experiment = Experiment.from_command_line(__doc__, uses_peer_data=True)
    tasks, external_tasks, observations = list(BENCHMARK), ["two_moons", "gaussian_mixture"], [1, 2, 3]
    methods, peers = list(DEFAULT_METHODS), experiment.sbibm_directory
    if experiment.quick:
        tasks, external_tasks, observations, methods = ["two_moons"], ["two_moons"], [1], ["rejection-abc", "npe"]
    scores = compute_scores(experiment, tasks, methods, observations, peers)
    peer_scores = compute_scores(experiment, external_tasks, methods + find_external_methods(), [1], peers)
    external_scores = peer_scores[peer_scores.method.isin(EXTERNAL_MARKERS)]
    figure = plot_scores(scores, external_scores, read_published_scores(peers))
    experiment.save_figure("benchmark", figure, label_panels=False)
    table = scores.pivot_table("c2st", "task", "method", sort=False).reindex(columns=methods)
    # The best method is selected on a held-out observation, so that its score has no selection bias.
    held_out_scores = compute_scores(experiment, tasks, methods, [4], None)
    table["chosen"] = held_out_scores.pivot_table("c2st", "task", "method").idxmin(axis=1)
    table["its c2st"] = [table.loc[task, method] for task, method in table.chosen.items()]
    table.loc["mean"] = table.mean(numeric_only=True)
    experiment.write_table("benchmark", table.reset_index())
    experiment.write_table("benchmark_peers", peer_scores.sort_values(["task", "c2st"]))


if __name__ == "__main__":
    main()

"""The figures of a comparison. Each returns None if there is nothing to draw."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from sbicompare.core.errors import make_unknown_name_error
from sbicompare.core.layout import Layout
from sbicompare.core.posterior import Posterior
from sbicompare.diagnostics.lc2st import LC2ST
from sbicompare.diagnostics.predictive import Predictive
from sbicompare.plots.panels import (
    FEW_DRAWS_SUFFIX,
    plot_accuracy,
    plot_coverage,
    plot_joint,
    plot_lc2st,
    plot_marginal,
    plot_predictive,
    plot_sbc,
    select_scored_rows,
)
from sbicompare.plots.style import (
    PAGE_WIDTH,
    add_legend_below,
    assign_line_styles,
    get_legend_entries,
    make_panel_grid,
    use_style,
)
from sbicompare.results.entry import BASELINE, Entry
from sbicompare.results.scorecard import Comparison

_MAX_CHANNELS = 4
_MAX_CORNER_PARAMETERS = 10
_MAX_TASKS = 12


def _get_label(comparison: Comparison, entry: Entry) -> str:
    label = comparison.get_label(entry)
    return label + FEW_DRAWS_SUFFIX if entry.few_draws else label


def _get_style(comparison: Comparison, entry: Entry, marked: bool = False) -> dict[str, Any]:
    """Smaller budgets are paler."""
    if entry.is_reference:
        return {"color": "#000000", "label": f"{entry.method} (reference)", "fill": True, "linewidth": 0.8}
    budgets = sorted({each.budget for each in comparison.entries if each.budget})
    alpha = 0.2 + 0.8 * ((budgets.index(entry.budget) + 1) / len(budgets)) ** 2 if entry.budget else 1.0
    style = assign_line_styles((each.method for each in comparison.entries), marked)[entry.method]
    return style | {"label": _get_label(comparison, entry), "alpha": alpha}


def _select_channels(layout: Layout) -> range:
    return range(1 if layout.structure == "vector" else min(_MAX_CHANNELS, layout.observed[0].numel()))


def _select_entries(comparison: Comparison) -> Sequence[Entry]:
    return [entry for entry in (comparison.reference, *comparison.ranked) if entry.posterior]


def _prepare_curves(
    comparison: Comparison,
) -> tuple[list[tuple[Posterior, dict[str, Any]]], dict[str, tuple[float, float]]]:
    """Each posterior in memory with its style, and each parameter's range."""
    curves, ranges = [], []
    for entry in _select_entries(comparison):
        assert entry.posterior
        posterior = Posterior(entry.posterior.names, entry.posterior.draws, entry.posterior.weights, ess=1)
        curves.append((posterior, _get_style(comparison, entry)))
        # The prior is far wider than the posteriors, so it does not set the range.
        if entry.method != BASELINE or len(_select_entries(comparison)) == 1:
            ranges.append(posterior.quantile([0.002, 0.998]))
    if not ranges:
        return [], {}
    low, high = torch.cat(ranges).aminmax(dim=0)
    return curves, dict(zip(curves[0][0].names, zip(low.tolist(), high.tolist())))


@use_style()
def marginals_figure(comparison: Comparison) -> Figure | None:
    """A panel for each parameter, with its marginal density under every posterior of `comparison`."""
    curves, limits = _prepare_curves(comparison)
    if not curves:
        return None
    figure, grid = make_panel_grid(len(limits), 3, 1.7)
    for axes, name in zip(grid, limits):
        for posterior, style in curves:
            plot_marginal(axes, posterior, name, limits[name], **style)
        axes.set_ylim(bottom=0)
        axes.set_ylabel("density" if axes.get_subplotspec().is_first_col() else "")
    add_legend_below(figure, grid[0])
    return figure


@use_style()
def corner_figure(comparison: Comparison, names: Sequence[str] = ()) -> Figure | None:
    """Marginals on the diagonal, and below it each pair's 50% and 90% regions.

    `names` selects the parameters. The default is the first ten.
    """
    curves, limits = _prepare_curves(comparison)
    if not curves:
        return None
    names = names or list(limits)[:_MAX_CORNER_PARAMETERS]
    for name in set(names) - set(limits):
        raise make_unknown_name_error("parameter", name, limits)
    figure = Figure(figsize=(PAGE_WIDTH, PAGE_WIDTH * min(1, len(names) / 4)), layout="constrained")
    grid = figure.subplots(len(names), len(names), sharex="col", squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        if column > row:
            axes.remove()
            continue
        pair = names[column], names[row]
        for posterior, style in curves:
            if row == column:
                plot_marginal(axes, posterior, pair[0], limits[pair[0]], **style)
            else:
                plot_joint(axes, posterior, pair, [limits[name] for name in pair], **style)
        axes.set(xlim=limits[pair[0]], ylim=(0, None) if row == column else limits[pair[1]])
        axes.label_outer()
    legend = get_legend_entries(grid[0, 0])
    figure.legend(legend.values(), legend, loc="upper right")
    return figure


@use_style()
def accuracy_figure(rows: Sequence[Mapping[str, Any]]) -> Figure | None:
    """For each task in the `rows` of a comparison or a study, C2ST against simulations and against seconds."""
    scored = select_scored_rows(rows)
    tasks = list(dict.fromkeys(row["task"] for row in scored))[:_MAX_TASKS]
    if not tasks:
        return None
    costs = ["budget", "seconds"] if len({row["budget"] for row in scored}) > 1 else ["seconds"]
    styles = assign_line_styles((row["method"] for row in rows if not row.get("reference")), marked=True)
    figure, grid = make_panel_grid(
        len(tasks) * len(costs), 2 if len(costs) == 2 else 3, 2.6 if len(tasks) == 1 else 1.9
    )
    for axes, (task, cost) in zip(grid, product(tasks, costs)):
        plot_accuracy(axes, [row for row in scored if row["task"] == task], cost, styles=styles)
        axes.set_title(task if len(tasks) > 1 else "")
    add_legend_below(figure, *grid)
    return figure


@use_style()
def predictive_figure(comparison: Comparison) -> Figure | None:
    """The data over the predictions of each posterior of `comparison`, for up to four channels."""
    shown = [
        (entry, entry.predictive, channel)
        for entry in _select_entries(comparison)
        for channel in _select_channels(comparison.layout)
        if entry.predictive
    ]
    if not shown:
        return None
    figure, grid = make_panel_grid(len(shown), max(2, len(_select_channels(comparison.layout))), 1.5)
    for axes, (entry, predictive, channel) in zip(grid, shown):
        colour = "#555555" if entry.is_reference else _get_style(comparison, entry)["color"]
        plot_predictive(axes, comparison.layout, comparison.observation, predictive, channel, colour)
        axes.set_title(_get_label(comparison, entry))
    add_legend_below(figure, grid[0])
    return figure


@use_style()
def prior_predictive_figure(layout: Layout, observation: Tensor, predictive: Predictive) -> Figure:
    """`observation` [*layout.shape] over the bands of a prior `predictive` check, for up to four channels."""
    figure, grid = make_panel_grid(len(_select_channels(layout)), 1, 2.6)
    for channel, axes in enumerate(grid):
        plot_predictive(axes, layout, observation, predictive, channel)
    figure.suptitle("The data over simulations from the prior")
    add_legend_below(figure, grid[0])
    return figure


@use_style()
def sbc_figure(comparison: Comparison) -> Figure | None:
    """A panel of rank ECDFs for each entry of `comparison` that has an SBC result."""
    shown = [(entry, entry.sbc) for entry in comparison.ranked if entry.sbc and len(entry.sbc.ranks)]
    if not shown:
        return None
    figure, grid = make_panel_grid(len(shown), 3, 1.8)
    for axes, (entry, sbc) in zip(grid, shown):
        plot_sbc(axes, sbc)
        p_value = "p < 0.001" if sbc.p_value < 0.001 else f"p = {sbc.p_value:.2g}"
        axes.set_title(f"{_get_label(comparison, entry)}\n{'pass' if sbc.passed else 'FAIL'} ({p_value})")
    add_legend_below(figure, grid[0])
    return figure


@use_style()
def coverage_figure(comparison: Comparison) -> Figure | None:
    """The coverage of central intervals, TARP's coverage, and contraction, from the SBC results of `comparison`."""
    shown = [(entry, entry.sbc) for entry in comparison.ranked if entry.sbc and len(entry.sbc.ranks)]
    if not shown:
        return None
    figure, (central, tarp, contraction) = make_panel_grid(3, 3, 2.2)
    for entry, sbc in shown:
        style = _get_style(comparison, entry)
        plot_coverage(central, sbc, **style)
        plot_coverage(tarp, sbc, tarp=True, **style)
        markers = _get_style(comparison, entry, marked=True) | {"linestyle": "", "markersize": 3}
        contraction.plot(list(sbc.contraction.values()), list(sbc.contraction), **markers)
    contraction.set_xlabel("posterior contraction")
    contraction.invert_yaxis()
    add_legend_below(figure, central)
    return figure


@use_style()
def lc2st_figure(comparison: Comparison) -> Figure | None:
    """A panel for each entry of `comparison` that has an L-C2ST result."""
    shown = [(entry, entry.lc2st) for entry in comparison.ranked if isinstance(entry.lc2st, LC2ST)]
    if not shown:
        return None
    figure, grid = make_panel_grid(len(shown), 3, 1.8)
    for axes, (entry, result) in zip(grid, shown):
        plot_lc2st(axes, result, _get_style(comparison, entry)["color"])
        axes.set_title(f"{_get_label(comparison, entry)} (p = {result.p_value:.2f})")
    return figure

"""Single plots, each drawn on the axes that it is given."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import ndimage

from sbicompare.core.layout import Layout
from sbicompare.core.posterior import Posterior
from sbicompare.diagnostics.c2st import MIN_EFFECTIVE_DRAWS
from sbicompare.diagnostics.lc2st import LC2ST
from sbicompare.diagnostics.predictive import Predictive
from sbicompare.diagnostics.sbc import FIT, SBC
from sbicompare.plots.style import PALETTE, assign_line_styles, set_log_scale
from sbicompare.results.entry import BASELINE

FEW_DRAWS_SUFFIX = " (few draws)"
_BINS = 200
_BAND_COLOUR = "#e4e4e4"


def plot_marginal(
    axes: Axes,
    posterior: Posterior,
    name: str,
    limits: tuple[float, float] | None = None,
    fill: bool = False,
    **style: Any,
) -> None:
    """A kernel density estimate of one parameter, reflected at the range of the draws so that it respects bounds.

    Args:
        axes: Where to draw.
        posterior: The weighted draws.
        name: The parameter.
        limits: The range to draw; by default the central 99.8%.
        fill: Whether to shade the area under the curve.
        style: Keywords for `Axes.plot`.
    """
    values, weights = (posterior.draws[:, posterior.names.index(name)].double().numpy(), posterior.weights.numpy())
    low, high = limits or np.quantile(values, [0.001, 0.999])
    low, high = max(low, values.min()), min(high, values.max())
    axes.set_xlabel(name, parse_math=False)
    axes.set_yticks([])
    if not low < high:
        axes.axvline(values.mean(), **style)
        return
    mass, edges = np.histogram(values, _BINS, (low, high), weights=weights)
    step, centres = edges[1] - edges[0], (edges[1:] + edges[:-1]) / 2
    # The narrowest quarter sets the bandwidth, so that separate modes are not smeared together.
    quantiles = np.quantile(values, np.linspace(0, 1, 17), weights=weights, method="inverted_cdf")
    bandwidth = 1.4 * (quantiles[4:] - quantiles[:-4]).min() * min(len(values), 1 / (weights**2).sum(), 5000) ** -0.2
    density = ndimage.gaussian_filter1d(mass / step, np.clip(bandwidth / step, 0.5, 30), mode="reflect")
    if fill:
        axes.fill_between(
            centres, density, alpha=0.18, linewidth=0, color=style.get("color"), label=style.pop("label", None)
        )
    axes.plot(centres, density, **style)


def format_time_label(time_description: str | None) -> str:
    """The label of a time axis, with `Task.time_description` if there is one."""
    return f"time ({time_description})" if time_description else "time"


def plot_bands(axes: Axes, positions: np.ndarray, bands: np.ndarray, color: str, label_prefix: str = "") -> None:
    """The central 95% and 50% intervals and the median, from the five quantiles `bands` [5, positions]."""
    for level, alpha, label in ((0, 0.2, "95%"), (1, 0.4, "50%")):
        low, high = bands[level], bands[4 - level]
        if len(positions) == 1:  # an area between single points has no width
            axes.vlines(positions, low, high, color=color, alpha=alpha, linewidth=12)
        axes.fill_between(positions, low, high, color=color, alpha=alpha, linewidth=0, label=label_prefix + label)
    axes.plot(positions, bands[2], color=color, linewidth=0.8, label=f"{label_prefix}median")


def plot_predictive(
    axes: Axes, layout: Layout, observation: Any, predictive: Predictive, channel: int = 0, color: str = PALETTE[0]
) -> None:
    """The data over the median and the central 50% and 95% of the predictions.

    Args:
        axes: Where to draw.
        layout: The task's layout.
        observation: The data, [*layout.shape].
        predictive: From `sbicompare.predictive`.
        channel: The index of the column of a series or a set.
        color: The colour of the predictions.
    """
    data, bands = np.asarray(observation), predictive.bands
    if layout.structure == "vector":
        data, bands = data.ravel(), bands.reshape(5, -1)
        positions = np.arange(1, len(data) + 1)
        for level, width, label in ((0, 1.0, "95%"), (1, 3.0, "50%")):
            axes.vlines(positions, bands[level], bands[4 - level], color=color, linewidth=width, alpha=0.6, label=label)
        axes.set(xlabel="entry", ylabel="value")
        axes.locator_params("x", integer=True)
    else:
        data, bands = data.reshape(len(data), -1)[:, channel], bands.reshape(5, len(data), -1)[:, :, channel]
        data = np.sort(data) if layout.structure == "set" else data
        positions = np.array(layout.times or range(1, len(data) + 1))
        plot_bands(axes, positions, bands, color)
        axes.set_xlabel(
            "trial, in order of size" if layout.structure == "set" else format_time_label(layout.time_description)
        )
        axes.set_ylabel(layout.columns[channel] if layout.columns else "value", parse_math=False)
    axes.plot(positions, data, "o", color="black", markersize=1.8, label="data")
    extent = np.nanmax(np.abs(data), initial=0.0)
    if 0 < 10 * extent < np.nanmax(np.abs(bands), initial=0.0):  # a linear axis would flatten the data against zero
        axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(extent) - 1))
        axes.yaxis.set_major_formatter("{x:,.10g}")


def plot_sbc(axes: Axes, sbc: SBC) -> None:
    """For each quantity of `sbc`, its rank ECDF minus the uniform CDF. A calibrated one stays in the band."""
    grid, curves, lower, upper = sbc.band()
    axes.fill_between(grid, lower - grid, upper - grid, color=_BAND_COLOUR, linewidth=0)
    parameters = len(sbc.contraction)
    for index, (name, curve) in enumerate(zip(sbc.names, curves)):
        colour = "black" if index >= len(sbc.names) - 2 else PALETTE[index % parameters % len(PALETTE)]
        by_data = index >= parameters and name != FIT
        axes.plot(
            grid,
            curve - grid,
            color=colour,
            linewidth=0.9,
            linestyle=":" if by_data else "-",
            label=None if by_data else name,
        )
    axes.set(xlabel="rank of the truth", ylabel="ECDF - uniform", xlim=(0, 1))


def plot_coverage(axes: Axes, sbc: SBC, tarp: bool = False, **style: Any) -> None:
    """The coverage of central intervals in `sbc`, averaged over parameters, or TARP's coverage if `tarp`.

    A curve below the diagonal is overconfident. `style` holds keywords for `Axes.plot`.
    """
    masses = np.linspace(0, 1, 21)
    credible_levels = sbc.tarp if tarp else 2 * np.abs(sbc.ranks[:, : len(sbc.contraction)] - 0.5).ravel()
    if not axes.lines:
        axes.plot([0, 1], [0, 1], color="black", linewidth=0.6)
    axes.plot(masses, (credible_levels[:, None] <= masses).mean(0), **style)
    axes.set(xlabel="credible level", ylabel="TARP coverage" if tarp else "coverage", xlim=(0, 1), ylim=(0, 1))


def plot_lc2st(axes: Axes, result: LC2ST, color: str = PALETTE[0]) -> None:
    """The ECDF of the classifier's probabilities in `result`, over the central 95% of the null classifiers' ECDFs."""
    probabilities = np.linspace(0, 1, 101)
    curves = (result.probabilities[:, :, None] <= probabilities).mean(1)
    axes.fill_between(probabilities, *np.quantile(curves[1:], [0.025, 0.975], axis=0), color=_BAND_COLOUR, linewidth=0)
    axes.plot(probabilities, curves[0], color=color)
    axes.set(xlabel="probability that a draw is the method's", ylabel="ECDF", xlim=(0, 1))


def plot_joint(
    axes: Axes, posterior: Posterior, names: tuple[str, str], limits: Any = None, fill: bool = False, **style: Any
) -> None:
    """The regions that hold 50% and 90% of two parameters' mass.

    Args:
        axes: Where to draw.
        posterior: The weighted draws.
        names: The parameters on the x and y axes.
        limits: A (low, high) for each; by default the central 99.8%.
        fill: Whether to shade the regions, in place of contour lines.
        style: `color`, `linestyle` and `alpha` are used.
    """
    values = posterior.draws[:, [posterior.names.index(name) for name in names]].double().numpy()
    limits = np.quantile(values, [0.001, 0.999], axis=0).T if limits is None else limits
    mass, *edges = np.histogram2d(values[:, 0], values[:, 1], 60, limits, weights=posterior.weights.numpy())
    density = ndimage.gaussian_filter(mass, 1.6, mode="reflect")
    ordered = np.sort(density, axis=None)[::-1]
    levels = np.unique(ordered[np.searchsorted(ordered.cumsum(), [0.9, 0.5]).clip(max=ordered.size - 1)])
    grid = *((edge[1:] + edge[:-1]) / 2 for edge in edges), density.T
    colour = style.get("color", PALETTE[0])
    if fill:
        axes.contourf(*grid, [*levels, np.inf], colors=[(colour, 0.13), (colour, 0.3)])
    else:
        dashes, alpha = style.get("linestyle", "-"), style.get("alpha")
        axes.contour(*grid, levels, colors=[colour], linestyles=dashes, linewidths=0.7, alpha=alpha)
    axes.set_xlabel(names[0], parse_math=False)
    axes.set_ylabel(names[1], parse_math=False)


def select_scored_rows(rows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The rows of results that have a C2ST and a budget, apart from the baseline's."""
    return [row for row in rows if row["c2st"] is not None and row["budget"] and row["method"] != BASELINE]


def plot_accuracy(
    axes: Axes,
    rows: Sequence[Mapping[str, Any]],
    against: str = "budget",
    *,
    styles: Mapping[str, dict[str, Any]] | None = None,
) -> None:
    """Each method's mean C2ST at each budget. Bars span the runs, and a hollow marker means few effective draws.

    Args:
        axes: Where to draw.
        rows: `rows` of a comparison or a study, for one task.
        against: The column on the x axis, "budget" or "seconds".
        styles: Keywords for `Axes.plot` by method; by default those of `assign_line_styles`.
    """
    styles = styles or assign_line_styles((row["method"] for row in rows if row["budget"]), marked=True)
    runs: dict[str, dict[int, list[tuple[float, float, bool]]]] = {}
    for row in select_scored_rows(rows):
        point = row[against], row["c2st"], bool(row.get("few_draws"))
        runs.setdefault(row["method"], {}).setdefault(row["budget"], []).append(point)
    any_hollow = False
    for method, by_budget in runs.items():
        points, style = [np.array(by_budget[budget]) for budget in sorted(by_budget)], styles[method]
        costs, means, few_draws_fraction = np.array([each.mean(0) for each in points]).T
        spans = np.array([(each[:, 1].min(), each[:, 1].max()) for each in points]).T
        hollow = few_draws_fraction > 0
        any_hollow |= bool(hollow.any())
        label, face = (method + FEW_DRAWS_SUFFIX, "white") if hollow.all() else (method, style["color"])
        axes.vlines(costs, *spans, color=style["color"], linewidth=0.6)
        axes.plot(costs, means, label=label, markersize=4.5, markerfacecolor=face, **style)
        axes.plot(costs[hollow], means[hollow], style["marker"], color=style["color"], markersize=4.5, mfc="white")
    if any_hollow:
        label = f"hollow: under {MIN_EFFECTIVE_DRAWS:,} draws, C2ST too low"
        axes.plot([], [], "o", markersize=4.5, color="#555555", markerfacecolor="white", label=label)
    label = "simulations" if against == "budget" else "seconds on one core"
    axes.set(xlabel=label, ylabel="C2ST (0.5 is perfect)", ylim=(0.48, 1.01))
    set_log_scale(axes, "x")

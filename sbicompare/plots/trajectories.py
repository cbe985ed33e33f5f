"""Fan charts of latent trajectories and forecasts."""

import math
from collections import Counter
from datetime import date
from itertools import batched

import numpy as np
from matplotlib import dates as calendar
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sbicompare.core.errors import make_unknown_name_error
from sbicompare.plots.panels import format_time_label, plot_bands
from sbicompare.plots.style import PAGE_WIDTH, PALETTE, add_legend_below, use_style
from sbicompare.results.trajectories import TrajectoryBands

_MAX_LATENT_PANELS = 12
_MAX_SERIES_PANELS = 4
_MAX_NARROW_TIMES = 150
_DATE_FORMATS = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%S"]
_FIRST_DATE_FORMATS = ["", "%b %Y", "%d %b", "%d %b", "%H:%M", "%H:%M"]
"""For the first tick of a year, a month and so on."""


def plot_trajectory(axes: Axes, bands: TrajectoryBands, name: str) -> None:
    """One quantity's median and its central 50% and 95% intervals, with the forecast in a second colour.

    Args:
        axes: Where to draw.
        bands: From `Trajectories.get_bands`.
        name: The quantity. A series is drawn with its data.
    """
    if name not in bands.names:
        raise make_unknown_name_error("quantity", name, bands.names)
    index, last = bands.names.index(name), len(bands.observation) - 1
    quantiles, times = bands.quantiles[:, :, index], bands.times
    plot_bands(axes, times[: last + 1], quantiles[:, : last + 1], PALETTE[0])
    if last + 1 < len(times):
        plot_bands(axes, times[last:], quantiles[:, last:], PALETTE[1], "forecast ")
    if bands.kinds[index] == "series":
        axes.plot(times[: last + 1], bands.observation[:, index], "o", color="black", markersize=1.8, label="data")
    axes.set_xlabel(format_time_label(bands.time_description))
    axes.set_title(f"{name} ({bands.kinds[index]})", parse_math=False)
    axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-4, 9))


def _select_names(bands: TrajectoryBands) -> tuple[list[str], list[str]]:
    """The first series, and latent quantities that change over time. Each one's first groups are preferred."""
    series = [name for name, kind in zip(bands.names, bands.kinds) if kind == "series"][:_MAX_SERIES_PANELS]
    component_counts, ranks = Counter[str](), dict[str, tuple[int, bool]]()
    is_varying = (bands.quantiles != bands.quantiles[:, :1]).any((0, 1)) | (len(bands.times) == 1)
    for name, kind, varies in zip(bands.names, bands.kinds, is_varying):
        if varies and kind != "series":
            stem = name.partition("[")[0]
            ranks[name] = component_counts[stem], kind == "transition"
            component_counts[stem] += 1
    selected = sorted(ranks, key=ranks.__getitem__)[:_MAX_LATENT_PANELS]
    return series, [name for name in ranks if name in selected]


def _add_date_axis(axes: Axes, bands: TrajectoryBands) -> None:
    first, last = calendar.date2num([date.fromisoformat(bands.dates[index]) for index in (0, -1)])
    if first == last:
        return
    origin, days_per_unit = bands.times[0], (last - first) / np.ptp(bands.times)
    transforms = (
        lambda time: first + (time - origin) * days_per_unit,
        lambda day: origin + (day - first) / days_per_unit,
    )
    axis, locator = axes.secondary_xaxis("top", transforms).xaxis, calendar.AutoDateLocator(minticks=3, maxticks=7)
    axis.set_major_locator(locator)
    axis.set_major_formatter(
        calendar.ConciseDateFormatter(locator, None, _DATE_FORMATS, _FIRST_DATE_FORMATS, show_offset=False)
    )


@use_style()
def trajectories_figure(bands: TrajectoryBands) -> Figure:
    """Fan charts of up to four series, above those of up to twelve latent quantities."""
    (series, latent), is_long = _select_names(bands), len(bands.times) > _MAX_NARROW_TIMES
    rows = [*batched(series, 1 if is_long else 2, strict=False)]
    heights = [2.4 if len(series) == 1 else 1.8] * len(rows)
    column_count = 1 if is_long else math.ceil(math.sqrt(min(len(latent), 9) or 1))
    rows += batched(latent, column_count, strict=False)
    heights += [1.0 if is_long else 1.4] * (len(rows) - len(heights))
    figure = Figure(figsize=(PAGE_WIDTH, 0.6 + sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(rows), 6, height_ratios=heights)  # 6 divides into 1, 2 or 3 panels
    panels = []
    for row, names in enumerate(rows):
        width = 6 // (len(rows[0]) if names[0] in series else column_count)
        for column, name in enumerate(names):
            panels.append(axes := figure.add_subplot(grid[row, column * width : (column + 1) * width]))
            plot_trajectory(axes, bands, name)
            if column or 0 < row < len(rows) - 1:
                axes.set_xlabel("")
            if bands.dates and row == 0:
                _add_date_axis(axes, bands)
    add_legend_below(figure, *panels)
    return figure

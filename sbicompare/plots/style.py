"""One style, and one colour for each method. The hues are Okabe and Ito's and Tol's, for colour-blind readers."""

import itertools
import math
import re
import zlib
from collections.abc import Iterable
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

PAGE_WIDTH = 7.2
"""Inches: two journal columns."""
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933", "#332288", "#44AA99")
_COLOURS = dict(
    zip(("npe", "nle", "nre", "smc-abc", "rejection-abc", "fmpe", "mcmc-abc", "npse", "bayesflow"), PALETTE)
)
_COLOURS |= {"prior": "#999999", "pmmh": "#000000", "tempered-smc": "#000000", "published": "#000000"}
_MARKERS = {"-": "o", "--": "^", ":": "X", "-.": "s"}
"""By line style. Each can be drawn hollow."""
_AUTOMATIC_LABEL = re.compile(r"_(child|container)\d+|_nolegend_|")
_LEGEND_CHARACTERS = 135
"""The width of a page in the legend's font."""
_SETTINGS: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.2,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "text.parse_math": False,  # users' names stay text
}


def use_style() -> Any:
    """A context manager, or a decorator, that applies the package's matplotlib settings."""
    return matplotlib.rc_context(_SETTINGS)


def _make_line_style(colour: str, dashes: str, marked: bool) -> dict[str, Any]:
    style = {"color": colour, "linestyle": dashes}
    if marked:
        style["marker"] = _MARKERS[dashes]
    return style


def _get_family(method: str) -> str:
    return method[1:] if method in ("snpe", "snle", "snre") else method.removesuffix("-stock")


def get_line_style(method: str, marked: bool = False) -> dict[str, Any]:
    """Keywords for `Axes.plot`, with a marker if `marked`. Use `assign_line_styles` for several unknown methods.

    Sequential and stock methods share their family's colour, and differ by their dashes and markers.
    """
    family = _get_family(method)
    if family not in _COLOURS:
        return _make_line_style(PALETTE[zlib.crc32(method.encode()) % len(PALETTE)], "-.", marked)
    if family == method:
        return _make_line_style(_COLOURS[family], "-", marked)
    return _make_line_style(_COLOURS[family], ":" if method.endswith("-stock") else "--", marked)


def assign_line_styles(methods: Iterable[str], marked: bool = False) -> dict[str, dict[str, Any]]:
    """Keywords for `Axes.plot` by method, with a marker if `marked`. Up to 40 methods all differ.

    Built-in methods keep their usual style. Each other method takes the least used colour.
    """
    assigned: dict[str, tuple[str, str]] = {}
    candidates = list(itertools.product(PALETTE, ("-.", "--", ":", "-")))
    for method in sorted(set(methods), key=lambda name: (_get_family(name) not in _COLOURS, name)):
        usual, used = get_line_style(method), list(assigned.values())
        assigned[method] = usual["color"], usual["linestyle"]
        if _get_family(method) not in _COLOURS or assigned[method] in used:
            colours = [colour for colour, _ in used]
            usage = {each: (used.count(each), colours.count(each[0])) for each in candidates}
            assigned[method] = min(usage, key=usage.__getitem__)
    return {method: _make_line_style(*style, marked) for method, style in assigned.items()}


def set_log_scale(axes: Any, which: str) -> None:
    """A log scale on "x" or "y", with plain numbers: text is never read as mathematics here."""
    axes.set(**{f"{which}scale": "log"})
    axis, (low, high) = getattr(axes, f"{which}axis"), sorted(getattr(axes, f"get_{which}lim")())
    axis.set_major_locator(LogLocator(subs=(1,) if high > 60 * low else (1, 3) if high > 6 * low else (1, 2, 3, 5, 7)))
    axis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    axis.set_minor_formatter(NullFormatter())


def get_legend_entries(*axes: Any) -> dict[str, Any]:
    """The labelled artists of `axes`, by label. Unlike matplotlib, it keeps labels that start with an underscore."""
    artists = [artist for each in axes for artist in (*each.collections, *each.lines, *each.patches, *each.containers)]
    labelled = {artist.get_label() or "": artist for artist in artists}
    return {label: artist for label, artist in labelled.items() if not _AUTOMATIC_LABEL.fullmatch(label)}


def add_legend_below(figure: Figure, *axes: Any) -> None:
    """One legend for the figure, of everything labelled on `axes`."""
    entries = get_legend_entries(*axes)
    if not entries:
        return
    max_columns = min(7, max(1, _LEGEND_CHARACTERS // (max(map(len, entries)) + 8)))
    row_count = math.ceil(len(entries) / max_columns)
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=math.ceil(len(entries) / row_count))


def make_panel_grid(count: int, columns: int, height: float, **shared: Any) -> tuple[Figure, list[Any]]:
    """A page-wide grid of `count` axes, each row `height` inches tall."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(PAGE_WIDTH, 0.4 + rows * height), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]

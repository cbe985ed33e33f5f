"""A study as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

import jinja2
from matplotlib.figure import Figure

from sbicompare.core.formatting import format_with_precision
from sbicompare.core.posterior import Posterior
from sbicompare.plots import figures
from sbicompare.plots.style import use_style
from sbicompare.plots.trajectories import trajectories_figure
from sbicompare.reporting.advice import format_advice
from sbicompare.reporting.tables import describe_basis, list_notes, make_overview_table, make_ranking_table
from sbicompare.results.scorecard import Comparison, Results
from sbicompare.results.trajectories import TrajectoryBands

_MAX_ENTRIES = 12
_MAX_FULLY_SHOWN_TASKS = 3
_SECTIONS = (
    (figures.marginals_figure, "Posteriors", "Each parameter's marginal posterior under every method."),
    (
        figures.predictive_figure,
        "Posterior predictive",
        "The data over simulations from each posterior. About one point in twenty should lie outside the pale band.",
    ),
    (
        figures.sbc_figure,
        "Simulation-based calibration",
        "A calibrated method stays inside the grey band, which holds for all curves at once at the 5% level. Solid "
        "curves rank the parameters. Dotted and black ones rank distances from a regression on the data, which catches "
        "a method that ignores the data.",
    ),
    (
        figures.coverage_figure,
        "Coverage and contraction",
        "Curves below the diagonal are overconfident. Contraction is the fraction of the prior's variance that the "
        "data remove, on a typical simulated dataset.",
    ),
    (figures.lc2st_figure, "L-C2ST", "At the observed data, a right posterior's curve stays inside the grey band."),
)


def _format_estimates(posterior: Posterior) -> dict[str, str]:
    """Each parameter's and derived quantity's median and 95% interval, with the digits that its width needs."""
    cells = {}
    for name, median, low, high in posterior.get_summary()[["50%", "2.5%", "97.5%"]].itertuples():
        cells[name] = "{} ({} to {})".format(*(format_with_precision(each, high - low) for each in (median, low, high)))
    return cells


def _encode_image(figure: Figure) -> str:
    figure.savefig(image := io.BytesIO(), format="png", dpi=170)
    return base64.b64encode(image.getvalue()).decode()


def _prepare_trajectories(comparison: Comparison) -> dict[str, Any] | None:
    if (entry := comparison.best_entry) is None or entry.trajectories is None:
        return None
    bands = entry.trajectories
    label = (
        f"the {entry.method} reference" if entry.is_reference else f"{comparison.get_label(entry)}, which ranks first"
    )
    if not isinstance(bands, TrajectoryBands):
        return {"label": label, "image": None, "notes": [f"They could not be computed. {bands}"]}
    return {"label": label, "image": _encode_image(trajectories_figure(bands)), "notes": bands.warnings}


def _prepare_details(comparison: Comparison, sections: Sequence[Any]) -> dict[str, Any]:
    subset = _select_largest_budget(comparison)
    estimates = [
        (comparison.get_label(entry), _format_estimates(entry.posterior), entry)
        for entry in (subset.reference, *subset.ranked)
        if entry.posterior
    ]
    drawn = [(title, caption, draw(subset)) for draw, title, caption in sections]
    return {
        "comparison": comparison,
        "basis": describe_basis(comparison),
        "table": make_ranking_table(comparison),
        "notes": list_notes(comparison),
        "dataset_count": next((entry.sbc.datasets for entry in comparison.entries if entry.sbc), None),
        "shown_count": len(subset.entries),
        "estimates": estimates,
        "trajectories": _prepare_trajectories(comparison),
        "sections": [(title, caption, _encode_image(figure)) for title, caption, figure in drawn if figure],
    }


def _select_largest_budget(comparison: Comparison) -> Comparison:
    """At most `_MAX_ENTRIES` entries, so that a figure with a panel for each is legible."""
    if len(comparison.entries) <= _MAX_ENTRIES:
        return comparison
    largest = max(entry.budget or 0 for entry in comparison.entries)
    return replace(
        comparison, entries=[each for each in comparison.ranked if each.budget in (largest, None)][:_MAX_ENTRIES]
    )


@use_style()
def render_report(results: Results) -> str:
    """The HTML of the report on `results`.

    Every run is in the advice and the overview. Each task's first observation and seed are shown in detail.
    """
    detailed = results.detailed_comparisons
    sections = _SECTIONS if len(detailed) <= _MAX_FULLY_SHOWN_TASKS else _SECTIONS[:1]
    cost = figures.accuracy_figure(results.rows)
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True).render(
        title=results.name or ", ".join(each.task for each in detailed[:3]),
        advice=format_advice(results.verdict),
        overview=make_overview_table(results.verdict) if len(results.comparisons) > 1 else None,
        observation_name=detailed[0].observation_name if len(results.comparisons) == 1 else None,
        cost=cost and _encode_image(cost),
        details=[_prepare_details(each, sections) for each in detailed],
        problems=dict.fromkeys(f"{each.task} ({each.observation_name})" for each in results.comparisons),
        seeds=dict.fromkeys(each.seed for each in results.comparisons),
        methods={entry.method: entry.options for entry in detailed[0].entries},
        versions=detailed[0].versions,
    )

"""Results as plain text."""

from sbicompare.core.formatting import format_with_precision
from sbicompare.reporting.advice import format_advice
from sbicompare.reporting.tables import Table, describe_basis, list_notes, make_overview_table, make_ranking_table
from sbicompare.results.scorecard import Comparison, Results
from sbicompare.results.trajectories import Trajectories

_LEFT_ALIGNED_COLUMNS = ("task", "method", "series")
_MAX_FORECAST_ROWS = 30


def format_table(table: Table) -> str:
    """The table in aligned columns, followed by its footnote."""
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows)]
    lines = [
        "  ".join(
            cell.ljust(width) if name in _LEFT_ALIGNED_COLUMNS else cell.rjust(width)
            for name, cell, width in zip(table.header, row, widths)
        )
        for row in (table.header, *table.rows)
    ]
    return "\n".join([*lines, table.footnote]).rstrip("\n")


def format_comparison(comparison: Comparison) -> str:
    """The task and its observation, the ranking, the advice, and each entry's notes."""
    table = make_ranking_table(comparison)
    sections = [
        f"Task: {comparison.task}. Observation: {comparison.observation_name}.\n{describe_basis(comparison)}",
        format_table(table) if len(table.header) > 1 else "",
        "\n".join(format_advice(comparison.verdict)),
        "\n".join(f"{label}: {note}" for label, note in list_notes(comparison)),
    ]
    return "\n\n".join(filter(None, sections))


def format_results(results: Results) -> str:
    """The overview of a study and its advice. A study of one comparison is shown as that comparison."""
    if len(results.comparisons) == 1:
        return format_comparison(results.comparisons[0])
    return "\n".join([format_table(make_overview_table(results.verdict)), "", *format_advice(results.verdict)])


def format_forecast(trajectories: Trajectories) -> str:
    """The median and the 95% interval of each series, from the last row of the data on. A long table is cut short."""
    rows, last = [], len(trajectories.observation) - 1
    for name in (name for name, kind in trajectories.kinds.items() if kind == "series"):
        for index, values in enumerate(trajectories.quantile(name, [0.5, 0.025, 0.975]).T[last:].tolist(), last):
            time = str(trajectories.dates[index]) if trajectories.dates else f"{trajectories.times[index]:.10g}"
            width = values[2] - values[1]
            cells = [f"{value:.0f}" if value.is_integer() else format_with_precision(value, width) for value in values]
            rows.append([name, time, str(index - last), *cells])
    header = ["series", "date" if trajectories.dates else "time", "horizon", "median", "2.5%", "97.5%"]
    footnote = f"... and {len(rows) - _MAX_FORECAST_ROWS:,} more rows" if len(rows) > _MAX_FORECAST_ROWS else ""
    return format_table(Table(header, rows[:_MAX_FORECAST_ROWS], footnote))

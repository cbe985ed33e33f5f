"""The files of `sbicompare forecast`: a table of quantiles, and a fan chart beside it."""

from pathlib import Path

from sbicompare.core.errors import InputError
from sbicompare.core.posterior import Posterior
from sbicompare.core.storage import write_atomically
from sbicompare.results.trajectories import TABLE_COLUMNS, Trajectories
from sbicompare.study.results import read_results
from sbicompare.study.run_directory import open_run, prepare_directory, write_csv
from sbicompare.tasks.identity import identify_task, probe_simulator
from sbicompare.tasks.task import Task
lazy from sbicompare.plots.trajectories import trajectories_figure

_HEADERS = (",".join(TABLE_COLUMNS), ",".join(name for name in TABLE_COLUMNS if name != "date"))


def prepare_forecast_paths(out: Path, input_paths: list[Path], overwrite: bool) -> tuple[Path, Path]:
    """The paths of the table and the chart. Without `overwrite`, only an earlier forecast's files are replaced.

    Arguments:
        out: The table's path if it ends in .csv, and otherwise a directory.
        input_paths: Files that are never replaced.
    """
    table_path = out if out.suffix.lower() == ".csv" else out / "forecast.csv"
    chart_path = table_path.with_suffix(".png")
    for path in filter(Path.exists, (table_path, chart_path)):
        if path.is_dir() or any(each.exists() and path.samefile(each) for each in input_paths):
            raise InputError(f"{path} is a directory or an input, so it cannot be replaced. Change --out.")
        if not overwrite and path.stat().st_size and not _is_forecast_table(table_path):
            raise InputError(f"{path} exists, and is not from a forecast. Change --out, or pass --overwrite.")
    prepare_directory(table_path.parent)
    return table_path, chart_path


def _is_forecast_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline(1000).strip() in _HEADERS


def load_best_posterior(directory: Path, task: Task) -> tuple[Posterior, str]:
    """The best posterior that a run directory has for the task's model and data, and its label."""
    manifest, store = open_run(directory)
    # Format 1 does not record the model.
    stored_models = {each["model"] for each in manifest["problems"] if each["task"] == task.name and "model" in each}
    if stored_models and identify_task(task, probe_simulator(task)).model not in stored_models:
        raise InputError(
            f"The prior or the model of task {task.name!r} has changed since {directory} was run. Run it again or, to "
            "use its parameters anyway, pass a file from its draws/."
        )
    for comparison in read_results(manifest, store).comparisons:
        entry, data = comparison.best_entry, comparison.observation
        has_same_data = data.shape == task.observation.shape and data.allclose(task.observation, 0, 0, equal_nan=True)
        if comparison.task == task.name and has_same_data and entry and entry.posterior:
            return entry.posterior, comparison.get_label(entry)
    raise InputError(f"{directory} has no posterior of task {task.name!r} for these data.")


def write_forecast(trajectories: Trajectories, table_path: Path, chart_path: Path) -> None:
    """Write `trajectories.get_summary()` as CSV, and the fan chart as PNG."""
    table = trajectories.get_summary()
    write_csv(table_path, table.columns, table.itertuples(index=False))
    with write_atomically(chart_path) as temporary_path:
        trajectories_figure(trajectories.get_bands()).savefig(temporary_path, dpi=170)

"""The command line. Results go to standard output, progress and errors to standard error."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sbicompare.core.errors import InferenceError, InferenceWarning, InputError, validate_integer
from sbicompare.methods.registry import COMPARED_BY_DEFAULT, METHODS
from sbicompare.tasks.registry import TASKS

# These load torch, which `--help` and `list` do not need.
lazy from sbicompare.data.draws import MIN_DRAWS, is_draws_file
lazy from sbicompare.inference.draws import read_posterior
lazy from sbicompare.inference.infer import infer
lazy from sbicompare.inference.reference import reference
lazy from sbicompare.inference.scoring import score
lazy from sbicompare.inference.trajectories import TrajectoryRequest
lazy from sbicompare.reporting.advice import format_advice
lazy from sbicompare.reporting.text import format_forecast
lazy from sbicompare.study.check import check
lazy from sbicompare.study.forecast import load_best_posterior, prepare_forecast_paths, write_forecast
lazy from sbicompare.study.run_directory import make_file_name, prepare_directory, write_draws
lazy from sbicompare.study.running import compare, dry_run, report, run
lazy from sbicompare.tasks.loading import get_task, load_object
lazy from sbicompare.tasks.task import Task

_WORKERS_HELP = "processes (default: one per core; 0 runs in this process)"


def _load_task(arguments: argparse.Namespace) -> Task:
    task = get_task(arguments.task, arguments.observation, arguments.peer_data)
    task = task.with_data_options(_get_data_options(arguments), reread=arguments.data is None)
    return task.observe(arguments.data) if arguments.data else task


def _get_data_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Task.observe` that the command line sets."""
    options = {name: getattr(arguments, name) for name in ("time_column", "cumulative", "totals", "encoding", "round")}
    if arguments.where is not None:
        conditions = _group_assignments("--where", arguments.where, "country=Liberia or week=1..42")
        options["where"] = {name: values[0] if len(values) == 1 else values for name, values in conditions.items()}
    if arguments.column is not None:
        headings = _group_assignments("--column", arguments.column, "cases=Cases_Liberia")
        for name, values in headings.items():
            if len(values) > 1:
                raise InputError(f"--column gives {len(values)} headings for {name!r}.")
        options["columns"] = {name: heading for name, (heading,) in headings.items()}
    return {name: value for name, value in options.items() if value is not None}


def _group_assignments(flag: str, assignments: list[str], example: str) -> dict[str, list[str]]:
    """The values of each name in a repeated NAME=VALUE flag. An empty argument assigns nothing."""
    groups: dict[str, list[str]] = {}
    for assignment in filter(None, assignments):
        name, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"{flag} takes NAME=VALUE, such as {example}, not {assignment!r}.")
        groups.setdefault(name.strip(), []).append(value.strip())
    return groups


def _load_method(name: str) -> Any:
    return load_object(name, "method") if ".py" in name else name.strip()


def _list_builtins(_: argparse.Namespace) -> int:
    for title, entries in (("Tasks", TASKS), ("Methods", METHODS)):
        print(f"{title}:", *(f"  {name:25}{summary}" for name, (_, summary) in entries.items()), sep="\n")
    return 0


def _compare_methods(arguments: argparse.Namespace) -> int:
    task = _load_task(arguments)
    out = arguments.out or Path("runs") / make_file_name(task.name)
    methods = [_load_method(name) for name in arguments.methods.split(",") if name.strip()]
    options = {name: getattr(arguments, name) for name in ("datasets", "lc2st", "time_limit", "workers")}
    return _print_results(compare(task, methods, arguments.budget, out, arguments.seed, **options), out)


def _run_study(arguments: argparse.Namespace) -> int:
    out = arguments.out or Path("runs") / arguments.study.stem
    if arguments.dry_run:
        print(dry_run(arguments.study, out, workers=arguments.workers))
        return 0
    return _print_results(run(arguments.study, out, workers=arguments.workers, scheduler=arguments.scheduler), out)


def _write_report(arguments: argparse.Namespace) -> int:
    _print_results(report(arguments.directory), arguments.directory)
    return 0


def _print_results(results: Any, directory: Path) -> int:
    print(f"{results}\n\nReport: {directory / 'report.html'}")
    return int(results.failed)


def _infer_posterior(arguments: argparse.Namespace) -> int:
    task, out = _load_task(arguments), arguments.out
    draws = validate_integer("--draws", arguments.draws, MIN_DRAWS, 10**6)
    _check_output_file(out, task, arguments.overwrite)
    prepare_directory(out.parent)
    with warnings.catch_warnings(action="ignore", category=InferenceWarning):  # printed with the posterior
        posterior = infer(task, _load_method(arguments.method), arguments.budget, arguments.seed, ess=draws)
    write_draws(out, posterior, draws, arguments.seed)
    print(posterior)
    return 0


def _check_output_file(path: Path, task: Task, overwrite: bool) -> None:
    """Only draws of this task's parameters are replaced without --overwrite, and the data never are."""
    if path.is_dir() or path.suffix.lower() != ".csv":
        raise InputError(f"--out must name a .csv file, not {path}.")
    if not path.exists():
        return
    if task.observation_path and path.samefile(task.observation_path):
        raise InputError(f"--out would overwrite the data, {path}.")
    if not overwrite and path.stat().st_size and not is_draws_file(path, task.prior.names):
        raise InputError(f"{path} exists, and is not a file of this task's draws. Change --out, or pass --overwrite.")


def _forecast_task(arguments: argparse.Namespace) -> int:
    task, source = _load_task(arguments), arguments.posterior
    if arguments.method and source:
        raise InputError("Give --method or --posterior, not both.")
    if arguments.budget is not None and not arguments.method:
        raise InputError("--budget applies only to --method.")
    sample_count = validate_integer("--draws", arguments.draws)
    request = TrajectoryRequest(task, arguments.horizon, sample_count, arguments.particles)
    out, input_paths = arguments.out or Path("runs") / make_file_name(task.name), [task.observation_path, source]
    table_path, chart_path = prepare_forecast_paths(out, list(filter(None, input_paths)), arguments.overwrite)
    with warnings.catch_warnings(action="ignore", category=InferenceWarning):  # printed with the posterior
        if arguments.method:
            label = arguments.method
            posterior = infer(task, _load_method(label), arguments.budget, arguments.seed)
        elif source is None:
            posterior, label = reference(task), "the reference"
        elif source.is_dir():
            posterior, label = load_best_posterior(source, task)
        else:
            posterior, label = read_posterior(source, task)[0], source
    print(f"Parameters from {label}.\n{task.attach_derived(posterior)}\n", flush=True)
    trajectories = request.sample(posterior, arguments.seed)
    write_forecast(trajectories, table_path, chart_path)
    print(f"{trajectories}\n\n{format_forecast(trajectories)}\n\nQuantiles: {table_path}\nChart: {chart_path}")
    return 0


def _check_task(arguments: argparse.Namespace) -> int:
    task = _load_task(arguments)
    print(check(task, arguments.out or Path("runs") / make_file_name(task.name) / "prior_predictive.png"))
    return 0


def _score_draws(arguments: argparse.Namespace) -> int:
    result = score(_load_task(arguments), arguments.draws, arguments.seed)
    (entry,), truth = result.entries, result.reference
    if entry.c2st and truth.c2st:
        low, high = entry.c2st.interval
        print(f"C2ST {entry.c2st.accuracy:.3f} (95% interval {low:.3f} to {high:.3f}, p = {entry.c2st.p_value:.2g})")
        print(f"The {truth.method} reference scores {truth.c2st.accuracy:.3f} against itself; 0.5 is perfect.")
        print("Effective draws: {1:,.0f}, against the reference's {0:,.0f}".format(*entry.c2st.ess))
    if entry.errors:
        print(f"Largest error in a mean: {entry.errors.mean_error:.2f} sd; in an sd: {entry.errors.sd_error:.0%}")
        print(f"Sliced Wasserstein distance: {entry.errors.sliced_wasserstein:.3f} sd")
    if truth.posterior is None:
        print(f"{truth.reason} Only the predictions of the draws were checked.")
    print(*format_advice(result.verdict), sep="\n")
    print("\n".join(entry.notes or ["The predictions of the draws agree with the data."]))
    return 0


def _add_task_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", help="a built-in task, MODEL.toml or FILE.py:NAME")
    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path, help="the observation: a CSV, TSV or xlsx file")
    add("--time-column", metavar="NAME", help='the column of times or dates; "" if the rows are consecutive')
    add(
        "--where",
        action="append",
        metavar="NAME=VALUE",
        help="keep the rows with this value, or in a range such as week=1..42; repeat for several values or columns",
    )
    add("--column", action="append", metavar="NAME=HEADING", help="the file's heading for one of the task's columns")
    add("--cumulative", action=argparse.BooleanOptionalAction, help="the values are running totals")
    add("--totals", action=argparse.BooleanOptionalAction, help="each count is the total since the previous row")
    add("--round", action=argparse.BooleanOptionalAction, help="round fractional counts")
    add("--encoding", help="the file's encoding, unless it is UTF-8, UTF-16 or cp1252")
    add("--observation", type=int, default=1, help="which of an sbibm task's ten simulated observations")
    add("--peer-data", type=Path, help="published observations and references, in sbibm's layout")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sbicompare", description="Compare simulation-based inference methods.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> Callable[..., object]:
        """Adds a subcommand, and returns its `add_argument`."""
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        if name in ("compare", "infer", "forecast", "check", "score"):
            _add_task_arguments(subparser)
        if name in ("compare", "infer", "forecast", "score"):
            subparser.add_argument("--seed", type=int, default=0)
        return subparser.add_argument

    add = add_command("compare", _compare_methods, "run several methods, rank them and write a report")
    add("--methods", default=",".join(COMPARED_BY_DEFAULT), help="names or FILE.py:NAME (default: %(default)s)")
    add(
        "--budget", type=float, action="append", help="simulations for each method; repeat for several (default: 10000)"
    )
    add("--datasets", type=int, default=100, help="for SBC; 0 leaves it out (default: %(default)s)")
    add("--lc2st", action="store_true", help="also test amortised methods at the observed data")
    add("--time-limit", type=float, help="seconds for each fit or posterior")
    add("--workers", type=int, help=_WORKERS_HELP)
    add("--out", type=Path, help="the run directory (default: runs/TASK)")
    add = add_command("run", _run_study, "run a study, or finish one")
    add("study", type=Path, help="a TOML file")
    add("--out", type=Path, help="the run directory (default: runs/STUDY)")
    add("--workers", type=int, help=_WORKERS_HELP)
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler, in place of local processes")
    add("--dry-run", action="store_true", help="print the work that is left and its likely cost")
    add = add_command("report", _write_report, "write a run directory's report again, finished or not")
    add("directory", type=Path)
    add = add_command("infer", _infer_posterior, "run one method and write its draws")
    add("method", help="a method's name or FILE.py:NAME")
    add("--budget", type=float, help="simulations (default: 10000)")
    add("--draws", type=int, default=4000, help="rows to write (default: %(default)s)")
    add("--out", type=Path, required=True, help="the CSV file of draws")
    add("--overwrite", action="store_true", help="replace --out even if it is not a file of this task's draws")
    add = add_command("forecast", _forecast_task, "continue the latent trajectories past the data, with quantiles")
    add("--horizon", type=int, required=True, help="rows after the data, at their last spacing; 0 for none")
    add("--method", help="a method's name or FILE.py:NAME (default: the reference posterior)")
    add("--budget", type=float, help="simulations for --method (default: 10000)")
    add("--posterior", type=Path, help="in place of a method: a file of draws, an npz file or a run directory")
    add("--draws", type=int, default=1000, help="trajectories (default: %(default)s)")
    add("--particles", type=int, help="in each trajectory's filter (default: measured)")
    add("--out", type=Path, help="a directory, or the CSV file, beside which the chart goes (default: runs/TASK)")
    add("--overwrite", action="store_true", help="replace files that are not from a forecast")
    add = add_command("check", _check_task, "show what was read, test the simulator and plot the prior predictive")
    add("--out", type=Path, help="the plot (default: runs/TASK/prior_predictive.png)")
    add = add_command("score", _score_draws, "score draws from any other tool")
    add("draws", type=Path, help="a file with a column for each parameter, and optionally weight")
    add_command("list", _list_builtins, "list the built-in tasks and methods")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return its exit status: 1 after a failure, 2 on bad input, 130 on Ctrl-C."""
    arguments = _build_parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (InputError, InferenceError, OSError) as error:
        print(f"sbicompare: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(
            "sbicompare: interrupted. To resume a comparison or a study, run the same command again.", file=sys.stderr
        )
        return 130

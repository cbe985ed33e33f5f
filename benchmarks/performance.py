"""The time and the peak memory of each method, diagnostic, plot and command. Run it on an idle machine.

Every case has a process of its own. Methods, diagnostics and plots get one thread, and are timed after their imports.
"""

import io
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import untuned
from harness import Harness, Row
from metering import measure_call, measure_command, time_call
from untuned import TASK_FACTORIES

import sbicompare as sc
from sbicompare.methods.registry import METHODS
from sbicompare.plots.figures import corner_figure
from sbicompare.reporting.page import render_report
from sbicompare.tasks.simulations import simulate_prior

SIMULATION_BASED_METHODS = [name for name, (location, _) in METHODS.items() if location.startswith(("abc.", "neural."))]
METHOD_CASES = [
    ("one_parameter", 1000, SIMULATION_BASED_METHODS),
    ("thirty_parameters", 10_000, ["tempered-smc", "smc-abc", "npe", "npe-stock"]),
    ("six_hundred_days", 10_000, ["simulator", "smc-abc", "npe"]),
    ("million_people", 10_000, ["simulator", "smc-abc"]),
    ("slow_simulator", 200, ["simulator", "smc-abc"]),
    ("one_parameter", 1_000_000, ["simulator", "rejection-abc", "smc-abc"]),
]
"""The task, the budget and the methods. "simulator" is the simulations alone, a lower bound for every method."""
QUICK_METHOD_CASES = [("one_parameter", 1000, ["simulator", "rejection-abc"])]
DIAGNOSTIC_TASKS = ["one_parameter", "thirty_parameters", "six_hundred_days"]
COMMAND_TASKS = ["one_parameter", "thirty_parameters"]
COMMANDS = (
    "--help",
    "list",
    "check TASK",
    "infer TASK rejection-abc --out draws.csv",
    "score TASK given.csv",
    "compare TASK --methods rejection-abc --out run",
    "run study.toml --dry-run",
    "report run",
)
QUICK_COMMANDS = ("--help", "list", "score TASK given.csv")


def measure_method(task_name: str, method: str, budget: int) -> Row:
    """The seconds that `method` takes and, if the likelihood is tractable, its sliced Wasserstein error."""
    task, row = TASK_FACTORIES[task_name](), {"problem": task_name, "budget": budget, "method": method}
    if method == "simulator":
        return row | {"seconds": simulate_prior(task, budget, 0).seconds}
    posterior = sc.infer(task, method, None if sc.method(method).exact else budget, 0)
    row["seconds"] = posterior.seconds
    if task.likelihood and not task.likelihood.estimated:
        row["error"] = sc.errors(sc.reference(task), posterior).sliced_wasserstein
    return row


def time_diagnostics(task_name: str, budget: int, sbc_dataset_count: int) -> Row:
    """The seconds that each diagnostic, the corner plot and the report take. L-C2ST has ten times SBC's datasets.

    The method is the cheapest amortised one, so that the time is the diagnostic's own.
    """
    task, method = TASK_FACTORIES[task_name](), sc.method("rejection-abc", adjust=False, smooth=False)
    fit = sc.fit(task, method, budget, 0)
    first, second = (sc.Posterior(task.prior.names, task.prior.sample(10_000, seed)) for seed in (0, 1))
    results = sc.run(sc.Study(task, method, 1000, metrics=["sbc", "predictive"]), workers=0, progress=False)

    def render_corner_plot() -> None:
        figure = corner_figure(results.comparisons[0])
        assert figure
        figure.savefig(io.BytesIO())

    return {
        "problem": task_name,
        "c2st": time_call(sc.c2st, first, second),
        "errors": time_call(sc.errors, first, second),
        "predictive": time_call(sc.predictive, task, first, 0),
        "sbc": time_call(sc.sbc, task, fit, datasets=sbc_dataset_count, seed=0, workers=1),
        "lc2st": time_call(sc.lc2st, fit, datasets=10 * sbc_dataset_count, seed=0),
        "corner": time_call(render_corner_plot),
        "report": time_call(render_report, results),
    }


def measure_commands(task_name: str, commands: Sequence[str]) -> list[Row]:
    """The seconds and peak memory of each of `commands`, run in order in one temporary directory."""
    factory, rows = TASK_FACTORIES[task_name], []
    source = f"{Path(untuned.__file__).resolve()}:{factory.__name__}"
    with tempfile.TemporaryDirectory() as directory:
        sc.reference(factory()).to_pandas().to_csv(Path(directory) / "given.csv", index=False)
        (Path(directory) / "study.toml").write_text(f"tasks = [{json.dumps(source)}]")
        for command in commands:
            arguments = [source if word == "TASK" else word for word in command.split()]
            costs, _ = measure_command([sys.executable, "-m", "sbicompare", *arguments], directory)
            rows.append({"problem": task_name, "command": arguments[0]} | costs)
    return rows


def main() -> None:
    """Write the table of each selected part."""
    harness = Harness.from_command_line(__doc__, ("methods", "diagnostics", "commands"))
    if "methods" in harness.parts:
        rows = [
            harness.call_cached(measure_call, measure_method, task_name, method, budget)
            for task_name, budget, methods in (QUICK_METHOD_CASES if harness.quick else METHOD_CASES)
            for method in methods
        ]
        harness.write_table("performance_methods", rows)
    if "diagnostics" in harness.parts:
        task_names, dataset_count = (DIAGNOSTIC_TASKS[:1], 20) if harness.quick else (DIAGNOSTIC_TASKS, 200)
        rows = [
            harness.call_cached(measure_call, time_diagnostics, task_name, harness.budget, dataset_count)
            for task_name in task_names
        ]
        harness.write_table("performance_diagnostics", rows)
    if "commands" in harness.parts:
        task_names, commands = (COMMAND_TASKS[:1], QUICK_COMMANDS) if harness.quick else (COMMAND_TASKS, COMMANDS)
        rows = [row for name in task_names for row in harness.call_cached(measure_commands, name, commands)]
        harness.write_table("performance_commands", rows)


if __name__ == "__main__":
    main()

"""A quick test of a task before hours are spent on it."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from sbicompare.core.errors import InputError, RepeatedNoiseError
from sbicompare.core.simulator import Simulations
from sbicompare.core.storage import write_atomically
from sbicompare.diagnostics.outliers import KNNOutlierDetector
from sbicompare.diagnostics.predictive import compute_predictive_check
from sbicompare.engine.threads import count_available_cores
from sbicompare.inference.view import TaskView
from sbicompare.models.user_code import SEEDING_ADVICE
from sbicompare.study.cost import format_wall_time
from sbicompare.study.plan import Plan
from sbicompare.study.spec import Study
from sbicompare.tasks.identity import evaluate_likelihood_probes
from sbicompare.tasks.loading import get_task
from sbicompare.tasks.simulations import simulate_prior
from sbicompare.tasks.task import Task
lazy from sbicompare.plots.figures import prior_predictive_figure

_SIMULATION_SECONDS = 10.0
_MIN_SIMULATIONS, _MAX_SIMULATIONS = 20, 2000
_MAX_VALUES = 5 * 10**6
_SHOWN_VALUES = 100


@dataclass(frozen=True)
class Check:
    """The result of `check`: a finding for each topic, and a sentence for each problem."""

    findings: dict[str, str]
    problems: list[str]

    def __repr__(self) -> str:
        lines = [f"{topic:13}{finding}" for topic, finding in self.findings.items()]
        problems = [f"Problem: {problem}" for problem in self.problems] or ["No problems found."]
        return "\n".join([*lines, "", *problems])


def check(task: Task | str, plot: str | os.PathLike[str] | None = None) -> Check:
    """What was read, how the simulator behaves, and what a comparison will cost.

    Arguments:
        task: A task, or what `get_task` takes.
        plot: The path of a PNG, PDF or SVG image of the data over prior simulations.
    """
    task = get_task(task)
    if plot and Path(plot).suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"The plot's name must end in .png, .pdf or .svg, not {plot}.")
    fixed = "".join(f"; {name} = {value:.12g}" for name, value in task.fixed.items())
    findings = {"task": task.name, "parameters": ", ".join(task.prior.names) + fixed, **_describe_data(task)}
    try:
        problems, simulations = _check_seeding(task), _simulate_sample(task)
    except RepeatedNoiseError as error:
        return Check(findings, [str(error)])
    successes, layout = simulations.successes(task.layout), task.layout
    findings["simulator"] = (
        f"datasets of shape {list(layout.shape)}; {len(simulations) - len(successes)} of {len(simulations):,} "
        f"failed; {len(simulations) / simulations.seconds:,.0f} a second"
    )
    if len(successes) < len(simulations) / 2:
        problems.append("Most simulations fail, and each costs as much of a budget as a successful one.")
    if not task.has_observation:
        return Check(findings, problems)
    TaskView(task).transform_observation(task.observation)
    if len(successes) >= 10:
        detector = KNNOutlierDetector(layout, successes.x)
        p_value = detector.compute_p_value(task.observation)
        findings["prior fit"] = f"{p_value:.1%} of simulations are as unusual as the data"
        problems += filter(None, [detector.make_warning(task.observation)])
    if task.likelihood and not evaluate_likelihood_probes(task, successes.theta).isfinite().any():
        problems.append("The likelihood of the data was zero or NaN at every prior sample tried.")
    findings |= {"likelihood": _describe_likelihood(task), "compare": _estimate_cost(task)}
    if plot:
        bands = compute_predictive_check(layout, successes.x, task.observation, {})
        with write_atomically(Path(plot)) as temporary_path:
            prior_predictive_figure(layout, task.observation, bands).savefig(temporary_path, dpi=150)
        findings["plot"] = str(plot)
    return Check(findings, problems)


def _check_seeding(task: Task) -> list[str]:
    first, repeated, other = (task.simulate(task.prior.sample(10, 0), seed).nan_to_num(0.0) for seed in (0, 0, 1))
    if not torch.equal(first, repeated):
        return [f"The same seed gave different data, so runs will not repeat. {SEEDING_ADVICE}"]
    if torch.equal(first, other) and first.std(0).any():
        return ["Two seeds gave the same data. The simulator has no noise, or fixes its own seed."]
    batches = [task.simulate(task.prior.sample(1, 0).expand(20, -1), seed).nan_to_num(0.0) for seed in (0, 1)]
    if all((batch == batch[0]).all() for batch in batches) and not torch.equal(*batches):
        return ["All rows of a batch share their noise, so posteriors will be far too narrow. Draw it for each row."]
    return []


def _simulate_sample(task: Task) -> Simulations:
    """As many prior simulations as the limits on time and memory allow."""
    simulations = simulate_prior(task, _MIN_SIMULATIONS, 0)
    by_time = int(_SIMULATION_SECONDS * _MIN_SIMULATIONS / simulations.seconds)
    count = min(_MAX_SIMULATIONS, by_time, _MAX_VALUES // task.layout.observed.numel())
    return simulate_prior(task, count, 0) if count > _MIN_SIMULATIONS else simulations


def _describe_data(task: Task) -> dict[str, str]:
    if not task.has_observation:
        return {"data": "none yet"}
    layout, values = task.layout, task.observation
    parts = [f"{task.observation_name}: a {layout.structure} of shape {list(layout.shape)}"]
    if layout.columns:
        parts.append(f"columns {', '.join(layout.columns)}")
    if task.ignored_columns:
        parts.append(f"ignored {', '.join(task.ignored_columns)}")
    if layout.times:
        unit = f" ({task.time_description})" if task.time_description else ""
        parts.append(f"times {layout.times[0]:.10g} to {layout.times[-1]:.10g}{unit}")
    parts += [f"{int((~layout.observed).sum())} missing", f"total {values.nansum():.10g}"]
    shown = [f"{value:.12g}".replace("nan", "NA") for value in values.flatten()[:_SHOWN_VALUES].tolist()]
    if values.numel() > _SHOWN_VALUES:
        shown.append("...")
    return {"data": "; ".join(parts), "values": " ".join(shown)}


def _describe_likelihood(task: Task) -> str:
    if (likelihood := task.likelihood) is None:
        return "none, so methods will be ranked by SBC"
    return "by particle filter, for pmmh" if likelihood.estimated else "exact, for tempered-smc"


def _estimate_cost(task: Task) -> str:
    try:
        jobs, core_count = list(Plan(Study([task])).jobs.values()), count_available_cores()
    except InputError as error:
        return f"not with the default settings. {error}"
    cost = f"{format_wall_time(jobs, core_count)}, with the default methods"
    others = [job for job in jobs if "smc-abc" not in job.label]
    if sum(job.seconds for job in others) < sum(job.seconds for job in jobs) / 2:
        cost += f"; {format_wall_time(others, core_count)} without smc-abc, which SBC reruns for every dataset"
    return cost

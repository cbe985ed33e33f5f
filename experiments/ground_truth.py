"""Checks of the references: against published posteriors, and of pmmh by SBC."""

import numpy as np
from common import Experiment, Row

import sbicompare as sc
from sbicompare.tasks.registry import BENCHMARK

CASES = [(name, 1) for name in ("seit4l-3", "seit4l", "seitl")]
"""Each task's name and observation number."""
CASES += [(name, observation) for name in BENCHMARK for observation in (1, 2, 3)]
QUICK_CASES = [("seit4l", 1), ("two_moons", 1)]


def measure_reference(experiment: Experiment, task_name: str, observation: int) -> Row:
    """The cost, convergence and log evidence of a task's exact method, and its C2ST against a published posterior."""
    if task_name in BENCHMARK:
        task, method = sc.get_task(task_name, observation, experiment.sbibm_directory), "tempered-smc"
    else:
        task, method = sc.get_task(task_name), "pmmh"
    published: sc.Posterior | np.ndarray | None = task.published_reference
    if experiment.peer_data and (path := experiment.peer_data / "tristan" / f"{task_name}_posterior.csv").exists():
        published = np.loadtxt(path, delimiter=",", skiprows=1)
    posterior = sc.infer(task, experiment.configure_method(method), seed=0)
    return {
        "task": task_name,
        "observation": observation,
        "seconds": posterior.seconds,
        "ess": posterior.ess,
        "r_hat": posterior.info["r_hat"],
        "log_evidence": posterior.log_evidence,
        "log_evidence_error": posterior.log_evidence_error,
        "c2st": None if published is None else sc.c2st(published, posterior, against_itself=False).accuracy,
    }


def measure_calibration(task_name: str, method: str, dataset_count: int) -> Row:
    """SBC of `method` on `dataset_count` datasets of a task, at the 1% level."""
    result = sc.sbc(task_name, method, datasets=dataset_count, seed=0, level=0.01)
    return {"datasets": dataset_count, "failed": result.failed, "p_value": result.p_value, "verdict": result.verdict}


def main() -> None:
    """Write the table of each selected part."""
    experiment = Experiment.from_command_line(__doc__, ("references", "sbc"), uses_peer_data=True)
    if "references" in experiment.parts:
        cases = QUICK_CASES if experiment.quick else CASES
        rows = [experiment.call_cached(measure_reference, experiment, *case) for case in cases]
        experiment.write_table("references", rows)
    if "sbc" in experiment.parts:
        # SBC's minimum of 20 datasets takes pmmh minutes, so --quick substitutes the cheaper exact method.
        case = ("gaussian_mixture", "tempered-smc", 20) if experiment.quick else ("seit4l-3", "pmmh", 200)
        name = f"{case[1].replace('-', '_')}_calibration"
        experiment.write_table(name, [experiment.call_cached(measure_calibration, *case)])


if __name__ == "__main__":
    main()

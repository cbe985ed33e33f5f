"""The false positive rate, power and speed of C2ST, SBC and L-C2ST, on problems whose answers are known.

The `speed` part compares times with sbi's, so run it on an idle machine.
"""

import functools
import math
import time

import numpy as np
import torch
from harness import Harness, Row
from metering import time_call
from sbi.diagnostics.lc2st import LC2ST
from sbi.utils.metrics import c2st as sbi_c2st
from scipy import integrate, signal, stats
from torch import Tensor
from torch.distributions import MultivariateNormal, Normal

import sbicompare as sc
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.diagnostics.lc2st import compute_lc2st
from sbicompare.diagnostics.regressor import TestQuantityRegressor
from sbicompare.diagnostics.sbc import DRAWS
from sbicompare.inference.calibration import simulate_sbc_datasets, summarise_sbc, train_regressor
from sbicompare.tasks.registry import BENCHMARK

SIGNIFICANCE_LEVEL = 0.05
IDENTITY = torch.eye(3, dtype=torch.float64)
POSTERIOR_COVARIANCE = 0.2 * (0.9 + 0.1 * IDENTITY)
NOISE = MultivariateNormal(IDENTITY.new_zeros(3), precision_matrix=POSTERIOR_COVARIANCE.inverse() - IDENTITY)
TASK = sc.Task(
    "normal", dict.fromkeys("abc", Normal(0.0, 1.0)), lambda z: z + NOISE.sample((len(z),)), [0.5, -0.2, 0.1]
)
"""Three normal means, whose posterior has correlations of 0.9."""
BIASED = "bias 0.4 sd"
POSTERIORS = {
    "exact": (0.0, POSTERIOR_COVARIANCE),
    "prior": (0.0, IDENTITY),
    "sd x 0.7": (0.0, 0.7**2 * POSTERIOR_COVARIANCE),
    "sd x 1.5": (0.0, 1.5**2 * POSTERIOR_COVARIANCE),
    BIASED: (0.4 * 0.2**0.5, POSTERIOR_COVARIANCE),
    "no correlation": (0.0, POSTERIOR_COVARIANCE.diag().diag()),
}
"""The bias and covariance of each approximate posterior of `TASK`."""
NULL_CASES = ("independent", "rows repeated 5 times", "AR(1) at 0.95", "uneven weights")


def sample_posterior(name: str, x: Tensor, draw_count: int) -> Tensor:
    """Draws [datasets, draw_count, 3] from `POSTERIORS[name]`, for the datasets `x` [datasets, 3]."""
    bias, covariance = POSTERIORS[name]
    mean = torch.zeros_like(x) if name == "prior" else x @ NOISE.precision_matrix @ POSTERIOR_COVARIANCE
    return MultivariateNormal(mean + bias, covariance).sample((draw_count,)).transpose(0, 1)


@functools.cache
def get_regressor(seed: int) -> TestQuantityRegressor:
    """The regressor of SBC's and L-C2ST's test quantities for `TASK`, trained once for each `seed`."""
    return train_regressor(TASK, seed)


def sample_null_case(case: str, generator: np.random.Generator) -> np.ndarray | sc.Posterior:
    """10,000 rows from a six-dimensional standard normal, with the dependence or weights that `case` names."""
    rows = generator.standard_normal((10_000, 6))
    if case == "rows repeated 5 times":
        return rows[:2000].repeat(5, 0)
    if case == "AR(1) at 0.95":
        return signal.lfilter([math.sqrt(1 - 0.95**2)], [1, -0.95], rows, axis=0)
    if case == "uneven weights":
        return sc.Posterior("abcdef", rows, generator.lognormal(0, 1, len(rows)))
    return rows


def measure_c2st_null(case: str, repeat_count: int) -> Row:
    """The mean, range and false positive rate of C2ST between two samples of one of `NULL_CASES`."""
    generator = np.random.default_rng(0)
    results = [
        sc.c2st(sample_null_case(case, generator), sample_null_case(case, generator), seed, against_itself=False)
        for seed in range(repeat_count)
    ]
    scores = [result.accuracy for result in results]
    return {
        "case": case,
        "mean": np.mean(scores),
        "lowest": min(scores),
        "highest": max(scores),
        "false_alarms": np.mean([result.p_value <= SIGNIFICANCE_LEVEL for result in results]),
    }


def measure_c2st_power(dimension: int, shift: float, scale: float) -> Row:
    """C2ST between a standard normal and one whose first coordinate has mean `shift` and sd `scale`.

    "best" is the accuracy of the Bayes classifier, the integral of max(p, q) / 2.
    """
    first, second = np.random.default_rng(dimension).standard_normal((2, 10_000, dimension))
    second[:, 0] = shift + scale * second[:, 0]
    best = integrate.quad(lambda x: max(stats.norm.pdf(x), stats.norm.pdf(x, shift, scale)) / 2, -12, 12)[0]
    accuracy = sc.c2st(first, second, against_itself=False).accuracy
    case = {"dimension": dimension, "shift": shift, "scale": scale}
    return case | {"best": best, "c2st": accuracy, "gap": best - accuracy}


def compare_classifiers(harness: Harness, task_name: str, method: str, row_count: int) -> Row:
    """C2ST of a posterior from `method` against the reference, by our classifier, sbibm's MLP and sbi's forest.

    Each sample is at most `row_count` distinct draws.
    """
    task = sc.get_task(task_name, peer_data=harness.sbibm_directory)
    options = {"ensemble": 1, "effort": 0.4} if method == "npe" else {}
    posterior = sc.infer(task, harness.configure_method(method, **options), harness.budget, seed=0)
    samples = [each.draws.unique(dim=0) for each in (harness.compute_reference(task), posterior)]
    with use_seed(0):
        first, second = (sample[torch.randperm(len(sample))[:row_count]] for sample in samples)
    sbibm_options = {
        "activation": "relu",
        "hidden_layer_sizes": (10 * first.shape[1],) * 2,
        "max_iter": 10_000,
        "solver": "adam",
        "early_stopping": False,
    }
    return {
        "task": task_name,
        "method": method,
        "c2st": sc.c2st(first, second, against_itself=False).accuracy,
        "sbibm_mlp": float(sbi_c2st(first, second, classifier="mlp", classifier_kwargs=sbibm_options)),
        "sbi_forest": float(sbi_c2st(first, second)),
    }


def measure_sbc_rejection_rate(name: str, repeat_count: int) -> Row:
    """The fraction of seeds for which SBC on 200 datasets rejects `POSTERIORS[name]`."""
    rejection_count = 0
    for seed in range(repeat_count):
        datasets = simulate_sbc_datasets(TASK, 200, seed)
        with use_seed(seed, "draws"):
            draws = sample_posterior(name, datasets.x, DRAWS)
            rejection_count += not summarise_sbc(datasets, list(draws), get_regressor(seed % 5), seed).passed
    return {"test": "SBC", "posterior": name, "repeats": repeat_count, "rejected": rejection_count / repeat_count}


def compute_lc2st_p_value(name: str, dataset_count: int, seed: int) -> float:
    """The p-value of L-C2ST for `POSTERIORS[name]` at the observation of `TASK`."""
    datasets = simulate_sbc_datasets(TASK, dataset_count, seed)
    with use_seed(seed, "draws"):
        draws = sample_posterior(name, datasets.x, 1)[:, 0]
        observation_draws = sample_posterior(name, TASK.observation[None], 1000)[0]
        return compute_lc2st(datasets, draws, TASK.observation, observation_draws, get_regressor(seed % 5)).p_value


def measure_lc2st_rejection_rate(harness: Harness, name: str, repeat_count: int) -> Row:
    """The fraction of seeds for which L-C2ST on 2,000 datasets rejects `POSTERIORS[name]`."""
    p_values = np.array([harness.call_cached(compute_lc2st_p_value, name, 2000, seed) for seed in range(repeat_count)])
    rate = np.mean(p_values <= SIGNIFICANCE_LEVEL)
    return {"test": "L-C2ST", "posterior": name, "repeats": repeat_count, "rejected": rate}


def time_c2st(row_count: int) -> Row:
    """The seconds that our C2ST and sbi's take on two samples of `row_count` rows in six dimensions."""
    with use_seed(0):
        first, second = torch.randn(2, row_count, 6)
    second[:, 0] += 0.5
    sc.c2st(first[:200], second[:200])  # torch loads its optimisers on first use
    seconds, sbi_seconds = time_call(sc.c2st, first, second), time_call(sbi_c2st, first, second)
    return {"test": "C2ST", "seconds": seconds, "sbi_seconds": sbi_seconds}


def time_lc2st(dataset_count: int, null_count: int) -> Row:
    """The seconds that our L-C2ST takes, with its regressor's training, and sbi's with `null_count` classifiers."""
    get_regressor.cache_clear()
    start_time = time.perf_counter()
    p_value = compute_lc2st_p_value(BIASED, dataset_count, 0)
    sbi_start_time, datasets = time.perf_counter(), simulate_sbc_datasets(TASK, dataset_count, 0)
    with use_seed(0):
        draws = sample_posterior(BIASED, datasets.x, 1)[:, 0]
        test = LC2ST(datasets.theta.float(), datasets.x.float(), draws.float(), num_trials_null=null_count)
        test.train_on_observed_data(verbosity=0)
        test.train_under_null_hypothesis(verbosity=0)
        observation_draws = sample_posterior(BIASED, TASK.observation[None], 1000)[0]
        sbi_p_value = test.p_value(observation_draws.float(), TASK.observation.float())
    seconds = {"seconds": sbi_start_time - start_time, "sbi_seconds": time.perf_counter() - sbi_start_time}
    return {"test": "L-C2ST", **seconds, "p_value": p_value, "sbi_p_value": float(sbi_p_value)}


def main() -> None:
    """Write the tables of each selected part."""
    harness = Harness.from_command_line(__doc__, ("c2st", "peers", "alarms", "speed"), uses_peer_data=True)
    call_cached, quick = harness.call_cached, harness.quick
    if "c2st" in harness.parts:
        rows = [call_cached(measure_c2st_null, case, 1 if quick else 20) for case in NULL_CASES]
        harness.write_table("c2st_null", rows)
        rows = [
            call_cached(measure_c2st_power, dimension, shift, scale)
            for dimension in ((2,) if quick else (2, 6, 10))
            for shift, scale in ((0.3, 1), (1, 1), (0, 1.5))
        ]
        harness.write_table("c2st_power", rows)
    if "peers" in harness.parts:
        task_names, row_count = (["two_moons"], 200) if quick else (list(BENCHMARK), 4000)
        rows = [
            call_cached(compare_classifiers, harness, task_name, method, row_count)
            for task_name in task_names
            for method in ("rejection-abc", "npe")
        ]
        harness.write_table("c2st_peers", rows)
    if "alarms" in harness.parts:
        rows = [call_cached(measure_sbc_rejection_rate, name, 1 if quick else 200) for name in POSTERIORS]
        rows.append(measure_lc2st_rejection_rate(harness, "exact", 1 if quick else 200))
        rows.append(measure_lc2st_rejection_rate(harness, BIASED, 1 if quick else 40))
        harness.write_table("alarms", rows)
    if "speed" in harness.parts:
        row_count, dataset_count, null_count = (500, 200, 2) if quick else (5000, 2000, 100)
        rows = [call_cached(time_c2st, row_count), call_cached(time_lc2st, dataset_count, null_count)]
        harness.write_table("diagnostic_speed", rows)


if __name__ == "__main__":
    main()

"""Simulators get independent, reproducible noise from whichever generator they use, or are refused."""

import pickle
import random
import runpy

import numba
import numpy as np
import pytest
import torch
from scipy import stats
from toy import FAST_ABC, PRIOR, assert_toy_posterior, make_toy

import sbicompare as sc
from sbicompare.core.storage import load_record
from sbicompare.engine.serialisation import serialise_value

GENERATORS = """
import random
from dataclasses import dataclass
from random import gauss
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.random import normal
from scipy.stats import norm

if TYPE_CHECKING:
    from numpy.typing import NDArray

rng, legacy, python_rng = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
torch_rng, frozen = torch.Generator().manual_seed(0), norm(0, 1)


@dataclass
class Holder:
    generator: np.random.Generator
    unused: NDArray | None = None

    def draw(self) -> NDArray:
        return self.generator.normal()


holder = Holder(np.random.default_rng(1))


def simulate(theta: NDArray) -> NDArray:
    own = [rng.normal(), legacy.normal(), python_rng.gauss(), torch.randn((), generator=torch_rng), holder.draw()]
    return [*own, norm.rvs(), frozen.rvs(), normal(), gauss(), np.random.normal()]
"""


def test_every_generator_is_seeded_in_workers_too(tmp_path):
    (tmp_path / "generators.py").write_text(GENERATORS)
    namespace = runpy.run_path(str(tmp_path / "generators.py"))
    serial, parallel = (
        sc.Task("t", PRIOR, namespace["simulate"], batched=False, numpy=True, workers=count).simulate(
            torch.zeros(300, 1), seed=0
        )
        for count in (1, 2)
    )
    assert torch.equal(serial, parallel) and len(parallel.unique()) == parallel.numel()
    assert stats.kstest(parallel.flatten(), "norm").pvalue > 0.001
    assert namespace["rng"].normal() == np.random.default_rng(0).normal()


def test_study_workers_draw_distinct_noise(tmp_path):
    normal, generator = np.random.normal, torch.Generator().manual_seed(0)

    def simulate(theta):
        return np.hstack([normal(size=(len(theta), 4)), torch.randn(len(theta), 1, generator=generator)])

    study = sc.Study(make_toy(simulate), FAST_ABC, 3000, metrics=[])
    sc.run(study, tmp_path, workers=1, progress=False, pieces_only=True)
    x = torch.cat([load_record(path).arrays["x"] for path in tmp_path.glob("pieces/bank-*")])
    assert len(x[:, 0].unique()) == 3000 and len(x[:, 4].unique()) > 2990
    assert "Nothing is left" in sc.dry_run(study, tmp_path, workers=0)


def test_numba_generator_is_seeded():
    draw = numba.njit(lambda mean: mean + np.random.randn(5))
    task = make_toy(lambda theta: draw(theta[0]), batched=False, numpy=True)
    first, repeated, other = (task.simulate(torch.zeros(30, 1), seed) for seed in (0, 0, 1))
    assert torch.equal(first, repeated) and len(torch.cat([first, other]).unique()) == 300


def reseed_numpy(theta):
    np.random.seed(1)
    return theta + np.random.randn(*theta.shape[:-1], 5)


def reseed_torch(theta):
    torch.manual_seed(1)
    return theta + torch.randn(*theta.shape[:-1], 5).numpy()


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "simulator",
    [
        reseed_numpy,
        reseed_torch,
        lambda theta: theta + np.random.default_rng(seed=1).normal(size=(*theta.shape[:-1], 5)),
        lambda theta: theta + stats.norm.rvs(size=(*theta.shape[:-1], 5), random_state=1),
        lambda theta: theta + np.full(5, random.Random(1).gauss()),
    ],
)
def test_fixed_seed_is_refused(simulator, batched):
    task = make_toy(simulator, numpy=True, batched=batched)
    for method in ("rejection-abc", "smc-abc"):
        with pytest.raises(sc.InputError, match="sets its own seed"):
            sc.infer(task, method, 200, seed=0)
    with pytest.raises(sc.InputError, match="sets its own seed"):
        sc.compare(task, [FAST_ABC], 200, workers=0)
    assert "sets its own seed" in sc.check(task).problems[0]


def test_noise_shared_by_a_batch_is_refused():
    with pytest.raises(sc.InputError, match="share their noise"):
        sc.infer(make_toy(lambda theta: theta + torch.randn(5)), "rejection-abc", 500, seed=0)


@pytest.mark.parametrize(
    "make_generator",
    [lambda: np.random.default_rng(np.random.randint(2**31)), lambda: np.random.default_rng(), lambda: np.random],
)
def test_valid_seeding_costs_no_extra_simulations(make_generator):
    row_counts = []

    def simulate(theta):
        row_counts.append(len(theta))
        design = np.random.default_rng(0).normal() if make_generator() is np.random else 0
        return theta + 0 * design + make_generator().normal(size=(len(theta), 5))

    posterior = sc.infer(make_toy(simulate, numpy=True), FAST_ABC, 20_000, seed=0)
    assert sum(row_counts) == 20_000
    assert_toy_posterior(posterior)


def test_deterministic_simulator_is_accepted():
    assert make_toy(lambda theta: theta.expand(-1, 5)).simulate(torch.ones(200, 1), seed=0).sum() == 1000


def test_unseeded_generator_gets_advice_that_works():
    task = make_toy(lambda theta: theta + stats.Normal().sample((len(theta), 5)), numpy=True)
    with pytest.warns(sc.InferenceWarning, match=r"rng=np.random.default_rng\(np.random.randint"):
        sc.compare(task, ["prior"], datasets=0, workers=0, progress=False)

    def simulate(theta):
        return theta + stats.Normal().sample((len(theta), 5), rng=np.random.default_rng(np.random.randint(2**31)))

    assert not sc.check(make_toy(simulate, numpy=True)).problems


def test_pickled_global_generator_is_the_global_generator():
    assert pickle.loads(serialise_value(np.random.normal)).__self__ is np.random.normal.__self__

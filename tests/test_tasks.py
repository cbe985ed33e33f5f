import bz2
import math
import os
from datetime import date

import numpy as np
import pytest
import torch
from assertions import assert_close
from scipy import integrate
from torch import distributions as td

import sbicompare as sc
from sbicompare.tasks.registry import BENCHMARK

PRIOR = {"a": td.Normal(0.0, 1.0), "b": td.Uniform(0.0, 1.0)}


def test_seit4l_parameters_and_data():
    task = sc.get_task("seit4l")
    assert task.prior.names == ("R_0", "D_lat", "D_inf", "alpha", "D_imm", "rho")
    assert task.observation.shape == (59,) and task.observation.sum() == 312
    assert task.observe(np.ones(400)).simulate(task.prior.sample(3, 0), 0).shape == (3, 400)


def test_fix_and_with_prior_keep_the_order_of_parameters():
    task = sc.Task("echo", PRIOR | {"c": td.Normal(0.0, 1.0)}, lambda theta: theta)
    fixed = task.fix(b=0.25)
    assert fixed.prior.names == ("a", "c") and task.prior.names == ("a", "b", "c")
    assert fixed.simulate([[1.0, 3.0]]).tolist() == [[1.0, 0.25, 3.0]]
    freed = fixed.fix(a=7).with_prior(b=td.Uniform(5.0, 6.0))
    assert freed.simulate([[5.5, 3.0]]).tolist() == [[7.0, 5.5, 3.0]] and freed.prior.sample(50)[:, 0].min() > 5
    with pytest.raises(sc.InputError, match="Unknown parameter 'd'"):
        task.fix(d=1)


def test_keywords_match_names_that_python_normalises():
    task = sc.Task("echo", dict.fromkeys(["\N{MICRO SIGN}", "b"], td.Normal(0.0, 1.0)), lambda theta: theta)
    keyword = "\N{GREEK SMALL LETTER MU}"
    assert task.fix(**{keyword: 2}).simulate([[1.0]]).tolist() == [[2.0, 1.0]]
    assert task.with_prior(**{keyword: td.Uniform(5.0, 6.0)}).prior.sample(50)[:, 0].min() > 5


def test_unbatched_numpy_simulator_is_independent_of_worker_count():
    def simulator(theta):
        assert isinstance(theta, np.ndarray) and theta.shape == (2,)
        return np.nan if theta[1] < 0.2 else np.array([np.random.poisson(50), os.getpid()], np.int32)

    theta = sc.Prior(PRIOR).sample(60, seed=0)
    one, two = (sc.Task("t", PRIOR, simulator, batched=False, numpy=True, workers=n).simulate(theta, 0) for n in (1, 2))
    assert_close(one[:, 0], two[:, 0], equal_nan=True)
    assert torch.equal(one[:, 0].isnan(), theta[:, 1] < 0.2) and os.getpid() not in two[:, 1]


@pytest.mark.parametrize("batched", [True, False])
def test_simulator_exception_names_its_parameters(batched):
    def simulator(theta):
        if (theta[..., 0] == 7).any():
            raise ZeroDivisionError("oops")
        return theta

    theta = torch.zeros(50, 2)
    theta[31] = torch.tensor([7, 0.5])
    with pytest.raises(sc.InferenceError, match=r"ZeroDivisionError: oops \(at a=7, b=0.5\)"):
        sc.Task("t", PRIOR, simulator, batched=batched).simulate(theta)


def test_in_place_state_update_does_not_modify_theta():
    model = sc.StateSpace(
        lambda theta: theta[:, 0], lambda x, theta, *_: x.add_(theta[:, 0]), lambda x, _: td.Normal(x, 1e-3)
    )
    task, theta = sc.Task("t", PRIOR, model, torch.tensor([[2.0, 3.0, 4.0]])), torch.ones(1, 2)
    assert task.simulate(theta).round().tolist() == [[2, 3, 4]] and task.log_likelihood(theta) > 0 and theta.sum() == 2


def test_in_place_simulator_does_not_modify_theta():
    theta = torch.ones(5, 2)
    assert sc.Task("t", PRIOR, lambda theta: theta.mul_(2)).simulate(theta).sum() == 20 and theta.sum() == 10


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: sc.get_task("seit4l").observe([1, 2, -3]), "row 3 .*-3 is not a count"),
        (lambda: sc.get_task("seit4l").observe([1, 2.5]), "row 2 .*2.5 is not a count"),
        (lambda: sc.get_task("seit4l").observe([np.nan] * 5), "no values"),
        (lambda: sc.get_task("seit4l").observe([1, np.inf]), "not finite"),
        (lambda: sc.get_task("two_moons").observe([1, 2, 3]), r"shape \[3\].*shape \[2\]"),
        (
            lambda: sc.infer(sc.Task("t", PRIOR, lambda theta: theta, [1, 2, 3]), "npe", 100),
            r"shape \[3\].*shape \[2\]",
        ),
        (lambda: sc.Task("t", PRIOR, lambda theta: theta[0]).simulate(torch.ones(5, 2)), "batched=False"),
        (lambda: sc.infer(sc.Task("t", PRIOR, lambda theta: theta), "npe"), "no observation"),
        (lambda: sc.get_task("seit4"), "Did you mean 'seit"),
    ],
)
def test_invalid_observation_or_task_raises_input_error(action, message):
    with pytest.raises(sc.InputError, match=message):
        action()


@pytest.mark.parametrize("name", BENCHMARK)
def test_simulator_and_likelihood_agree(name):
    """If x comes from theta, the likelihood ratio of any nearby theta' has mean one."""
    task = sc.get_task(name)
    z = torch.full((1, task.prior.dimension), 0.6) * torch.linspace(1, 0.5, task.prior.dimension)
    x = task.simulate(task.prior.from_unbounded(z).expand(600, -1), seed=0)
    step = {"lotka_volterra": 0.002, "sir": 0.01, "two_moons": 0.002, "gaussian_mixture": 0.005}.get(name, 0.05)
    theta = task.prior.from_unbounded(torch.cat([z, z + step]))
    if name in ("sir", "lotka_volterra"):
        x = x[:60]
    ratios = torch.stack([task.observe(row).log_likelihood(theta).diff()[0].exp() for row in x])
    assert ratios.std() > 0.02 and abs(ratios.mean() - 1) < 4 * ratios.std() / math.sqrt(len(x)) + 0.01
    assert torch.equal(sc.get_task(name, 2).observation, sc.get_task(name, 2).observation)
    assert not torch.equal(sc.get_task(name, 10).observation, task.observation)


def test_equations_match_scipy():
    def solve_ode(derivative, start, interval):
        times = interval * np.arange(10)
        return integrate.solve_ivp(derivative, (0, times[-1]), start, t_eval=times, rtol=1e-10, atol=1e-14).y

    expected = solve_ode(lambda t, y: [0.9 * y[0] - 0.05 * y[0] * y[1], 0.03 * y[0] * y[1] - 1.2 * y[1]], [30, 1], 2.1)
    x = sc.get_task("lotka_volterra").simulate(torch.tensor([[0.9, 0.05, 1.2, 0.03]]).expand(1000, 4), seed=0)
    np.testing.assert_allclose(x.log().mean(0), np.log(expected).ravel(), atol=0.015)
    expected = solve_ode(lambda t, y: [-0.5 * y[0] * y[1], 0.5 * y[0] * y[1] - 0.1 * y[1]], [1 - 1e-6, 1e-6], 17)
    x = sc.get_task("sir").simulate(torch.tensor([[0.5, 0.1]]).expand(1000, 2), seed=0)
    np.testing.assert_allclose(x.mean(0), 1000 * expected[1], atol=0.1, rtol=0.015)


def test_published_observations_and_references(tmp_path):
    directory = tmp_path / "slcp" / "files" / "num_observation_2"
    directory.mkdir(parents=True)
    (directory / "observation_distractors.csv").write_text("header\n" + ",".join(map(str, range(100))))
    (directory / "reference_posterior_samples.csv.bz2").write_bytes(bz2.compress(b"header\n1,2,0,0,0\n0,1,0,0,0\n"))
    task = sc.get_task("slcp_distractors", 2, tmp_path)
    assert task.observation[99] == 99 and sc.reference(task).mean[1] == 1.5
    assert task.fix(theta_1=0).published_reference is None
    with pytest.raises(sc.InputError, match="lacks observation 1"):
        sc.get_task("slcp", 1, tmp_path)


def test_surveillance_delays_weekends_and_response():
    task, epidemic = sc.get_task("seit4l-surveillance"), [6.36, 1.33, 2.14, 0.47, 11.8, 0.69]

    def mean(*reporting, task=task):
        return task.simulate(torch.tensor([epidemic + list(reporting)]).expand(3000, -1), seed=0).mean(0)

    plain = sc.get_task("seit4l").simulate(torch.tensor([epidemic]).expand(3000, -1), seed=1).mean(0)
    prompt, late, days = mean(0, 0, 0), mean(2, 0, 0), torch.arange(59.0)
    assert_close(prompt, plain, atol=0.15, rtol=0.06)
    delayed = np.convolve(prompt, (2 / 3) ** days / 3)[:59]
    np.testing.assert_allclose(late, delayed, atol=0.15, rtol=0.06)
    weekends = mean(0, 1, 0)  # day 1 is a Friday
    assert weekends[1::7].sum() == weekends[2::7].sum() == 0
    assert weekends[10] == pytest.approx(prompt[8:11].sum().item(), rel=0.05)
    assert mean(0, 0, 20).max() < 0.7 * prompt.max()
    task.model = task.model.with_start_date(date(2024, 1, 1))  # a Monday
    assert mean(0, 1, 0)[5:7].sum() == 0
    with pytest.raises(sc.UnsupportedError, match="no likelihood"):
        sc.reference(task)

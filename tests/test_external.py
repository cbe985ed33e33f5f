"""The external adapter, with a stand-in script, and the real packages where SBICOMPARE_<PACKAGE>_PYTHON is set."""

import ast
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from scipy import stats
from torch import distributions as td

import sbicompare as sc
from sbicompare.methods.external.adapter import SCRIPT_DIRECTORY
from sbicompare.methods.external.amortised import ExternalNPE
from sbicompare.methods.external.pyabc import PyABC
from sbicompare.methods.external.scripts import worker

STAND_IN = Path(__file__).with_name("external_stand_in.py")
PACKAGES = ("bayesflow", "sbijax", "pyabc")


class StandInNPE(ExternalNPE):
    package, script, requirements = "numpy", STAND_IN, "numpy"


class StandInABC(PyABC):
    package, script, requirements = "numpy", STAND_IN, "numpy"


def require_package(name):
    variable = f"SBICOMPARE_{name.upper()}_PYTHON"
    return pytest.param(name, marks=pytest.mark.skipif(not os.environ.get(variable), reason=f"{variable} is not set"))


def make_method(name):
    return {"stand-in-npe": StandInNPE, "stand-in-abc": StandInABC}.get(name, lambda: name)()


AMORTISED = ["stand-in-npe", require_package("bayesflow"), require_package("sbijax")]
SEQUENTIAL = ["stand-in-abc", require_package("pyabc")]


def find_workers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() == psutil.STATUS_ZOMBIE or worker.__file__ in child.cmdline()]


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_moments(posterior, mean, sd):
    np.testing.assert_allclose(posterior.mean, mean, atol=0.3 * np.min(sd), rtol=0)
    np.testing.assert_allclose(posterior.std, sd, rtol=0.22)


@pytest.fixture(autouse=True)
def check_cleanup(tmp_path_factory, monkeypatch):
    """No test leaves a worker process, a temporary file, or a file in the working directory."""
    directory, previous_workers = tmp_path_factory.mktemp("empty"), set(find_workers())
    monkeypatch.chdir(directory)
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield
    assert set(find_workers()) <= previous_workers
    assert not list(directory.iterdir())


@pytest.mark.parametrize("name", AMORTISED + SEQUENTIAL)
def test_posterior_matches_gaussian_within_exact_budget(name, gaussian, capfd):
    row_counts = []

    def simulate(theta):
        row_counts.append(len(theta))
        return theta + 0.5 * torch.randn_like(theta)

    posterior = sc.infer(sc.Task("counted", gaussian.prior, simulate, gaussian.observation), make_method(name), 5150, 0)
    assert posterior.simulations == 5150
    assert sum(row_counts) == 5150
    assert_moments(posterior, [0.8, -0.4], [0.2**0.5] * 2)
    assert posterior.info["version"] == sc.method(make_method(name)).algorithm.version is not None
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", AMORTISED + SEQUENTIAL)
def test_run_repeats_from_its_seed(name, gaussian):
    method = sc.method(make_method(name))
    first, repeated, other = (sc.infer(gaussian, method, 800, seed, ess=20).draws for seed in (1, 1, 2))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("name", AMORTISED + SEQUENTIAL)
def test_failed_simulations_are_evidence(name):
    def simulate(theta):
        return torch.randn_like(theta).where(torch.rand_like(theta) < theta, torch.nan)

    posterior = sc.infer(sc.Task("failing", {"p": td.Uniform(0.0, 1.0)}, simulate, [0.1]), make_method(name), 3000, 0)
    assert_moments(posterior, [stats.beta(2, 1).mean()], [stats.beta(2, 1).std()])


@pytest.mark.parametrize("name", AMORTISED + SEQUENTIAL)
def test_missing_and_constant_values_are_ignored(name, gaussian):
    def simulate(theta):
        return torch.column_stack([theta + 0.5 * torch.randn_like(theta), torch.ones(len(theta))])

    posterior = sc.infer(sc.Task("gaps", gaussian.prior, simulate, [1.0, np.nan, 1.0]), make_method(name), 3000, 0)
    assert_moments(posterior, [0.8, 0.0], [0.2**0.5, 1.0])


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_sequential_method_uses_prior_density_and_distance(name):
    """The prior is skewed in the unbounded space, and the distance ignores the informative second value."""

    def simulate(theta):
        return torch.column_stack([torch.randn_like(theta), theta])

    def compute_distance(x, observation):
        return (x[:, 0] - observation[0]).abs()

    task = sc.Task("skewed", {"a": td.Gumbel(0.0, 1.0)}, simulate, [0.0, 1.0], distance=compute_distance)
    posterior = sc.infer(task, make_method(name), 6000, 0, particles=1000)
    lower_tail = float(posterior.weights @ (posterior.draws[:, 0] < -1.2).double())
    assert lower_tail == pytest.approx(stats.gumbel_r.cdf(-1.2), abs=0.02)  # 0.036; 0.10 under a normal prior
    assert_moments(posterior, [stats.gumbel_r.mean()], [stats.gumbel_r.std()])


@pytest.mark.parametrize("name", [*AMORTISED, require_package("pyabc")])
def test_data_in_small_units_are_used(name, gaussian):
    task = sc.Task("small", gaussian.prior, lambda z: 1e-21 * (z + 0.5 * torch.randn_like(z)), [1e-21, -0.5e-21])
    assert_moments(sc.infer(task, make_method(name), 5000, seed=0), [0.8, -0.4], [0.2**0.5] * 2)


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_sequential_method_uses_binary_data(name):
    task = sc.Task("coin", {"p": td.Uniform(0.0, 1.0)}, lambda theta: torch.bernoulli(theta**2), [0.0])
    # The posterior density is 1.5 (1 - p^2).
    assert_moments(sc.infer(task, make_method(name), 3000, seed=0, particles=500), [3 / 8], [(19 / 320) ** 0.5])


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_sequential_method_reports_that_all_simulations_failed(name):
    task = sc.Task("broken", {"p": td.Uniform(0.0, 1.0)}, lambda theta: theta * torch.nan, [0.1])
    with pytest.raises(sc.InferenceError, match="in 800 simulations, of which 800 returned NaN"):
        sc.infer(task, make_method(name), 800, seed=0)


@pytest.mark.parametrize("name", AMORTISED)
def test_fit_serves_many_observations_after_pickling(name, gaussian):
    estimator = pickle.loads(pickle.dumps(sc.fit(gaussian, make_method(name), 3000, seed=0).estimator))
    observations = torch.tensor([[1.0, -0.5], [-1.0, 0.0], [0.0, 1.0]])
    for posterior, x in zip(estimator.posteriors(observations, 1000), observations, strict=True):
        assert_moments(posterior, 0.8 * x.numpy(), [0.2**0.5] * 2)


def test_sbc_trains_once(gaussian, monkeypatch):
    function_names, call_function = [], StandInNPE.call_function

    def record_call(self, name, arguments):
        function_names.append(name)
        return call_function(self, name, arguments)

    monkeypatch.setattr(StandInNPE, "call_function", record_call)
    assert sc.sbc(gaussian, StandInNPE(), 2000, datasets=50, seed=0, workers=1, level=0.001).passed
    assert function_names == ["train_network", "sample_posteriors", "sample_posteriors"]


def test_draws_outside_prior_support_are_rejected(gaussian, monkeypatch):
    fit = sc.fit(gaussian, StandInNPE(), 1000, seed=0)
    monkeypatch.setattr(type(gaussian.prior), "log_prob_unbounded", lambda self, z: (z[:, 0] > 0.8).double().log())
    assert fit.posterior(seed=0).draws[:, 0].min() > 0.8
    with pytest.raises(sc.InferenceError, match="inside the prior's support"):
        fit.posterior([-1.0, 0.0], seed=0)


@pytest.mark.parametrize("method_class", [StandInNPE, StandInABC])
def test_embedding_is_unsupported(method_class, gaussian):
    task = sc.Task("t", gaussian.prior, torch.randn_like, [0.0, 0.0], embedding=lambda: torch.nn.Linear(2, 2))
    with pytest.raises(sc.UnsupportedError, match="embedding"):
        sc.infer(task, method_class(), 800, seed=0)


def test_script_cannot_exceed_budget(gaussian):
    class OverspendingABC(StandInABC):
        def call_function(self, name, *arguments):
            return super().call_function("exceed_budget", *arguments)

    with pytest.raises(sc.InferenceError, match="601 simulations with 600"):
        sc.infer(gaussian, OverspendingABC(), 800, seed=0)


def test_simulator_error_is_not_blamed_on_child(gaussian):
    def simulate(theta):
        if len(theta) > 200:
            raise OSError("disk full")
        return theta

    with pytest.raises(sc.InferenceError, match=r"simulator.*disk full"):
        sc.infer(sc.Task("t", gaussian.prior, simulate, [0.0, 0.0]), StandInABC(), 800, seed=0)


@pytest.mark.parametrize(
    ("function_name", "message"),
    [
        ("raise_error", r"(?s)exit code 1.*ValueError: singular matrix$"),
        ("kill_process", "signal 9"),
        ("exit_early", "exit code 0"),
        ("return_object", "allow_pickle=False"),
    ],
)
def test_child_failure_gives_one_short_error(function_name, message):
    with pytest.raises(sc.InferenceError, match=message) as caught:
        StandInNPE().call_function(function_name, {})
    assert len(str(caught.value)) < 2500


@pytest.mark.parametrize("name", PACKAGES)
def test_missing_environment_is_reported_before_simulating(name, gaussian, tmp_path):
    task = sc.Task("t", gaussian.prior, lambda theta: pytest.fail("The simulator was called."), [0.0, 0.0])
    remedy = rf".*pip install '{name}.*\n.*SBICOMPARE_{name.upper()}_PYTHON"
    with pytest.raises(sc.InputError, match="Cannot run the interpreter" + remedy):
        sc.infer(task, name, python=tmp_path / "missing")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    with pytest.raises(sc.InputError, match=f"{name} is not installed" + remedy):
        sc.infer(task, name, python=tmp_path / "env" / "bin" / "python")


@pytest.mark.parametrize("options", [{"python": 3}, {"python": ""}, {"particles": 1}])
def test_invalid_option_is_refused(options):
    with pytest.raises(sc.InputError, match=next(iter(options))):
        sc.method("pyabc", **options)


def test_interpreter_is_option_then_variable_then_current(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to(sys.executable)
    monkeypatch.delenv("SBICOMPARE_PYABC_PYTHON", raising=False)
    assert sc.method("pyabc").algorithm.python == sys.executable
    monkeypatch.setenv("SBICOMPARE_PYABC_PYTHON", "other/python")
    assert sc.method("pyabc").algorithm.python == str(tmp_path / "other" / "python")
    assert sc.method("pyabc", python="./link").algorithm.python == str(tmp_path / "link")


def test_child_is_isolated_from_parent_paths(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('shadowed')")
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\necho activating\nexec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    result = StandInNPE(python=wrapper).call_function("describe_interpreter", {})
    assert result["prefix"] == sys.prefix
    assert not {"", str(tmp_path), str(SCRIPT_DIRECTORY), str(STAND_IN.parent)} & set(result["path"])


def test_version_is_in_cache_key_and_checked(gaussian, tmp_path):
    def run_study(method):
        study = sc.Study(gaussian, method, 100, metrics=[], datasets=0)
        return sc.run(study, tmp_path, workers=0, progress=False).to_pandas().query("method == 'StandInNPE'").iloc[0]

    current, outdated = StandInNPE(), StandInNPE()
    assert current.version == np.__version__
    object.__setattr__(outdated, "version", "0.1")
    assert run_study(current).status == "ok"
    assert "but had 0.1" in run_study(outdated).reason  # a cached result would have been "ok"


def test_keyboard_interrupt_stops_child(tmp_path):
    def interrupt_main_thread():
        wait_until((tmp_path / "pid").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt_main_thread).start()
    with pytest.raises(KeyboardInterrupt):
        StandInNPE().call_function("sleep_forever", {"pid_file": str(tmp_path / "pid")})
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_child_exits_when_parent_is_killed(tmp_path):
    program = (
        "import sys; from sbicompare.methods.external.process import call_script;"
        "call_script(sys.executable, sys.argv[1], 'numpy', 'sleep_forever', {'pid_file': sys.argv[2]}, {})"
    )
    with subprocess.Popen([sys.executable, "-c", program, STAND_IN, tmp_path / "pid"]) as parent:
        try:
            wait_until((tmp_path / "pid").exists, timeout=90)
            child = psutil.Process(int((tmp_path / "pid").read_text()))
        finally:
            parent.kill()

    def has_child_exited():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_child_exited)


@pytest.mark.parametrize("script", sorted(SCRIPT_DIRECTORY.glob("*.py")), ids=lambda path: path.name)
def test_script_syntax_is_valid_in_older_python(script):
    assert ast.parse(script.read_text(encoding="utf-8"), feature_version=(3, 11)).body

"""A stored result is reused exactly while everything that it depends on is unchanged."""

import functools
import os
import pickle
import re
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import pandas
import pytest
import torch
from scipy import interpolate, stats
from torch import nn
from torch.distributions import Normal, Uniform
from toy import FAST_ABC, make_toy

import sbicompare as sc
from sbicompare.core.inspection.snapshot import Snapshot
from sbicompare.core.inspection.user_modules import is_library_file
from sbicompare.engine.serialisation import serialise_value
from sbicompare.study import job_graph, plan
from sbicompare.tasks.identity import probe_simulator, verify_simulator
from sbicompare.tasks.loading import load_object

TASK_FILE = """
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.distributions import Uniform

import sbicompare as sc

SETTINGS, LIST, FROZEN, calls = {"dict": 1.0, "calls": 0}, [2.0], frozendict(a=3.0), []


class Settings:
    shared = 4.0

    def __init__(self):
        self.own = 5.0


settings = Settings()


def simulate(theta):
    SETTINGS["calls"] += 1
    calls.append(len(theta))
    x = theta + torch.randn_like(theta)
    if (rare := theta > 0.995).any():
        named = float((Path(__file__).parent / "named.txt").read_text())
        x += rare * (SETTINGS["dict"] + LIST[0] + FROZEN["a"] + settings.shared + settings.own + named)
    return x + (theta > 0.995) * float(np.loadtxt(__file__[:-7] + "opened" + ".txt"))


@dataclass(frozen=True, slots=True)
class Nearest:
    count: int = 0

    def run(self, problem, simulator, observation, ess):
        simulations = simulator.from_prior(simulator.budget)
        order = (simulations.x - observation).abs()[:, 0].argsort()
        return sc.Posterior(problem.prior.names, simulations.theta[order[:100]])


method = Nearest()
task = sc.Task("t", {"a": Uniform(0.0, 1.0)}, simulate, [0.5])
"""
MODEL_FILE = """
[priors]
rate = "Uniform(0, 1e-7)"
[constants]
scale = 1e7
[initial]
X = 100
[transitions]
death = "X -> : scale * rate * X"
[observe]
y = "Poisson(X)"
"""


@pytest.fixture
def task_file(tmp_path):
    (tmp_path / "task.py").write_text(TASK_FILE)
    (tmp_path / "named.txt").write_text("6.0")
    (tmp_path / "opened.txt").write_text("7.0")
    return tmp_path / "task.py"


def edit_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def list_job_keys(task, method=FAST_ABC, metrics=()):
    return set(plan.Plan(sc.Study(task, method, 1000, metrics=metrics)).jobs)


def list_file_job_keys(path):
    return list_job_keys(str(path), load_object(str(path), "method"))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        *(("task.py", f"{value}.0", "9.0") for value in (2, 3, 4, 5)),
        ("task.py", '"dict": 1.0', '"dict": 9.0'),
        ("task.py", "[:100]", "[:150]"),
        ("task.py", "count: int = 0", "count: int = 1"),
        ("named.txt", "6", "9"),
        ("opened.txt", "7", "9"),
    ],
)
def test_edit_that_no_probe_reaches_changes_the_keys(task_file, file, old, new):
    before = list_file_job_keys(task_file)
    edit_file(task_file.with_name(file), old, new)
    assert before.isdisjoint(list_file_job_keys(task_file))


def test_comments_counters_and_pickling_do_not_change_the_keys(task_file):
    task, method = sc.get_task(str(task_file)), load_object(str(task_file), "method")
    before = list_job_keys(task, method)
    assert list_job_keys(task, pickle.loads(serialise_value(method))) == list_job_keys(task, method) == before
    edit_file(task_file, "    def run(", "    # A comment.\n\n    def run(")
    edit_file(task_file, "def simulate(theta):\n", '# Another.\ndef simulate(theta):\n    """A docstring."""\n')
    assert list_file_job_keys(task_file) == before


def test_code_without_source_is_told_apart():
    functions = [eval(f"lambda x: x[:{end}]") for end in (100, 1500, 100)]
    first, second, third = (Snapshot(function).tree for function in functions)
    assert first == third != second


@pytest.mark.parametrize(
    "make_container",
    [
        lambda value: pandas.DataFrame({"a": [1.0, value]}),
        lambda value: types.MappingProxyType({"a": value}),
        lambda value: types.SimpleNamespace(a=[value] * 1000),
        lambda value: re.compile(str(value)),
        lambda value: functools.cache(lambda: value),
        lambda value: torch.no_grad()(lambda: value),
        lambda value: stats.norm(value),
        lambda value: interpolate.CubicSpline([0, 1, 2], [0, value, 1]),
    ],
)
def test_constant_in_any_container_is_in_the_snapshot(make_container):
    first, same, other = (Snapshot(make_container(value)).tree for value in (2.0, 2.0, 3.0))
    assert first == same != other


def test_lambdas_on_one_line_are_told_apart():
    first, second = (lambda x: x + 1, lambda x: x + 2)
    assert Snapshot(first).tree != Snapshot(second).tree


def test_package_source_is_in_the_keys(monkeypatch):
    before = list_job_keys(make_toy())
    monkeypatch.setattr(job_graph, "hash_package", lambda: "edited")
    assert before.isdisjoint(list_job_keys(make_toy()))


def test_added_embedding_keeps_sbc_working(tmp_path):
    for embedding in (None, lambda: nn.Linear(5, 2)):
        options = {"datasets": 20, "workers": 0, "progress": False}
        (entry,) = sc.compare(make_toy(embedding=embedding), [FAST_ABC], 500, tmp_path, **options).entries
        assert entry.sbc.datasets == 20 and entry.given == "the data"


def test_embedding_with_fresh_weights_resumes_and_repeats():
    tasks = [make_toy(embedding=nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 2))) for _ in range(2)]
    assert list_job_keys(tasks[0], "npe") == list_job_keys(tasks[1], "npe")
    first, second = (sc.infer(task, "npe", 200, seed=0, ess=10, ensemble=1, effort=0.01).draws for task in tasks)
    assert torch.equal(first, second)


def test_pretrained_embedding_keeps_its_weights():
    embedding = nn.Linear(5, 1)
    nn.init.ones_(embedding.weight)
    assert torch.equal(make_toy(embedding=embedding).embedding().weight, torch.ones(1, 5))


def test_worker_with_another_copy_of_a_file_is_refused(task_file):
    task = sc.get_task(str(task_file))
    probe = probe_simulator(task)
    verify_simulator(task, "same", probe)
    edit_file(task_file.with_name("opened.txt"), "7", "9")
    with pytest.raises(sc.InferenceError, match=r"opened\.txt differs"):
        verify_simulator(task, "edited", probe)
    with pytest.raises(sc.InferenceError, match="does not match"):
        verify_simulator(make_toy(lambda theta: theta.expand(-1, 5)), "other", probe_simulator(make_toy()))


def test_assignment_to_an_imported_module_reaches_workers(tmp_path):
    (tmp_path / "settings_module.py").write_text("SHIFT = 0\ndef simulate(theta):\n    return theta + SHIFT\n")
    os.utime(tmp_path / "settings_module.py", (0, 0))
    code = (
        "import settings_module, torch, sbicompare as sc; settings_module.SHIFT = 5; "
        "task = sc.Task('t', {'a': torch.distributions.Normal(0, 1)}, settings_module.simulate, workers=2); "
        "print(task.simulate([[1.0]]).item())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "6.0\n"


def test_distribution_on_pythonpath_is_a_library(tmp_path):
    for name in ("library/__init__.py", "mine.py", "library-1.0.dist-info/RECORD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("library/__init__.py,,\n")
    assert is_library_file(str(tmp_path / "library" / "__init__.py")) and not is_library_file(str(tmp_path / "mine.py"))
    assert is_library_file(str(Path(sysconfig.get_path("stdlib")) / "os.py"))


def test_load_fit_refuses_an_edited_model_file(tmp_path):
    def load_model(text):
        (tmp_path / "model.toml").write_text(text)
        return sc.get_task(tmp_path / "model.toml").observe([60, 40])

    sc.fit(load_model(MODEL_FILE), FAST_ABC, 200, seed=0).save(tmp_path)
    assert sc.load_fit(tmp_path, load_model("# A comment.\n" + MODEL_FILE)).simulations == 200
    with pytest.raises(sc.InputError, match="simulator has changed"):
        sc.load_fit(tmp_path, load_model(MODEL_FILE.replace("1e7", "2e7")))
    with pytest.raises(sc.InputError, match="another prior"):
        sc.load_fit(tmp_path, load_model(MODEL_FILE.replace("1e-7", "1e-6")))


def test_load_fit_accepts_only_edits_that_change_no_simulation(task_file, tmp_path):
    sc.fit(str(task_file), FAST_ABC, 1000, seed=0).save(tmp_path)
    edit_file(task_file, "rare", "selected")
    assert sc.load_fit(tmp_path, str(task_file)).simulations == 1000
    edit_file(task_file, "[2.0]", "[9.0]")
    with pytest.raises(sc.InputError, match="simulator has changed"):
        sc.load_fit(tmp_path, str(task_file))
    assert sc.load_fit(tmp_path, str(task_file), check_simulator=False).simulations == 1000


def test_load_fit_refuses_other_summaries_and_embeddings(tmp_path):
    sc.fit(make_toy(summaries=lambda x: x.mean(1)), FAST_ABC, 200, seed=0).save(tmp_path / "summaries")
    with pytest.raises(sc.InputError, match="summaries or embedding"):
        sc.load_fit(tmp_path / "summaries", make_toy(summaries=lambda x: x.sum(1)))
    tanh, relu = (make_toy(embedding=nn.Sequential(nn.Linear(5, 2), layer)) for layer in (nn.Tanh(), nn.ReLU()))
    sc.fit(tanh, "npe", 200, seed=0, ensemble=1, effort=0.01).save(tmp_path / "embedding")
    assert sc.load_fit(tmp_path / "embedding", tanh).simulations == 200
    with pytest.raises(sc.InputError, match="summaries or embedding"):
        sc.load_fit(tmp_path / "embedding", relu)


def test_fit_reads_a_frame_by_name_and_by_time():
    def simulate(theta):
        return theta[:, None] * torch.tensor([[1.0], [2.0], [3.0]]) + 0.3 * torch.randn(len(theta), 3, 2)

    frame = pandas.DataFrame({"day": [1, 2, 3], "a": [1.0, 2.0, 3.0], "b": [-1.0, -2.0, -3.0]})
    task = sc.Task("t", {"a": Normal(0.0, 1.0), "b": Uniform(-2.0, 2.0)}, simulate, frame, columns=["a", "b"])
    fit, shuffled = sc.fit(task, FAST_ABC, 1000, seed=0), frame[["b", "day", "a"]][::-1]
    assert torch.equal(fit.posterior(shuffled, seed=0).draws, fit.posterior(seed=0).draws)
    assert torch.equal(fit.posteriors([shuffled], seed=0)[0].draws, fit.posterior(seed=0).draws)


def test_fit_refuses_data_from_another_weekday():
    monday, thursday = (
        pandas.DataFrame({"date": pandas.date_range(day, periods=9), "cases": 2})
        for day in ("2024-01-01", "2024-01-04")
    )
    fit = sc.fit(sc.get_task("seit4l-surveillance").observe(monday), FAST_ABC, 200, seed=0)
    with pytest.raises(sc.InputError, match="weekdays"):
        fit.posterior(thursday)


def test_named_simulator_outputs_are_read_by_name():
    def simulate(theta):
        return pandas.DataFrame({"deaths": [1.0, 2.0], "cases": [10.0, 20.0]})

    task = sc.Task("t", {"a": Normal(0.0, 1.0)}, simulate, batched=False, columns=["cases", "deaths"])
    assert task.simulate([[0.0]]).tolist() == [[[10, 1], [20, 2]]]

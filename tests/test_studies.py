import csv
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pandas
import psutil
import pytest
import torch

import sbicompare as sc
from sbicompare.cli import main
from sbicompare.engine import store
from sbicompare.study.plan import Plan
from sbicompare.study.run_directory import write_table

HELPER = """
import torch

def noise(theta):
    return torch.where(theta > 50, 1.0, 0.5) * torch.randn_like(theta)
"""
TASK = """
from torch.distributions import Normal
import sbicompare as sc
import noise_helper

task = sc.Task(
    "mine",
    {"mu": Normal(0.0, 1.0)},
    lambda theta: theta + noise_helper.noise(theta),
    log_likelihood=lambda theta, x: Normal(theta, 0.5).log_prob(x).sum(1),
)
"""
STUDY = """
tasks = [{ task = "mine.py", data = "data.csv" }]
methods = [{ method = "rejection-abc", learn = false }, { method = "smc-abc", textbook = true }]
budgets = [2000]
seeds = [0, 1]
metrics = ["predictive", "sbc"]
datasets = 20
"""
FAST_ABC = sc.method("rejection-abc", learn=False)
COMMAND = [sys.executable, "-m", "sbicompare"]


def write_study(directory, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "noise_helper", raising=False)
    files = {"noise_helper.py": HELPER, "mine.py": TASK, "study.toml": STUDY, "data.csv": "y\n1\n"}
    for name, text in files.items():
        (directory / name).write_text(text)
    return directory / "study.toml"


@pytest.fixture
def study(tmp_path, monkeypatch):
    return write_study(tmp_path, monkeypatch)


def run_study(study, out, **options):
    return sc.run(study, out, **{"workers": 0, "progress": False} | options)


def read_outputs(directory):
    with (directory / "results.csv").open(encoding="utf-8") as file:
        rows = [row | {"seconds": None} for row in csv.DictReader(file)]
    return rows, {path.name: path.read_text() for path in directory.glob("draws/**/*.csv")}


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    """The directory of one run of the study in this process."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    with pytest.MonkeyPatch.context() as patch:
        run_study(write_study(directory, patch), directory / "out")
    sys.modules.pop("noise_helper", None)
    return directory / "out"


def list_stored_files(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.glob("pieces/[!.]*.npz")}


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_resuming_after_kill_full_disk_or_corruption_gives_identical_results(
    study, uninterrupted_run, tmp_path, monkeypatch
):
    out = tmp_path / "broken"
    drivers = [subprocess.Popen([*COMMAND, "run", study, "--out", out, "--workers", "1"]) for _ in range(2)]
    wait_until(lambda: len(list_stored_files(out)) > 12)
    children = [child for process in drivers for child in psutil.Process(process.pid).children()]
    for process in drivers:
        process.kill()
        process.wait()
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert len(list_stored_files(out)) < len(list_stored_files(uninterrupted_run))
    assert "stopped before it ran" in repr(sc.report(out).rows)

    def raise_disk_full(path, contents):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(store, "write_bytes", raise_disk_full)
        run_study(study, out)
    stored_before = list_stored_files(out)
    run_study(study, out)
    assert (
        read_outputs(out) == read_outputs(uninterrupted_run) and stored_before.items() <= list_stored_files(out).items()
    )
    damaged = next(out.glob("pieces/sbc-*.npz"))
    damaged.write_bytes(damaged.read_bytes()[:300])
    run_study(study, out)
    assert read_outputs(out) == read_outputs(uninterrupted_run) and not (out / "earlier").exists()


def test_only_new_jobs_run(gaussian, tmp_path):
    def list_added_jobs(**changes):
        before = list_stored_files(tmp_path)
        results = run_study(sc.Study(gaussian, **settings | changes), tmp_path, pieces_only=True)
        assert before.items() <= list_stored_files(tmp_path).items()
        return sorted(name.split("-")[0] for name in list_stored_files(tmp_path).keys() - before.keys()), results

    settings = {"methods": FAST_ABC, "budgets": 2000, "metrics": []}
    assert list_added_jobs()[0] == ["bank", "bank", "fit", "posterior"]
    assert list_added_jobs()[0] == []
    assert list_added_jobs(metrics="predictive")[0] == ["predictive"]
    assert list_added_jobs(observations=[1, 2])[0] == ["posterior"]
    assert list_added_jobs(methods=[FAST_ABC, "prior"])[0] == ["posterior"]
    kinds, results = list_added_jobs(budgets=[2000, 3000])
    assert kinds == ["bank", "fit", "posterior"]
    assert torch.equal(results.comparisons[0].entries[1].posterior.draws, sc.infer(gaussian, FAST_ABC, 3000, 0).draws)
    assert list_added_jobs(observations=[[1.0, float("nan")]])[0] == ["bank", "bank", "fit", "posterior"]


@pytest.mark.parametrize("name", ["seit4l", "seit4l-surveillance"])
def test_simulations_split_into_jobs_equal_one_batch(name):
    (result,) = run_study(sc.Study(name, FAST_ABC, 2500, metrics=[]), None).comparisons
    assert torch.equal(result.entries[0].posterior.draws, sc.infer(name, FAST_ABC, 2500, 0).draws)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("noise_helper.py", "0.5", "0.7"),
        ("noise_helper.py", "50, 1.0", "50, 2.0"),  # where no probe goes
        ("mine.py", "theta + noise", "theta - noise"),
        ("mine.py", "Normal(0.0, 1.0)", "Normal(0.0, 1.1)"),
        ("data.csv", "1", "2"),
    ],
)
def test_edit_invalidates_stored_results(study, tmp_path, file, old, new):
    def count_posteriors():
        run_study(study, tmp_path / "out", pieces_only=True)
        return len(list(tmp_path.glob("out/pieces/posterior-*")))

    study.write_text(STUDY.replace('["predictive", "sbc"]', "[]").replace("[0, 1]", "0"))
    assert count_posteriors() == 2
    (tmp_path / file).write_text("# a comment changes nothing\n" * file.endswith(".py") + (tmp_path / file).read_text())
    assert count_posteriors() == 2
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    assert count_posteriors() == 4


def test_edited_dictionary_invalidates_stored_results(gaussian, tmp_path):
    settings, calls = {"noise": 0.5}, []

    def simulator(theta):
        calls.append(len(theta))
        return theta + settings["noise"] * torch.randn_like(theta)

    study = sc.Study(sc.Task("t", gaussian.prior, simulator, [1.0, 0.0]), FAST_ABC, 4000, metrics=[])
    run_study(study, tmp_path, pieces_only=True)
    assert "Nothing is left" in sc.dry_run(study, tmp_path)
    settings["noise"] = 2.0
    posterior = run_study(study, tmp_path, pieces_only=True).comparisons[0].entries[0].posterior
    assert posterior.std[0] == pytest.approx(0.8**0.5, rel=0.1)


def test_failed_jobs_are_recorded_and_other_jobs_continue(study, tmp_path, capsys):
    (tmp_path / "bad.py").write_text(
        "import os, time\n"
        "class Bad:\n"
        "    def __init__(self, name, act): self.name, self.act = name, act\n"
        "    def run(self, *arguments): self.act()\n"
        "dies, hangs = Bad('dies', lambda: os._exit(3)), Bad('hangs', lambda: time.sleep(600))\n"
        "raises = Bad('raises', lambda: 1 / 0)\n"
    )
    methods = '["bad.py:dies", "bad.py:hangs", "bad.py:raises", "prior"]'
    study.write_text(f'{STUDY.splitlines()[1]}\nmethods = {methods}\nmetrics = ["predictive"]\ntime_limit = 2')
    assert main(["run", str(study), "--out", str(tmp_path / "out"), "--workers", "2"]) == 1
    reasons = {row["method"]: row["reason"] for row in read_outputs(tmp_path / "out")[0]}
    assert "died" in reasons["dies"] and "time limit of 2 s" in reasons["hangs"] and not reasons["prior"]
    assert "ZeroDivisionError" in reasons["raises"] and "Do not trust hangs" in capsys.readouterr().out


def test_dask_worker_loss_gives_identical_results(study, uninterrupted_run, tmp_path, tmp_path_factory):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    address, dask, out = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"], tmp_path / "cluster"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", str(port)], *[["worker", address, "--nthreads", "1"]] * 2]
    # The workers start elsewhere, and cannot import the user's helper.
    cluster = [subprocess.Popen([*dask, *each, *local], cwd=tmp_path_factory.mktemp("node")) for each in commands]
    try:
        from distributed import Client

        with Client(address, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        driver = subprocess.Popen([*COMMAND, "run", study, "--out", out, "--scheduler", address])
        wait_until(lambda: len(list_stored_files(out)) > 12 or driver.poll() is not None)
        for process in (killed_worker := psutil.Process(cluster[1].pid), *killed_worker.children()):
            process.kill()
        assert driver.poll() is None and driver.wait(200) == 0
    finally:
        for process in cluster[::-1]:
            process.terminate()
            process.wait()
    assert read_outputs(out) == read_outputs(uninterrupted_run)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
def test_sigint_exits_without_traceback(study, tmp_path):
    process = subprocess.Popen([*COMMAND, "run", study, "--out", tmp_path / "out"], stderr=subprocess.PIPE, text=True)
    wait_until(lambda: list_stored_files(tmp_path / "out"))
    process.send_signal(signal.SIGINT)
    error = process.communicate(timeout=30)[1]
    assert process.returncode == 130 and "Traceback" not in error and "same command again" in error


def test_dry_run_counts_jobs_and_writes_nothing(study, tmp_path, capsys):
    assert main(["run", str(study), "--out", str(tmp_path / "out"), "--dry-run"]) == 0
    lines = {line.split()[0]: line.split()[1:4] for line in capsys.readouterr().out.splitlines() if line}
    assert lines["fit"] == ["2", "2", "0"] and lines["posterior"] == ["4", "4", "4,000"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tasks = ", "Cannot read the study"),
        ("methods = 'npe'", "names no tasks"),
        ("tasks = 'sir'\nbudget = 100", "Did you mean 'budgets'"),
        ("tasks = 'sir'\nmethods = ['npe', 'npe']", "listed twice"),
        ("tasks = 'sir'\nmethods = [{ method = 'npe', epochs = 3 }]", "Unknown option"),
        ("tasks = 'sir'\nbudgets = 1e12", "budget must be"),
        ("tasks = 'sir'\nmetrics = 'sbcc'", "Did you mean 'sbc'"),
        ("tasks = 'sir'\ntime_limit = '1h'", "time_limit must be"),
    ],
)
def test_invalid_study_file_raises_input_error(text, message, tmp_path):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(sc.InputError, match=message):
        run_study(tmp_path / "study.toml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_missing_extra_is_named(gaussian, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(sc.InputError, match=r"pip install .\.\[dask\]"):
        sc.run(sc.Study(gaussian, "prior"), scheduler="tcp://127.0.0.1:1")


def test_table_cells_are_escaped(tmp_path):
    write_table(tmp_path / "table", pandas.DataFrame({"R_0 %": [r"=\input{x}", "a&b"], "c2st": [0.123456, None]}))
    assert Path(tmp_path / "table.csv").read_text().splitlines()[1:] == [r"'=\input{x},0.1235", "a&b,"]
    latex = (tmp_path / "table.tex").read_text()
    assert r"R\_0 \%" in latex and r"a\&b" in latex and r"\input" not in latex


SETTINGS = {"sd": 1.0}


@dataclass(frozen=True, slots=True)
class NoiseMethod:
    scale: float = 1.0

    def run(self, problem, simulator, observation, ess):
        if observation[0] > 100:
            raise ValueError("too large")
        draws = self.scale * SETTINGS["sd"] * torch.randn(2000, 2)
        return sc.Posterior(problem.prior.names, draws, info={"largest": draws.max()})


def test_method_settings_are_in_the_job_key(gaussian, tmp_path, monkeypatch):
    def measure_sds():
        study = sc.Study(gaussian, [NoiseMethod(), sc.method(NoiseMethod(5.0), label="wide")], metrics=[])
        return [
            float(each.posterior.std[0]) for each in run_study(study, tmp_path, pieces_only=True).comparisons[0].entries
        ]

    assert measure_sds() == pytest.approx([1, 5], rel=0.1)
    monkeypatch.setitem(SETTINGS, "sd", 2.0)
    assert measure_sds() == pytest.approx([2, 10], rel=0.1)


def test_failed_observation_does_not_affect_sbc_of_another(gaussian):
    results = run_study(
        sc.Study(gaussian, NoiseMethod(), observations=[[200.0, 0.0], [0.0, 0.0]], metrics="sbc", datasets=20), None
    )
    assert [(row["status"], row["sbc_failed_datasets"]) for row in results.rows] == [("failed", None), ("ok", 0)]


def test_dates_that_change_the_model_do_not_share_its_simulations():
    tables = [
        pandas.DataFrame({"date": pandas.date_range(day, periods=9), "cases": 2})
        for day in ("2024-01-01", "2024-01-04")
    ]
    plan = Plan(sc.Study("seit4l-surveillance", FAST_ABC, 1000, tables, metrics=[]))
    assert sum(job.stage == "simulations" for job in plan.jobs.values()) == 2


def test_report_keeps_outputs_if_the_store_is_missing(gaussian, tmp_path):
    for method in (NoiseMethod(), "prior"):
        run_study(sc.Study(gaussian, method, metrics=[]), tmp_path)
    assert sc.load_run(next(tmp_path.glob("earlier/*"))).rows[0]["status"] == "ok"
    before = read_outputs(tmp_path)
    shutil.rmtree(tmp_path / "pieces")
    assert main(["report", str(tmp_path)]) == 2 and read_outputs(tmp_path) == before

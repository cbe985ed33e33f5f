"""Crashes, damage and limits lose no work."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.distributions import Normal
from toy import FAST_ABC, make_toy, simulate_toy
from tqdm.auto import tqdm

import sbicompare as sc
from sbicompare.core import storage
from sbicompare.core.errors import DamagedFileError
from sbicompare.engine.executors import Workers
from sbicompare.engine.jobs import Job
from sbicompare.engine.scheduler import run_jobs
from sbicompare.engine.store import Store
from sbicompare.study import trial


def compute_toy_log_likelihood(theta, x):
    return Normal(theta, 1.0).log_prob(x).sum(1)


def run_toy(directory, task=None):
    return sc.run(sc.Study(task or make_toy(), FAST_ABC, 500, metrics=[]), directory, workers=0, progress=False)


def crash_in_the_tail(theta):
    if (theta > 1.64).any():
        os.kill(os.getpid(), signal.SIGSEGV)
    return simulate_toy(theta)


def start_child_and_hang(theta):
    subprocess.run("sleep 601 & sleep 601", shell=True)


@pytest.mark.parametrize(
    ("simulator", "reason"),
    [(crash_in_the_tail, "died"), (lambda theta: sys.exit(0), "sys.exit"), (start_child_and_hang, "time limit")],
)
def test_simulator_failure_is_recorded_and_the_rest_continue(simulator, reason, monkeypatch):
    monkeypatch.setattr(trial, "_MIN_TIMEOUT", 2)
    tqdm.get_lock()  # the first progress bar starts multiprocessing's resource tracker, which is a lasting child
    task, children = make_toy(simulator, log_likelihood=compute_toy_log_likelihood), psutil.Process().children()
    time_limit = 2 if reason == "time limit" else None
    result = sc.compare(task, [FAST_ABC, "prior"], 2000, datasets=0, time_limit=time_limit, workers=1, progress=False)
    abc, prior = result.entries
    assert result.failed and abc.status == "failed" and reason in abc.reason
    assert prior.c2st.accuracy > 0.65
    assert set(psutil.Process().children()) <= set(children)
    assert not [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", "601"]]


def test_exit_in_a_simulator_is_an_error():
    with pytest.raises(sc.InferenceError, match=r"sys\.exit\(0\)"):
        sc.infer(make_toy(lambda theta: sys.exit(0)), FAST_ABC, 200)


def test_any_flipped_bit_is_detected_or_harmless(tmp_path):
    path, arrays = tmp_path / "record.npz", {"a": torch.arange(6.0), "b": torch.ones(2, 2)}
    contents = storage.encode_record(storage.Record({"value": 1}, arrays))
    for index in range(len(contents)):
        damaged = bytearray(contents)
        damaged[index] ^= 1 << index % 8
        path.write_bytes(damaged)
        try:
            header, loaded = storage.load_record(path)
        except DamagedFileError:
            continue
        assert header["value"] == 1 and loaded.keys() == arrays.keys()
        assert all(torch.equal(loaded[name], arrays[name]) for name in arrays)


def test_damaged_and_missing_outputs_are_rebuilt(tmp_path):
    run_toy(tmp_path)
    outputs = [
        tmp_path / name for name in ("results.csv", "draws/rejection-abc-500.csv", "draws/rejection-abc-500.npz")
    ]
    expected = [path.read_bytes() for path in outputs]
    outputs[0].write_bytes(b"")
    outputs[2].unlink()
    run_toy(tmp_path)
    assert [path.read_bytes() for path in outputs] == expected and not (tmp_path / "earlier").exists()
    (stored,) = tmp_path.glob("pieces/posterior-*")
    stored.write_bytes(expected[2][:5000] + bytes([expected[2][5000] ^ 1]) + expected[2][5001:])
    run_toy(tmp_path)
    assert torch.equal(sc.load_posterior(stored).draws, sc.load_posterior(outputs[2]).draws)


def test_run_opens_under_any_directory_name_and_after_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = run_toy("earlier/x").comparisons[0].entries[0].posterior.draws
    results = sc.load_run("earlier/x")
    monkeypatch.chdir(tmp_path / "earlier")
    assert torch.equal(results.comparisons[0].entries[0].posterior.draws, expected)


def test_inputs_stay_and_moves_are_announced(tmp_path, capsys):
    data, notes = tmp_path / "results.csv", tmp_path / "draws" / "notes.txt"
    data.write_text("y\n0.9\n1.4\n0.2\n-0.3\n1\n")
    notes.parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(sc.InputError, match=r"results\.csv is an input"):
        run_toy(tmp_path, make_toy().observe(data))
    assert data.read_text().startswith("y\n")
    run_toy(tmp_path)
    (archived,) = tmp_path.glob("earlier/*/results.csv")
    assert archived.read_text().startswith("y\n") and notes.exists() and str(archived.parent) in capsys.readouterr().err


def test_newer_format_is_refused_and_left_unchanged(tmp_path, monkeypatch):
    run_toy(tmp_path)
    sc.fit(make_toy(), FAST_ABC, 200, seed=0).save(tmp_path / "fit")
    manifest = (tmp_path / "run.json").read_bytes()
    monkeypatch.setattr(storage, "FORMAT", storage.FORMAT - 1)
    for open_stored in (
        lambda: sc.load_run(tmp_path),
        lambda: run_toy(tmp_path),
        lambda: sc.load_fit(tmp_path / "fit", make_toy()),
        lambda: sc.load_posterior(tmp_path / "draws" / "rejection-abc-500.npz"),
    ):
        with pytest.raises(sc.InputError, match="newer sbicompare"):
            open_stored()
    assert (tmp_path / "run.json").read_bytes() == manifest


def test_unwritable_cache_keeps_the_reference(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SBICOMPARE_CACHE", str(tmp_path / "file" / "cache"))
    posterior = sc.reference(make_toy(log_likelihood=compute_toy_log_likelihood), ess=400)
    assert posterior.mean.item() == pytest.approx(3.2 / 6, abs=0.05)


def test_cluster_without_workers_is_reported(tmp_path, capsys):
    thread_counts = iter([0, 1])
    workers = Workers(count_threads=lambda: next(thread_counts), remote=True)
    job = Job("score", "key", "label", 0, lambda: storage.Record({}, {}))
    assert list(run_jobs([job], Store(Path(tmp_path)), workers)) == [job]
    assert "no workers" in capsys.readouterr().err


def test_requests_beyond_the_limits_are_refused_before_simulating():
    def simulate(theta):
        raise AssertionError

    with pytest.raises(sc.InputError, match="budget must be"):
        sc.infer(make_toy(simulate), "npe", 1e8)
    with pytest.raises(sc.InputError, match="would not fit in memory"):
        sc.infer(sc.Task("t", {"a": Normal(0.0, 1.0)}, simulate, np.zeros(10**5)), "smc-abc", 1e7)
    with pytest.raises(sc.InputError, match=r"ess, with 200 parameter"):
        sc.infer(sc.Task("t", {"a": Normal(torch.zeros(200), 1.0)}, simulate, [0.0]), "npe", ess=1e6)


def test_ess_is_an_option_of_every_method(tmp_path):
    (tmp_path / "study.toml").write_text(
        'tasks = "two_moons"\nmethods = [{ method = "prior", ess = 50 }]\nmetrics = []'
    )
    (entry,) = sc.run(tmp_path / "study.toml", workers=0, progress=False).comparisons[0].entries
    assert len(entry.posterior.draws) == 250


def test_sbc_accepts_zero_workers():
    assert sc.sbc(make_toy(), FAST_ABC, 500, datasets=20, seed=0, workers=0).datasets == 20

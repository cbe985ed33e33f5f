"""Threads, interruption, memory and the cache of compiled code."""

import os
import signal
import subprocess
import sys
import threading
import tracemalloc

import numba
import numpy as np
import pytest
import torch

import sbicompare as sc
from sbicompare.models.compartments import jit

MODEL = """
    [priors]
    a = "Uniform(0, 1)"
    [initial]
    X = 1000
    [transitions]
    birth = "-> X : {rate}"
    death = "X -> : a * X"
    [observe]
    y = "Poisson(X)"
    [simulation]
    {method}
"""


@pytest.mark.parametrize("name", ["seit4l", "ebola"])
def test_threads_do_not_change_the_draws(name):
    task, results = sc.get_task(name), []
    theta = task.prior.sample(3000, seed=0)
    for thread_count in (2, 1):
        torch.set_num_threads(thread_count)
        results.append((task.simulate(theta, seed=0), task.log_likelihood(theta[:40], 64, seed=0)))
    assert all(map(torch.equal, *results, strict=False))


@pytest.mark.parametrize(
    ("rate", "method"),
    [
        ("1e5", ""),
        ("1e5 * (1 + sin(t))", ""),
        ("1e5", 'method = "tau-leap"\nstep = 1e-3'),
        ("1e5 * sin(1000 * t)^2", 'method = "ode"'),
    ],
)
def test_keyboard_interrupt_stops_a_call_that_would_take_hours(model, rate, method):
    task = model(MODEL.format(rate=rate, method=method), np.zeros(5000))
    task.model.warm_up()
    thread_count, timer = (
        threading.active_count(),
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)),
    )
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        task.simulate(torch.ones(1000, 1), seed=0)
    timer.join()
    assert threading.active_count() == thread_count


def test_memory_does_not_grow_with_times_beyond_the_output(model):
    text = MODEL.format(rate="1 + a * sin(t) * (t > a)", method='method = "tau-leap"\nstep = 1')
    task = model(text, np.zeros(20_000))
    task.model.warm_up()
    tracemalloc.start()
    x = task.simulate(torch.full((16, 1), 0.5), seed=0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.5 * x.nbytes


def test_a_second_process_compiles_nothing():
    code = "import sbicompare as sc; t = sc.get_task('seit4l'); t.simulate(t.prior.sample(2))"
    exec(code)
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    log = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    ).stdout
    assert "data loaded" in log and "data saved" not in log


def test_the_package_cache_is_used_where_numba_cannot_write(tmp_path, monkeypatch):
    """A file in place of each directory stands for a read-only install and home, which root could write to."""
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    (tmp_path / "read_only_module.py").write_text("def increment(x):\n    return x + 1\n")
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.setenv("SBICOMPARE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.syspath_prepend(tmp_path)
    assert jit.entry_point(__import__("read_only_module").increment)(1) == 2
    assert list((tmp_path / "cache").rglob("*.nbc"))

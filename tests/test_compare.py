import csv
import subprocess
import sys

import numpy as np
import pytest
import torch

import sbicompare as sc
from sbicompare.cli import main

USER_FILE = """
import torch
from torch.distributions import Normal
import sbicompare as sc

task = sc.Task(
    "mine",
    {"mu": Normal(0.0, 1.0)},
    lambda theta: theta + torch.randn(len(theta), 3),
    log_likelihood=lambda theta, x: Normal(theta, 1.0).log_prob(x).sum(1),
)
"""


class RaisingMethod:
    name = "=cmd|<script>$x$"

    def run(self, problem, simulator, observation, ess):
        raise KeyError("<b>oops")


class FewDrawsMethod:
    def run(self, problem, simulator, observation, ess):
        return sc.Posterior(problem.prior.names, 0.8 * observation + 0.2**0.5 * torch.randn(100, 2))


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_compare_ranks_and_writes_a_run(gaussian, tmp_path):
    npe = sc.method("npe", ensemble=1, effort=0.1)
    methods = ["prior", RaisingMethod(), FewDrawsMethod(), npe, "tempered-smc"]
    result = sc.compare(gaussian, methods, [2000], tmp_path, datasets=50, lc2st=True, workers=0, progress=False)
    assert [entry.method for entry in result.ranked][2:] == ["prior", "FewDrawsMethod", RaisingMethod.name]
    assert result.recommended_method == "tempered-smc" and "Do not trust FewDrawsMethod: it has too few" in repr(result)
    rows = {row["method"]: row for row in read_csv(tmp_path / "results.csv")}
    assert float(rows["npe"]["c2st"]) < 0.57 < 0.75 < float(rows["prior"]["c2st"])
    assert [rows[name]["sbc_passed"] for name in ("npe", "prior", "tempered-smc")] == ["True", "False", ""]
    assert (rows["npe"]["simulations"], rows["FewDrawsMethod"]["few_draws"], rows["prior"]["lc2st_p"]) == (
        "2000",
        "True",
        "unsupported",
    )
    assert (rows["'" + RaisingMethod.name]["status"], rows["'" + RaisingMethod.name]["reason"]) == (
        "failed",
        "KeyError: '<b>oops'",
    )
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script>" not in report and "<b>oops" not in report and report.count("<img") == 6
    stored = sc.load_posterior(tmp_path / "draws" / "npe-2000.npz")
    assert torch.equal(stored.draws, sc.infer(gaussian, npe, 2000, seed=0).draws)

    first = (tmp_path / "results.csv").read_text()
    sc.compare(gaussian, ["prior"], out=tmp_path, datasets=0, workers=0, progress=False)
    assert [path.read_text() for path in tmp_path.glob("earlier/*/results.csv")] == [first]


def test_ranking_without_a_reference_is_independent_of_worker_count(gaussian):
    task = sc.Task("=opaque", gaussian.prior, lambda theta: theta + 0.5 * torch.randn_like(theta), gaussian.observation)
    wide = sc.method("rejection-abc", label="wide", quantile=0.9, textbook=True)
    one, two = (
        sc.compare(task, ["prior", wide, "rejection-abc", "pmmh"], 2000, datasets=60, workers=n, progress=False)
        for n in (0, 2)
    )
    assert [entry.method for entry in one.ranked] == ["rejection-abc", "wide", "prior", "pmmh"]
    assert "has no reference" in repr(one) and one.ranked[-1].status == "unsupported"
    for first, second in zip(one.ranked[:3], two.ranked):
        assert torch.equal(first.posterior.draws, second.posterior.draws) and np.array_equal(
            first.sbc.ranks, second.sbc.ranks
        )


def test_check_infer_and_score_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(USER_FILE)
    (tmp_path / "data.csv").write_text("y\n1\n2\n1\n")
    task = ["mine.py:task", "--data", "data.csv"]

    assert main(["check", *task]) == 0
    assert "No problems found" in capsys.readouterr().out and (tmp_path / "runs/mine/prior_predictive.png").exists()
    assert main(["infer", *task, "rejection-abc", "--out", "draws.csv"]) == 0
    draws = np.array([float(row["mu"]) for row in read_csv(tmp_path / "draws.csv")])
    assert len(draws) == 4000 and (draws.mean(), draws.std()) == pytest.approx((1, 0.5), abs=0.1)

    np.savetxt("shifted.csv", np.random.default_rng(0).normal(1.5, 0.5, 4000), header="MU", comments="")
    capsys.readouterr()
    assert main(["score", *task, "shifted.csv"]) == 0
    assert float(capsys.readouterr().out.split()[1]) == pytest.approx(0.69, abs=0.02)


def test_check_finds_a_simulator_that_ignores_the_seed(gaussian):
    task = sc.Task(
        "t", gaussian.prior, lambda theta: theta.numpy() + np.random.default_rng().normal(size=theta.shape), [90.0, 0.0]
    )
    unseeded, far_out = sc.check(task).problems
    assert "same seed gave different data" in unseeded and "unlike any" in far_out
    shared = sc.Task("t", gaussian.prior, lambda theta: theta + torch.randn(2))
    assert "share their noise" in sc.check(shared).problems[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare flu", "Unknown task 'flu'"),
        ("compare seit4l --methods npe,abc", "Unknown method 'abc'"),
        ("compare seit4l --budget 10", "smallest workable budget"),
        ("infer seit4l npe --data nowhere.csv --out d.csv", "Cannot read nowhere.csv"),
        ("check nowhere.py:task", "no file nowhere.py"),
    ],
)
def test_invalid_command_prints_one_error_line(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    out, error = capsys.readouterr()
    assert not out and message in error and error.count("\n") == 1 and not list(tmp_path.iterdir())


def test_list_does_not_load_torch():
    code = "import sys; from sbicompare.cli import main; main(['list']); assert 'torch' not in sys.modules"
    assert "smc-abc" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_check_lists_the_columns_that_it_ignored(tmp_path):
    (tmp_path / "data.csv").write_text("day,cases,deaths\n1,0,0\n2,1,0\n3,4,1\n")
    assert "ignored deaths;" in sc.check(sc.get_task("seit4l").observe(tmp_path / "data.csv")).findings["data"]

"""The manual's examples run as written, and give the right answers. Titled blocks become files; others are executed."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy import stats

import sbicompare as sc
from sbicompare.cli import main
from sbicompare.results.metrics.registry import METRICS

BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
DOCS = Path(__file__).parent.parent / "docs"


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """Runs a page's examples, and returns the global variables of its Python blocks."""
    monkeypatch.chdir(tmp_path)
    metrics = dict(METRICS)

    def run_examples(page):
        variables = {}
        for language, title, code in BLOCK.findall((DOCS / f"{page}.md").read_text(encoding="utf-8")):
            if title:
                Path(title).write_text(code, encoding="utf-8")
            elif language == "python":
                exec(code, namespace := {"__name__": "__main__"})
                variables |= namespace
            elif language == "sh":
                assert all(main(shlex.split(line)[1:]) == 0 for line in code.splitlines())
        return variables

    yield run_examples
    for name in METRICS.keys() - metrics.keys():
        del METRICS[name]


def test_your_own_problem(run_page, capsys):
    truth = run_page("your-own-problem")["truth"]
    assert "2 3 NA 7 6 NA 12 11 9 5" in capsys.readouterr().out
    assert sc.load_run("runs/ward").recommended_method == "rejection-abc"
    # The random walk with drift is jointly normal with its observations.
    times, data = np.array([1.0, 2.0, 5.0]), [0.4, 1.9, 3.1]
    covariance = np.outer(times, times) + np.minimum.outer(times, times) + np.eye(3)
    assert truth.log_evidence == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(data), abs=0.05)
    assert truth.mean.item() == pytest.approx(times @ np.linalg.solve(covariance, data), abs=0.05)


def test_data_files(run_page):
    assert run_page("data-files")["task"].observation.tolist() == [2, 5, 8]


def test_model_files(run_page, capsys):
    run_page("model-files")
    printed = capsys.readouterr().out
    assert "[100, 10]" in printed and "nan" not in printed and "inf" not in printed


def test_trajectories(run_page):
    variables = run_page("trajectories")
    trajectories, summary = variables["trajectories"], variables["summary"]
    assert summary.loc["R0"].tolist() == pytest.approx((summary.loc["beta"] / 0.3).tolist())
    assert (trajectories["S"] + trajectories["I"] + trajectories["R"] == 500).all()
    table = pandas.read_csv("runs/school/forecast.csv").query("quantity == 'I' and quantile == 0.5")
    assert table.date.iloc[-1] == "2024-03-02" and table.value.tolist() == trajectories.quantile("I", 0.5).tolist()


def test_methods(run_page):
    variables = run_page("methods")
    tolerances = [generation["epsilon"] for generation in variables["textbook"].info["history"]]
    assert tolerances == sorted(tolerances, reverse=True) and variables["textbook"].simulations == 5000
    # The reporting rate's posterior, by importance sampling with an independent filter, is 0.689 with sd 0.043.
    assert variables["textbook"].mean[2].item() == pytest.approx(0.689, abs=0.1)


def test_diagnostics(run_page):
    variables = run_page("diagnostics")
    assert list(variables["calibration"].coverage(0.9).values()) == pytest.approx([0.9, 0.9], abs=0.13)
    # Both modes of two_moons are mirror images about theta_1 + theta_2 = 0.
    assert (variables["posterior"].sample(2000, seed=0).sum(1) > 0).double().mean() == pytest.approx(0.5, abs=0.2)


def test_studies(run_page):
    run_page("studies")
    scores = sc.load_run("runs/study").to_pandas().groupby("method").c2st
    assert scores.count()[["prior", "textbook"]].tolist() == [4, 4]
    assert scores.max()["tempered-smc"] < 0.55 < scores.mean()["textbook"] < 0.95 < scores.min()["prior"]


def test_extending(run_page):
    variables = run_page("extending")
    for posterior in (variables["nearest"], variables["linear"]):
        assert (posterior.mean.item(), posterior.std.item()) == pytest.approx((1, 3**-0.5), abs=0.08)
    # The exact posterior is N(x / 2, 0.05), and the prior's median is 0.
    expected = sc.get_task("gaussian_linear").observation.abs().max().item() / 2 / 0.05**0.5
    assert variables["results"].rows[0]["median_error"] == pytest.approx(expected, abs=0.1)

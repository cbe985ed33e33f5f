"""The verdict and its rendering, on results whose scores are given."""

import itertools
import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import stats

import sbicompare as sc
from sbicompare.core.layout import Layout
from sbicompare.diagnostics.c2st import C2ST
from sbicompare.diagnostics.distances import Errors
from sbicompare.diagnostics.lc2st import LC2ST
from sbicompare.diagnostics.predictive import Predictive
from sbicompare.diagnostics.sbc import SBC
from sbicompare.plots import figures
from sbicompare.reporting.page import render_report
from sbicompare.reporting.tables import make_overview_table
from sbicompare.results.entry import UNFINISHED, Entry
from sbicompare.results.findings import FindingKind
from sbicompare.results.metrics.registry import METRICS
from sbicompare.results.scorecard import Comparison, Results

DRAWS = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)[:, None]
FAILED_LC2ST = LC2ST(0.1, 0.01, np.full((2, 5), 0.5))


def make_sbc(bias=0.0, contraction=0.5, dataset_count=100):
    """The noise-free ranks of a posterior that is `bias` sds too low."""
    ranks = stats.norm.cdf(stats.norm.ppf((np.arange(dataset_count) + 0.5) / dataset_count) + bias)
    return SBC(("mu",), ranks[:, None], {"mu": contraction}, ranks, {})


def make_predictive(p_value):
    return Predictive(np.zeros((5, 1)), {"mean": p_value}, {"mean": p_value})


def make_entry(method, c2st=None, sd_error=0.02, ess=2000, seconds=60, budget=1000, draws=DRAWS, **scores):
    posterior = sc.Posterior(["mu"], draws, ess=ess)
    posterior.seconds = seconds
    if c2st is not None:
        scores |= {"c2st": C2ST(c2st, (c2st - 0.01, c2st + 0.01), 0.5, (4000, 2000))}
        scores |= {"errors": Errors(0.02, sd_error, 0.1)}
    return Entry(method, budget, posterior=posterior, **scores)


def make_comparison(*entries, seed=0, task="toy", reference=None):
    if reference is None and any(entry.c2st for entry in entries):
        reference = make_entry("pmmh", 0.5, budget=None, seconds=100)
    reference = reference or Entry("reference", status="unsupported", reason="No likelihood.")
    layout = Layout(torch.ones(1, dtype=torch.bool))
    return Comparison(task, "ward 7", seed, layout, torch.zeros(1), reference, list(entries), {})


def make_study(**scores):
    """Each method's C2ST on each seed."""
    by_seed = [map(make_entry, scores, values, strict=True) for values in zip(*scores.values())]
    return Results("study", [make_comparison(*entries, seed=seed) for seed, entries in enumerate(by_seed)])


def get_reasons(result):
    return {each.method: [reason.kind for reason in each.reasons] for each in result.verdict.tasks[0].methods}


@pytest.mark.parametrize("other_c2st", [0.6, 0.8, 0.89])
def test_marginal_sbc_failure_does_not_outweigh_the_reference(other_c2st):
    marginal = make_sbc(0.36)
    assert 0.01 < marginal.p_value < 0.05
    result = make_comparison(make_entry("wrong", other_c2st, sbc=make_sbc()), make_entry("right", 0.5, sbc=marginal))
    assert result.recommended_method == result.ranked[0].method == "right"
    assert "use right" in repr(result) and "Note that it fails SBC: biased low (mu)" in repr(result)


def test_large_sbc_failure_counts_beside_a_reference():
    result = make_comparison(
        make_entry("constant", 0.5, sbc=make_sbc(2)),
        make_entry("biased", 0.62, sbc=make_sbc(1)),
        make_entry("calibrated", 0.66, sbc=make_sbc()),
    )
    assert [entry.method for entry in result.ranked] == ["calibrated", "constant", "biased"]
    assert get_reasons(result) == {"calibrated": [], "constant": [], "biased": [FindingKind.SBC]}


def test_sbc_failure_is_weighed_by_its_size():
    small, large = make_sbc(0.08, 0.9, 20_000), make_sbc(0.6, 0.95)
    assert small.p_value < large.p_value < 0.001
    assert large.largest_deviation == pytest.approx(2 * stats.norm.cdf(0.3) - 1, abs=0.01)
    entries = [make_entry(name, sbc=sbc) for name, sbc in {"small": small, "large": large, "wide": make_sbc()}.items()]
    result = make_comparison(*entries)
    assert result.recommended_method == "small" and get_reasons(result)["large"] == [FindingKind.SBC]
    assert re.search(r"Do not trust large: .* up to 2[34]% from uniform", repr(result))


@pytest.mark.parametrize(
    ("scores", "reasons"),
    [
        ({"lc2st": FAILED_LC2ST}, [FindingKind.LC2ST]),
        ({"predictive": make_predictive(0.001)}, [FindingKind.PREDICTIVE]),
        ({"lc2st": FAILED_LC2ST, "predictive": make_predictive(0.001)}, [FindingKind.LC2ST, FindingKind.PREDICTIVE]),
        ({"ess": 82}, [FindingKind.FEW_DRAWS]),
    ],
)
def test_checks_at_the_data_disqualify_without_a_reference(scores, reasons):
    sharp = make_entry("sharp", sbc=make_sbc(contraction=0.9), **scores)
    result = make_comparison(sharp, make_entry("other", sbc=make_sbc()))
    assert result.recommended_method == result.ranked[0].method == "other" and get_reasons(result)["sharp"] == reasons
    assert make_comparison(sharp, make_entry("prior", sbc=make_sbc())).recommended_method is None


def test_sd_error_is_weighed_with_c2st():
    result = make_comparison(make_entry("wide", 0.57, sd_error=1.69), make_entry("other", 0.75, sd_error=0.12))
    assert result.recommended_method == "other" and "wrong by a factor of 2.7" in repr(result)
    # The best classifier between N(0, 1) and N(0, sd 1.9) has an accuracy of 0.65.
    result = make_comparison(make_entry("wide", 0.57, sd_error=0.9), make_entry("other", 0.6, sd_error=0.12))
    assert [each.loss for each in result.verdict.tasks[0].methods] == pytest.approx([0.6, 0.65], abs=0.005)


def test_advice_states_only_what_was_measured():
    reference = make_entry("pmmh", 0.5, budget=None, seconds=42)
    text = repr(make_comparison(make_entry("nle", 0.62), make_entry("npe", 0.7), reference=reference))
    assert "within noise" not in text and re.search(r"lead over npe \(C2ST 0.70.*larger than noise", text)
    assert "larger budget" not in text and "pmmh, is exact and was faster: 42 s, against 60 s for nle" in text
    assert "faster" not in repr(make_comparison(make_entry("nle", 0.62)))


@pytest.mark.parametrize(("c2st", "expected"), [(0.69, "no evidence that"), (0.62, "may help"), (0.8, "did not help")])
def test_trend_over_budgets(c2st, expected):
    assert expected in repr(make_comparison(make_entry("npe", 0.7), make_entry("npe", c2st, budget=10_000)))


def test_ties_use_the_pairing_of_seeds():
    study = make_study(best=[0.6, 0.66, 0.63], behind=[0.635, 0.695, 0.665], erratic=[0.75, 0.6, 0.66])
    (recommendation,) = study.verdict.tasks[0].recommendations
    assert study.recommended_method == "best" and [each.method for each in recommendation.ties] == ["erratic"]
    text = repr(make_comparison(make_entry("slow", 0.6), make_entry("fast", 0.61, seconds=2)))
    assert "is within noise. Of those, fast takes only 2 s." in text


def test_few_draws_are_marked_and_unranked_everywhere():
    entries = make_entry("few", 0.5, ess=200), make_entry("enough", 0.6)
    study = Results("study", [make_comparison(*entries, seed=seed) for seed in (0, 1)])
    table = make_overview_table(study.verdict)
    assert [row[1:3] for row in table.rows] == [["1", "enough"], ["*", "few"]] and "1,000" in table.footnote
    assert [row["few_draws"] for row in study.rows if row["budget"]] == [False, True] * 2
    for figure in (figures.accuracy_figure(study.rows), figures.marginals_figure(study.comparisons[0])):
        assert "few (few draws)" in [text.get_text() for text in figure.legends[0].get_texts()]
    assert make_comparison(entries[0]).recommended_method is None


def test_recommendation_over_tasks_needs_trust_on_each():
    first = make_comparison(make_entry("a", 0.5), make_entry("b", 0.6), task="first")
    second = make_comparison(make_entry("a", 0.95), make_entry("b", 0.7), task="second")
    third = make_comparison(make_entry("a", 0.5), make_entry("b", 0.95), task="third")
    assert Results("", [first, second]).recommended_method == "b"
    assert Results("", [first, second, third]).recommended_method is None


def test_misfit_of_the_reference_is_attributed_to_the_model():
    reference = make_entry("pmmh", 0.5, budget=None, predictive=make_predictive(0.001))
    result = make_comparison(make_entry("npe", 0.52, predictive=make_predictive(0.001)), reference=reference)
    assert not result.verdict.tasks[0].best.findings and "the model itself may not fit" in repr(result)


def test_unfinished_runs_are_not_failures():
    finished = make_comparison(make_entry("npe", 0.55))
    entry = Entry("npe", 1000, status="failed", reason=UNFINISHED)
    unfinished = make_comparison(entry, seed=1, reference=finished.reference)
    study = Results("", [finished, unfinished])
    assert study.recommended_method == "npe" and "1 of its 2 posteriors have not run" in repr(study)
    assert unfinished.recommended_method is None and "Do not trust" not in repr(unfinished)


def test_report_shows_the_measured_numbers():
    draws = 1971.533 + 0.408 * DRAWS
    reference = make_entry("pmmh", 0.5, budget=None, draws=draws)
    comparison = make_comparison(
        make_entry("npe", 0.5, draws=draws, sbc=make_sbc(dataset_count=30)), reference=reference
    )
    report = render_report(Results("", [comparison]))
    assert "1971.5 (1970.7 to 1972.3)" in report and "with 30 datasets" in report
    assert "Observation: <b>ward 7</b>" in report and "Observation: ward 7" in repr(comparison)


def test_every_method_has_its_own_style_and_legend_entry():
    names = ["_mine", "npe", "pmmh", "tempered-smc", *(f"method {index}" for index in range(12))]
    comparison = make_comparison(*(make_entry(name, 0.6) for name in names))
    for figure in (figures.marginals_figure(comparison), figures.accuracy_figure(comparison.rows)):
        legend = figure.legends[0]
        handles = dict(zip((text.get_text() for text in legend.get_texts()), legend.legend_handles))
        styles = [(handles[name].get_color(), handles[name].get_linestyle()) for name in names]
        assert all(first != second for first, second in itertools.combinations(styles, 2))


def test_registered_metric_adds_columns_and_notes(monkeypatch):
    @dataclass
    class MMD:
        distance: float

    class MMDMetric:
        name, title, record_type, needs_reference, columns = "mmd", "MMD", MMD, True, ("mmd",)

        def get_values(self, score):
            return (score.distance,)

        def get_notes(self, score):
            return ["Its MMD is large."]

    monkeypatch.setitem(METRICS, "mmd", MMDMetric())
    entry = make_entry("npe", 0.6)
    entry.mmd = MMD(0.3)
    row, reference_row = make_comparison(entry).rows
    assert (row["mmd"], row["notes"], reference_row["mmd"]) == (0.3, "Its MMD is large.", None)


def test_score_is_explained():
    text = repr(make_comparison(make_entry("draws", 0.92, budget=None, seconds=0)))
    assert "far from the reference" in text and "92% of the time" in text and "No method" not in text

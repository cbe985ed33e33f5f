"""What commit df2b378 stored opens with the same numbers."""

import json
import shutil

import numpy as np
import pytest
import torch
from format_1.write_fixtures import DIRECTORY, FITS, SAMPLED_BY_MCMC, make_task, summarise_posterior
from numpy.testing import assert_allclose

import sbicompare as sc
from sbicompare.core import migrations
from sbicompare.methods.neural.estimators import lag_features

EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
STORED_COLUMNS = ("method", "budget", "status", "c2st", "c2st_p", "mean_error", "sbc_p", "contraction", "lc2st_p")


@pytest.mark.parametrize(("task_name", "method"), FITS)
def test_fit_gives_the_same_posterior(task_name, method):
    fit = sc.load_fit(DIRECTORY / f"{task_name}-{method}", make_task(task_name))
    expected = EXPECTED[f"{task_name}-{method}"]
    if method in SAMPLED_BY_MCMC:
        # Markov chains start from prior samples, whose random stream differs in float64.
        posterior = fit.posterior(ess=2000, seed=0)
        assert_allclose((posterior.mean.numpy() - expected["mean"]) / expected["std"], 0, atol=0.2)
        assert_allclose(posterior.std, expected["std"], rtol=0.15)
    else:
        for name, values in summarise_posterior(fit.posterior(ess=200, seed=0)).items():
            assert_allclose(values, expected[name], rtol=1e-3, atol=1e-4)


def test_fixtures_contain_every_renamed_name():
    attribute_names, config_keys, network_config_names = set(), set(), set()
    for task_name, method in FITS:
        with np.load(DIRECTORY / f"{task_name}-{method}" / "fit.npz") as file:
            config = json.loads(file["header"].tobytes())["blueprint"]
            attribute_names.update(name for key in file for name in key.split("."))
        config_keys.update(config)
        network_config_names.update(config.get("trials", ()), config.get("members", ()))
    assert attribute_names >= set(migrations.ATTRIBUTE_NAMES)
    assert config_keys >= set(migrations.CONFIG_KEYS)
    assert network_config_names >= set(migrations.NETWORK_CONFIG_NAMES)


def test_migrated_config_has_the_keys_and_candidates_of_a_new_fit():
    task = make_task("channels")
    migrated = sc.load_fit(DIRECTORY / "channels-nle", task).estimator.config
    expected = sc.fit(task, "nle", 100, seed=0, ensemble=1, effort=0.01).estimator.config
    assert set(migrated) == set(expected) | {"format_1_space"}
    assert set(migrated["candidate_losses"]) == set(expected["candidate_losses"])


def test_fit_with_many_channels_keeps_its_joint_whitening(monkeypatch):
    def sample_posterior():
        return sc.load_fit(DIRECTORY / "channels-nle", make_task("channels")).posterior(ess=50, seed=0).draws

    expected = sample_posterior()
    monkeypatch.setattr(lag_features, "_MAX_JOINTLY_WHITENED", 1)
    assert torch.equal(sample_posterior(), expected)


def test_posterior_has_the_same_draws():
    posterior = sc.load_posterior(DIRECTORY / "run" / "draws" / "smc-abc-1000.npz")
    for name, values in summarise_posterior(posterior).items():
        assert_allclose(values, EXPECTED["posterior"][name], rtol=1e-6)


def test_run_directory_has_the_same_results_and_a_report(tmp_path):
    directory = shutil.copytree(DIRECTORY / "run", tmp_path / "run")
    for results in (sc.load_run(directory), sc.report(directory)):
        rows = {row["method"]: row for row in results.rows}
        for expected in EXPECTED["rows"]:
            assert {name: rows[expected["method"]][name] for name in STORED_COLUMNS} == pytest.approx(
                {name: expected[name] for name in STORED_COLUMNS}
            )
    assert "smc-abc" in (directory / "report.html").read_text(encoding="utf-8")


def test_a_fit_with_likelihood_summaries_is_labelled_as_a_hybrid():
    assert sc.load_fit(DIRECTORY / "series-npe", make_task("series")).method.label == "npe (hybrid)"

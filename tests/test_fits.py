import numpy as np
import pytest
import torch
from assertions import assert_close
from torch import distributions as td

import sbicompare as sc

FAST_OPTIONS = {"ensemble": 1, "effort": 0.25}


@pytest.mark.parametrize("name", ["rejection-abc", "npe", "nle", "nre", "npse"])
def test_fit_handles_batches_reloading_and_a_new_prior(name, gaussian, tmp_path):
    fit = sc.fit(gaussian, name, 3000, seed=0, **({} if name == "rejection-abc" else FAST_OPTIONS))
    x = torch.tensor([[1.0, -0.5], [-1.0, 0.0], [0.3, 1.2]])
    means = torch.stack([posterior.mean for posterior in fit.posteriors(x, ess=500, seed=0)])
    assert_close(means, 0.8 * x, atol=0.13, rtol=0)
    fit.save(tmp_path / "fit")
    loaded = sc.load_fit(tmp_path / "fit", gaussian.observe(x[1]))
    assert torch.equal(loaded.posterior(ess=100, seed=1).draws, fit.posterior(x[1], ess=100, seed=1).draws)
    assert loaded.simulations == 3000
    if name != "rejection-abc":
        narrower = loaded.with_prior(a=td.Normal(0.0, 0.5)).posterior(x[0], ess=1000, seed=0)
        assert_close(narrower.mean, torch.tensor([0.5, -0.4]), atol=0.1, rtol=0)
        assert narrower.std[0] == pytest.approx(8**-0.5, rel=0.15)
        with pytest.raises(sc.InputError, match=r"leaves the region.* a "):
            loaded.with_prior(a=td.Normal(3.0, 1.0))


def test_series_fit_gives_the_same_draws_after_reloading(tmp_path):
    task = sc.get_task("seit4l-3")
    for name in ("nle", "npe"):
        fit = sc.fit(task, name, 300, seed=0, ensemble=2, effort=0.01)
        fit.save(tmp_path / name)
        assert torch.equal(
            sc.load_fit(tmp_path / name, task).posterior(ess=20, seed=0).draws, fit.posterior(ess=20, seed=0).draws
        )


def test_fit_rejects_incompatible_data_and_tasks(gaussian, tmp_path):
    fit = sc.fit(gaussian, "rejection-abc", 200, seed=0, textbook=True)
    fit.save(tmp_path)
    for action, message in [
        (lambda: fit.posterior([1.0, np.nan]), "gaps differ"),
        (lambda: fit.posterior(torch.zeros(2, 2)), "use posteriors"),
        (lambda: sc.load_fit(tmp_path, gaussian.observe([1.0, np.nan])), "match in gaps"),
        (lambda: sc.load_fit(tmp_path, gaussian.fix(a=1)), "match in parameters"),
        (lambda: sc.load_fit(tmp_path, gaussian.with_prior(a=td.Normal(1.0, 1.0))), "another prior"),
        (lambda: sc.load_fit(tmp_path / "missing", gaussian), "Cannot read"),
        (lambda: sc.fit(gaussian, "smc-abc"), "not amortised"),
    ]:
        with pytest.raises(sc.InputError, match=message):
            action()

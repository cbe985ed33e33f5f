"""Properties that hold for any input, on examples drawn from a fixed seed."""

import io
import os
from unittest import mock

import numpy as np
import pytest
import torch
from assertions import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import stats
from torch import distributions as td

import sbicompare as sc
from sbicompare.core.numerics.weights import compute_kish_ess, merge_duplicates, resample_systematic
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.core.storage import Record, encode_record, load_record
from sbicompare.learning.feasibility import FeasibleRegion

# Set EXAMPLES to a few thousand, to fuzz.
examples = settings(max_examples=int(os.environ.get("EXAMPLES", 40)), derandomize=True, deadline=None, database=None)
locations, scales = st.floats(-10, 10, width=32), st.floats(0.5, 8, width=32)
priors = st.one_of(
    st.builds(td.Normal, locations, scales),
    st.builds(lambda low, width: td.Uniform(low, low + width), locations, scales),
    st.builds(lambda loc, scale: sc.TruncatedNormal(loc, scale, low=0), locations, scales),
    *(st.builds(kind, scales, scales) for kind in (td.Beta, td.Gamma, td.Weibull, stats.lomax)),
)
weights = (
    st.lists(st.just(0.0) | st.floats(1e-30, 1e30), min_size=1, max_size=30).filter(any).map(np.array).map(torch.tensor)
)


@examples
@given(priors)
def test_unbounded_map_is_invertible_and_preserves_probability(distribution):
    prior, z = sc.Prior({"a": distribution}), torch.linspace(-1.5, 1.5, 301, dtype=torch.float64)[:, None]
    theta = prior.from_unbounded(z)
    assert_close(prior.to_unbounded(theta), z, atol=5e-3, rtol=0)
    in_z = torch.trapezoid(prior.log_prob_unbounded(z).exp(), z[:, 0])
    assert torch.trapezoid(prior.log_prob(theta).exp(), theta[:, 0]).abs() == pytest.approx(float(in_z), abs=0.01)


@examples
@given(weights, st.integers(1, 200), st.integers())
def test_resampling_counts_are_proportional_to_weights(weights, count, seed):
    with use_seed(seed):
        copies = resample_systematic(weights, count).bincount(minlength=len(weights))
    assert ((copies - count * weights / weights.sum()).abs() < 1 + 1e-9).all() and not copies[weights == 0].any()
    assert 1 - 1e-9 <= compute_kish_ess(weights) <= (weights > 0).sum() + 1e-5


@examples
@given(weights, st.integers(1, 5))
def test_merge_duplicates_preserves_weights(weights, group_count):
    rows = (torch.arange(len(weights)) % group_count)[:, None].float()
    distinct, merged = merge_duplicates(rows, weights)
    expected = {
        row: float(weights[row::group_count].sum()) for row in range(group_count) if weights[row::group_count].any()
    }
    assert dict(zip(distinct[:, 0].tolist(), merged.tolist())) == pytest.approx(expected)


@examples
@given(st.sampled_from(["rejection-abc", "smc-abc", "mcmc-abc"]), st.integers(250, 3000), st.floats(0, 0.5))
def test_simulation_count_is_within_budget(name, budget, failing):
    rows = []

    def simulator(theta):
        rows.append(len(theta))
        return (theta + torch.randn_like(theta)).where(torch.rand_like(theta) > failing, torch.nan)

    task = sc.Task("counted", {"a": td.Normal(0.0, 1.0)}, simulator, [0.3])
    with mock.patch.object(FeasibleRegion, "fit", return_value=None):  # it trains a classifier, and cannot simulate
        simulation_count = sc.infer(task, name, budget, 0, textbook=True).simulations
    assert 0.8 * budget < simulation_count == sum(rows) <= budget


@examples
@given(
    st.recursive(st.none() | st.text() | st.integers() | st.floats(allow_nan=False), st.lists, max_leaves=8),
    arrays.arrays(st.sampled_from(["f4", "f8", "i8", "?"]), arrays.array_shapes(min_dims=0, min_side=0)),
)
def test_record_round_trip(value, array):
    header, stored = load_record(io.BytesIO(encode_record(Record({"value": value}, {"array": torch.tensor(array)}))))
    assert header["value"] == value
    np.testing.assert_array_equal(stored["array"].numpy(), array, strict=True)

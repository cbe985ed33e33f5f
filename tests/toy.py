"""mu ~ N(0, 1), and five values of mu + N(0, 1). For DATA, the posterior is N(3.2 / 6, 1 / 6)."""

import pytest
import torch
from torch.distributions import Normal

import sbicompare as sc

DATA = [0.9, 1.4, 0.2, -0.3, 1.0]
MEAN, SD = 3.2 / 6, 6**-0.5
PRIOR = {"mu": Normal(0.0, 1.0)}
FAST_ABC = sc.method("rejection-abc", learn=False)


def simulate_toy(theta):
    return theta + torch.randn(len(theta), 5)


def make_toy(simulator=simulate_toy, **keywords):
    return sc.Task("toy", PRIOR, simulator, DATA, **keywords)


def assert_toy_posterior(posterior, shift=0.0, scale=1.0):
    assert (posterior.mean.item() - shift) / scale == pytest.approx(MEAN, abs=0.1)
    assert posterior.std.item() / scale == pytest.approx(SD, rel=0.15)

import math

import pytest
import torch
from torch.distributions import Normal

import sbicompare as sc
from sbicompare.core.model import Model


class CountModel(Model):
    """Declares what a model file declares about its data, without a kernel to compile."""

    follows_times = counts_events = True
    columns, values = ("cases",), ("counts",)

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def simulate(self, theta, times, seed, first):
        return torch.zeros(len(theta), len(times))


@pytest.fixture
def make_task():
    """A series task whose model has these attributes."""
    return lambda **attributes: sc.Task("counts", {"a": Normal(0.0, 1.0)}, CountModel(**attributes))


@pytest.fixture
def make_function_task():
    """A task whose datasets have `size` values."""
    return lambda size, **keywords: sc.Task("f", {"a": Normal(0.0, 1.0)}, lambda a: a.expand(-1, size), **keywords)


@pytest.fixture
def read(tmp_path, make_task):
    """The task after observing a file with this content."""

    def observe_text(content, task=None, **options):
        (tmp_path / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return (task or make_task()).observe(tmp_path / "data.csv", **options)

    return observe_text


@pytest.fixture
def assert_data():
    """Compares a task's values, with None for NaN, and its times, which are 1, 2, ... by default."""

    def compare(task, values, times=None):
        expected = torch.tensor(
            [math.nan if value is None else value for value in values], dtype=torch.float64
        ).reshape(task.observation.shape)
        torch.testing.assert_close(task.observation, expected, equal_nan=True)
        assert task.times == pytest.approx(tuple(times or range(1, len(expected) + 1)), rel=1e-12)

    return compare

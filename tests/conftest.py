import signal
import textwrap

import pytest
import torch
from torch.distributions import Normal

import sbicompare as sc


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SBICOMPARE_CACHE", str(tmp_path_factory.mktemp("cache")))
        torch.set_num_threads(1)
        yield


@pytest.fixture(scope="session", autouse=True)
def interrupt_handler():
    """A shell's background job inherits an ignored SIGINT, under which the tests of Ctrl-C would hang."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def gaussian():
    """Prior N(0, 1) and noise of sd 0.5: the posterior is N(0.8 x, 0.2)."""
    return sc.Task(
        "gaussian",
        {"a": Normal(0.0, 1.0), "b": Normal(0.0, 1.0)},
        lambda theta: theta + 0.5 * torch.randn_like(theta),
        torch.tensor([1.0, -0.5]),
        log_likelihood=lambda theta, x: Normal(theta, 0.5, validate_args=False).log_prob(x).nansum(1),
    )


@pytest.fixture
def model(tmp_path):
    """A task from the text of a model file."""

    def build(text, data=None, **keywords):
        path = tmp_path / "model.toml"
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        task = sc.get_task(path)
        return task if data is None else task.observe(data, **keywords)

    return build

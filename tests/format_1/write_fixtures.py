"""The tasks of the format-1 fixtures. Run with commit df2b378 installed, this script writes the missing ones."""

import json
import shutil
from pathlib import Path

import torch
from torch.distributions import Beta, Dirichlet, Normal, Uniform, Weibull

import sbicompare as sc

DIRECTORY = Path(__file__).parent
NEURAL_OPTIONS = {"ensemble": 1, "effort": 0.05}
FITS = [
    ("vector", "rejection-abc"),
    ("vector", "npe"),
    ("vector", "nle"),
    ("vector", "nre"),
    ("vector", "fmpe"),
    ("vector", "npse"),
    ("series", "npe"),
    ("series", "nle"),
    ("set", "npe"),
    ("image", "npe"),
    ("simplex", "npe"),
    ("channels", "nle"),
    ("screened", "nle"),
    ("named", "npe"),
    ("named", "nle"),
    ("named", "nre"),
]
SAMPLED_BY_MCMC = ("nle", "nre")
BUDGETS = {"screened": 800}


class NamedEmbedding(torch.nn.Module):
    """Its attributes have names that the migration changes in sbicompare's own modules."""

    def __init__(self):
        super().__init__()
        self.entry = torch.nn.Linear(2, 3)
        self.register_buffer("gain", torch.tensor(0.5))

    def forward(self, x):
        return self.gain * self.entry(x)


def simulate_channels(theta):
    counts = torch.poisson((1 + 0.5 * theta).exp().expand(-1, 3))
    return torch.stack([counts, theta * torch.tensor([1.0, -1.0, 1.0]) + torch.randn(len(theta), 3)], 2)


def simulate_with_noise_and_failures(theta):
    x = torch.cat([theta + 0.5 * torch.randn_like(theta), torch.randn(len(theta), 12)], 1)
    return x.where(torch.rand_like(theta) < (1.5 + theta).sigmoid(), torch.nan)


def make_task(name):
    prior = {"a": Normal(0.0, 1.0)}
    if name == "channels":
        data = [[3, 0.4], [4, -0.9], [2, 0.6]]
        return sc.Task(name, prior, simulate_channels, data, structure="series", values=("counts", "real"))
    if name == "screened":
        return sc.Task(name, prior, simulate_with_noise_and_failures, [0.5] + [0.0] * 12)
    if name == "named":
        return sc.Task(name, prior, lambda t: t + torch.randn(len(t), 2), [0.5, 1.0], embedding=NamedEmbedding)
    if name == "series":
        task = sc.get_task("seit4l-3")
        return task.observe(task.observation[:20])
    if name == "set":
        prior = {"mean": Normal(0.0, 1.0), "sd": Beta(4.0, 2.0)}
        trials = [0.3, 1.1, -0.2, 0.8, 0.5, 0.9]
        return sc.Task(name, prior, lambda t: t[:, :1] + t[:, 1:] * torch.randn(len(t), 6), trials, structure="set")
    if name == "simplex":
        prior = {"w": Dirichlet(torch.tensor([2.0, 3.0, 4.0])), "k": Weibull(2.0, 1.5)}
        return sc.Task(name, prior, lambda theta: theta + 0.2 * torch.randn_like(theta), [0.2, 0.3, 0.5, 1.0])
    if name == "image":
        return sc.Task(
            name,
            {"a": Normal(0.0, 1.0)},
            lambda theta: 5 + theta[:, :, None] + torch.randn(len(theta), 2, 2),
            [[5.5, 6.0], [5.0, 6.5]],
            embedding=lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 3)),
        )
    return sc.Task(
        name,
        {"a": Normal(0.0, 1.0), "b": Uniform(-2.0, 2.0)},
        lambda theta: theta + 0.5 * torch.randn_like(theta),
        [1.0, -0.5],
        log_likelihood=lambda theta, x: Normal(theta, 0.5).log_prob(x).sum(1),
    )


def summarise_posterior(posterior):
    return {"mean": posterior.mean.tolist(), "std": posterior.std.tolist(), "first": posterior.draws[:3].tolist()}


def write_run(directory):
    methods = [sc.method("rejection-abc", learn=False, smooth=False), sc.method("smc-abc", textbook=True)]
    sc.compare(make_task("vector"), methods, [1000], directory, datasets=20, lc2st=True, workers=0, progress=False)
    posterior = sc.load_posterior(directory / "draws" / "smc-abc-1000.npz")
    expected = {"rows": sc.load_run(directory).rows, "posterior": summarise_posterior(posterior)}
    for pattern in ("report.html", ".lock", "draws/*.csv", "draws/reference.npz"):
        for path in directory.glob(pattern):
            path.unlink()
    return expected


def write_fixtures():
    torch.set_num_threads(1)
    expected_path = DIRECTORY / "expected.json"
    expected = json.loads(expected_path.read_text()) if expected_path.exists() else {}
    for task_name, method in FITS:
        if (name := f"{task_name}-{method}") not in expected:
            options = {} if method == "rejection-abc" else NEURAL_OPTIONS
            fit = sc.fit(make_task(task_name), method, BUDGETS.get(task_name, 300), seed=0, **options)
            fit.save(DIRECTORY / name)
            expected[name] = summarise_posterior(fit.posterior(ess=1000 if method in SAMPLED_BY_MCMC else 200, seed=0))
    if "rows" not in expected:
        expected |= write_run(DIRECTORY / "run")
    shutil.rmtree(DIRECTORY / "__pycache__", ignore_errors=True)
    expected_path.write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write_fixtures()

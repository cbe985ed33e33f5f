"""Methods timed beside their peers on the outbreak, one after another on one core. Run it on an idle machine.

The part `abc` needs pyABC's environment: see docs/external-packages.md.
"""

import time
from typing import Any

import numpy as np
import scalar_loops
import torch
from harness import Harness, Row
from sbi.inference.posteriors import MCMCPosterior
from sbi.inference.potentials.base_potential import CustomPotentialWrapper
from sbi.utils import mcmc_transform
from torch import Tensor

import sbicompare as sc
from sbicompare.core.output import suppress_output
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.methods.neural.surrogate import SurrogateEnsemble
from sbicompare.tasks.builtin.epidemics import basic_summaries

QUICK_SBI_OPTIONS = {"warmup_steps": 0, "num_chains": 2, "init_strategy": "proposal"}


def describe_posterior(harness: Harness, method: str, posterior: sc.Posterior) -> Row:
    """The cost of `posterior`, and its C2ST and sliced Wasserstein error against the outbreak's reference."""
    return {
        "method": method,
        "simulations": posterior.simulations,
        "seconds": posterior.seconds,
        "ess": posterior.ess,
        "c2st": sc.c2st(harness.compute_reference(), posterior, against_itself=False).accuracy,
        "error": harness.compute_error(posterior),
    }


def time_training(harness: Harness, method: str, budget: int) -> Row:
    """The cost and accuracy of `method` with `budget` simulations."""
    return describe_posterior(harness, method, sc.infer("seit4l", harness.configure_method(method), budget, seed=0))


def time_sampling(harness: Harness, method: str) -> Row:
    """Effective draws per second from one network of `method`, by our sampler and by sbi's default one."""
    task = sc.get_task("seit4l")
    fit = sc.fit(task, harness.configure_method(method, ensemble=1, effort=0.3), harness.budget, seed=0)
    assert isinstance(fit.estimator, SurrogateEnsemble)
    posterior, target = fit.posterior(seed=0), fit.estimator.make_target(task.observation[None])

    @torch.no_grad()
    def compute_potential(theta: Tensor, x_o: Tensor | None = None) -> Tensor:
        theta = theta.reshape(-1, task.prior.dimension)
        log_likelihood = target.evaluate(task.prior.to_unbounded(theta)[None]).log_likelihood[0]
        return (log_likelihood + task.prior.log_prob(theta)).float()

    options: dict[str, Any] = QUICK_SBI_OPTIONS if harness.quick else {}
    draw_count = 8 if harness.quick else 2000
    with use_seed(0), suppress_output():
        prior, start_time = task.prior.to_torch(), time.perf_counter()
        sampler = MCMCPosterior(
            CustomPotentialWrapper(compute_potential, prior), prior, mcmc_transform(prior), **options
        )
        draws = sampler.sample((draw_count,), x=task.observation[None].float(), show_progress_bars=False)
    sbi_seconds = time.perf_counter() - start_time
    sbi_rate = sc.Posterior(task.prior.names, draws, chains=sampler.num_chains).ess / sbi_seconds
    rate = posterior.ess / (posterior.seconds - fit.seconds)
    return {"method": method, "ess_per_s": rate, "sbi_ess_per_s": sbi_rate, "ratio": rate / sbi_rate}


def time_abc(harness: Harness, budget: int) -> list[Row]:
    """`smc-abc` and pyABC, with one scalar simulator and the basic summaries.

    pyABC is charged for its own work and the simulator's, and not for its imports or the adapter's callbacks.
    """
    outbreak, loops, simulator_seconds = sc.get_task("seit4l"), scalar_loops.seit4l(), []

    def simulate(theta: np.ndarray) -> np.ndarray:
        start_time = time.perf_counter()
        x = loops.simulate(theta, len(outbreak.observation), 1)[:, :, 0]
        simulator_seconds.append(time.perf_counter() - start_time)
        return x

    task = sc.Task("scalar", outbreak.prior, simulate, outbreak.observation, numpy=True, summaries=basic_summaries)
    sc.infer(task, "smc-abc", 1000, seed=0)  # compiles the simulator
    simulator_seconds.clear()
    pyabc = sc.infer(task, "pyabc", budget, seed=0, particles=max(50, budget // 60))
    pyabc.seconds = pyabc.info["package_seconds"] + sum(simulator_seconds)
    smc_abc = sc.infer(task, "smc-abc", budget, seed=0)
    return [describe_posterior(harness, "smc-abc", smc_abc), describe_posterior(harness, "pyabc", pyabc)]


def main() -> None:
    """Write the table of each selected part."""
    harness = Harness.from_command_line(__doc__, ("npe", "sampling", "abc"))
    if "npe" in harness.parts:
        budgets = {"npe-stock": 500 if harness.quick else 100_000, "npe": harness.budget}
        rows = [harness.call_cached(time_training, harness, method, budget) for method, budget in budgets.items()]
        harness.write_table("speed_npe", rows)
    if "sampling" in harness.parts:
        methods = ["nre"] if harness.quick else ["nle", "nre"]
        rows = [harness.call_cached(time_sampling, harness, method) for method in methods]
        harness.write_table("speed_sampling", rows)
    if "abc" in harness.parts:
        harness.write_table("speed_abc", harness.call_cached(time_abc, harness, 600 if harness.quick else 60_000))


if __name__ == "__main__":
    main()

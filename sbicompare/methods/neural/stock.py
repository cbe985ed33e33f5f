"""sbi's own trainers and samplers, with its default settings (Boelts et al., JOSS 10, 2025)."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import sbi.inference
import torch
from torch import Tensor

from sbicompare.core.errors import InferenceError, InputError, UnsupportedError, make_unknown_name_error, require_budget
from sbicompare.core.method import PosteriorOrError, Problem
from sbicompare.core.output import suppress_output
from sbicompare.core.posterior import Posterior
from sbicompare.core.priors.prior import Prior
from sbicompare.core.randomness.seeding import use_seed
from sbicompare.core.simulator import Simulations
from sbicompare.learning.encoder import build_embedding
from sbicompare.methods.neural.estimators.sbi_configs import CLASSIFIER_CONFIGS, DENSITY_CONFIGS, make_sbi_config

_REJECTION_TIMEOUT = 300.0
"""Seconds."""


class SilentTracker:
    """Without a tracker, sbi writes logs into the working directory."""

    log_dir = None

    def _ignore_call(self, *args: Any, **kwargs: Any) -> None: ...

    log_metric = log_metrics = log_params = add_figure = flush = _ignore_call


def _fit_scaling(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return a centre and a scale for each column of [n, d], after which rounding to float32 is harmless."""
    centre = values.median(0).values
    deviations = (values - centre).abs()
    scale = deviations.median(0).values
    scale = scale.where(scale > 0, deviations.mean(0))
    return centre, scale.where(scale > 0, 1.0)


@dataclass(frozen=True)
class StockEstimator:
    """A trained sbi posterior.

    sbi works in float32, so it is given standardised values. It standardises them again, so only rounding changes.

    Attributes:
        posterior: sbi's posterior object.
        prior, torch_prior: The task's prior, and its standardised form that sbi was given.
        x_scaling: The centre and the scale of flattened datasets.
        is_normalised: Whether it is a density of theta, which needs no MCMC.
    """

    posterior: Any
    prior: Prior
    torch_prior: Any
    x_scaling: tuple[Tensor, Tensor]
    is_normalised: bool

    def posteriors(self, observations: Tensor, ess: int) -> Sequence[PosteriorOrError]:
        """Return `ess` draws for each of observations [n, *shape]. sbi's samplers take no target for the ESS."""
        return [self._sample_posterior(x, ess) for x in self._standardise_datasets(observations)]

    def _standardise_datasets(self, x: Tensor) -> Tensor:
        centre, scale = self.x_scaling
        return ((x.flatten(1) - centre) / scale).float()

    def log_prob(self, theta: Tensor, observation: Tensor) -> Tensor:
        """Return sbi's log density [n] of theta [n, parameters], in natural units."""
        theta, x = self.torch_prior.standardise(theta), self._standardise_datasets(observation[None])
        with suppress_output(), use_seed(0):  # sbi estimates the mass that leaks out of the prior by sampling
            values = (
                self.posterior.log_prob(theta, x) if self.is_normalised else self.posterior.potential_fn.bind(x)(theta)
            )
        return values.detach().double() - self.torch_prior.scale.log().sum()

    def _sample_posterior(self, x: Tensor, draw_count: int) -> PosteriorOrError:
        options = {"max_sampling_time": _REJECTION_TIMEOUT} if self.is_normalised else {}
        try:
            with suppress_output():
                draws = self.posterior.sample((draw_count,), x=x[None], show_progress_bars=False, **options)
        except RuntimeError as error:
            return InferenceError(f"sbi could not sample its posterior: {error}")
        theta = self.torch_prior.to_natural_units(draws).clamp(*self.prior.bounds)
        ess = None if self.is_normalised else Posterior(self.prior.names, theta, chains=1).ess
        return Posterior(self.prior.names, theta, ess=ess)


@dataclass(frozen=True, kw_only=True)
class StockMethod:
    """An amortised method that sbi trains and samples. Every default is sbi's.

    Attributes:
        estimator: The name of the network's config class, in `sbi_config_classes`.
        variant: The name of sbi's trainer, in `trainer_names`.
        network: Keywords of the config class, such as `hidden_features`.
        training: Keywords of the trainer's `train`, such as `learning_rate`.
    """

    estimator: str = "maf"
    variant: str | None = None
    network: Mapping[str, Any] | None = None
    training: Mapping[str, Any] | None = None
    trainer_names: ClassVar[tuple[str, ...]]
    sbi_config_classes: ClassVar[Mapping[str, Any]] = DENSITY_CONFIGS
    embedding_keyword: ClassVar[str | None] = None
    """That of the config class. A likelihood has none, as it is a density of the data themselves."""

    def __post_init__(self) -> None:
        for option, value in (("network", self.network), ("training", self.training)):
            if not isinstance(value, Mapping | None):
                raise InputError(f"{option} must be a dictionary of sbi's keywords, not {value!r}.")
        make_sbi_config(self.sbi_config_classes, self.estimator, **self.network or {})
        keywords = list(inspect.signature(self._get_trainer_class().train).parameters)[1:]
        for keyword in set(self.training or ()) - set(keywords):
            raise make_unknown_name_error("training keyword", keyword, keywords)

    def _get_trainer_class(self) -> Any:
        if (name := self.variant or self.trainer_names[0]) not in self.trainer_names:
            raise make_unknown_name_error("variant", name, self.trainer_names)
        return getattr(sbi.inference, name)

    def uses_embedding(self, problem: Problem) -> bool:
        """Return whether sbi's network has an embedding of the data."""
        return self.embedding_keyword is not None

    def check_budget(self, budget: int) -> None:
        """Raise InputError if `budget` is below 100."""
        require_budget(budget, 100, "a neural method")

    def fit(self, problem: Problem, simulations: Simulations) -> StockEstimator:
        """Train on `simulations`. Raises UnsupportedError for a problem on which sbi would be wrong."""
        prior, direct = problem.prior, isinstance(self, StockNPE)
        if not problem.layout.complete:
            raise UnsupportedError("The stock methods cannot use data with missing values.")
        if prior.dimension != len(prior.names):
            raise UnsupportedError("The stock methods cannot use a prior whose parameters constrain one another.")
        successes = simulations.successes(problem.layout, minimum_count=30)
        if len(successes) < len(simulations) and not direct:
            raise UnsupportedError(
                f"{len(simulations) - len(successes):,} of {len(simulations):,} simulations failed, which biases sbi's "
                "NLE and NRE. Use nle or nre."
            )
        torch_prior: Any = prior.to_torch(*_fit_scaling(successes.theta))
        centre, scale = _fit_scaling(successes.x.flatten(1))
        x = ((successes.x.flatten(1) - centre) / scale).float()
        settings = dict(self.network or {})
        if problem.embedding and self.embedding_keyword:
            settings[self.embedding_keyword] = build_embedding(problem)[0]
        config = make_sbi_config(self.sbi_config_classes, self.estimator, **settings)
        with suppress_output(), torch.enable_grad():
            trainer = self._get_trainer_class()(torch_prior, config, tracker=SilentTracker(), show_progress_bars=False)
            trainer.append_simulations(torch_prior.standardise(successes.theta), x).train(**self.training or {})
            return StockEstimator(trainer.build_posterior(), prior, torch_prior, (centre, scale), direct)


@dataclass(frozen=True, kw_only=True)
class StockNPE(StockMethod):
    """sbi's neural posterior estimation (Greenberg, Nonnenmacher and Macke, ICML 2019)."""

    trainer_names = ("NPE", "NPE_C")
    embedding_keyword = "embedding_net"


@dataclass(frozen=True, kw_only=True)
class StockNLE(StockMethod):
    """sbi's neural likelihood estimation (Papamakarios, Sterratt and Murray, AISTATS 2019)."""

    trainer_names = ("NLE", "NLE_A")


@dataclass(frozen=True, kw_only=True)
class StockNRE(StockMethod):
    """sbi's neural ratio estimation (Durkan, Murray and Papamakarios, ICML 2020)."""

    estimator: str = "resnet"
    trainer_names = ("NRE", "NRE_A", "NRE_B", "NRE_C", "BNRE")
    sbi_config_classes = CLASSIFIER_CONFIGS
    embedding_keyword = "embedding_net_x"

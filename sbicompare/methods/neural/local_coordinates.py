"""Coordinates in which the simulations of a small region of the prior are standardised."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sbicompare.core.method import Problem
from sbicompare.core.priors.prior import Prior
from sbicompare.methods.samplers.mixture import fit_mixture
from sbicompare.methods.samplers.proposals import convert_from_log_space, convert_to_log_space


@dataclass(frozen=True)
class LocalCoordinates:
    """w = L^-1 (u - mean), where u is z, or `convert_to_log_space` of it if `uses_logarithms`."""

    prior: Prior
    uses_logarithms: bool
    mean: Tensor
    scale_tril: Tensor

    @classmethod
    def fit(cls, prior: Prior, z: Tensor) -> Self:
        """Whiten z [n, dimension] in the space where one normal distribution fits it better."""
        spaces = {False: (z, torch.zeros(len(z)))}
        if prior.dimension == len(prior.names):
            spaces[True] = convert_to_log_space(prior, z)
        scored = []
        for uses_logarithms, (u, log_jacobian) in spaces.items():
            if u.isfinite().all() and log_jacobian.isfinite().all():
                normal = fit_mixture(u[None], torch.ones_like(u[None, :, 0]), 1)
                score = float((normal.log_prob(u[None]) + log_jacobian).mean())
                scored.append((score, cls(prior, uses_logarithms, normal.means[0, 0], normal.scale_tril[0, 0])))
        return max(scored, key=lambda pair: pair[0])[1]

    def make_problem(self, problem: Problem) -> Problem:
        """Return `problem` with w as its parameters."""
        normal = torch.distributions.Normal(torch.zeros_like(self.mean), 1.0)
        return replace(problem, prior=Prior({"w": normal}))

    def from_unbounded(self, z: Tensor) -> Tensor:
        """Map z [n, dimension] to w."""
        u = convert_to_log_space(self.prior, z)[0] if self.uses_logarithms else z
        return torch.linalg.solve_triangular(self.scale_tril.T, u - self.mean, upper=True, left=False)

    def to_parameters(self, w: Tensor) -> Tensor:
        """Map w [n, dimension] to theta, which may lie outside the prior's support."""
        u = self.mean + w @ self.scale_tril.T
        return convert_from_log_space(self.prior, u) if self.uses_logarithms else self.prior.from_unbounded(u)

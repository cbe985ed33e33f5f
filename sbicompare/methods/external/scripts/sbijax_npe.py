"""sbijax's NPE, with its default masked autoregressive flow. `ExternalNPE` describes the two functions."""

from typing import Any

import jax
import numpy as np
import sbijax
from sbijax.nn import make_maf

_SEPARATOR = ":"
"""Joins the two levels of Haiku's parameters, the module's path and the parameter's name."""


def train_network(_callback: object, z: np.ndarray, x: np.ndarray, seed: int) -> Any:
    """Return the weights of a flow trained on z [n, dimension] and x [n, entries], keyed by their Haiku path."""
    parameters, _ = sbijax.train(jax.random.key(seed), sbijax.npe(make_maf(z.shape[1])), {"theta": z, "y": x})
    return {
        f"{module}{_SEPARATOR}{name}": np.asarray(weight)
        for module, weights in parameters.items()
        for name, weight in weights.items()
    }


def sample_posteriors(
    _callback: object, x: np.ndarray, dimension: int, draw_count: int, seed: int, **weights: np.ndarray
) -> Any:
    """Return z [n, draw_count, dimension] for the observations x [n, entries]."""
    parameters: dict[str, dict[str, Any]] = {}
    for path, weight in weights.items():
        module, name = path.split(_SEPARATOR)
        parameters.setdefault(module, {})[name] = jax.numpy.asarray(weight)
    objective = sbijax.npe(make_maf(dimension))

    @jax.jit
    def sample_one(key: Any, observation: Any) -> Any:
        draws, _ = sbijax.sample(key, objective, parameters, observation, n_samples=draw_count)
        return draws["theta"][0]

    keys = jax.random.split(jax.random.key(seed), len(x))
    return {"z": np.stack([sample_one(key, observation) for key, observation in zip(keys, x)])}

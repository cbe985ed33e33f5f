"""BayesFlow's basic workflow, with its default coupling flow. `ExternalNPE` describes the two functions."""

import importlib.util
import os
from typing import Any

import numpy as np

# Without the variable, BayesFlow selects an installed backend. The parent's value may be for another environment.
if importlib.util.find_spec(os.environ.get("KERAS_BACKEND") or "keras") is None:
    del os.environ["KERAS_BACKEND"]

import bayesflow
import keras

_BATCH_SIZE = 128
_MAX_DRAWS_PER_BATCH = 100_000


def _make_workflow() -> Any:
    return bayesflow.BasicWorkflow(inference_variables="z", inference_conditions="x", standardize="all")


def train_network(_callback: object, z: np.ndarray, x: np.ndarray, seed: int, epochs: int) -> Any:
    """Return the weights of a flow trained on z [n, dimension] and x [n, entries], keyed by their index."""
    keras.utils.set_random_seed(seed)
    workflow = _make_workflow()
    workflow.fit_offline({"z": z, "x": x}, epochs=epochs, batch_size=_BATCH_SIZE, verbose=0)
    return {f"weight_{index}": weight for index, weight in enumerate(workflow.estimator.get_weights())}


def sample_posteriors(
    _callback: object, x: np.ndarray, dimension: int, draw_count: int, seed: int, **weights: np.ndarray
) -> Any:
    """Return z [n, draw_count, dimension] for the observations x [n, entries]."""
    keras.utils.set_random_seed(seed)
    workflow = _make_workflow()
    example = {"z": np.zeros((2, dimension), np.float32), "x": x[[0, 0]]}
    workflow.estimator.build_from_data(workflow.adapter(example))
    workflow.estimator.set_weights([np.asarray(weights[f"weight_{index}"]) for index in range(len(weights))])
    draws = workflow.sample(
        num_samples=draw_count,
        conditions={"x": x},
        batch_size=max(1, _MAX_DRAWS_PER_BATCH // draw_count),
        seed=keras.random.SeedGenerator(seed),
    )
    return {"z": draws["z"]}

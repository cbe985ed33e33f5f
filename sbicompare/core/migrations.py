"""Records of earlier formats, under today's names. Formats 1 and 2 differ in names, and in the unbounded
space of some priors.
"""

import re
from typing import Any

_HEADER_KEYS = frozendict(blueprint="estimator_config")
CONFIG_KEYS = frozendict(
    members="network_configs",
    rows="row_count",
    trials="candidate_losses",
    held_out_loss="validation_losses",
    entries="selected_entries",
)
NETWORK_CONFIG_NAMES = frozendict(
    {"smooth": "autoregressive", "by place": "autoregressive per step", "curved": "nonlinear", "perceptron": "mlp"}
)
ATTRIBUTE_NAMES = frozendict(
    by_channel="channel_weights",
    by_place="step_weights",
    ceiling="upper_bound",
    chosen="selected_index",
    counts="is_count",
    entry="input_layer",
    floor="log_floor",
    from_earlier="value_weights",
    from_z="parameter_encoder",
    gain="inverse_scale",
    gates="hidden_layers",
    heads="head_weights",
    members="networks",
    metric="summary_distance",
    offsets="head_biases",
    optimism="validation_error_ratio",
    past="lag_features",
    returns="output_layers",
    span="training_range",
    spread="scale",
    start="regression",
    success="success_classifier",
    warp="transform",
    whole="is_integer",
)
"""The attributes of modules, which the keys of an estimator's state dict join with dots."""
_USER_EMBEDDING = re.compile(r"\.(_embedding_net|regression\.network\.0)\.0\.1\.")
"""The path to a user's embedding, after which the attribute names are the user's."""


def migrate_from_format_1(header: dict[str, Any], arrays: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the header and the arrays of a record of format 1, with the names of format 2."""
    header = {_HEADER_KEYS.get(key, key): value for key, value in header.items()}
    if "estimator_config" not in header or "method" not in header:  # only `Fit.save` writes both
        return header, arrays
    header["estimator_config"] = _migrate_estimator_config(header["estimator_config"])
    if any(key.startswith("estimator.inputs.compression.") for key in arrays):
        header["estimator_config"]["likelihood_summaries"] = True
        header["options"] = header["options"] | {"likelihood_summaries": True}
    return header, {_migrate_state_key(key): array for key, array in arrays.items()}


def _migrate_estimator_config(config: dict[str, Any]) -> dict[str, Any]:
    config = {CONFIG_KEYS.get(key, key): value for key, value in config.items()} | {"format_1_space": True}
    if "network_configs" in config:
        config["network_configs"] = [NETWORK_CONFIG_NAMES.get(name, name) for name in config["network_configs"]]
        losses = config["candidate_losses"]
        config["candidate_losses"] = {NETWORK_CONFIG_NAMES.get(name, name): loss for name, loss in losses.items()}
    return config


def _migrate_state_key(key: str) -> str:
    end = match.end() if (match := _USER_EMBEDDING.search(key)) else len(key)
    return ".".join(ATTRIBUTE_NAMES.get(name, name) for name in key[:end].split(".")) + key[end:]

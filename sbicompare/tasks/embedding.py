"""A user's embedding network as a factory, so that each fit trains a copy of its own."""

import copy
import math

from torch import nn

_LINEAR_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _get_initial_bound(layer: nn.Module) -> float | None:
    """Torch draws this layer's weights uniformly within plus or minus this bound. None for other layers."""
    if nn.parameter.is_lazy(next(layer.parameters(), None)):  # type: ignore[arg-type]
        return None
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return 1 / math.sqrt(layer.hidden_size)
    return 1 / math.sqrt(layer.weight[0].numel()) if type(layer) in _LINEAR_LAYERS else None  # type: ignore[index]


def copy_embedding(network: nn.Module) -> nn.Module:
    """A copy of `network`. If it is untrained, its weights are drawn again, so that they follow from the seed.

    A network counts as untrained if all its weights are trainable and lie within the range of their initial values.
    """
    network = copy.deepcopy(network)
    bounds = {layer: bound for layer in network.modules() if (bound := _get_initial_bound(layer))}
    if all(
        parameter.requires_grad and parameter.abs().max() <= bound * (1 + 1e-6)
        for layer, bound in bounds.items()
        for parameter in layer.parameters()
    ):
        for layer in bounds:
            layer.reset_parameters()  # type: ignore[operator]
    return network

"""sbi's config classes, by the names that the option `estimator` takes."""

from collections.abc import Mapping
from typing import Any

import torch
from sbi import neural_nets
from torch import nn

from sbicompare.core.errors import InputError, make_unknown_name_error

DENSITY_CONFIGS: Mapping[str, Any] = frozendict(
    mdn=neural_nets.MDNConfig,
    maf=neural_nets.MAFConfig,
    maf_rqs=neural_nets.MAFRQSConfig,
    nsf=neural_nets.NSFConfig,
    zuko_maf=neural_nets.ZukoMAFConfig,
    zuko_nsf=neural_nets.ZukoNSFConfig,
)
CLASSIFIER_CONFIGS: Mapping[str, Any] = frozendict(
    linear=neural_nets.LinearClassifierConfig,
    mlp=neural_nets.MLPClassifierConfig,
    resnet=neural_nets.ResNetClassifierConfig,
)


def make_sbi_config(classes: Mapping[str, Any], name: str, **settings: Any) -> Any:
    """Return `classes[name](**settings)`. Raises InputError for a name or a setting that sbi does not have."""
    if not isinstance(name, str) or name not in classes:
        raise make_unknown_name_error("estimator", str(name), classes)
    try:
        return classes[name](**settings)
    except (TypeError, ValueError) as error:
        raise InputError(f"The settings of the estimator {name!r} are not valid: {error}") from error


def build_sbi_estimator(
    classes: Mapping[str, Any], name: str, input_width: int, condition_width: int, **embeddings: nn.Module
) -> Any:
    """Return an untrained estimator, for an input and a condition that are already standardised."""
    config = make_sbi_config(classes, name, z_score_input="none", z_score_condition="none", **embeddings)
    return config.build(torch.randn(100, input_width), torch.randn(100, condition_width))

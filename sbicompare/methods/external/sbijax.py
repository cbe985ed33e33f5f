"""sbijax, in its own environment."""

from dataclasses import dataclass

from sbicompare.methods.external.adapter import SCRIPT_DIRECTORY
from sbicompare.methods.external.amortised import ExternalNPE


@dataclass(frozen=True)
class Sbijax(ExternalNPE):
    """sbijax's NPE with its default masked autoregressive flow (Dirmeier et al., 2024, arXiv:2409.19435).

    Args:
        python: The interpreter of an environment that has sbijax.
    """

    package = "sbijax"
    script = SCRIPT_DIRECTORY / "sbijax_npe.py"
    requirements = "'sbijax>=0.4.2,<0.5'"

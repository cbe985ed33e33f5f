"""Figures, as pure functions of results. `plot_*` functions draw on matplotlib axes."""

from sbicompare.plots.panels import (
    plot_accuracy,
    plot_coverage,
    plot_joint,
    plot_lc2st,
    plot_marginal,
    plot_predictive,
    plot_sbc,
)
from sbicompare.plots.trajectories import plot_trajectory

__all__ = [
    "plot_accuracy",
    "plot_coverage",
    "plot_joint",
    "plot_lc2st",
    "plot_marginal",
    "plot_predictive",
    "plot_sbc",
    "plot_trajectory",
]

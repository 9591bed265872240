"""Figures. Each function takes `ax=` and returns the axes that it drew on. None calls `show`."""

from minilearn.plots.classifier import plot_calibration, plot_coefficients, plot_effects, plot_roc
from minilearn.plots.training import plot_decision_boundary, plot_history, plot_parameters

__all__ = [
    "plot_calibration",
    "plot_coefficients",
    "plot_decision_boundary",
    "plot_effects",
    "plot_history",
    "plot_parameters",
    "plot_roc",
]

"""Figures. Each function takes `ax=` and returns the axes that it drew on. None calls `show`."""

from minilearn.plots.effects import plot_effects
from minilearn.plots.performance import plot_calibration, plot_precision_recall, plot_roc
from minilearn.plots.rankings import plot_coefficients, plot_explanation, plot_importances
from minilearn.plots.training import plot_decision_boundary, plot_history, plot_parameters

__all__ = [
    "plot_calibration",
    "plot_coefficients",
    "plot_decision_boundary",
    "plot_effects",
    "plot_explanation",
    "plot_history",
    "plot_importances",
    "plot_parameters",
    "plot_precision_recall",
    "plot_roc",
]

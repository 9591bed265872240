"""Figures of a training run, and of a module's decision boundary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from minilearn.callbacks import ParameterHistory
from minilearn.engine import inputs
from minilearn.engine.links import Output, output_of
from minilearn.engine.matrix import matrix
from minilearn.history import History, not_logged
from minilearn.losses import Loss
from minilearn.metrics import as_scores, class_numbers
from minilearn.module import Module
from minilearn.plots.canvas import BESIDE, legend, panels, text
from minilearn.refusals import as_columns

MOST_NAMED_PATHS = 10  # one for each of Matplotlib's colors; the paths of smaller weights are gray
DASHES = "-", "--", "-.", ":"


def plot_history(
    history: History | Mapping[Any, History], names: str | list[str] | None = None, ax: Any = None
) -> Any:
    """The loss and each metric by epoch, in a panel each, or all on one `ax`. Returns the axes.

    To compare runs, pass their histories by name, as in `{"SGD": first, "Adam": second}`. Each
    curve starts at epoch 0, before training. Among several runs, validation curves are dashed.
    """
    runs = dict(history) if isinstance(history, Mapping) else {"": history}
    if not all(isinstance(run, History) for run in runs.values()):
        raise TypeError("Pass the History that fit returns, or a dict of histories by name.")
    if not runs or not all(runs.values()):
        raise ValueError("The history is empty. Fit for at least one epoch first.")
    logged = list(dict.fromkeys(name for run in runs.values() for name in run.names))
    every = [name for name in logged if name != "epoch" and not name.startswith("val_")]
    names = [names] if isinstance(names, str) else list(names or every)
    if unknown := [name for name in names if name not in logged]:
        raise KeyError(not_logged(unknown[0], logged))
    groups = [names] if ax is not None and np.size(ax) == 1 else [[name] for name in names]
    axes = panels(ax, len(groups), (7, 3.5))
    for panel, group in zip(axes, groups):
        keys = [key for name in group for key in (name, f"val_{name}") if key in logged]
        lines = {}
        for i, (title, run) in enumerate(runs.items()):
            prefix = "" if title == "" else f"{title}: "
            for j, key in enumerate(keys):
                if points := [(r["epoch"], r[key]) for r in [run.initial or {}, *run] if key in r]:
                    # Color tells several runs apart, or else the curves of a single run.
                    style = {"color": f"C{i}", "linestyle": DASHES[j % 4]} if len(runs) > 1 else {}
                    name = title if prefix and len(keys) == 1 else prefix + key
                    (lines[name],) = panel.plot(*zip(*points), **style)
            if epoch := run.restored_epoch:
                line = panel.axvline(epoch, color=f"C{i}", linestyle=":")
                lines[f"{prefix}restored epoch {epoch}"] = line
        panel.set(xlabel="epoch", ylabel=text(", ".join(group)))
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        legend(panel, lines)
    return axes[0] if len(axes) == 1 else axes


def plot_parameters(
    record: ParameterHistory, columns: list[Any] | None = None, ax: Any = None
) -> Any:
    """The kept and tried scores above, and every weight's path below. Returns the two axes.

    Given a single `ax`, it draws the paths alone.
    """
    if not isinstance(record, ParameterHistory) or not record.epochs:
        raise ValueError("Pass a ParameterHistory that was among the callbacks of a fit.")
    axes = panels(ax, 1 if ax is not None and np.size(ax) == 1 else 2, (8, 3.2))
    if len(axes) == 2:
        kept, tried = np.array(record.losses), np.array(record.tried_losses)
        if record.complement:
            kept, tried = 1 - kept, 1 - tried
        axes[0].set(xlabel="epoch", ylabel=text(record.complement or "loss"))
        axes[0].plot(record.epochs, kept, zorder=3, label="best")
        if len(tried):
            axes[0].plot(record.epochs[-len(tried) :], tried, ".", color="0.7", label="tried")
            axes[0].legend(**BESIDE)
    columns = list((record.columns or []) if columns is None else columns)
    labels: list[str] = []
    for name, value in record.parameters[0].items():
        indices = np.ndindex(value.shape)
        if not labels and value.shape[:1] == (len(columns),):  # the first layer's weights
            is_wide = value.size > len(value)
            labels += [str(columns[i[0]]) + f" → {i[-1]}" * is_wide for i in indices]
        else:
            labels += [name + str(list(i)) * (value.size > 1) for i in indices]
    paths = [record.path(name).reshape(len(record.epochs), -1) for name in record.parameters[0]]
    heights = np.hstack(paths).T
    largest = np.argsort(-np.abs(heights[:, -1]))
    named, others = np.sort(largest[:MOST_NAMED_PATHS]), heights[largest[MOST_NAMED_PATHS:]]
    # One artist for all the unnamed paths, since thousands of lines take seconds to make.
    points = np.stack(np.broadcast_arrays(record.epochs, others), axis=2)
    axes[-1].add_collection(LineCollection(list(points), colors="0.85", linewidths=0.5, zorder=1))
    lines = {labels[i]: axes[-1].plot(record.epochs, heights[i])[0] for i in named}
    axes[-1].set(xlabel="epoch", ylabel="parameter value")
    legend(axes[-1], lines, **BESIDE)
    return axes[0] if len(axes) == 1 else axes


def plot_decision_boundary(
    model: Module, X: Any, y: Any, ax: Any = None, loss: Loss | None = None
) -> Any:
    """The rows of a two-feature model, over the regions where it predicts each class.

    If its one output comes from no `Sigmoid`, `loss` says whether to cut it at 0 or at 0.5.
    """
    x = inputs.as_matrix(X, model.columns)
    if x.ndim != 2 or x.shape[1] != 2:
        raise ValueError(f"A boundary needs exactly two columns, but X has shape {x.shape}.")
    x = matrix(x).dense().astype(float)
    inputs.check_finite(x, "X")
    inputs.check_aligned(X, len(x), y, "y")
    labels = class_numbers(inputs.as_numbers(y, "y").reshape(len(x), -1).astype(float))
    margin = 0.1 * np.where(np.ptp(x, axis=0) > 0, np.ptp(x, axis=0), 1)
    across, up = np.meshgrid(*np.linspace(x.min(0) - margin, x.max(0) + margin, 300).T)
    grid = np.column_stack([across.ravel(), up.ravel()])
    p, link = output_of(model(grid))  # the largest in a row is the prediction
    if (p := as_columns(p, len(grid))).shape[1] == 1:
        p = np.hstack([0 * p, as_scores(Output(p, link), loss)])
    (ax,) = panels(ax, 1, (5, 4))
    for k in range(p.shape[1]):
        lead = (p[:, k] - np.delete(p, k, axis=1).max(axis=1)).reshape(across.shape)
        if lead.max() > 0:
            ax.contourf(across, up, lead, [0, np.inf], colors=f"C{k}", alpha=0.15)
        if lead.min() < 0 < lead.max():
            ax.contour(across, up, lead, [0], colors="0.3", linewidths=1)
    dots = {f"class {k}": ax.scatter(*x[labels == k].T, color=f"C{k}") for k in np.unique(labels)}
    names = model.columns or inputs.column_names(X) or ["column 0", "column 1"]
    ax.set(xlabel=text(names[0]), ylabel=text(names[1]))
    legend(ax, dots, **BESIDE)
    return ax

"""Figures of a fit's course, and of a module's predictions."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from minilearn.callbacks import ParameterHistory
from minilearn.engine import inputs
from minilearn.engine.links import Output, output_of
from minilearn.engine.matrix import matrix
from minilearn.history import History
from minilearn.losses import Loss
from minilearn.metrics import as_scores, class_numbers
from minilearn.module import Module
from minilearn.plots.canvas import legend, panels, text
from minilearn.refusals import as_columns

MOST_NAMED_PATHS = 20


def plot_history(history: History, names: str | list[str] | None = None, ax: Any = None) -> Any:
    """The loss and each metric by epoch, a panel each; or all on one `ax`. Returns the axes."""
    if not history:
        raise ValueError("The history is empty. Fit for at least one epoch first.")
    every = [name for name in history.names if name != "epoch" and not name.startswith("val_")]
    names = [names] if isinstance(names, str) else names or every
    one = ax is not None and np.size(ax) == 1
    axes = panels(ax, 1 if one else len(names))
    for panel, group in zip(axes, [names] if one else [[name] for name in names]):
        keys = [
            key for name in group for key in (name, f"val_{name}") if key == name or key in history
        ]
        marker = "." if len(history) < 30 else ""
        lines = [panel.plot(history["epoch"], history[key], marker=marker)[0] for key in keys]
        panel.set(xlabel="epoch", ylabel=text(", ".join(group)))
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        if history.restored_epoch:
            lines.append(panel.axvline(history.restored_epoch, color="0.4", linestyle=":"))
            keys.append(f"restored epoch {history.restored_epoch}")
        if len(keys) > 1:
            legend(panel, lines, keys)
    return axes[0] if len(axes) == 1 else axes


def plot_parameters(
    record: ParameterHistory, columns: list[Any] | None = None, ax: Any = None
) -> Any:
    """The kept and tried scores above, and every weight's path below. Returns the two axes.

    Given a single `ax`, it draws the paths alone.
    """
    if not isinstance(record, ParameterHistory) or not record.epochs:
        raise ValueError("Pass a ParameterHistory that was among the callbacks of a fit.")
    axes = panels(ax, 1 if ax is not None and np.size(ax) == 1 else 2, size=(8, 3.2))
    if len(axes) == 2:
        top = axes[0]
        kept, tried = np.array(record.losses), np.array(record.tried_losses)
        if record.complement:
            kept, tried = 1 - kept, 1 - tried
        top.set(xlabel="epoch", ylabel=text(record.complement or "loss"))
        lines = top.plot(record.epochs, kept, zorder=3)
        if len(tried):
            lines += top.plot(record.epochs[-len(tried) :], tried, ".", color="0.7", markersize=3)
            legend(top, lines, ["best", "tried"], loc="upper left", bbox_to_anchor=(1, 1))
    columns = record.columns if columns is None else list(columns)
    labels: list[str] = []
    for name, value in record.parameters[0].items():
        by_column = columns and not labels and value.ndim and len(value) == len(columns)
        for index in np.ndindex(value.shape):
            if columns and by_column:
                output = f" → {index[-1]}" if value.size > len(value) else ""
                labels.append(f"{columns[index[0]]}{output}")
            else:
                labels.append(name if value.size == 1 else f"{name}{list(index)}")
    axes[-1].set(xlabel="epoch", ylabel="parameter value")
    paths = [record.path(name).reshape(len(record.epochs), -1) for name in record.parameters[0]]
    heights = np.hstack(paths).T
    largest = np.argsort(-np.abs(heights[:, -1]))
    named, others = np.sort(largest[:MOST_NAMED_PATHS]), heights[largest[MOST_NAMED_PATHS:]]
    # One artist for all the unnamed paths, since thousands of lines take seconds to make.
    points = np.stack(np.broadcast_arrays(record.epochs, others), axis=2)
    axes[-1].add_collection(LineCollection(list(points), colors="0.85", linewidths=0.5, zorder=1))
    lines = axes[-1].plot(record.epochs, heights[named].T)
    for rank, line in enumerate(lines):
        line.set(color=f"C{rank % 10}", linestyle="-" if rank < 10 else "--")
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + (len(named) > 12)}
    legend(axes[-1], lines, [labels[i] for i in named], **place)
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
    p = _class_scores(model, loss, grid)
    (ax,) = panels(ax, 1, size=(5, 4))
    for k in range(p.shape[1]):
        lead = (p[:, k] - np.delete(p, k, axis=1).max(axis=1)).reshape(across.shape)
        if lead.max() > 0:
            ax.contourf(across, up, lead, [0, np.inf], colors=f"C{k}", alpha=0.15)
        if lead.min() < 0 < lead.max():
            ax.contour(across, up, lead, [0], colors="0.3", linewidths=1)
    classes = np.unique(labels).tolist()
    dots = [ax.scatter(*x[labels == k].T, color=f"C{k}", edgecolor="white") for k in classes]
    names = model.columns or inputs.column_names(X) or ["column 0", "column 1"]
    ax.set(xlabel=text(names[0]), ylabel=text(names[1]))
    legend(ax, dots, [f"class {k}" for k in classes], loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _class_scores(model: Module, loss: Loss | None, x: Any) -> Any:
    """A column for each class. The largest in a row is the prediction."""
    values, link = output_of(model(x))
    if (values := as_columns(values, len(x))).shape[1] > 1:
        return values
    return np.hstack([0 * values, as_scores(Output(values, link), loss)])

"""Axes, legends and labels, shared by the figures."""

from __future__ import annotations

from typing import Any

import matplotlib.pyplot as plt
import numpy as np


def text(label: Any) -> str:
    """A label with `$` escaped, so that Matplotlib does not read it as mathematics."""
    return str(label).replace("$", r"\$")


def panels(ax: Any, count: int, columns: int = 1, size: tuple[float, float] = (7, 3)) -> Any:
    """An array of `count` axes: the caller's `ax`, or the axes of a new figure."""
    if ax is not None:
        if len(axes := np.ravel(ax)) != count:
            raise ValueError(f"This plot has {count} panels, so ax must hold {count} axes.")
        return axes
    rows = -(-count // columns)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])


def legend(ax: Any, handles: list[Any], labels: list[Any], **options: Any) -> None:
    """Add a legend. Its labels are set last, because Matplotlib drops any that begin with `_`."""
    box = ax.legend(handles, ["?"] * len(handles), frameon=False, fontsize="small", **options)
    for entry, label in zip(box.get_texts(), labels):
        entry.set_text(text(label))

"""The outermost call of a model, which turns the user's data into checked arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from autograd.tracer import isbox

from minilearn.engine import inputs, sources
from minilearn.engine.budgets import BLOCK_CELLS
from minilearn.engine.forward import EVALUATION, ForwardPass, current
from minilearn.engine.frames import to_pandas
from minilearn.engine.layout import Layout, layout_of
from minilearn.engine.links import Output, output_of
from minilearn.engine.matrix import Matrix, is_sparse, matrix
from minilearn.engine.primitives import as_dtype
from minilearn.engine.tracing import effect

check_cells = effect(inputs.check_finite)


def call_on_data(module: Any, *args: Any, **kwargs: Any) -> Any:
    """`module.forward`, after the first argument has been converted if it is a table of data."""
    if not args and "x" in kwargs:
        args = (kwargs.pop("x"),)
    layout, running = layout_of(module), current.get() or ForwardPass()
    if running.layout is not None and layout.parameters and not layout.ids & running.layout.ids:
        running = running.but(mode=EVALUATION)  # another model, such as a teacher, is not trained

    def forward(*first: Any) -> Any:
        with running.but(is_inside_forward=True):
            return module(*first, *args[1:], **kwargs)

    if not args or not _is_data(args[0]):
        return forward(*args[:1])
    if inputs.is_dask(args[0]):
        return sources.map_parts(module, args[0])
    columns = columns_for(module, X := to_pandas(args[0]))
    if columns and running.layout is not None and running.mode.training:
        module.columns = columns
    # The built-in layers treat each row by itself, so large data need not be converted whole.
    in_blocks = layout.is_built_in and running.layout is None
    return _on_checked_rows(forward, layout, X, columns, in_blocks)


def map_rows(function: Callable[[Any], Any], module: Any, X: Any) -> Any:
    """A function of the module's `Output` that treats each row by itself, on data in any form."""
    return sources.map_parts(partial(_of_output, function, module), X)


def _of_output(function: Callable[[Any], Any], module: Any, X: Any) -> Any:
    return function(output_of(module(X)))


def columns_for(module: Any, X: Any) -> list[Any] | None:
    """The order in which to read X's columns: the module's, or that of a trained one inside it."""
    if module.columns is not None or (names := inputs.column_names(X)) is None:
        return module.columns
    inner = (part.columns for part in layout_of(module).modules.values())
    return next((columns for columns in inner if columns and set(columns) == set(names)), names)


def _is_data(value: Any) -> bool:
    """A tuple of arrays, a dict, or a value that autograd follows is passed on as it is."""
    if isinstance(value, tuple | list):
        is_nest = isinstance(value, tuple) and any(hasattr(item, "__array__") for item in value)
        return not (is_nest and np.ndim(value[0])) and not any(map(isbox, value[:1]))
    if isinstance(value, np.ndarray | Number | range | Matrix) or is_sparse(value):
        return True
    return not isbox(value) and hasattr(to_pandas(value), "__array__")


def _on_checked_rows(
    forward: Callable[[Any], Any], layout: Layout, X: Any, columns: Any, in_blocks: bool
) -> Any:
    if X.__class__ is np.ndarray and X.ndim > 1 and X.dtype.kind in "biuf":
        x = X
    else:
        x = sources.as_input(X, columns, layout.model.input_width)
    if isinstance(x, np.ndarray) and not (in_blocks and x.size > BLOCK_CELLS // 16):
        x = as_dtype(x, layout.dtype)
        if type(x) is np.ndarray:  # and not a tracer. It may be the user's own array.
            (x := x.view()).setflags(write=False)
        check_cells(x, "X", 0, columns)
        return forward(x)
    if type(x) is not x.__class__:  # a tracer for a sparse matrix
        check_cells(x, "X", 0, columns)
        return forward(x.astype(layout.dtype))
    outputs = []
    for rows in matrix(x).blocks() if in_blocks and x.ndim > 1 else [slice(0, x.shape[0])]:
        block = matrix(x).block(rows, layout.dtype)
        check_cells(block, "X", rows.start, columns)
        outputs.append(forward(block))
    if len(outputs) == 1:
        return outputs[0]
    values, links = zip(*map(output_of, outputs))
    return Output(matrix(values[0]).stack(values), links[0]).linked()

"""The outermost call of a model, which turns the user's data into checked arrays."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np
from autograd.tracer import isbox

from minilearn.engine import inputs, sources
from minilearn.engine.budgets import HEAD_ROWS
from minilearn.engine.forward import EVALUATION, ForwardPass, current
from minilearn.engine.layout import layout_of
from minilearn.engine.links import Output, output_of
from minilearn.engine.matrix import Matrix, is_sparse, matrix
from minilearn.engine.primitives import as_dtype
from minilearn.engine.tracing import Tracer, effect

check_cells = effect(inputs.check_finite)


def call_on_data(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Start a pass, and run `forward` in it. A first argument that is data is checked."""
    layout, outer = layout_of(module), current.get()
    if outer is None:
        running = ForwardPass()
    elif outer.layout in (None, layout) or layout.ids & outer.layout.ids or not layout.parameters:
        running = outer.but()
    else:  # another model, such as a teacher, is not being trained
        running = outer.but(mode=EVALUATION)
    running.is_inside_forward = True
    if not args and "x" in kwargs:
        args = (kwargs.pop("x"),)
    x: Any = args[0] if args else None
    columns = module.columns
    is_array_of_rows = x.__class__ is np.ndarray and x.ndim > 1 and x.dtype.kind in "biuf"
    if not is_array_of_rows:
        if not _is_data(x):
            with running:
                return module.forward(*args, **kwargs)
        if inputs.is_dask(x):
            return sources.map_parts(module, x)
        columns = columns_for(module, x := inputs.to_pandas(x))
        x = sources.as_input(x, columns, module.input_width)
        if columns and running.layout is not None and running.mode.training:
            module.columns = columns  # only training teaches a model the order of its columns
    with running:
        # The built-in layers treat each row by itself, so large data need not be converted whole.
        is_long = x.ndim > 1 and x.shape[0] > HEAD_ROWS and type(x) is not Tracer
        if is_long and layout.is_built_in and running.layout is None:
            return _in_blocks(module, matrix(x), layout.dtype, columns)
        if isinstance(x, np.ndarray):
            x = as_dtype(x, layout.dtype)
        elif is_sparse(x):
            x = x.astype(layout.dtype, copy=False)
        check_cells(x, "X", 0, columns)
        if type(x) is np.ndarray and not layout.is_built_in:
            (x := x.view()).setflags(write=False)  # a user's forward must not change the data
        return module.forward(x, *args[1:], **kwargs)


def _in_blocks(module: Any, x: Matrix, dtype: Any, columns: Any) -> Any:
    outputs = []
    for rows in x.blocks():
        check_cells(block := x.block(rows, dtype), "X", rows.start, columns)
        outputs.append(module.forward(block))
    if len(outputs) == 1:
        return outputs[0]
    values, links = zip(*map(output_of, outputs))
    return Output(matrix(values[0]).stack(values), links[0]).linked()


def map_rows(function: Callable[[Any], Any], module: Any, X: Any) -> Any:
    """A function of the module's `Output` that treats each row by itself, on data in any form."""
    return sources.map_parts(lambda part: function(output_of(module(part))), X)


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
    return not isbox(value) and hasattr(inputs.to_pandas(value), "__array__")

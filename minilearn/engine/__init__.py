"""The layer below the core. It holds data and does arithmetic on it, and knows of no model.

`minilearn.tables` uses only the names that are imported here. Importing them loads neither
pandas, Dask nor any of SciPy's submodules.
"""

# ruff: noqa: F401
from minilearn.engine import budgets, inputs, primitives
from minilearn.engine.checks import (
    Array,
    NotFiniteError,
    Seed,
    check_amount,
    check_count,
    check_instance,
    listing,
)
from minilearn.engine.encoded import Deferred, Encoded
from minilearn.engine.inputs import to_pandas
from minilearn.engine.links import Output, output_of
from minilearn.engine.matrix import MAX_OFFSET, Matrix, Moments, is_sparse, matrix
from minilearn.engine.penalty import Penalty
from minilearn.engine.rows import Batch, InMemory, Rows, in_pieces
from minilearn.engine.sources import map_parts, rows_of
from minilearn.engine.threads import map_and_add, single_threaded_blas

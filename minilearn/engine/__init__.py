"""The layer below the core. It holds data and does arithmetic on it, and knows of no model.

`minilearn.tables` uses only the names that are exported here. Importing them loads neither
pandas, Dask nor any of SciPy's submodules.
"""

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
from minilearn.engine.frames import to_pandas
from minilearn.engine.links import Output, output_of
from minilearn.engine.matrix import Matrix, is_sparse, matrix
from minilearn.engine.moments import Moments
from minilearn.engine.penalty import Penalty
from minilearn.engine.rows import Batch, InMemory, Rows, in_pieces
from minilearn.engine.sources import map_parts, rows_of
from minilearn.engine.threads import map_and_add, single_threaded_blas

__all__ = [  # noqa: RUF022
    # Data in memory, in a stream or on Dask, and sums and samples over its rows.
    "Rows",
    "InMemory",
    "Batch",
    "rows_of",
    "map_parts",
    "in_pieces",
    # One interface to dense, sparse and encoded matrices.
    "Matrix",
    "matrix",
    "is_sparse",
    "Encoded",
    "Deferred",
    "Moments",
    # Regularisation and bounds on a vector of parameters.
    "Penalty",
    # A model's output, as the logits that it was made of.
    "Output",
    "output_of",
    # Threads, the sizes at which work is split, and stable functions such as `primitives.sigmoid`.
    "map_and_add",
    "single_threaded_blas",
    "budgets",
    "primitives",
    # Checks and conversions of what the user passes.
    "inputs",
    "to_pandas",
    "check_amount",
    "check_count",
    "check_instance",
    "listing",
    "NotFiniteError",
    "Array",
    "Seed",
]

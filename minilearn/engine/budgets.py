"""The sizes at which work is split up or sampled. None depends on the machine, so no result does.

A cell is one number of a matrix, and work is a count of multiplications.
"""

# The cells in one block of rows, 2 to 16 MB. That is enough to hide Python's overhead, and little
# enough that the block is still in the CPU's cache for the backward pass.
BLOCK_CELLS, MAX_BLOCK_CELLS = 2**18, 2**21
MIN_ROWS = 512  # with fewer rows at a time, BLAS's matrix products slow down

# 64 MB. No sample is larger, and data up to this size may be copied or read an extra time.
MEMORY_CELLS = 2**23

HEAD_ROWS = 32  # enough to try a model on, and to see the shapes that it makes
PILOT_ROWS = 2000  # a pilot sample, which estimates means and frequencies within a few percent
SAMPLE_ROWS = 2**16  # a sample that stands in for all rows, as in estimating a Hessian
GATHERED_ROWS = 2**18  # the most rows whose predictions are collected from a stream or from Dask

SERIAL_WORK = 2**16  # below this, BLAS starts no threads, so there is no need to limit it
THREADED_WORK = 2**20  # above this, a pool of threads saves more than it costs to start
CHEAP_WORK = 2 * 10**7  # takes about as long as Python's overhead for a few passes over the rows

# The most parameters whose Hessian is formed as a dense matrix, which then takes 32 MB.
DENSE_PARAMETERS = 2000

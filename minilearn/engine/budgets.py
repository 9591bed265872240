"""The sizes at which work is split, sampled or done another way. None depends on the machine."""

# The cells of a block of rows, 2 to 16 MB: long beside Python's overhead, yet still in the cache
# for the backward pass.
BLOCK_CELLS, MOST_BLOCK_CELLS = 2**18, 2**21

# 64 MB. No sample is larger, and data up to this size may be copied or read once more.
MEMORY_CELLS = 2**23

# The rows of a sample that must show what is usual in the data, and of one that stands in for it.
PILOT_ROWS, SAMPLE_ROWS = 2000, 2**16

# Multiplications. BLAS starts no threads for fewer than the first. Starting our own is worth it
# from the second, and the third takes about as long as Python's overhead for a few passes.
SERIAL_WORK, THREADED_WORK, CHEAP_WORK = 2**16, 2**20, 2 * 10**7

# The most parameters whose Hessian is formed as a dense matrix, which then takes 32 MB.
DENSE_PARAMETERS = 2000

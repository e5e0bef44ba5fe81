"""Numbers on which the Numba, torch and Triton kernels must agree."""

MASKED = -1e30  # a logit that counts for nothing; unlike −inf, it is safe to subtract from itself
DITHER = 0x9E37  # between the random roundings of neighbouring numbers in a bf16 table

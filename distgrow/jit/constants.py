"""Numbers on which the Numba, torch and Triton kernels must agree."""

# The logit of a row that must get no probability. Unlike −inf, it is safe to subtract from itself.
MASKED = -1e30
# In stochastic rounding to bf16, what the noise of one number differs by from that of the number before it.
DITHER = 0x9E37

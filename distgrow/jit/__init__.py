"""What all Numba kernels share: how they are compiled, rows as SIMD values, and a softmax over rows."""

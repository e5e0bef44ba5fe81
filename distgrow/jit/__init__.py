"""What all Numba kernels share.

- `compiling`: the decorators that compile a kernel and run it on torch's threads.
- `rows` and `simd`: a tensor's rows as SIMD vectors, and the operations on those.
- `softmax` and `top_list`: the inner loops that several kernels use.

Numba's cache notices an edit to a kernel's own file only. After editing this package, delete the `*.nbi` and
`*.nbc` files under `distgrow/`.
"""

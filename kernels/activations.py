"""Activations that are right to a few ulps, never overflow, and keep NaN.

They use only `tl.exp`, so the interpreter runs the code that the GPU does.
"""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    e = tl.exp(-tl.abs(x))
    return tl.where(x >= 0, 1, e) / (1 + e)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero, 1 - e would cancel. There, five terms of Lambert's continued fraction are exact.
    size = tl.abs(x)
    near = size < (0.125 if x.dtype == tl.float64 else 0.75)
    small = tl.where(near, size, 0)
    s = small * small
    e = tl.exp(-size)
    e *= e
    top = tl.where(near, small * (945 + s * (105 + s)), 1 - e)
    bottom = tl.where(near, 945 + s * (420 + s * 15), 1 + e)
    return tl.where(x < 0, -top, top) / bottom

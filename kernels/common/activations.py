"""Activations that are right to a few ulps, never overflow, and keep NaN.

But for `reciprocal`, the interpreter runs the code that the GPU does.
"""

import triton
import triton.language as tl

from .operands import INTERPRETED


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """To an ulp, in one instruction. A division takes several more to allow for subnormals."""
    if INTERPRETED or x.dtype == tl.float64:
        result = 1 / x
    else:
        result = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    return result


@triton.jit
def precise_exp(x: tl.tensor) -> tl.tensor:
    """For results that are normal numbers. In float32, `tl.exp` loses a bit each time x doubles."""
    if x.dtype == tl.float64:
        result = tl.exp(x)
    else:
        n = tl.floor(x * 1.4426950408889634 + 0.5)
        # ln 2 in two parts, the first short enough for its multiples to be exact.
        rest = x - n * 0.693145751953125 - n * 1.4286068203094172e-6
        result = tl.exp(rest) * ((n.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
    return result


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    e = tl.exp(-tl.abs(x))
    share = e / (1 + e)
    return tl.where(x >= 0, 1 - share, share)  # as for tanh, below


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero, 1 - e would cancel. There, five terms of Lambert's continued fraction are exact.
    size = tl.abs(x)
    near = size < (0.125 if x.dtype == tl.float64 else 0.75)
    small = tl.where(near, size, 0)
    s = small * small
    e = tl.exp(-size)
    e *= e
    # Towards 1 it is 1 - 2 e / (1 + e), because a cell's slope, 1 - tanh^2, needs the last place.
    far = size >= 0.75
    top = tl.where(near, small * (945 + s * (105 + s)), tl.where(far, 2 * e, 1 - e))
    bottom = tl.where(near, 945 + s * (420 + s * 15), 1 + e)
    share = top / bottom
    share = tl.where(far, 1 - share, share)
    return tl.where(x < 0, -share, share)

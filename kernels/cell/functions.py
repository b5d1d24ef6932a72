"""The elementary functions that Triton lacks or only approximates, over their whole range."""

import triton
import triton.language as tl

from ..common.activations import precise_exp


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """A scale of 2^128 does not exist, so near the top the argument gives up 1."""
    if x.dtype == tl.float64:
        result = tl.exp(x)
    else:
        near = tl.where(x > 88, tl.minimum(x - 1, 88.25), tl.where(x < -88, -88.0, x))
        result = precise_exp(near) * tl.where(x > 88, 2.718281828459045, 1.0)
    return result


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """Near zero, Taylor's series."""
    series = x * 0 + 1
    for n in tl.static_range(15 if x.dtype == tl.float64 else 9, 1, -1):
        series = 1 + series * x / n
    return tl.where(tl.abs(x) < 0.5, series * x, exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The second term gives back what rounding took from 1 + x."""
    total = x + 1
    lost = (x - (total - 1)) / total
    return tl.log(total) + tl.where(lost == lost, lost, 0)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:  # noqa: SIM108
        result = tl.sqrt(x)
    else:
        result = tl.sqrt_rn(x)
    return result


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded, as torch's is: a cell may take the floor of it."""
    if x.dtype == tl.float64:
        result = x / y
    else:
        top, bottom = tl.broadcast(x, y)
        result = tl.div_rn(top, bottom)
    return result


@triton.jit
def is_odd(x: tl.tensor) -> tl.tensor:
    return x - tl.floor(x * 0.5) * 2 == 1


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """Ties go to the even number."""
    low = tl.floor(x)
    return tl.where(
        x - low == 0.5, tl.where(is_odd(low), low + 1, low), tl.where(x - low > 0.5, low + 1, low)
    )


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """exp(y log |x|) in float64. That is enough for float32. For float64, a power of two comes out
    of x first, because the logarithm's rounding would grow with it."""
    x, y = tl.broadcast(base.to(tl.float64), exponent.to(tl.float64))
    size = tl.where(tl.abs(x) == 1, 1, tl.exp(y * tl.log(tl.abs(x))))
    if base.dtype == tl.float64:
        twos, short = tl.floor(tl.log2(tl.abs(x)) + 0.5), y.to(tl.float32).to(tl.float64)
        ln2 = tl.full((), 0.6931471805599453, tl.float64)
        rest = y * tl.log(tl.abs(x) * tl.exp2(-twos)) + twos * (y - short) * ln2
        fits = (tl.abs(rest) < 16) & (tl.abs(twos * short) < 990) & (tl.abs(twos) < 990)
        size = tl.where(fits, tl.exp2(twos * short) * tl.exp(rest), size)
    negative = x.to(tl.int64, bitcast=True) < 0
    result = tl.where(negative & is_odd(y), size * -1, size)
    undefined = (x < 0) & (x > float("-inf")) & (tl.floor(y) < y)
    return tl.where(y == 0, 1, tl.where(undefined, float("nan"), result)).to(base.dtype)

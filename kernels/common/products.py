"""Products of a batch of rows with weights that are read from global memory, a tile at a time."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .operands import rounded


class Place(NamedTuple):
    """What a program of a recurrent kernel owns."""

    direction: Any
    rows: Any  # a column of sequences
    units: Any  # a row


@triton.jit
def own_tile(WIDTH: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr) -> tl.tuple:
    """Tiles share grid axis 0, the only one that is not limited to 65,535."""
    TILES: tl.constexpr = (WIDTH + UNITS - 1) // UNITS
    program = tl.program_id(0).to(tl.int64)
    rows = program // TILES * ROWS + tl.arange(0, ROWS)[:, None]
    units = program % TILES * UNITS + tl.arange(0, UNITS)[None, :]
    return Place(tl.program_id(1).to(tl.int64), rows, units)


@triton.jit
def products(
    left: tl.tensor,
    factors: tl.tensor,
    live: tl.tensor,
    right: tl.tensor,
    inside: tl.tensor,
    DEPTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    COUNT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """COUNT tiles of sum_k left[k] * factors[k] * right[k * DEPTH_STRIDE + i * COUNT_STRIDE].

    `left` and the optional `factors` are columns of pointers, and `right` is a row; `live` and
    `inside` are their masks.
    """
    stored: tl.constexpr = right.dtype.element_ty
    wide: tl.constexpr = tl.float64 if stored == tl.float64 else tl.float32
    sums = ()  # type: tl.tuple
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros((left.shape[0], right.shape[1]), wide),)
    # The factor is 1. Knowing the bound, the compiler would unroll a short product until it spills.
    for start in range(0, tl.num_programs(2) * DEPTH, BLOCK):
        k = start + tl.arange(0, BLOCK)
        a = tl.load(left + k[None, :], live & (k[None, :] < DEPTH), other=0.0)
        if factors is not None:
            a *= tl.load(factors + k[None, :], live & (k[None, :] < DEPTH), other=0.0)
        a = rounded(a.to(stored), PRECISION)
        weights = right + k[:, None].to(tl.int64) * DEPTH_STRIDE
        updated = ()  # type: tl.tuple
        for i in tl.static_range(COUNT):
            b = tl.load(weights + i * COUNT_STRIDE, inside & (k[:, None] < DEPTH), other=0.0)
            b = rounded(b, PRECISION)
            updated += (tl.dot(a, b, sums[i], input_precision=PRECISION, out_dtype=wide),)
        sums = updated
    return sums

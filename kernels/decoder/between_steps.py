"""What the decoder does between its cells and its attention, so that a step is all launches.

    product:  out = tanh?((out? + (x * x_factor?) W + y? U) * factor?)     (B, WIDTH)
    add_up:   out = the sum over splits of parts, which are left as zeros

A program of `product` owns a tile of ROWS sequences by UNITS columns. Its tensors are `Strided`,
(T, B, ...) with contiguous rows, and it takes step t of each. W and U are parts of one matrix.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.activations import tanh
from ..common.operands import row_pointers, widen
from ..common.products import own_tile, products


class Operands(NamedTuple):
    x: Any
    out: Any
    x_factor: Any = None
    y: Any = None
    factor: Any = None
    end: None = None  # Triton 3.6 mistypes a tuple of tuples unless a constant follows them


class Product(NamedTuple):
    WIDTH: int
    X_DEPTH: int
    Y_DEPTH: int
    START: int  # of W in the matrix; U follows it along the depth
    DEPTH_STRIDE: int
    COLUMN_STRIDE: int
    ADDS: bool
    TANH: bool
    ROWS: int
    UNITS: int
    BLOCK: int
    PRECISION: str


@triton.jit(do_not_specialize=["t", "B"])
def product(
    operands: tl.tuple, matrix: tl.tensor, t: tl.tensor, B: tl.tensor, P: tl.constexpr
) -> None:
    _, rows, columns = own_tile(P.WIDTH, P.ROWS, P.UNITS)
    place, live, inside = (t, 0), rows < B, columns < P.WIDTH
    mask, weights = live & inside, matrix + P.START + columns * P.COLUMN_STRIDE
    x = row_pointers(operands.x, place, rows)
    factors = None if operands.x_factor is None else row_pointers(operands.x_factor, place, rows)
    total = products(
        x, factors, live, weights, inside, P.X_DEPTH, P.DEPTH_STRIDE, 1, 0, P.BLOCK, P.PRECISION
    )[0]
    if operands.y is not None:
        y, weights = row_pointers(operands.y, place, rows), weights + P.X_DEPTH * P.DEPTH_STRIDE
        total += products(
            y, None, live, weights, inside, P.Y_DEPTH, P.DEPTH_STRIDE, 1, 0, P.BLOCK, P.PRECISION
        )[0]
    out = row_pointers(operands.out, place, rows) + columns
    if P.ADDS:
        total += widen(tl.load(out, mask, other=0.0))
        tl.debug_barrier()  # a small tile may have one element read by several warps
    if operands.factor is not None:
        total *= tl.load(row_pointers(operands.factor, place, rows) + columns, mask, other=0.0)
    if P.TANH:
        total = tanh(total)
    tl.store(out, total, mask)


@triton.jit(do_not_specialize=["count", "splits"])
def add_up(
    parts: tl.tensor,  # (rows, splits, WIDTH), in the compute dtype
    out: tl.tensor,  # (rows, WIDTH), which is `count` numbers
    also: tl.tensor,  # None, or another like `out`, to which the sum is added
    count: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """BLOCK is the number of threads, so each number is read and written by one of them."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    at = parts + index // WIDTH * splits * WIDTH + index % WIDTH
    total = tl.zeros((BLOCK,), parts.dtype.element_ty)
    for split in range(splits):
        total += tl.load(at + split * WIDTH, inside, other=0.0)
    for split in range(splits):
        tl.store(at + split * WIDTH, tl.zeros_like(total), inside)
    tl.store(out + index, total, inside)
    if also is not None:
        tl.store(also + index, total + widen(tl.load(also + index, inside, other=0.0)), inside)

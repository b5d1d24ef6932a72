"""Strided tensors and sizes as kernel arguments, and products of tiles."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .arguments import layout_of, unaligned

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def disguise(number: int) -> int:
    """Triton compiles again for an integer in a tuple that is 1 or a multiple of 16, whatever
    `do_not_specialize` says. An odd number above 1 is neither."""
    return 2 * number + 3


@triton.jit
def reveal(number: tl.tensor) -> tl.tensor:
    return (number.to(tl.int64) - 3) >> 1


class Strided(NamedTuple):
    """A (batch, head, row, column) tensor. The first three strides are disguised, and counted in
    grains: Triton learns from a grain of 16 that rows are aligned."""

    data: Any
    batch: Any
    head: Any
    row: Any
    column: Any
    grain: Any


def strided(tensor: torch.Tensor | None, may_align: bool = True) -> Strided | None:
    """`may_align` is false for a tensor whose alignment would change with a sequence's length."""
    if tensor is None:
        return None
    sizes, steps = tensor.shape, tensor.stride()
    outer = [0 if size == 1 else step for size, step in zip(sizes[:-1], steps, strict=False)]
    if len(outer) == 2:
        outer.insert(1, 0)
    grain = layout_of(tensor, may_align).grain
    batch, head, row = (disguise(step // grain) for step in outer)
    data = tensor if grain > 1 else unaligned(tensor)
    return Strided(data, batch, head, row, 1 if sizes[-1] == 1 else steps[-1], grain)


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    """False for the `null` of arguments.py."""
    return pointer.to(tl.int64) != 0


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The mask, or none of it. The interpreter would make integers of `mask & scalar`."""
    return tl.where(condition, mask, False)


@triton.jit
def if_given(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return only_if(is_given(pointer), mask)


@triton.jit
def row_pointers(tensor: tl.tuple, place: tl.tuple, rows: tl.tensor) -> tl.tensor:
    sequence, head = place
    grains = sequence * reveal(tensor.batch) + head * reveal(tensor.head)
    return tensor.data + (grains + rows * reveal(tensor.row)) * tensor.grain


@triton.jit
def load_tile(
    tensor: tl.tuple, place: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """`rows` and `columns` broadcast against each other. What is masked is zero."""
    pointers = row_pointers(tensor, place, rows) + columns.to(tl.int64) * tensor.column
    return tl.load(pointers, mask, other=0)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To the compute dtype."""
    return x if x.dtype == tl.float64 else x.to(tl.float32)


@triton.jit
def rounded(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Rounds to TF32. A tensor core would truncate, which shrinks every product."""
    if PRECISION == "tf32":
        bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a b. A tensor core takes `a` in the dtype of `b`; a thin product needs none."""
    if a.shape[1] == 1:
        total += widen(a) * widen(b)
    elif a.shape[0] == 1:
        total += tl.sum(tl.trans(widen(a)) * widen(b), 0)[None, :]
    else:
        left, right = rounded(a.to(b.dtype), PRECISION), rounded(b, PRECISION)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)
    return total


@triton.jit
def add_to(pointers: tl.tensor, more: tl.tensor, mask: tl.tensor) -> None:
    """For memory that this program alone uses. A barrier must part two updates of one place."""
    held = tl.load(pointers, mask, other=0)
    tl.debug_barrier()  # several threads may read a place that only one of them writes
    tl.store(pointers, held + more, mask)

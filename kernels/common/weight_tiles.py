"""Products with a part of W_hh that stays in shared memory for a whole launch.

A resident program has one tile for each gate, and its warps divide the units. A cooperative program
has few units, so its warps divide the depth instead: a tile is (WARPS, CHUNK, UNITS), a gate has
one for each of CHUNKS, and the warps' sums are added at the end.

Triton orders a tile's axes in shared memory as they were ordered in each thread's registers, and
swizzles the first two. If WARPS is one of those, a warp's rows all start in one bank, and each read
takes up to eight passes. So tiles are loaded in a shape in which a thread never moves along WARPS
before it has moved along the other two.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from . import plans
from .operands import INTERPRETED, rounded

WARPS = tl.constexpr(plans.WARPS)


class Shape(NamedTuple):
    ROWS: int
    UNITS: int
    PARTS: int
    CHUNKS: tuple[int, ...]  # of the depth, for each warp
    GATHERED: int  # how many gates the backward pass reads from the others at a time
    JOINED: bool  # whether shared memory has room to add up four gates at a time
    PIECES: int  # len(CHUNKS), which the interpreter cannot take
    FULL: bool  # whether the registers lack room for what the compiler would hoist out of a loop


@triton.constexpr_function
def _vector(width: int, dtype: tl.dtype) -> int:
    """How many numbers a thread loads at once from rows of this width."""
    return math.gcd(width, 128 // dtype.primitive_bitwidth)


@triton.jit
def _in_piece(depths: tl.tensor, PIECE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    for i in tl.static_range(PIECE):
        depths += WARPS * S.CHUNKS[i]
    return depths


@triton.jit
def _pinned(x: tl.tensor, ROUNDED: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Rounded, by an instruction that has side effects for all that Triton knows.

    It would move the pass through shared memory across pure code, and then load in turns.
    """
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    if INTERPRETED:
        x = x if ROUNDED else rounded(x, C.PRECISION)
    elif C.PRECISION == "tf32" and not ROUNDED:
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], x.dtype, False, 1)
    elif BITS == 64:
        x = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [x], x.dtype, False, 1)
    else:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 32 // BITS)
    return x


@triton.jit
def _weights(gate: tl.tensor, row: tl.tensor, column: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(gate + (row * C.H + column), (row < C.H) & (column < C.H), other=0.0)


@triton.jit
def _piece(
    gate: tl.tensor, PIECE: tl.constexpr, BACKWARD: tl.constexpr, C: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """A cooperative program's weights. Each warp loads one warp's (ROWS, COLUMNS), a RUN at a time.

    That is never simply its own: Triton would then keep the tile in registers, and spill.
    """
    CHUNK: tl.constexpr = S.CHUNKS[PIECE]
    ROWS: tl.constexpr = CHUNK if BACKWARD else S.UNITS
    COLUMNS: tl.constexpr = S.UNITS if BACKWARD else CHUNK
    RUN: tl.constexpr = min(32 * _vector(C.H, gate.dtype.element_ty), ROWS * COLUMNS)
    WIDTH: tl.constexpr = min(COLUMNS, RUN)
    line = tl.arange(0, WARPS * ROWS * COLUMNS // WIDTH)[:, None]
    run, first = line // (RUN // WIDTH), tl.program_id(0) % S.PARTS * S.UNITS
    warp = run % 2 * (WARPS // 2) + run % WARPS // 2
    own = run // WARPS * (RUN // WIDTH) + line % (RUN // WIDTH)
    row = own // (COLUMNS // WIDTH)
    column = own % (COLUMNS // WIDTH) * WIDTH + tl.arange(0, WIDTH)[None, :]
    if BACKWARD:
        x = _weights(gate, _in_piece(warp * CHUNK + row, PIECE, S), first + column, C)
    else:
        x = _weights(gate, first + row, _in_piece(warp * CHUNK + column, PIECE, S), C)
    return tl.reshape(_pinned(x, False, C), (ROWS * COLUMNS // RUN, WARPS // 2, 2, RUN))


@triton.jit
def _as_tile(
    x: tl.tensor, CHUNK: tl.constexpr, BACKWARD: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    x = tl.permute(x, (2, 1, 0, 3))
    if BACKWARD:
        x = tl.reshape(x, (WARPS, CHUNK, S.UNITS))
    else:
        x = tl.permute(tl.reshape(x, (WARPS, S.UNITS, CHUNK)), (0, 2, 1))
    return x


@triton.jit
def hold(
    hh: tl.tensor, units: tl.tensor, BACKWARD: tl.constexpr, C: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """The units' rows of each gate of a direction's W_hh; for the backward pass, their columns."""
    tiles, pieces = (), ()  # type: tuple[tl.tuple, tl.tuple]
    for gate in tl.static_range(C.GATES):
        own = hh + gate * C.H * C.H
        if S.PARTS == 1:
            k = tl.arange(0, S.UNITS)[:, None]
            tile = _weights(own, k, units, C) if BACKWARD else _weights(own, units, k, C)
            tiles += (rounded(tile, C.PRECISION),)
        else:
            for i in tl.static_range(S.PIECES):
                pieces += (_piece(own, i, BACKWARD, C, S),)
    # After the last pin, across which Triton would not hoist a tile's store out of the time loop.
    if S.PARTS > 1:
        for gate in tl.static_range(C.GATES):
            for i in tl.static_range(S.PIECES):
                tiles += (_as_tile(pieces[gate * S.PIECES + i], S.CHUNKS[i], BACKWARD, S),)
    return tiles


@triton.jit
def _published(
    rows: tl.tensor, mask: tl.tensor, PIECE: tl.constexpr, C: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """As (ROWS, WARPS * CHUNK) if the threads span that width with vectors. Otherwise they would
    move along WARPS first, and it is (WARPS, ROWS, CHUNK)."""
    CHUNK: tl.constexpr = S.CHUNKS[PIECE]
    VECTOR: tl.constexpr = _vector(C.H, rows.dtype.element_ty)
    if VECTOR > 1 and CHUNK <= 32 * VECTOR:
        k = tl.arange(0, WARPS * CHUNK)[None, :]
    else:
        k = tl.arange(0, WARPS)[:, None, None] * CHUNK + tl.arange(0, CHUNK)[None, None, :]
        rows, mask = rows[None, :, :], mask[None, :, :]
    k = _in_piece(k, PIECE, S)
    return tl.load(rows + k, mask & (k < C.H), other=0.0, cache_modifier=".cg")


@triton.jit
def gather(
    rows: tl.tensor,
    mask: tl.tensor,
    BLOCKS: tl.constexpr,
    ROUNDED: tl.constexpr,
    C: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Rows of BLOCKS * H numbers that other programs wrote, from a column of pointers. Gives each
    block's (WARPS, ROWS, CHUNK) tiles, ready to multiply."""
    loaded = ()  # type: tl.tuple
    for block in tl.static_range(BLOCKS):
        for i in tl.static_range(S.PIECES):
            loaded += (_pinned(_published(rows + block * C.H, mask, i, C, S), ROUNDED, C),)
    # With no pin between them, all reach shared memory before one barrier.
    blocks = ()  # type: tl.tuple
    for block in tl.static_range(BLOCKS):
        chunks = ()  # type: tl.tuple
        for i in tl.static_range(S.PIECES):
            x = loaded[block * S.PIECES + i]
            if len(x.shape) == 2:
                x = tl.permute(tl.reshape(x, (S.ROWS, WARPS, S.CHUNKS[i])), (1, 0, 2))
            chunks += (x,)
        blocks += (chunks,)
    return blocks


@triton.jit
def operand(x: tl.tensor, tiles: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """A tile of the program's own, ready to multiply."""
    return rounded(x.to(tiles[0].dtype), C.PRECISION)


@triton.jit
def new_sums(C: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if S.PARTS == 1:
        sums = tl.zeros((S.ROWS, S.UNITS), C.WIDE)
    else:
        sums = tl.zeros((WARPS, S.ROWS, S.UNITS), C.WIDE)
    return sums


@triton.jit
def multiply(
    chunks: tl.tuple, tiles: tl.tuple, GATE: tl.constexpr, sums: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Adds the product with one gate's tiles."""
    for i in tl.static_range(len(chunks)):
        tile = tiles[GATE * len(chunks) + i]
        sums = tl.dot(chunks[i], tile, sums, input_precision=C.PRECISION, out_dtype=C.WIDE)
    return sums


@triton.jit
def _added(x: tl.tensor) -> tl.tensor:
    """Over the last three axes, each of two. Splits take one pass through shared memory, to which
    `tl.sum` would add shuffles."""
    parts = (x,)  # type: tl.tuple
    for _ in tl.static_range(3):
        halves = ()  # type: tl.tuple
        for i in tl.static_range(len(parts)):
            low, high = tl.split(parts[i])
            halves += (low, high)
        parts = halves
    first = (parts[0] + parts[1]) + (parts[2] + parts[3])
    return first + ((parts[4] + parts[5]) + (parts[6] + parts[7]))


@triton.jit
def totals(sums: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Adds the warps' sums, for each gate. Joined, the gates share their pass."""
    found = ()  # type: tl.tuple
    if S.PARTS == 1:
        found = sums
    elif S.JOINED and len(sums) > 1:
        four = tl.join(tl.join(sums[0], sums[2]), tl.join(sums[1], sums[len(sums) - 1]))
        four = tl.reshape(tl.permute(four, (1, 2, 3, 4, 0)), (S.ROWS, S.UNITS, 2, 2, 2, 2, 2))
        even, odd = tl.split(_added(four))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        found = (first, second, third, fourth) if len(sums) == 4 else (first, second, third)
    else:
        for i in tl.static_range(len(sums)):
            one = tl.reshape(tl.permute(sums[i], (1, 2, 0)), (S.ROWS, S.UNITS, 2, 2, 2))
            found += (_added(one),)
    return found

"""Products with a part of W_hh that stays in shared memory for a whole launch.

A resident program has one tile for each gate, and its warps divide the units. A cooperative program
has few units, so its warps divide the depth instead: a tile is (WARPS, CHUNK, UNITS), a gate has
one for each of CHUNKS, and the warps' sums are added at the end.
"""

import triton
import triton.language as tl

from . import plans
from .operands import INTERPRETED, rounded

WARPS = tl.constexpr(plans.WARPS)


@triton.jit
def _depths(INDEX: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """(WARPS, CHUNK)"""
    CHUNK: tl.constexpr = S.CHUNKS[INDEX]
    depths = tl.arange(0, WARPS)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    for i in tl.static_range(INDEX):
        depths += WARPS * S.CHUNKS[i]
    return depths


@triton.jit
def hold(
    hh: tl.tensor, units: tl.tensor, BACKWARD: tl.constexpr, C: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """The units' rows of each gate of a direction's W_hh; for the backward pass, their columns."""
    tiles = ()  # type: tl.tuple
    for gate in tl.static_range(C.GATES):
        for i in tl.static_range(S.PIECES):
            if S.PARTS == 1:
                k, u = tl.arange(0, S.UNITS)[:, None], units
            else:
                k, u = _depths(i, S)[:, :, None], units[None, :, :]
            at = hh + gate * C.H * C.H + (k * C.H + u if BACKWARD else u * C.H + k)
            tiles += (rounded(tl.load(at, (k < C.H) & (u < C.H), other=0.0), C.PRECISION),)
    return tiles


@triton.jit
def _rounded_here(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Triton would move pure code behind the pass through shared memory, and then load in turns."""
    if C.PRECISION == "tf32" and not INTERPRETED:
        x = tl.inline_asm_elementwise(
            "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=False, pack=1
        )
    else:
        x = rounded(x, C.PRECISION)
    return x


@triton.jit
def gather(
    rows: tl.tensor, mask: tl.tensor, ROUNDED: tl.constexpr, C: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Rows of H numbers that other programs wrote, from a column of pointers, ready to multiply."""
    chunks = ()  # type: tl.tuple
    for i in tl.static_range(S.PIECES):
        k = _depths(i, S)[:, None, :]
        inside = mask[None, :, :] & (k < C.H)
        chunk = tl.load(rows[None, :, :] + k, inside, other=0.0, cache_modifier=".cg")
        chunks += (chunk if ROUNDED else _rounded_here(chunk, C),)
    return chunks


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

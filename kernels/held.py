"""Products with a part of W_hh that stays in shared memory for a whole launch.

A resident program has one tile for each gate, and its warps divide the units. A cooperative program
has few units, so its warps divide the depth instead: a tile is (WARPS, CHUNK, UNITS), a gate has one
for each of CHUNKS, and the warps' sums are added at the end.
"""

import triton
import triton.language as tl

from . import plans
from .operands import rounded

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
    """The units' rows of each gate of one direction's W_hh, or for the backward pass their columns."""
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
def gather(rows: tl.tensor, mask: tl.tensor, C: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Rows of H numbers that other programs wrote, from a column of pointers."""
    chunks = ()  # type: tl.tuple
    for i in tl.static_range(S.PIECES):
        k = _depths(i, S)[:, None, :]
        inside = mask[None, :, :] & (k < C.H)
        chunks += (tl.load(rows[None, :, :] + k, inside, other=0.0, cache_modifier=".cg"),)
    return chunks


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
        left = rounded(chunks[i].to(tile.dtype), C.PRECISION)
        sums = tl.dot(left, tile, sums, input_precision=C.PRECISION, out_dtype=C.WIDE)
    return sums


@triton.jit
def total(sums: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Adds the warps' sums. Splits take one pass through shared memory; `tl.sum` adds shuffles."""
    if S.PARTS > 1:
        parts = (tl.reshape(tl.permute(sums, (1, 2, 0)), (S.ROWS, S.UNITS, 2, 2, 2)),)  # type: tl.tuple
        for _ in tl.static_range(3):
            halves = ()  # type: tl.tuple
            for i in tl.static_range(len(parts)):
                low, high = tl.split(parts[i])
                halves += (low, high)
            parts = halves
        sums = (parts[0] + parts[1]) + (parts[2] + parts[3])
        sums += (parts[4] + parts[5]) + (parts[6] + parts[7])
    return sums

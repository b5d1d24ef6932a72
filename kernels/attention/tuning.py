"""Tiles of the attention kernels, and how many programs share a head's keys."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from recurra._attention.config import AttentionConfig, Inputs
from recurra._core.precision import matmul_allows_tf32

from ..common import defaults
from ..common.launch import assembly, card_of, wrapped

# The partial gradients of the queries, one for each split of the keys, take at most this much.
_PARTIAL_BYTES = 128 << 20
# A split pays for a second launch only if it has this many tiles of keys.
_LEAST_TILES = 4


class Constants(NamedTuple):
    """What a kernel is compiled for. None of it depends on a length, but for a single query."""

    D: int
    V: int
    QUERIES: int
    KEYS: int
    DEPTH: int  # chunks of D for the scores and for their gradients, and of V
    GRADIENT_DEPTH: int
    VALUES: int
    WIDE: Any  # the compute dtype
    PRECISION: str
    PRECISE: bool  # whether the dtype would show the last bits of a tanh
    FACTORS: bool  # whether tanh is factored where it can be
    KEEPS: bool  # whether the reserve may have scores
    WINDOW: bool
    CAUSAL: bool
    GROUPED: bool  # whether query heads share their keys and values
    SKIPS: bool  # whether a tile within reach may have no pair that attends
    WARPS: int
    STAGES: int


def constants(config: AttentionConfig, inputs: Inputs, kept: int, backward: bool) -> Constants:
    """Tiles are bounded by registers: a thread holds about 16 numbers of the largest one."""
    query, additive = inputs.query, inputs.weight is not None
    width, value_width, size = query.shape[-1], inputs.value.shape[-1], query.dtype.itemsize
    tf32 = query.dtype == torch.float32 and matmul_allows_tf32()
    single = query.shape[-2] == 1
    own = defaults.of(
        card_of(query.device).architecture,
        "one-query" if single else "additive" if additive else "dot",
        "backward" if backward else "forward",
        "wide" if width > 64 else "narrow",
        *defaults.precision(size, tf32),
    )
    depth = own["depth"]

    def chunk(whole: int, most: int) -> int:
        return min(most, max(16, int(next_power_of_2(whole))))

    return Constants(
        *(width, value_width, 1 if single else own["queries"], own["keys"], chunk(width, depth)),
        GRADIENT_DEPTH=chunk(width, depth if single else 16 if additive else min(depth, 32)),
        VALUES=chunk(value_width, own["values"]),
        WIDE=tl.float64 if size == 8 else tl.float32,
        PRECISION="tf32" if tf32 else "ieee",
        PRECISE=size > 2,
        FACTORS=additive and not single,
        KEEPS=additive or kept > 0,
        WINDOW=config.window >= 0,
        CAUSAL=config.causal,
        GROUPED=inputs.is_grouped,
        SKIPS=any(t is not None for t in (inputs.mask, inputs.bias, inputs.centers)),
        WARPS=own["warps"],
        STAGES=own["stages"],
    )


def settings(chosen: Constants, owns_keys: bool) -> dict[str, Any]:
    """The keyword arguments of a launch."""
    found = {"C": wrapped(chosen), **assembly(chosen.WARPS), "num_stages": chosen.STAGES}
    if owns_keys and chosen.FACTORS:  # with any other settings, it spills on sm_90
        found |= {"num_stages": 1} if chosen.PRECISE else {"maxnreg": None}
    return found


def row_splits(programs: int, band: int, tile: int, processors: int) -> int:
    """For the kernels that own queries, of which there are `programs` tiles."""
    return max(min(processors // programs, band // (_LEAST_TILES * tile)), 1)


def key_splits(heads: int, keys: int, tile: int, query_bytes: int, processors: int) -> int:
    """For the kernel that owns keys. `query_bytes` is the size of one split's partial gradient."""
    wanted = min(cdiv(2 * processors, heads), cdiv(keys, tile))
    return max(min(int(wanted), _PARTIAL_BYTES // max(query_bytes, 1)), 1)


def fewest_split_keys(tile: int) -> int:
    """With fewer in its band, `row_splits` is 1."""
    return 2 * _LEAST_TILES * tile

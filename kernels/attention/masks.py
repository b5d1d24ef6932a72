"""Which keys each query attends to, and what multiplies its softmax."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from recurra._attention.config import FARTHEST

from ..common.operands import load_tile, reveal, widen

_FARTHEST = tl.constexpr(FARTHEST)


class Span(NamedTuple):
    """The keys that each query of a tile can reach."""

    first: Any  # that of its window, where its kept scores begin
    end: Any
    center: Any
    key_place: Any  # of the keys and values


class Tile(NamedTuple):
    """Some queries and keys of one head."""

    place: Any
    queries: Any
    live: Any  # whether each query attends to any of the keys
    keys: Any
    used: Any  # whether any of the queries attends to each key
    key_place: Any


class Pairs(NamedTuple):
    allowed: Any  # (queries, keys)
    bias: Any
    any_allowed: Any
    tile: Any


@triton.jit
def place_of(head: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """(sequence, head), from a count over both."""
    return head // reveal(sizes.heads), head % reveal(sizes.heads)


@triton.jit
def length_of(inputs: tl.tuple, sizes: tl.tuple, place: tl.tuple) -> tl.tensor:
    length = reveal(sizes.keys)
    if inputs.key_lengths is not None:  # nobody has looked at these
        sequence, _head = place
        length = tl.minimum(tl.maximum(tl.load(inputs.key_lengths + sequence), 0), length)
    return length


@triton.jit
def offset_of(inputs: tl.tuple, sizes: tl.tuple, place: tl.tuple) -> tl.tensor:
    """The position of the first query."""
    offset = reveal(sizes.offset)
    if inputs.offsets is not None:  # nor at these
        sequence, _head = place
        offset += tl.minimum(tl.maximum(tl.load(inputs.offsets + sequence), -_FARTHEST), _FARTHEST)
    return offset


@triton.jit
def reach(
    inputs: tl.tuple, sizes: tl.tuple, place: tl.tuple, queries: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    inside = queries < reveal(sizes.queries)
    position = queries + offset_of(inputs, sizes, place)
    first, end = tl.zeros_like(position), tl.where(inside, length_of(inputs, sizes, place), 0)
    center = tl.zeros(queries.shape, C.WIDE)
    if C.WINDOW:
        low, high = position, position
        if inputs.centers is not None:
            center = load_tile(inputs.centers, place, 0, queries, inside)
            # A NaN centre is given keys, so that it shows in the result.
            at = tl.where(center == center, tl.minimum(tl.maximum(center, -1e15), 1e15), 0)
            low, high = tl.ceil(at).to(tl.int64), tl.floor(at).to(tl.int64)
        first = tl.maximum(low - reveal(sizes.window), 0)
        end = tl.minimum(end, high + reveal(sizes.window) + 1)
    if C.CAUSAL:
        end = tl.minimum(end, position + 1)
    # Tiles are compared with these, and 64 bits would double their registers.
    first = tl.minimum(first, reveal(sizes.keys))
    sequence, head = place
    if C.GROUPED:
        head = (head.to(tl.int32) // reveal(sizes.group).to(tl.int32)).to(tl.int64)
    return Span(first.to(tl.int32), tl.maximum(end, 0).to(tl.int32), center, (sequence, head))


@triton.jit
def _hull(span: tl.tuple) -> tl.tuple:
    """From the first key that any of the queries can reach, to the last."""
    stop = tl.max(tl.where(span.first < span.end, span.end, 0), 0)
    return tl.min(tl.where(span.first < span.end, span.first, stop), 0), stop


@triton.jit
def own_keys(span: tl.tuple, sizes: tl.tuple, KEYS: tl.constexpr) -> tl.tuple:
    """The keys within reach of a tile's queries, or this program's share of them."""
    start, stop = _hull(span)
    each = tl.cdiv(tl.cdiv(stop - start, KEYS), reveal(sizes.splits).to(tl.int32)) * KEYS
    start += tl.program_id(1) * each
    return start, tl.minimum(stop, start + each)


@triton.jit
def within(span: tl.tuple, keys: tl.tensor) -> tl.tensor:
    return (keys[None, :] >= span.first[:, None]) & (keys[None, :] < span.end[:, None])


@triton.jit
def look(
    inputs: tl.tuple,
    place: tl.tuple,
    queries: tl.tensor,
    span: tl.tuple,
    keys: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Which of the queries attend to which of the keys."""
    allowed = within(span, keys)
    if inputs.mask is not None:
        allowed &= load_tile(inputs.mask, place, queries[:, None], keys[None, :], allowed) != 0
    bias = tl.zeros(allowed.shape, C.WIDE)
    if inputs.bias is not None:
        bias = widen(load_tile(inputs.bias, place, queries[:, None], keys[None, :], allowed))
        allowed &= bias != float("-inf")
    if C.SKIPS:
        flags = allowed.to(tl.int32)
        live, used = tl.max(flags, 1) != 0, tl.max(flags, 0) != 0
    else:  # the ranges of neighbouring queries leave no gap
        start, stop = _hull(span)
        live, used = span.first < span.end, (keys >= start) & (keys < stop)
    tile = Tile(place, queries, live, keys, used, span.key_place)
    return Pairs(allowed, bias, tl.max(live.to(tl.int32), 0) != 0, tile)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    """The hash behind dropout; _attention/reference.py describes it."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def weigh(
    x: tl.tensor,
    inputs: tl.tuple,
    sizes: tl.tuple,
    gain: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    center: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    """Multiplies a tile by the Gaussian around the centres, and by the dropout."""
    if inputs.centers is not None:
        distance = (keys[None, :].to(x.dtype) - center[:, None]) / reveal(sizes.window).to(x.dtype)
        x *= tl.exp(-2 * distance * distance)
    if inputs.seed is not None:
        n, q = head.to(tl.uint32), queries[:, None].to(tl.uint32)
        a = _scramble(_scramble(tl.load(inputs.seed).to(tl.uint32) + n) + q)
        b = _scramble(_scramble(tl.load(inputs.seed + 1).to(tl.uint32) + q) + n)
        draw = _scramble(_scramble(a + keys[None, :].to(tl.uint32)) + b) >> 8
        x *= tl.where(draw >= reveal(sizes.dropped).to(tl.uint32), tl.full((), gain, x.dtype), 0)
    return x

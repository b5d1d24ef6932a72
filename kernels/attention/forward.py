"""Attention's forward pass, with a running softmax over tiles of keys.

    S = score(query, key) * scale + bias     P = softmax(S) over the keys that a query attends to
    A = P * gaussian * dropout               context = A value

A program owns a tile of QUERIES queries of one head, and visits only the keys within their reach.
If such programs are too few to fill the card, the keys are split among several, and a second launch
joins their results. These are contiguous, in the compute dtype but for the weights:

    reserve  (heads, Q, 2 + kept)       largest score, sum of exponentials, scores in the window
    partial  (heads, splits, Q, V + 2)  a split's context before its division, and its statistics
    weights  (heads, Q, K)

A context that is wider than one chunk of VALUES is also summed in `partial`.
"""

import triton
import triton.language as tl

from ..common.operands import load_tile, multiply, reveal, row_pointers
from .masks import look, own_keys, place_of, reach, weigh, within
from .scores import scores


@triton.jit
def own_queries(sizes: tl.tuple, QUERIES: tl.constexpr) -> tl.tuple:
    """The head and the queries of this program. Both share the grid's one long axis."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(reveal(sizes.queries), QUERIES)
    return program // tiles, (program % tiles).to(tl.int32) * QUERIES + tl.arange(0, QUERIES)


@triton.jit
def reserve_rows(
    reserve: tl.tensor, sizes: tl.tuple, head: tl.tensor, queries: tl.tensor
) -> tl.tensor:
    return reserve + (head * reveal(sizes.queries) + queries) * (2 + reveal(sizes.kept))


@triton.jit
def kept_scores(rows: tl.tensor, span: tl.tuple, keys: tl.tensor) -> tl.tensor:
    return (rows + 2 - span.first)[:, None] + keys[None, :]


@triton.jit
def _partial_rows(
    partial: tl.tensor,
    sizes: tl.tuple,
    head: tl.tensor,
    split: tl.tensor,
    queries: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    return partial + ((head * reveal(sizes.splits) + split) * reveal(sizes.queries) + queries) * (
        V + 2
    )


@triton.jit
def _base(top: tl.tensor) -> tl.tensor:
    """What to subtract from the scores. A query may have met no key so far."""
    return tl.where(top == float("-inf"), 0, top)


@triton.jit
def _store_context(
    context: tl.tuple,
    place: tl.tuple,
    queries: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    summed: tl.tensor,
    total: tl.tensor,
) -> None:
    result = tl.where(total[:, None] == 0, 0, summed / total[:, None])
    pointers = row_pointers(context, place, queries[:, None]) + columns
    tl.store(pointers, result.to(context.data.dtype.element_ty), mask)


@triton.jit
def _finish(
    inputs: tl.tuple,
    sizes: tl.tuple,
    gain: tl.tensor,
    weights: tl.tensor,
    reserve: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Writes the statistics, and makes the weights from the kept scores."""
    head, queries = own_queries(sizes, C.QUERIES)
    inside = queries < reveal(sizes.queries)
    rows = reserve_rows(reserve, sizes, head, queries)
    tl.store(rows, top, inside)
    tl.store(rows + 1, total, inside)
    if weights is not None:
        span, K = reach(inputs, sizes, place_of(head, sizes), queries, C), reveal(sizes.keys)
        for start in range(0, K.to(tl.int32), C.KEYS):
            keys = start + tl.arange(0, C.KEYS)
            s = tl.load(kept_scores(rows, span, keys), within(span, keys), other=float("-inf"))
            p = tl.exp(s - top[:, None]) / total[:, None]
            a = weigh(p, inputs, sizes, gain, head, queries, span.center, keys)
            pointers = (
                weights + (head * reveal(sizes.queries) + queries[:, None]) * K + keys[None, :]
            )
            a = tl.where(s == float("-inf"), 0, a).to(weights.dtype.element_ty)
            tl.store(pointers, a, inside[:, None] & (keys < K)[None, :])


@triton.jit
def attend(
    inputs: tl.tuple,
    sizes: tl.tuple,
    scale: tl.float64,
    gain: tl.float64,
    context: tl.tuple,
    weights: tl.tensor,
    reserve: tl.tensor,
    partial: tl.tensor,
    C: tl.constexpr,
) -> None:
    head, queries = own_queries(sizes, C.QUERIES)
    place, inside = place_of(head, sizes), queries < reveal(sizes.queries)
    span = reach(inputs, sizes, place, queries, C)
    start, stop = own_keys(span, sizes, C.KEYS)
    rows = reserve_rows(reserve, sizes, head, queries)
    sums = _partial_rows(partial, sizes, head, tl.program_id(1), queries, C.V)
    columns = tl.arange(0, C.VALUES)[None, :]

    top = tl.full((C.QUERIES,), float("-inf"), C.WIDE)
    total = tl.zeros((C.QUERIES,), C.WIDE)
    summed = tl.zeros((C.QUERIES, C.VALUES), C.WIDE)
    for first in range(start, stop, C.KEYS):
        keys = first + tl.arange(0, C.KEYS)
        allowed, bias, any_allowed, tile = look(inputs, place, queries, span, keys, C)
        s = tl.full((C.QUERIES, C.KEYS), float("-inf"), C.WIDE)
        if any_allowed or not C.SKIPS:
            s = tl.where(allowed, scores(inputs, tile, C) * tl.full((), scale, C.WIDE) + bias, s)
            higher = tl.maximum(top, tl.max(s, 1))
            p, shrink = tl.exp(s - _base(higher)[:, None]), tl.exp(top - _base(higher))
            a = tl.where(
                allowed, weigh(p, inputs, sizes, gain, head, queries, span.center, keys), 0
            )
            if C.V <= C.VALUES:
                mask = tile.used[:, None] & (columns < C.V)
                v = load_tile(inputs.value, tile.key_place, keys[:, None], columns, mask)
                summed = multiply(a, v, summed * shrink[:, None], C.PRECISION)
            else:
                for at in range(0, C.V, C.VALUES):
                    d = at + columns
                    v = load_tile(
                        inputs.value,
                        tile.key_place,
                        keys[:, None],
                        d,
                        tile.used[:, None] & (d < C.V),
                    )
                    # A query's row is unwritten until it has met a key.
                    held = tl.load(sums[:, None] + d, (total != 0)[:, None] & (d < C.V), other=0)
                    held = multiply(a, v, held * shrink[:, None], C.PRECISION)
                    tl.debug_barrier()
                    tl.store(sums[:, None] + d, held, inside[:, None] & (d < C.V))
                tl.debug_barrier()
            top, total = higher, total * shrink + tl.sum(p, 1)
        if C.KEEPS and reveal(sizes.kept) > 0:
            tl.store(kept_scores(rows, span, keys), s, within(span, keys))

    mask = inside[:, None] & (columns < C.V)
    if reveal(sizes.splits) > 1:
        tl.store(sums + C.V, top, inside)
        tl.store(sums + C.V + 1, total, inside)
        if C.V <= C.VALUES:
            tl.store(sums[:, None] + columns, summed, mask)
    else:
        if C.V <= C.VALUES:
            _store_context(context, place, queries, columns, mask, summed, total)
        else:
            for at in range(0, C.V, C.VALUES):
                d = at + columns
                held = tl.load(sums[:, None] + d, (total != 0)[:, None] & (d < C.V), other=0)
                _store_context(context, place, queries, d, inside[:, None] & (d < C.V), held, total)
        tl.debug_barrier()
        _finish(inputs, sizes, gain, weights, reserve, top, total, C)


@triton.jit
def join_splits(
    inputs: tl.tuple,
    sizes: tl.tuple,
    gain: tl.float64,
    context: tl.tuple,
    weights: tl.tensor,
    reserve: tl.tensor,
    partial: tl.tensor,
    C: tl.constexpr,
) -> None:
    head, queries = own_queries(sizes, C.QUERIES)
    inside = queries < reveal(sizes.queries)
    top = tl.full((C.QUERIES,), float("-inf"), C.WIDE)
    total = tl.zeros((C.QUERIES,), C.WIDE)
    for split in range(reveal(sizes.splits)):
        sums = _partial_rows(partial, sizes, head, split, queries, C.V)
        own_top = tl.load(sums + C.V, inside, other=0)
        higher = tl.maximum(top, own_top)
        own_total = tl.load(sums + C.V + 1, inside, other=0)
        total = total * tl.exp(top - _base(higher)) + own_total * tl.exp(own_top - _base(higher))
        top = higher
    for at in range(0, C.V, C.VALUES):
        d = at + tl.arange(0, C.VALUES)[None, :]
        summed = tl.zeros((C.QUERIES, C.VALUES), C.WIDE)
        for split in range(reveal(sizes.splits)):
            sums = _partial_rows(partial, sizes, head, split, queries, C.V)
            met = tl.load(sums + C.V + 1, inside, other=0) != 0
            share = tl.exp(tl.load(sums + C.V, met, other=float("-inf")) - _base(top))
            summed += share[:, None] * tl.load(sums[:, None] + d, met[:, None] & (d < C.V), other=0)
        mask = inside[:, None] & (d < C.V)
        _store_context(context, place_of(head, sizes), queries, d, mask, summed, total)
    _finish(inputs, sizes, gain, weights, reserve, top, total, C)

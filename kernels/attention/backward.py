"""Attention's backward pass, in two launches and without atomics.

    dA = d_context value^T + d_weights       dP = dA * gaussian * dropout
    dS = P * (dP - mean),  mean = sum_k P dP
    d_center = sum_k P dP (k - center) * 4 / window^2

`row_sums` owns what a program of the forward pass does, and takes the two sums over keys. Made from
the same numbers as dS, the mean cancels where it should, in 16 bits too. `gradients` owns every
splits-th tile of one head's keys, and visits the queries that can reach them. All sums are
contiguous and in the compute dtype; all but the first begin as zeros:

    moments  (2, heads, Q, splits)   d_query  (heads, splits, Q, D)    d_weight  (heads, splits, D)
    d_key    (heads, K, D)           d_value  (heads, K, V)            d_bias    (heads, Q, K)
    d_key_bias (heads, K), in place of d_bias where the queries share the bias

`heads` counts query heads. Where those share keys, the launcher adds up d_key and d_value.
"""

import triton
import triton.language as tl

from ..common.operands import add_to, load_tile, multiply, reveal
from .forward import kept_scores, own_queries, reserve_rows
from .masks import length_of, look, offset_of, own_keys, place_of, reach, weigh
from .scores import add_gradients, row_products, scores


@triton.jit
def _probabilities(
    inputs: tl.tuple,
    sizes: tl.tuple,
    scale: tl.tensor,
    rows: tl.tensor,
    span: tl.tuple,
    seen: tl.tuple,
    C: tl.constexpr,
) -> tl.tensor:
    allowed, bias, _, tile = seen
    if C.KEEPS and reveal(sizes.kept) > 0:
        s = tl.load(kept_scores(rows, span, tile.keys), allowed, other=0)
    else:
        s = scores(inputs, tile, C) * tl.full((), scale, C.WIDE) + bias
    top, total = tl.load(rows, tile.live, other=0), tl.load(rows + 1, tile.live, other=1)
    below = s - top[:, None]
    below = tl.where(below > 0, 0, below)  # a huge score may have rounded another way this time
    return tl.where(allowed, tl.exp(below) / total[:, None], 0)


@triton.jit
def _grad_weights(
    inputs: tl.tuple, incoming: tl.tuple, seen: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    allowed, _, _, tile = seen
    grad = tl.zeros(allowed.shape, C.WIDE)
    if incoming.context is not None:
        grad = row_products(incoming.context, inputs.value, tile, C.V, C.VALUES, C)
    if incoming.weights is not None:
        more = load_tile(
            incoming.weights, tile.place, tile.queries[:, None], tile.keys[None, :], allowed
        )
        grad += more.to(C.WIDE)
    return grad


@triton.jit
def row_sums(
    inputs: tl.tuple,
    sizes: tl.tuple,
    scale: tl.float64,
    gain: tl.float64,
    incoming: tl.tuple,
    reserve: tl.tensor,
    means: tl.tensor,
    d_centers: tl.tensor,
    C: tl.constexpr,
) -> None:
    head, queries = own_queries(sizes, C.QUERIES)
    place = place_of(head, sizes)
    span = reach(inputs, sizes, place, queries, C)
    rows = reserve_rows(reserve, sizes, head, queries)
    start, stop = own_keys(span, sizes, C.KEYS)
    mean, moment = tl.zeros((C.QUERIES,), C.WIDE), tl.zeros((C.QUERIES,), C.WIDE)
    for first in range(start, stop, C.KEYS):
        keys = first + tl.arange(0, C.KEYS)
        seen = look(inputs, place, queries, span, keys, C)
        if seen.any_allowed or not C.SKIPS:
            p = _probabilities(inputs, sizes, scale, rows, span, seen, C)
            dp = _grad_weights(inputs, incoming, seen, C)
            dp = weigh(dp, inputs, sizes, gain, head, queries, span.center, keys)
            terms = tl.where(p == 0, 0, p * dp)
            mean += tl.sum(terms, 1)
            if d_centers is not None:
                distance = keys[None, :].to(C.WIDE) - span.center[:, None]
                moment += tl.sum(tl.where(p == 0, 0, terms * distance), 1)
    at = (head * reveal(sizes.queries) + queries) * reveal(sizes.splits) + tl.program_id(1)
    inside = queries < reveal(sizes.queries)
    tl.store(means + at, mean, inside)
    if d_centers is not None:
        window = reveal(sizes.window).to(C.WIDE)
        tl.store(d_centers + at, 4 * moment / (window * window), inside)


@triton.jit
def _queries_of(
    inputs: tl.tuple, sizes: tl.tuple, place: tl.tuple, first_key: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """A range that has every query that can reach a tile of keys."""
    level = first_key - offset_of(inputs, sizes, place)  # the query at the first key's position
    start, stop = tl.zeros_like(level), reveal(sizes.queries)
    if C.WINDOW and inputs.centers is None:
        start = tl.maximum(start, level - reveal(sizes.window))
        stop = tl.minimum(stop, level + C.KEYS + reveal(sizes.window))
    if C.CAUSAL:
        start = tl.maximum(start, level)
    return tl.minimum(start, reveal(sizes.queries)).to(tl.int32), tl.maximum(stop, 0).to(tl.int32)


@triton.jit
def _add_value_gradients(
    grad_context: tl.tuple, tile: tl.tuple, a: tl.tensor, sums: tl.tensor, C: tl.constexpr
) -> None:
    place, queries, live, keys, used, _ = tile
    for start in tl.range(0, C.V, C.VALUES, disable_licm=C.FACTORS):
        d = start + tl.arange(0, C.VALUES)[None, :]
        grad = load_tile(grad_context, place, queries[:, None], d, live[:, None] & (d < C.V))
        more = multiply(tl.trans(a), grad, tl.zeros((C.KEYS, C.VALUES), C.WIDE), C.PRECISION)
        add_to(sums + keys[:, None].to(tl.int64) * C.V + d, more, used[:, None] & (d < C.V))


@triton.jit
def gradients(
    inputs: tl.tuple,
    sizes: tl.tuple,
    scale: tl.float64,
    gain: tl.float64,
    incoming: tl.tuple,
    reserve: tl.tensor,
    means: tl.tensor,  # (heads, Q); None if only the values want a gradient
    d_query: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    d_key_bias: tl.tensor,
    C: tl.constexpr,
) -> None:
    head, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    place, Q, K = place_of(head, sizes), reveal(sizes.queries), reveal(sizes.keys)
    own = head * reveal(sizes.splits) + split
    if d_query is not None:
        d_query += own * Q * C.D
    if d_key is not None:
        d_key += head * K * C.D
    if d_weight is not None:
        d_weight += own * C.D

    length, splits = length_of(inputs, sizes, place).to(tl.int32), reveal(sizes.splits).to(tl.int32)
    # What the compiler would hoist out of these loops does not fit the registers.
    for first_key in tl.range(split * C.KEYS, length, splits * C.KEYS, disable_licm=C.FACTORS):
        keys = first_key + tl.arange(0, C.KEYS)
        start, stop = _queries_of(inputs, sizes, place, first_key, C)
        key_bias = tl.zeros((C.KEYS,), C.WIDE)
        for first in tl.range(start, stop, C.QUERIES, disable_licm=C.FACTORS):
            queries = first + tl.arange(0, C.QUERIES)
            span = reach(inputs, sizes, place, queries, C)
            seen = look(inputs, place, queries, span, keys, C)
            if seen.any_allowed or not C.SKIPS:
                allowed, _, _, tile = seen
                rows = reserve_rows(reserve, sizes, head, queries)
                p = _probabilities(inputs, sizes, scale, rows, span, seen, C)
                if d_value is not None and incoming.context is not None:
                    a = weigh(p, inputs, sizes, gain, head, queries, span.center, keys)
                    a = tl.where(allowed, a, 0)
                    _add_value_gradients(incoming.context, tile, a, d_value + head * K * C.V, C)
                if means is not None:
                    dp = _grad_weights(inputs, incoming, seen, C)
                    dp = weigh(dp, inputs, sizes, gain, head, queries, span.center, keys)
                    mean = tl.load(means + head * Q + queries, tile.live, other=0)
                    ds = tl.where(p == 0, 0, p * (dp - mean[:, None]))
                    if d_bias is not None:
                        tl.store(
                            d_bias + (head * Q + queries[:, None]) * K + keys[None, :], ds, allowed
                        )
                    if d_key_bias is not None:
                        key_bias += tl.sum(tl.where(allowed, ds, 0), 0)
                    if (d_query is not None or d_key is not None) or d_weight is not None:
                        ds *= tl.full((), scale, C.WIDE)
                        add_gradients(inputs, tile, ds, (d_query, d_key, d_weight), C)
                tl.debug_barrier()  # the next tile adds to the same sums
        if d_key_bias is not None:
            tl.store(d_key_bias + head * K + keys, key_bias, keys < K)

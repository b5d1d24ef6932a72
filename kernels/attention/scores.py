"""The two scores of attention on a tile of queries by keys, and their gradients.

    dot:       S = sum_d q_d k_d             additive:  S = sum_d w_d tanh(q_d + k_d)

Both go along the width in chunks of DEPTH. Unread rows count as zeros.
"""

import triton
import triton.language as tl

from ..common.activations import precise_exp, reciprocal, tanh
from ..common.operands import add_to, load_tile, multiply, widen

# The forms of tanh(q + k). The last two transform q and k apart, and leave each term one division.
# The first needs more registers, so where it is the exception it takes half a chunk at a time.
PLAIN = tl.constexpr(0)
FACTORED = tl.constexpr(1)  # 1 - 2 / (1 + e^2q e^2k), while those are normal numbers
SUMMED = tl.constexpr(2)  # (tanh q + tanh k) / (1 + tanh q tanh k), which is accurate near zero


@triton.jit
def magnitude(
    tensor: tl.tuple, place: tl.tuple, rows: tl.tensor, read: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Of the largest number in these rows. A NaN may be overlooked: every form keeps it."""
    most = tl.zeros((rows.shape[0], 32), tl.float32)
    for start in range(0, D, 32):
        d = start + tl.arange(0, 32)[None, :]
        x = load_tile(tensor, place, rows[:, None], d, read[:, None] & (d < D))
        size = tl.abs(x.to(tl.float32))
        most = tl.where(size > most, size, most)
    return tl.max(tl.max(most, 1), 0)


@triton.jit
def choose_form(inputs: tl.tuple, tile: tl.tuple, C: tl.constexpr) -> tl.tensor:
    form = tl.zeros((), tl.int32)
    if C.FACTORS:
        place, queries, live, keys, used, key_place = tile
        size = magnitude(inputs.query, place, queries, live, C.D)
        size = tl.maximum(size, magnitude(inputs.key, key_place, keys, used, C.D))
        form = tl.where(size > 43, PLAIN, tl.where((size <= 1) & C.PRECISE, SUMMED, FACTORED))
    return form


@triton.jit
def _transform(x: tl.tensor, FORM: tl.constexpr, PRECISE: tl.constexpr) -> tl.tensor:
    x = widen(x)
    if FORM == FACTORED:
        x = precise_exp(x + x) if PRECISE else tl.exp(x + x)
    elif FORM == SUMMED:
        x = tanh(x)
    return x


@triton.jit
def _term(q: tl.tensor, k: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """tanh and its slope, from transformed numbers."""
    if FORM == FACTORED:
        ratio = reciprocal(1 + q * k)
        # In this order nothing overflows, and nothing cancels where tanh saturates.
        value, slope = 1 - 2 * ratio, (4 * q * ratio) * (k * ratio)
    elif FORM == SUMMED:
        value = (q + k) * reciprocal(1 + q * k)
        slope = 1 - value * value
    else:
        value = tanh(q + k)
        e = tl.exp(-tl.abs(q + k))
        e *= e
        slope = 4 * e * reciprocal((1 + e) * (1 + e))
    return value, slope


@triton.jit
def _additive(
    inputs: tl.tuple, tile: tl.tuple, total: tl.tensor, FORM: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    place, queries, live, keys, used, key_place = tile
    DEPTH: tl.constexpr = C.DEPTH // 2 if C.FACTORS and FORM == PLAIN else C.DEPTH
    for start in range(0, C.D, DEPTH):
        # With many queries the width is the outer axis, so that each thread sums its own terms.
        d = start + tl.arange(0, DEPTH)
        d = d[None, :] if queries.shape[0] == 1 else d[:, None]
        w = widen(load_tile(inputs.weight, place, 0, d, d < C.D))
        if queries.shape[0] == 1:
            q = load_tile(inputs.query, place, queries[:, None], d, live[:, None] & (d < C.D))
            k = load_tile(inputs.key, key_place, keys[:, None], d, used[:, None] & (d < C.D))
            total += tl.sum(w * _term(widen(q), widen(k), FORM)[0], 1)[None, :]
        else:
            q = load_tile(inputs.query, place, queries[None, :], d, live[None, :] & (d < C.D))
            k = load_tile(inputs.key, key_place, keys[None, :], d, used[None, :] & (d < C.D))
            q, k = _transform(q, FORM, C.PRECISE), _transform(k, FORM, C.PRECISE)
            total += tl.sum(w[:, :, None] * _term(q[:, :, None], k[:, None, :], FORM)[0], 0)
    return total


@triton.jit
def row_products(
    left: tl.tuple,
    right: tl.tuple,
    tile: tl.tuple,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Of each query's row of `left` with each key's row of `right`."""
    place, queries, live, keys, used, key_place = tile
    total = tl.zeros((queries.shape[0], keys.shape[0]), C.WIDE)
    # The factor is 1. Knowing the bound, the compiler would unroll a wide product until it spills.
    for start in range(0, tl.num_programs(2) * WIDTH if WIDTH > 2 * CHUNK else WIDTH, CHUNK):
        d = start + tl.arange(0, CHUNK)
        a = load_tile(
            left, place, queries[:, None], d[None, :], live[:, None] & (d < WIDTH)[None, :]
        )
        b = load_tile(
            right, key_place, keys[None, :], d[:, None], used[None, :] & (d < WIDTH)[:, None]
        )
        total = multiply(a, b, total, C.PRECISION)
    return total


@triton.jit
def scores(inputs: tl.tuple, tile: tl.tuple, C: tl.constexpr) -> tl.tensor:
    if inputs.weight is None:
        total = row_products(inputs.query, inputs.key, tile, C.D, C.DEPTH, C)
    else:
        total = tl.zeros((tile.queries.shape[0], tile.keys.shape[0]), C.WIDE)
        if C.FACTORS:
            form = choose_form(inputs, tile, C)
            if form == FACTORED:
                total = _additive(inputs, tile, total, FACTORED, C)
            elif form == PLAIN:
                total = _additive(inputs, tile, total, PLAIN, C)
            elif C.PRECISE:
                total = _additive(inputs, tile, total, SUMMED, C)
        else:
            total = _additive(inputs, tile, total, PLAIN, C)
    return total


@triton.jit
def _chunk_gradients(
    inputs: tl.tuple,
    tile: tl.tuple,
    ds: tl.tensor,
    sums: tl.tuple,
    FORM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    place, queries, live, keys, used, key_place = tile
    dq_at, dk_at, dw_at = sums
    DEPTH: tl.constexpr = C.GRADIENT_DEPTH // 2 if C.FACTORS and FORM == PLAIN else C.GRADIENT_DEPTH
    for start in tl.range(0, C.D, DEPTH, disable_licm=C.FACTORS):
        d = start + tl.arange(0, DEPTH)[None, :]
        of_queries, of_keys = live[:, None] & (d < C.D), used[:, None] & (d < C.D)
        q = load_tile(inputs.query, place, queries[:, None], d, of_queries)
        k = load_tile(inputs.key, key_place, keys[:, None], d, of_keys)
        if inputs.weight is None:
            dq = multiply(ds, k, tl.zeros(q.shape, C.WIDE), C.PRECISION)
            dk = multiply(tl.trans(ds), q, tl.zeros(k.shape, C.WIDE), C.PRECISION)
        else:
            w = widen(load_tile(inputs.weight, place, 0, d, d < C.D))
            q, k = _transform(q, FORM, C.PRECISE), _transform(k, FORM, C.PRECISE)
            value, slope = _term(q[:, None, :], k[None, :, :], FORM)
            slope *= ds[:, :, None]
            dq, dk = w * tl.sum(slope, 1), w * tl.sum(slope, 0)
            if dw_at is not None:
                add_to(dw_at + d, tl.sum(tl.sum(value * ds[:, :, None], 0), 0)[None, :], d < C.D)
        if dq_at is not None:
            add_to(dq_at + queries[:, None].to(tl.int64) * C.D + d, dq, of_queries)
        if dk_at is not None:
            add_to(dk_at + keys[:, None].to(tl.int64) * C.D + d, dk, of_keys)


@triton.jit
def add_gradients(
    inputs: tl.tuple, tile: tl.tuple, ds: tl.tensor, sums: tl.tuple, C: tl.constexpr
) -> None:
    """`sums` points at this program's (Q, D), (K, D) and (D) sums for the query, key and weight;
    any may be None. All three come from one evaluation of tanh."""
    if C.FACTORS:
        form = choose_form(inputs, tile, C)
        if form == FACTORED:
            _chunk_gradients(inputs, tile, ds, sums, FACTORED, C)
        elif form == PLAIN:
            _chunk_gradients(inputs, tile, ds, sums, PLAIN, C)
        elif C.PRECISE:
            _chunk_gradients(inputs, tile, ds, sums, SUMMED, C)
    else:
        _chunk_gradients(inputs, tile, ds, sums, PLAIN, C)

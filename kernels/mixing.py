"""The layer mix.

    forward:   result_j = sum_i weights[i, j] * n_i,  n_i = (layer_i - mean) * inverse deviation
    backward:  d_weights[i, j] = sum(n_i * d_result_j),  dn_i = sum_j weights[i, j] * d_result_j
               d_layer_i = (dn_i - mean(dn_i) - n_i * mean(dn_i * n_i)) * inverse deviation

A program of `mix` or `mix_backward` owns blocks of BLOCK numbers, with all M results in registers,
and reads each layer's part of a block once. Under a norm, a program for each token first takes the
sums that those need. The layers are a tuple of pointers, or of `Strided` where they are not
contiguous. Everything else is contiguous:

    weights  (L, M)    statistics, means  (L, 1 or tokens, 2)    d_weights  (programs, L, M)
"""

import triton
import triton.language as tl

from .operands import load_tile, reveal, widen


@triton.jit
def _positions(index: tl.tensor, inside: tl.tensor, mask: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """What `_read` needs to know of some numbers. The compiler drops the parts that it does not."""
    token = index // reveal(sizes.width)
    real = inside
    if mask is not None:
        real = tl.load(mask + token, inside, other=0) != 0
    return index, inside, token, real


@triton.jit
def _raw(layer: tl.tensor, STRIDED: tl.constexpr, at: tl.tuple, sizes: tl.tuple) -> tl.tensor:
    index, inside, token, _ = at
    if STRIDED:
        place, row = (token // reveal(sizes.rows), 0), token % reveal(sizes.rows)
        x = load_tile(layer, place, row, index - token * reveal(sizes.width), inside)
    else:
        x = tl.load(layer + index, inside, other=0)
    return widen(x)


@triton.jit
def _counts(x: tl.tensor, at: tl.tuple) -> tl.tensor:
    """Under the mask, NaN and infinity do not."""
    return at[3] | (tl.abs(x) < float("inf"))


@triton.jit
def _pair(
    table: tl.tensor, i: tl.constexpr, at: tl.tuple, sizes: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    """Layer i's two numbers in `statistics` or `means`."""
    if C.NORM == "token":
        pointers = table + 2 * (i * reveal(sizes.tokens) + at[2])
        first, second = tl.load(pointers, at[1], other=0), tl.load(pointers + 1, at[1], other=0)
    else:
        first, second = tl.load(table + 2 * i), tl.load(table + 2 * i + 1)
    return first, second


@triton.jit
def _normalised(
    x: tl.tensor,
    statistics: tl.tensor,
    i: tl.constexpr,
    at: tl.tuple,
    sizes: tl.tuple,
    C: tl.constexpr,
) -> tl.tensor:
    if C.MASKED:
        x = tl.where(_counts(x, at), x, 0)
    if statistics is not None:
        mean, scale = _pair(statistics, i, at, sizes, C)
        x = tl.where(at[1], (x - mean) * scale, 0)
    return x


@triton.jit
def _weights_of(weights: tl.tensor, i: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    j = tl.arange(0, C.OUTPUTS)[:, None]
    return tl.load(weights + i * C.M + j, j < C.M, other=0)


@triton.jit
def _stacked(tensors: tl.tuple, at: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Pointers to some numbers of all M results, or of their gradients, and their mask."""
    j = tl.arange(0, C.OUTPUTS)[:, None]
    pointers = tensors[0] + tl.zeros_like(j)
    for n in tl.static_range(1, C.M):
        pointers = tl.where(j == n, tensors[n], pointers)
    return pointers + at[0][None, :], (j < C.M) & at[1][None, :]


@triton.jit
def _block(block: tl.tensor, mask: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tl.tuple:
    index = block.to(tl.int64) * C.BLOCK + tl.arange(0, C.BLOCK)
    return _positions(index, index < reveal(sizes.grains) * sizes.grain, mask, sizes)


@triton.jit
def _chunk(start: tl.tensor, mask: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Some columns of this program's token."""
    token, columns = tl.program_id(0).to(tl.int64), start + tl.arange(0, C.BLOCK)
    inside = columns < reveal(sizes.width)
    real = inside
    if mask is not None:
        real &= tl.load(mask + token) != 0
    return token * reveal(sizes.width) + columns, inside, token + tl.zeros_like(columns), real


@triton.jit
def token_moments(
    layers: tl.tuple, mask: tl.tensor, sizes: tl.tuple, moments: tl.tensor, C: tl.constexpr
) -> None:
    """Each token's mean and variance, in float64, so that large numbers can be squared."""
    width = reveal(sizes.width)
    for i in tl.static_range(C.L):
        sums = tl.zeros((C.BLOCK,), tl.float64)
        for start in range(0, width, C.BLOCK):
            at = _chunk(start, mask, sizes, C)
            x = _normalised(_raw(layers[i], C.STRIDED[i], at, sizes), None, i, at, sizes, C)
            sums += x.to(tl.float64)
        mean = tl.sum(sums, 0) / width
        sums = tl.zeros((C.BLOCK,), tl.float64)
        for start in range(0, width, C.BLOCK):
            at = _chunk(start, mask, sizes, C)
            x = _normalised(_raw(layers[i], C.STRIDED[i], at, sizes), None, i, at, sizes, C)
            gap = tl.where(at[1], x.to(tl.float64) - mean, 0)
            sums += gap * gap
        pointer = moments + 2 * (i * reveal(sizes.tokens) + tl.program_id(0))
        tl.store(pointer, mean)
        tl.store(pointer + 1, tl.sum(sums, 0) / width)


@triton.jit
def mix(
    layers: tl.tuple,
    mask: tl.tensor,
    sizes: tl.tuple,
    weights: tl.tensor,
    statistics: tl.tensor,
    results: tl.tuple,
    C: tl.constexpr,
) -> None:
    at = _block(tl.program_id(0), mask, sizes, C)
    sums = tl.zeros((C.OUTPUTS, C.BLOCK), weights.dtype.element_ty)
    for i in tl.static_range(C.L):
        n = _normalised(_raw(layers[i], C.STRIDED[i], at, sizes), statistics, i, at, sizes, C)
        sums += _weights_of(weights, i, C) * n[None, :]
    pointers, inside = _stacked(results, at, C)
    tl.store(pointers, sums.to(results[0].dtype.element_ty), inside)


@triton.jit
def token_products(
    layers: tl.tuple,
    mask: tl.tensor,
    sizes: tl.tuple,
    weights: tl.tensor,
    statistics: tl.tensor,
    incoming: tl.tuple,
    d_layers: tl.tuple,
    products: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Each token's sums of dn and of dn * n, for the layers that want a gradient."""
    for i in tl.static_range(C.L):
        if d_layers[i] is not None:
            plain = tl.zeros((C.BLOCK,), weights.dtype.element_ty)
            weighted = tl.zeros_like(plain)
            for start in range(0, reveal(sizes.width), C.BLOCK):
                at = _chunk(start, mask, sizes, C)
                pointers, inside = _stacked(incoming, at, C)
                dn = tl.sum(
                    _weights_of(weights, i, C) * widen(tl.load(pointers, inside, other=0)), 0
                )
                x = _raw(layers[i], C.STRIDED[i], at, sizes)
                plain += dn
                weighted += dn * _normalised(x, statistics, i, at, sizes, C)
            pointer = products + 2 * (i * reveal(sizes.tokens) + tl.program_id(0))
            tl.store(pointer, tl.sum(plain, 0))
            tl.store(pointer + 1, tl.sum(weighted, 0))


@triton.jit
def mix_backward(
    layers: tl.tuple,
    mask: tl.tensor,
    sizes: tl.tuple,
    weights: tl.tensor,
    statistics: tl.tensor,
    incoming: tl.tuple,
    d_layers: tl.tuple,
    means: tl.tensor,
    d_weights: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Each program sums its own gradient of the weights, so that no atomic is needed."""
    source, output = tl.arange(0, C.SOURCES)[:, None], tl.arange(0, C.OUTPUTS)[None, :]
    sums = tl.zeros((C.SOURCES, C.OUTPUTS), weights.dtype.element_ty)
    blocks = tl.cdiv(reveal(sizes.grains) * sizes.grain, C.BLOCK).to(tl.int32)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        at = _block(tl.full((), block, tl.int32), mask, sizes, C)
        pointers, inside = _stacked(incoming, at, C)
        grads = widen(tl.load(pointers, inside, other=0))
        for i in tl.static_range(C.L):
            x = _raw(layers[i], C.STRIDED[i], at, sizes)  # the compiler drops it if it is not used
            n = _normalised(x, statistics, i, at, sizes, C)
            if d_weights is not None:
                sums += tl.where(source == i, tl.sum(grads * n[None, :], 1)[None, :], 0)
            if d_layers[i] is not None:
                grad = tl.sum(_weights_of(weights, i, C) * grads, 0)
                if statistics is not None:
                    plain, weighted = _pair(means, i, at, sizes, C)
                    through = plain + n * weighted
                    grad -= through if C.NORM == "token" else tl.where(at[3], through, 0)
                    grad *= _pair(statistics, i, at, sizes, C)[1]
                if C.MASKED:
                    grad = tl.where(_counts(x, at), grad, 0)
                tl.store(d_layers[i] + at[0], grad.to(d_layers[i].dtype.element_ty), at[1])
    if d_weights is not None:
        offsets = (tl.program_id(0).to(tl.int64) * C.L + source) * C.M + output
        tl.store(d_weights + offsets, sums, (source < C.L) & (output < C.M))

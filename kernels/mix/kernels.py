"""The layer mix.

    forward:   result_j = sum_i weights[i, j] * n_i,  n_i = (layer_i - mean) * inverse deviation
    backward:  d_weights[i, j] = sum(n_i * d_result_j),  dn_i = sum_j weights[i, j] * d_result_j
               d_layer_i = (dn_i - mean(dn_i) - n_i * mean(dn_i * n_i)) * inverse deviation

A program of `mix` or `mix_backward` owns blocks of BLOCK numbers, with OUTPUTS results in
registers, and reads each layer's part of a block once. Under a norm, a program for each token first
takes the sums that those need. No binary depends on L, since the tensors are found in a table:

    3 * L  each layer's strides, if STRIDED      L  the layers' addresses
    L      each one's place in DTYPES, if mixed  M  those of the results, or of their gradients
                                                 L  those of the layers' gradients, or zero

The left column comes first. Everything but the layers is contiguous:

    weights  (L, M)    statistics, means  (L, 1 or tokens, 2)    d_weights  (programs, L, M)
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.operands import if_given, is_given, only_if, widen
from ..common.table import unpack

# The layers of one program of the backward pass, which has a sum for each of them and each output.
SOURCES = tl.constexpr(32)


class Sizes(NamedTuple):
    """All are packed. A layer is (outer, rows, width), and has vectors * VECTOR numbers."""

    sources: int
    outputs: int
    rows: int
    width: int
    tokens: int
    vectors: int


class Constants(NamedTuple):
    DTYPES: tuple[Any, ...]  # that the layers have
    KINDS: int  # how many those are
    RESULT: Any  # the results' dtype
    STRIDED: bool
    VECTOR: int  # numbers that a thread loads at once: 1 unless all rows are aligned
    OUTPUTS: int
    UNROLLED: int  # layers whose loads the forward pass has in flight
    TILED: bool  # whether M may exceed OUTPUTS
    BLOCK: int
    NORM: str
    MASKED: bool


class Block(NamedTuple):
    """(1, BLOCK) numbers of a layer."""

    offsets: Any
    inside: Any  # whether each exists
    token: Any
    real: Any  # whether its token is not padding


@triton.jit
def _sections(table: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The table's strides, kinds, layers, results and layers' gradients."""
    sources = unpack(sizes.sources)
    kinds = table + 3 * sources if C.STRIDED else table
    layers = kinds + sources if C.KINDS > 1 else kinds
    return table, kinds, layers, layers + sources, layers + sources + unpack(sizes.outputs)


@triton.jit
def _pointer(address: tl.tensor, DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """From one address, or a column of them. All are given the alignment of one thread's numbers,
    and no more: then every tile has one layout, and none passes through shared memory."""
    pointer = address.to(tl.pointer_type(DTYPE))
    BYTES: tl.constexpr = C.VECTOR * pointer.dtype.element_ty.primitive_bitwidth // 8
    pointer = tl.multiple_of(pointer, (BYTES, BYTES) if len(address.shape) == 2 else (BYTES,))
    return pointer


@triton.jit
def _read(
    table: tl.tensor, i: tl.tensor, at: tl.tuple, sizes: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    """Some numbers of layer i, in the compute dtype."""
    offsets, inside, token, _ = at
    strides, kinds, layers, _results, _d_layers = _sections(table, sizes, C)
    if C.STRIDED:
        own, rows = strides + 3 * i, unpack(sizes.rows)
        column = offsets - token * unpack(sizes.width)
        offsets = token // rows * tl.load(own) + token % rows * tl.load(own + 1)
        offsets += column * tl.load(own + 2)
    address = tl.load(layers + i)
    x = widen(tl.zeros((1, C.BLOCK), C.RESULT))
    for kind in tl.static_range(C.KINDS):
        pointers = _pointer(address, C.DTYPES[kind], C) + offsets
        if C.KINDS > 1:
            is_it = tl.load(kinds + i) == kind
            x = tl.where(is_it, widen(tl.load(pointers, only_if(is_it, inside), other=0)), x)
        else:
            x = widen(tl.load(pointers, inside, other=0))
    return x


@triton.jit
def _write_gradient(
    table: tl.tensor, i: tl.tensor, grad: tl.tensor, at: tl.tuple, sizes: tl.tuple, C: tl.constexpr
) -> None:
    _strides, kinds, _layers, _results, d_layers = _sections(table, sizes, C)
    for kind in tl.static_range(C.KINDS):
        inside = only_if(tl.load(kinds + i) == kind, at.inside) if C.KINDS > 1 else at.inside
        pointers = _pointer(tl.load(d_layers + i), C.DTYPES[kind], C) + at.offsets
        tl.store(pointers, grad.to(pointers.dtype.element_ty), inside)


@triton.jit
def _wants_gradient(table: tl.tensor, i: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tl.tensor:
    _strides, _kinds, _layers, _results, d_layers = _sections(table, sizes, C)
    return tl.load(d_layers + i) != 0


@triton.jit
def _results(
    table: tl.tensor, first: tl.tensor, at: tl.tuple, sizes: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    """Pointers to some numbers of OUTPUTS results, or of their gradients, and their mask."""
    _strides, _kinds, _layers, results, _d_layers = _sections(table, sizes, C)
    j = first + tl.arange(0, C.OUTPUTS)[:, None]
    exists = j < unpack(sizes.outputs)
    pointers = _pointer(tl.load(results + j, exists, other=0), C.RESULT, C)
    return pointers + at.offsets, exists & at.inside


@triton.jit
def _incoming(
    table: tl.tensor, first: tl.tensor, at: tl.tuple, sizes: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    pointers, inside = _results(table, first, at, sizes, C)
    return widen(tl.load(pointers, inside, other=0))


@triton.jit
def _weights_of(
    weights: tl.tensor, i: tl.tensor, first: tl.tensor, sizes: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    j, outputs = first + tl.arange(0, C.OUTPUTS)[:, None], unpack(sizes.outputs)
    return tl.load(weights + i * outputs + j, j < outputs, other=0)


@triton.jit
def _dn(
    table: tl.tensor,
    weights: tl.tensor,
    i: tl.tensor,
    grads: tl.tensor,
    at: tl.tuple,
    sizes: tl.tuple,
    C: tl.constexpr,
) -> tl.tensor:
    """`grads` are those of the first OUTPUTS results."""
    terms = _weights_of(weights, i, 0, sizes, C) * grads
    if C.TILED:
        for first in range(C.OUTPUTS, unpack(sizes.outputs), C.OUTPUTS):
            more = _incoming(table, first, at, sizes, C)
            terms += _weights_of(weights, i, first, sizes, C) * more
    return tl.sum(terms, 0)[None, :]


@triton.jit
def _counts(x: tl.tensor, at: tl.tuple) -> tl.tensor:
    """Under the mask, NaN and infinity do not."""
    return at.real | (tl.abs(x) < float("inf"))


@triton.jit
def _pair(
    pairs: tl.tensor, i: tl.tensor, at: tl.tuple, sizes: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    """Layer i's two numbers in `statistics` or `means`."""
    if C.NORM == "token":
        pointers = pairs + 2 * (i * unpack(sizes.tokens) + at.token)
        first, second = (
            tl.load(pointers, at.inside, other=0),
            tl.load(pointers + 1, at.inside, other=0),
        )
    else:
        first, second = tl.load(pairs + 2 * i), tl.load(pairs + 2 * i + 1)
    return first, second


@triton.jit
def _normalised(
    x: tl.tensor,
    statistics: tl.tensor,
    i: tl.tensor,
    at: tl.tuple,
    sizes: tl.tuple,
    C: tl.constexpr,
) -> tl.tensor:
    if C.MASKED:
        x = tl.where(_counts(x, at), x, 0)
    if statistics is not None:
        mean, scale = _pair(statistics, i, at, sizes, C)
        x = tl.where(at.inside, (x - mean) * scale, 0)
    return x


@triton.jit
def _width(sizes: tl.tuple, C: tl.constexpr) -> tl.tensor:
    return unpack(sizes.width) // C.VECTOR * C.VECTOR


@triton.jit
def _block(block: tl.tensor, mask: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tl.tuple:
    index = block.to(tl.int64) * C.BLOCK + tl.arange(0, C.BLOCK)[None, :]
    inside, token = index < unpack(sizes.vectors) * C.VECTOR, index // _width(sizes, C)
    real = inside
    if mask is not None:
        real = tl.load(mask + token, inside, other=0) != 0
    return Block(index, inside, token, real)


@triton.jit
def _chunk(start: tl.tensor, mask: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Some columns of this program's token."""
    token, columns = tl.program_id(0).to(tl.int64), start + tl.arange(0, C.BLOCK)[None, :]
    inside = columns < _width(sizes, C)
    real = inside
    if mask is not None:
        real &= tl.load(mask + token) != 0
    return Block(token * _width(sizes, C) + columns, inside, token + tl.zeros_like(columns), real)


@triton.jit
def _total(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 1), 0)


@triton.jit
def token_moments(
    table: tl.tensor, mask: tl.tensor, sizes: tl.tuple, moments: tl.tensor, C: tl.constexpr
) -> None:
    """Each token's mean and variance, in float64, so that large numbers can be squared."""
    width = unpack(sizes.width)
    for i in range(unpack(sizes.sources)):
        sums = tl.zeros((1, C.BLOCK), tl.float64)
        for start in range(0, width, C.BLOCK):
            at = _chunk(start, mask, sizes, C)
            sums += _normalised(_read(table, i, at, sizes, C), None, i, at, sizes, C).to(tl.float64)
        mean = _total(sums) / width
        sums = tl.zeros((1, C.BLOCK), tl.float64)
        for start in range(0, width, C.BLOCK):
            at = _chunk(start, mask, sizes, C)
            x = _normalised(_read(table, i, at, sizes, C), None, i, at, sizes, C)
            gap = tl.where(at.inside, x.to(tl.float64) - mean, 0)
            sums += gap * gap
        pointer = moments + 2 * (i * unpack(sizes.tokens) + tl.program_id(0))
        tl.store(pointer, mean)
        tl.store(pointer + 1, _total(sums) / width)


@triton.jit
def mix(
    table: tl.tensor,
    mask: tl.tensor,
    sizes: tl.tuple,
    weights: tl.tensor,
    statistics: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The grid is (blocks, tiles of outputs)."""
    at, first = _block(tl.program_id(0), mask, sizes, C), tl.program_id(1) * C.OUTPUTS
    sums = tl.zeros((C.OUTPUTS, C.BLOCK), weights.dtype.element_ty)
    for i in tl.range(unpack(sizes.sources).to(tl.int32), loop_unroll_factor=C.UNROLLED):
        n = _normalised(_read(table, i, at, sizes, C), statistics, i, at, sizes, C)
        sums += _weights_of(weights, i, first, sizes, C) * n
    pointers, inside = _results(table, first, at, sizes, C)
    tl.store(pointers, sums.to(C.RESULT), inside)


@triton.jit
def token_products(
    table: tl.tensor,
    mask: tl.tensor,
    sizes: tl.tuple,
    weights: tl.tensor,
    statistics: tl.tensor,
    products: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Each token's sums of dn and of dn * n, for the layers that want a gradient."""
    for i in range(unpack(sizes.sources)):
        if _wants_gradient(table, i, sizes, C):
            plain = tl.zeros((1, C.BLOCK), weights.dtype.element_ty)
            weighted = tl.zeros_like(plain)
            for start in range(0, unpack(sizes.width), C.BLOCK):
                at = _chunk(start, mask, sizes, C)
                x = _read(table, i, at, sizes, C)
                dn = _dn(table, weights, i, _incoming(table, 0, at, sizes, C), at, sizes, C)
                plain += dn
                weighted += dn * _normalised(x, statistics, i, at, sizes, C)
            pointer = products + 2 * (i * unpack(sizes.tokens) + tl.program_id(0))
            tl.store(pointer, _total(plain))
            tl.store(pointer + 1, _total(weighted))


@triton.jit
def mix_backward(
    table: tl.tensor,
    mask: tl.tensor,
    sizes: tl.tuple,
    weights: tl.tensor,
    statistics: tl.tensor,
    means: tl.tensor,
    d_weights: tl.tensor,  # may be null
    C: tl.constexpr,
) -> None:
    """The grid is (programs, tiles of outputs, tiles of layers). Each program sums its own gradient
    of the weights, so that no atomic is needed. Those of the first outputs take the layers'."""
    sources, outputs = unpack(sizes.sources).to(tl.int32), unpack(sizes.outputs)
    first, lowest = tl.program_id(1) * C.OUTPUTS, tl.program_id(2) * SOURCES
    source = lowest + tl.arange(0, SOURCES)[:, None]
    sums = tl.zeros((SOURCES, C.OUTPUTS), weights.dtype.element_ty)
    blocks = tl.cdiv(unpack(sizes.vectors) * C.VECTOR, C.BLOCK).to(tl.int32)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        at = _block(tl.full((), block, tl.int32), mask, sizes, C)
        grads = _incoming(table, first, at, sizes, C)
        for i in range(lowest, tl.minimum(lowest + SOURCES, sources)):
            wanted, used = _wants_gradient(table, i, sizes, C) & (first == 0), is_given(d_weights)
            if C.MASKED or statistics is not None:
                used |= wanted
            x = _read(
                table, i, Block(at.offsets, only_if(used, at.inside), at.token, at.real), sizes, C
            )
            n = _normalised(x, statistics, i, at, sizes, C)
            if wanted:
                grad = _dn(table, weights, i, grads, at, sizes, C)
                if statistics is not None:
                    plain, weighted = _pair(means, i, at, sizes, C)
                    through = plain + n * weighted
                    grad -= through if C.NORM == "token" else tl.where(at.real, through, 0)
                    grad *= _pair(statistics, i, at, sizes, C)[1]
                if C.MASKED:
                    grad = tl.where(_counts(x, at), grad, 0)
                _write_gradient(table, i, grad, at, sizes, C)
            if is_given(d_weights):
                sums += tl.where(source == i, tl.sum(grads * n, 1)[None, :], 0)
    output = first + tl.arange(0, C.OUTPUTS)[None, :]
    offsets = (tl.program_id(0).to(tl.int64) * sources + source) * outputs + output
    inside = if_given(d_weights, (source < sources) & (output < outputs))
    tl.store(d_weights + offsets, sums, inside)

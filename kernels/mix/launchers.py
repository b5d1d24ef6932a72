"""Launchers of the Triton mix kernels, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from recurra._core import launcher
from recurra._core.caches import new_table as new_cache
from recurra._core.caches import planned, remember
from recurra._core.dtypes import compute_dtype, readable
from recurra._mix.config import EPSILONS, as_tokens, new_statistics

from ..common.arguments import aligned, null
from ..common.cards import bucket
from ..common.launch import ASSEMBLY, bind, processors, wrapped
from ..common.table import new_table, pack
from . import kernels

_THREADS = 128
# Of the results in a block: 32 float32 registers for each thread.
_BLOCK_BYTES = 16 << 10
# Four numbers of a layer for each thread, which is one load. The loads of many layers overlap.
_WIDEST_BLOCK = 512
# Results of one program. With more, a block would have fewer numbers than there are threads.
_MOST_OUTPUTS = 32
# Layers in flight. Each holds its weight for every result in registers, so many results get fewer.
_MOST_UNROLLED = 4
# Programs of the backward pass on each multiprocessor: more cannot be resident.
_RESIDENT = 8
# The coarsest first.
_DTYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
# How the layers lie: contiguous with aligned rows, contiguous with a width that is no multiple of
# 16, or in any way.
ALIGNED, CONTIGUOUS, STRIDED = "aligned", "contiguous", "strided"


class Variant(NamedTuple):
    """All that the binaries depend on, but for the norm and whether there is a mask."""

    dtypes: tuple[torch.dtype, ...]  # that the layers have, the coarsest first
    layout: str
    outputs: int  # at least as many as there are


class _Sources(NamedTuple):
    """What is worked out once for the layers' signature."""

    dtypes: tuple[torch.dtype, ...]
    layout: str
    in_place: bool  # whether they can be read without a copy
    strides: tuple[int, ...]  # the two sections of the table that hold no address
    kinds: tuple[int, ...]
    shape: torch.Size  # as tokens


_known: dict[bytes, _Sources] = new_cache()


def _views(layers: Sequence[Tensor]) -> list[Tensor]:
    return [as_tokens(readable(layer)) for layer in layers]


def _describe(layers: Sequence[Tensor]) -> _Sources:
    key = launcher.signature(tuple(layers))
    if key is not None and (found := _known.get(key)):
        return found
    views = _views([layer.detach() for layer in layers])
    dtypes = tuple(dtype for dtype in _DTYPES if any(x.dtype == dtype for x in views))
    if not all(x.is_contiguous() for x in views):
        layout = STRIDED
    elif views[0].shape[-1] % 16:
        layout = CONTIGUOUS
    else:
        layout = STRIDED if any(x.data_ptr() % 16 for x in views) else ALIGNED
    in_place = all(x.data_ptr() == y.data_ptr() for x, y in zip(views, layers, strict=True))
    strides = tuple(pack(step) for x in views for step in x.stride())
    kinds = tuple(pack(dtypes.index(x.dtype)) for x in views) if len(dtypes) > 1 else ()
    found = _Sources(dtypes, layout, in_place, strides, kinds, views[0].shape)
    if key is not None:
        remember(_known, key, found)
    return found


def variant_of(layers: Sequence[Tensor], outputs: int) -> Variant:
    described = _describe(layers)
    return Variant(described.dtypes, described.layout, outputs)


class _Plan(NamedTuple):
    constants: kernels.Constants
    result_dtype: torch.dtype
    sizes: kernels.Sizes
    blocks: int
    tiles: int  # of the outputs


@planned
def _plan(
    variant: Variant, norm: str, masked: bool, weights: torch.Size, shape: torch.Size
) -> _Plan:
    dtype = reduce(torch.promote_types, variant.dtypes)
    outputs = min(bucket(variant.outputs), _MOST_OUTPUTS)
    block = min(_BLOCK_BYTES // (outputs * compute_dtype(dtype).itemsize), _WIDEST_BLOCK)
    vector = (
        max(min(block // _THREADS, 16 // dtype.itemsize), 1) if variant.layout == ALIGNED else 1
    )
    constants = kernels.Constants(
        DTYPES=tuple(_DTYPES[each] for each in variant.dtypes),
        KINDS=len(variant.dtypes),
        RESULT=_DTYPES[dtype],
        STRIDED=variant.layout == STRIDED,
        VECTOR=vector,
        OUTPUTS=outputs,
        UNROLLED=min(_MOST_OUTPUTS // outputs, _MOST_UNROLLED),
        TILED=variant.outputs > outputs,
        BLOCK=block,
        NORM=norm,
        MASKED=masked,
    )
    (outer, rows, width), count = shape, shape.numel()
    sizes = kernels.Sizes(*map(pack, (*weights, rows, width, outer * rows, count // vector)))
    return _Plan(wrapped(constants), dtype, sizes, -(-count // block), -(-weights[1] // outputs))


class _Call:
    """What the launches of a pass have in common."""

    def __init__(
        self,
        norm: str,
        layers: Sequence[Tensor],
        weights: Tensor,
        mask: Tensor | None,
        outputs: int,
    ) -> None:
        described = _describe(layers)
        variant = Variant(described.dtypes, described.layout, outputs)
        self.layers = layers if described.in_place else _views(layers)
        self.weights = aligned(weights)
        self.mask = None if mask is None else aligned(mask).view(-1)
        self.numbers = described.strides * (variant.layout == STRIDED) + described.kinds
        self.plan = _plan(variant, norm, mask is not None, weights.shape, described.shape)
        outer, rows, self.width = described.shape
        self.tokens, self.device = outer * rows, weights.device

    def table(self, *tensors: Tensor | None) -> Tensor:
        return new_table(self.device, self.numbers, (*self.layers, *tensors))

    def launch(self, function: Any, grid: tuple[int, ...], table: Tensor, *arguments: Any) -> None:
        kernel = bind(function, self.device, C=self.plan.constants, **ASSEMBLY)
        kernel(grid, table, self.mask, self.plan.sizes, *arguments)

    def batch_mean(self, per_token: Tensor) -> Tensor:
        """Of (L, tokens), over the real tokens."""
        if self.mask is None:
            return per_token.mean(1, keepdim=True)
        mask: Tensor = self.mask
        return per_token.where(mask, 0).sum(1, keepdim=True) / mask.sum().clamp(min=1)


def forward(
    norm: str, layers: Sequence[Tensor], weights: Tensor, mask: Tensor | None, save: bool
) -> tuple[list[Tensor], Tensor | None]:
    """Gives the results and, if `save`, the reserve."""
    call = _Call(norm, layers, weights, mask, weights.shape[1])
    plan, shape = call.plan, layers[0].shape
    results = [weights.new_empty(shape, dtype=plan.result_dtype) for _ in range(weights.shape[1])]
    table = call.table(*results)
    statistics = new_statistics(norm, layers, weights) if save or norm != "none" else None
    if statistics is not None and norm != "none":
        moments = weights.new_empty(len(layers), call.tokens, 2, dtype=torch.float64)
        call.launch(kernels.token_moments, (call.tokens,), table, moments)
        mean, variance = moments.unbind(2)
        if norm == "batch":
            whole = call.batch_mean(mean)
            mean, variance = whole, call.batch_mean(variance + (mean - whole).square())
        statistics[..., 0], statistics[..., 1] = mean, (variance + EPSILONS[norm]).rsqrt()
    known = None if norm == "none" else statistics
    call.launch(kernels.mix, (plan.blocks, plan.tiles), table, call.weights, known)
    return results, statistics if save else None


def backward(
    norm: str,
    layers: Sequence[Tensor],
    weights: Tensor,
    mask: Tensor | None,
    reserve: Tensor,
    incoming: Sequence[Tensor],
    grad_layers: Sequence[Tensor | None],
    need_weights: bool,
    outputs: int = 0,
) -> Tensor | None:
    """Fills `grad_layers`, which are new tensors, and gives the gradient of the weights.

    With the forward pass's number of `outputs`, it runs the same binaries whichever of those have
    been left out.
    """
    call = _Call(norm, layers, weights, mask, outputs or len(incoming))
    plan, absent = call.plan, null(weights.dtype, call.device)
    table = call.table(*map(aligned, incoming), *grad_layers)
    statistics, means = (None, None) if norm == "none" else (aligned(reserve), absent)
    if norm != "none" and any(grad is not None for grad in grad_layers):
        means = weights.new_zeros(len(layers), call.tokens, 2)
        call.launch(kernels.token_products, (call.tokens,), table, call.weights, statistics, means)
        if norm == "batch":  # a masked token's result depends on the statistics too
            counted = call.tokens if call.mask is None else call.mask.sum().clamp(min=1)
            means = (means.sum(1, dtype=torch.float64) / counted).to(weights.dtype)
        means /= call.width
    tiles = (plan.tiles if need_weights else 1, -(-len(layers) // kernels.SOURCES.value))
    programs = min(plan.blocks, -(-_RESIDENT * processors(weights) // (tiles[0] * tiles[1])))
    sums = weights.new_empty(programs, *weights.shape) if need_weights else absent
    arguments = (call.weights, statistics, means, sums)
    call.launch(kernels.mix_backward, (programs, *tiles), table, *arguments)
    return sums.sum(0, dtype=torch.float64).to(weights.dtype) if need_weights else None

"""Launchers of the Triton mix kernels, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from recurra._spec import readable
from recurra._spec.mix import EPSILONS, as_tokens, new_results, new_statistics

from . import mixing
from .launch import launch, on_device, processors
from .operands import disguise, strided
from .tuning import ASSEMBLY

# Of the results in a block: 32 float32 registers for each thread.
_BLOCK_BYTES = 16 << 10
# Four numbers of a layer for each thread, which is one load. The loads of many layers overlap.
_WIDEST_BLOCK = 512
# Programs of the backward pass on each multiprocessor: as many as can be resident.
_RESIDENT = 8


class Sizes(NamedTuple):
    """All but the grain are disguised. A layer has grains * grain numbers."""

    rows: int
    width: int
    tokens: int
    grains: int
    grain: int


class Constants(NamedTuple):
    L: int
    M: int
    SOURCES: int  # L and M, rounded up to powers of two
    OUTPUTS: int
    BLOCK: int
    STRIDED: tuple[bool, ...]
    NORM: str
    MASKED: bool


class _Call:
    """What the launches of a pass have in common."""

    def __init__(
        self, norm: str, layers: Sequence[Tensor], weights: Tensor, mask: Tensor | None
    ) -> None:
        views = [as_tokens(readable(layer)) for layer in layers]
        self.weights = readable(weights).contiguous()
        self.mask = None if mask is None else mask.contiguous().view(-1)
        # Triton 3.6 mistypes a tuple of tuples unless a constant follows them.
        self.layers = (*(x if x.is_contiguous() else strided(x, False) for x in views), None)
        outer, rows, self.width = views[0].shape
        self.tokens, grain = outer * rows, 1 if self.width % 16 else 16
        count = self.tokens * self.width
        self.sizes = Sizes(*map(disguise, (rows, self.width, self.tokens, count // grain)), grain)  # type: ignore[call-arg]
        sources, outputs = map(next_power_of_2, weights.shape)
        block = max(min(_BLOCK_BYTES // (outputs * weights.element_size()), _WIDEST_BLOCK), 1)
        is_strided = tuple(not x.is_contiguous() for x in views)
        chosen = (*weights.shape, sources, outputs, block, is_strided, norm, mask is not None)
        self.constants, self.blocks = Constants(*map(tl.constexpr, chosen)), cdiv(count, block)

    def launch(self, kernel: Any, programs: int, *arguments: Any) -> None:
        shared = (self.layers, self.mask, self.sizes)
        with on_device(self.weights):
            launch(kernel, (programs,), *shared, *arguments, C=self.constants, **ASSEMBLY)

    def batch_mean(self, per_token: Tensor) -> Tensor:
        """Of (L, tokens), over the real tokens."""
        if self.mask is None:
            return per_token.mean(1, keepdim=True)
        return per_token.where(self.mask, 0).sum(1, keepdim=True) / self.mask.sum().clamp(min=1)


def forward(
    norm: str, layers: Sequence[Tensor], weights: Tensor, mask: Tensor | None, save: bool
) -> tuple[list[Tensor], Tensor | None]:
    """Gives the results and, if `save`, the reserve."""
    call = _Call(norm, layers, weights, mask)
    statistics = new_statistics(norm, layers, weights)
    if norm != "none":
        moments = weights.new_empty(len(layers), call.tokens, 2, dtype=torch.float64)
        call.launch(mixing.token_moments, call.tokens, moments)
        mean, variance = moments.unbind(2)
        if norm == "batch":
            whole = call.batch_mean(mean)
            mean, variance = whole, call.batch_mean(variance + (mean - whole).square())
        statistics[..., 0], statistics[..., 1] = mean, (variance + EPSILONS[norm]).rsqrt()
    results = new_results(layers, weights.shape[1])
    known = None if norm == "none" else statistics
    call.launch(mixing.mix, call.blocks, call.weights, known, tuple(results))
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
) -> Tensor | None:
    """Fills `grad_layers`, and gives the gradient of the weights."""
    call = _Call(norm, layers, weights, mask)
    given = tuple(readable(grad).contiguous() for grad in incoming)
    statistics = None if norm == "none" else reserve.contiguous()
    shared, means = (call.weights, statistics, given, tuple(grad_layers)), None
    if norm != "none" and any(grad is not None for grad in grad_layers):
        means = weights.new_zeros(len(layers), call.tokens, 2)
        call.launch(mixing.token_products, call.tokens, *shared, means)
        if norm == "batch":  # a masked token's result depends on the statistics too
            counted = call.tokens if call.mask is None else call.mask.sum().clamp(min=1)
            means = (means.sum(1, dtype=torch.float64) / counted).to(weights.dtype)
        means /= call.width
    programs = min(call.blocks, _RESIDENT * processors(weights))
    sums = weights.new_empty(programs, *weights.shape) if need_weights else None
    call.launch(mixing.mix_backward, programs, *shared, means, sums)
    return None if sums is None else sums.sum(0, dtype=torch.float64).to(weights.dtype)

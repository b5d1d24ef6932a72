"""Launchers of the C++ mix kernels, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from recurra._core.dtypes import readable
from recurra._core.extension import DECLINED, cpu
from recurra._mix.config import EPSILONS, NORMS, as_tokens, new_results, new_statistics


def _tokens(tensors: Iterable[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else as_tokens(readable(tensor)) for tensor in tensors)


def _shared(
    norm: str,
    layers: Sequence[Tensor],
    weights: Tensor,
    mask: Tensor | None,
    statistics: Tensor | None,
) -> tuple[Any, ...]:
    flags = None if mask is None else as_tokens(mask[..., None])[..., 0]
    held = None if statistics is None or norm == "none" else statistics.contiguous()
    dense = readable(weights).contiguous()
    return NORMS.index(norm), EPSILONS[norm], _tokens(layers), dense, flags, held


def forward(
    norm: str, layers: Sequence[Tensor], weights: Tensor, mask: Tensor | None, save: bool
) -> tuple[list[Tensor], Tensor | None]:
    """Gives the results and, if `save`, the reserve."""
    results = new_results(layers, weights.shape[1])
    statistics = new_statistics(norm, layers, weights) if save or norm == "batch" else None
    if not cpu.mix_forward(*_shared(norm, layers, weights, mask, statistics), _tokens(results)):
        raise RuntimeError(DECLINED)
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
    grad_weights = weights.new_empty(weights.shape) if need_weights else None
    shared = _shared(norm, layers, weights, mask, reserve)
    if not cpu.mix_backward(*shared, _tokens(incoming), _tokens(grad_layers), grad_weights):
        raise RuntimeError(DECLINED)
    return grad_weights

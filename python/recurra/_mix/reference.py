"""The layer mix in plain torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from recurra._mix.config import EPSILONS, result_dtype


def _normalised(x: Tensor, norm: str, real: Tensor | None) -> Tensor:
    if real is not None:
        x = x.where(real | x.isfinite(), 0)
    if norm == "none":
        return x
    dtype = x.dtype
    x = x if x.device.type == "mps" else x.double()  # the squares of large floats would overflow
    if norm == "token":
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
    else:
        counted = torch.ones_like(x, dtype=torch.bool) if real is None else real.expand_as(x)
        count = counted.sum().clamp(min=1)
        centred = x - x.where(counted, 0).sum() / count
        variance = centred.where(counted, 0).square().sum() / count
    return (centred / (variance + EPSILONS[norm]).sqrt()).to(dtype)


def forward(
    norm: str, layers: Sequence[Tensor], weights: Tensor, mask: Tensor | None
) -> list[Tensor]:
    real = None if mask is None else mask[..., None]
    sources = [_normalised(layer.to(weights.dtype), norm, real) for layer in layers]
    results = []
    for column in weights.unbind(1):
        terms = [weight * x for weight, x in zip(column.unbind(), sources, strict=True)]
        results.append(sum(terms[1:], terms[0]).to(result_dtype(layers)).contiguous())
    return results

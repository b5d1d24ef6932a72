"""Rounding a weight matrix to integers, with a scale for each row."""

from __future__ import annotations

import torch
from torch import Tensor

# csrc/packed/matrix.h has the reasons for these.
_INT16_NORM, _INT8_PAIR_SUM = 46340, 128
# The kernels would flush a smaller scale to zero.
_LEAST_SCALE = 1e-37
# `compensated` takes time cubic in a row's length: seconds, at this one.
MOST_COMPENSATED_DEPTH = 2048
# The share of the operands' mean variance that every direction is taken to have, seen or not.
_DAMPING = 0.1


def _scales(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The finest at which the kernels' integer sums cannot overflow. Rounding adds at most a half
    to each number."""
    weight, depth = weight.double(), weight.shape[-1]
    if dtype == torch.int16:
        by_sums = torch.linalg.vector_norm(weight, dim=-1) / (_INT16_NORM - 1 - depth**0.5 / 2)
    else:
        pairs = torch.nn.functional.pad(weight, (0, depth % 2)).unflatten(-1, (-1, 2)).sum(-1)
        by_sums = pairs.abs().amax(-1) / (_INT8_PAIR_SUM - 1)
    by_range = weight.abs().amax(-1) / torch.iinfo(dtype).max
    return by_range.maximum(by_sums).clamp(_LEAST_SCALE).float()


def nearest(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = _scales(weight, dtype)
    return (weight.double() / scales[..., None]).round().to(dtype), scales


def compensated(weight: Tensor, moments: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """To int8, a column at a time, each making up for the errors of those before it as far as their
    operands are correlated (GPTQ; Frantar et al., 2022). `moments` is X^T X, for `count` rows of X.
    """
    depth, scales = weight.shape[1], _scales(weight, torch.int8)
    moments = moments / moments.diagonal().mean()
    moments.diagonal().add_(_DAMPING * (1 + depth / count))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments))
    factor = torch.linalg.cholesky(inverse)
    shares = (factor / factor.diagonal()).float()
    columns = (weight / scales[:, None]).T.contiguous()
    errors = torch.empty_like(columns)
    for k, column in enumerate(columns):
        wanted = column - shares[k, :k] @ errors[:k]
        column.copy_(wanted.round().clamp_(-127, 127))
        if k % 2:
            column.clamp_(-_INT8_PAIR_SUM - columns[k - 1], _INT8_PAIR_SUM - columns[k - 1])
        errors[k] = wanted - column
    return columns.T.to(torch.int8), scales

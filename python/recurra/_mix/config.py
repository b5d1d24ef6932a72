"""A layer mix, as every backend takes it.

The layers are L tensors of one shape, whose last axis is a token. The weights are (L, M), in the
compute dtype. The mask is None, or has a flag for each token; True marks a real one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from recurra._core.memory import new_empty

# The places are those of Norm in csrc/mix/problem.h.
NORMS = ("none", "batch", "token")
# What joins the variance: AllenNLP's for the batch, and torch's default for a token.
EPSILONS = {"none": 0.0, "batch": 1e-13, "token": 1e-5}


def result_dtype(layers: Sequence[Tensor]) -> torch.dtype:
    dtype = layers[0].dtype
    for layer in layers:
        if layer.dtype != dtype:
            dtype = torch.promote_types(dtype, layer.dtype)
    return dtype


def new_results(layers: Sequence[Tensor], count: int) -> list[Tensor]:
    first, dtype = layers[0], result_dtype(layers)
    return [new_empty(first, first.shape, dtype) for _ in range(count)]


def new_statistics(norm: str, layers: Sequence[Tensor], weights: Tensor) -> Tensor:
    """The reserve: the mean and inverse deviation of each layer, or of each of its tokens."""
    groups = math.prod(layers[0].shape[:-1]) if norm == "token" else int(norm == "batch")
    return weights.new_empty(len(layers), groups, 2)


def as_tokens(tensor: Tensor) -> Tensor:
    """As (outer, rows, width). Only a tensor of four axes or more may have to be copied."""
    if tensor.dim() > 3:
        return tensor.flatten(0, -3)
    return tensor if tensor.dim() == 3 else tensor[(None,) * (3 - tensor.dim())]

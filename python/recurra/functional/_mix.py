"""Weighted sums of layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra._mix.op import mix
from recurra._mix.validate import as_layers


def layer_mix(layers: Sequence[Tensor] | Tensor, weights: Tensor) -> Any:
    """Gives sum_i weights[i] * layers[i], reading each layer once and never stacking them.

    Args:
        layers: L tensors of one shape, or a tensor that is their stack. Their dtypes may differ,
            and the results have the promoted one.
        weights: (L) for one result, which is returned as a tensor; or (L, M) for a tuple of M. They
            are used as given, without a softmax, and may have any floating-point dtype.
    """
    return mix(as_layers(layers), weights)

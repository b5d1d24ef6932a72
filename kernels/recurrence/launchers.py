"""Launchers of the Triton recurrent kernels, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_

import torch
from torch import Tensor

from recurra._recurrence.config import NO_MASKS, Masks, Result, RNNConfig

from ..common import plans
from ..common.arguments import aligned
from . import plain_layer, strategies, tuning
from .tensors import LayerTensors

# Up to this width a resident program's whole product is a few hundred cycles of its tensor cores,
# which is less than one exchange through global memory.
_NARROW = 64


def legal_strategies(
    config: RNNConfig, batch: int, dtype: torch.dtype, device: torch.device
) -> list[str]:
    """The likelier to be fastest first."""
    return [*tuning.persistent_plans(config, batch, dtype, device), "stepwise"]


def outclassed(
    config: RNNConfig, batch: int, dtype: torch.dtype, device: torch.device
) -> list[str]:
    """The legal strategies that cannot be faster than an earlier one."""
    found = tuning.persistent_plans(config, batch, dtype, device)
    if "resident" in found and found["resident"].units <= _NARROW:
        return [*list(found)[1:], "stepwise"]
    # A launch costs more than a barrier, and reads the weights again.
    return ["stepwise"] if any(plans.turns(plan, batch) == 1 for plan in found.values()) else []


def plan_forward(
    strategy: str, config: RNNConfig, input: Tensor, *others: Tensor | None
) -> plain_layer.PlainLayer | None:
    """For a call without masks; `others` are its state and weights. None unless the kernel can
    read those where they lie, and so all with their signature."""
    in_place = all(map(is_, map(aligned, others), others))
    return plain_layer.plan_for(strategy, config, input) if in_place else None


def forward(
    strategy: str,
    config: RNNConfig,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    masks: Masks,
    reserve: Tensor | None,
) -> Result:
    """Fills `reserve`, if there is one."""
    if all(map(is_, masks, NO_MASKS)) and (plan := plain_layer.plan_for(strategy, config, input)):
        h0, c0, reserve, *weights = map(aligned, (h0, c0, reserve, *weights))
        return plan.forward(input, h0, c0, weights, reserve)
    layer = LayerTensors(config, input, weights, masks, reserve)
    x_gates, output = layer.input_gates(), layer.new_output()
    return output, *strategies.named(strategy, layer).forward(x_gates, (h0, c0), output)


def backward(
    strategy: str,
    config: RNNConfig,
    input: Tensor,
    weights: Sequence[Tensor],
    masks: Masks,
    reserve: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of (output, h_n, c_n), the needed ones of (input, h0, c0, *weights)."""
    layer = LayerTensors(config, input, weights, masks, reserve)
    return layer.backward(strategies.named(strategy, layer).backward, reserve, incoming, needs)

"""Launchers of the C++ attention kernels, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra._attention.config import AttentionConfig, Inputs, new_gradient, new_like, new_reserve
from recurra._core.extension import DECLINED, cpu, made_readable
from recurra._core.memory import new_empty

# Runs without gradients and without prior validation: it gives None for anything that it cannot
# take as it is. Takes (config, inputs, None, None).
try_forward: Any = cpu.attention_forward if cpu else lambda *_: None
# The same for the backward pass. Takes (config, inputs, reserve, incoming, results to fill).
try_backward: Any = cpu.attention_backward if cpu else lambda *_: False
# The same for heads that have not been split; csrc/python/attention.h has its arguments.
try_self_attention: Any = cpu.self_attention if cpu else lambda *_: None


def forward(
    config: AttentionConfig, inputs: Inputs, save: bool, keep_scores: bool
) -> tuple[tuple[Tensor, Tensor | None], Tensor | None]:
    """Gives (context, weights) and, if `save`, the reserve."""
    context = new_like(inputs.query, inputs.value.shape[-1])
    reserve = new_reserve(config, inputs, keep_scores) if save else None
    result = cpu.attention_forward(config, inputs, context, reserve) or cpu.attention_forward(
        config, made_readable(inputs), context, reserve
    )
    if result is None:
        raise RuntimeError(DECLINED)
    return result, reserve


def backward(
    config: AttentionConfig,
    inputs: Inputs,
    reserve: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of (context, weights), the needed ones of the first six inputs.

    The last three are in the compute dtype, and have yet to be summed over what was broadcast.
    """
    query = inputs.query
    heads = query.shape[1] if query.dim() == 4 else 1
    shapes = ((heads, query.shape[-1]), inputs.bias_sums_shape, query.shape[:-1])
    results = (
        *(new_gradient(i, t) if needs[i] else None for i, t in enumerate(inputs[:3])),
        *(new_empty(reserve, shape) if needs[i] else None for i, shape in enumerate(shapes, 3)),
    )
    if not cpu.attention_backward(config, inputs, reserve, tuple(incoming), results):
        tensors, grads = made_readable(inputs), made_readable(incoming)
        if not cpu.attention_backward(config, tensors, reserve.contiguous(), grads, results):
            raise RuntimeError(DECLINED)
    return list(results)

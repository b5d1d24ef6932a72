"""Launchers of the C++ recurrent kernels, for arguments that have been validated.

There is one strategy, whose name is empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra._spec.recurrence import Extras, Result, Spec
from recurra.native.extension import DECLINED, cpu, made_readable

# Runs a whole stack without gradients and without prior validation: it gives None for anything
# that it cannot take as it is. Takes (description, input, h0, c0, weights, extras, reserve).
try_forward: Any = cpu.recurrence_forward if cpu else None


def _dense(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if t is None else t.contiguous() for t in made_readable(tensors)]


def forward(
    strategy: str,
    spec: Spec,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    extras: Extras,
    reserve: Tensor | None,
) -> Result:
    """Fills `reserve`, if there is one."""
    result: Result | None = cpu.recurrence_forward(
        spec, input, h0, c0, list(weights), extras, reserve
    ) or cpu.recurrence_forward(
        spec, *made_readable((input, h0, c0)), _dense(weights), tuple(_dense(extras)), reserve
    )
    if result is None:
        raise RuntimeError(DECLINED)
    return result


def backward(
    strategy: str,
    spec: Spec,
    input: Tensor,
    weights: Sequence[Tensor],
    extras: Extras,
    reserve: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of (output, h_n, c_n), the needed ones of (input, h0, c0, *weights)."""
    batch = spec.batch_size(input, extras.batch_sizes)
    # The reserve has the compute dtype, in which the sums over directions and tokens are taken.
    results = [
        reserve.new_empty(input.shape) if needs[0] else None,
        input.new_empty(spec.state_shape(batch, spec.state_size)) if needs[1] else None,
        input.new_empty(spec.state_shape(batch, spec.hidden_size)) if needs[2] else None,
    ]
    for weight, needed in zip(weights, needs[3:], strict=True):
        results.append(reserve.new_empty(weight.shape) if needed else None)
    done = cpu.recurrence_backward(
        spec, input, list(weights), extras, reserve, list(incoming), results
    ) or cpu.recurrence_backward(
        spec,
        *made_readable([input]),
        _dense(weights),
        tuple(_dense(extras)),
        *_dense([reserve]),
        list(made_readable(incoming)),
        results,
    )
    if not done:
        raise RuntimeError(DECLINED)
    if reserve.dtype == input.dtype:
        return results
    return [None if result is None else result.to(input.dtype) for result in results]

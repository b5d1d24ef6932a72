"""Launchers of the C++ recurrent kernels, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from recurra._spec import compute_dtype
from recurra._spec.recurrence import Result, Spec
from recurra.native.extension import DECLINED, cpu, made_readable

# Runs a whole stack without gradients and without prior validation: it gives None for anything
# that it cannot take as it is. Takes (description, input, h0, c0, weights, None, None).
try_forward = cpu.recurrence_forward if cpu else None


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.resolve_neg().contiguous()


def forward(
    spec: Spec,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    batch_sizes: Tensor | None,
    save: bool,
) -> tuple[Result, Tensor | None]:
    """Gives the result and, if `save`, the reserve."""
    reserve = None
    if save:
        reserve = input.new_empty(spec.reserve_shape(input), dtype=compute_dtype(input.dtype))
    result = cpu.recurrence_forward(spec, input, h0, c0, list(weights), batch_sizes, reserve)
    if result is None:
        tensors = made_readable((input, h0, c0))
        dense = list(map(_dense, weights))
        result = cpu.recurrence_forward(spec, *tensors, dense, _dense(batch_sizes), reserve)
    if result is None:
        raise RuntimeError(DECLINED)
    return result, reserve


def backward(
    spec: Spec,
    input: Tensor,
    weights: Sequence[Tensor],
    batch_sizes: Tensor | None,
    reserve: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of (output, h_n, c_n), the needed ones of (input, h0, c0, *weights)."""
    batch = spec.batch_size(input, batch_sizes)
    # The reserve has the compute dtype, in which the sums over directions and tokens are taken.
    results = [
        reserve.new_empty(input.shape) if needs[0] else None,
        input.new_empty(spec.state_shape(batch, spec.state_size)) if needs[1] else None,
        input.new_empty(spec.state_shape(batch, spec.hidden_size)) if needs[2] else None,
    ]
    for weight, needed in zip(weights, needs[3:], strict=True):
        results.append(reserve.new_empty(weight.shape) if needed else None)
    done = cpu.recurrence_backward(
        spec, input, list(weights), batch_sizes, reserve, list(incoming), results
    ) or cpu.recurrence_backward(
        spec,
        *made_readable([input]),
        list(map(_dense, weights)),
        _dense(batch_sizes),
        _dense(reserve),
        list(made_readable(incoming)),
        results,
    )
    if not done:
        raise RuntimeError(DECLINED)
    if reserve.dtype == input.dtype:
        return results
    return [None if result is None else result.to(input.dtype) for result in results]

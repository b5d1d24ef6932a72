"""Launchers of the Triton recurrent kernels, for arguments that have been validated.

The input product and the weight gradients are single matrix products outside the time loop.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from recurra._spec.recurrence import NORM_NAMES, Extras, Result, Spec

from . import step, strategies, tuning
from .launch import on_device
from .layer import Layer, dense


def legal_strategies(spec: Spec, batch: int, dtype: torch.dtype, device: torch.device) -> list[str]:
    """The likelier to be fastest first."""
    return [*tuning.persistent_plans(spec, batch, dtype, device), "stepwise"]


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
    layer = Layer(spec, input, weights, extras, reserve)
    x_gates = input.new_empty(spec.directions, layer.tokens, spec.cell.gates * spec.hidden_size)
    for direction, own in enumerate(layer.weights):
        layer.product(layer.x, own.ih.t(), x_gates[direction])
    output = None
    if not spec.single_step:
        output = layer.new(*input.shape[:-1], spec.directions * spec.state_size)
    with on_device(input):
        return output, *strategies.named(strategy, layer).forward(x_gates, (h0, c0), output)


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
    layer = Layer(spec, input, weights, extras, reserve)
    hidden, state, dtype = spec.hidden_size, spec.state_size, input.dtype
    d_x_gates = layer.per_token(spec.cell.gates * hidden)
    d_h_gates = d_x_gates if spec.cell.sums_gates else layer.per_token(spec.cell.gates * hidden)
    as_saved = dtype == layer.wide and extras.lengths is None and extras.dropout_mask is None
    entered = None if as_saved else layer.per_token(state)
    grads = step.Gradients(dense(incoming[0]), d_x_gates, d_h_gates, entered)
    with on_device(input):
        loop = strategies.named(strategy, layer)
        d_state, others = loop.backward(grads, (incoming[1], incoming[2]), (needs[1], needs[2]))

    x = layer.x
    if extras.lengths is not None and any(needs[3:]):  # zero times NaN is NaN
        x = x.where(layer.real_tokens(extras.lengths).view(-1, 1), 0)
    if entered is None:
        entered = reserve.narrow(2, spec.cell.saved * hidden, state)

    def weight_gradient(name: str, d: int) -> Tensor:
        if name.startswith("weight_ih"):
            return layer.product(d_x_gates[d].t(), x)
        if name.startswith("weight_hh"):
            return layer.product(d_h_gates[d].t(), entered[d])
        if name.startswith("weight_hr"):
            return layer.product(others.d_projected[d].t(), others.unprojected[d])
        if name.startswith("bias"):
            return (d_x_gates if name.startswith("bias_ih") else d_h_gates)[d].sum(0, dtype=dtype)
        place = next(i for i, own in enumerate(NORM_NAMES) if name.startswith(own))
        start, size = ((0, 4), (4, 4), (8, 1), (9, 1))[place]
        sums: Tensor = others.d_norms[d].narrow(1, start * hidden, size * hidden)
        return sums.sum(0, dtype=layer.wide).to(dtype)

    d_input = None
    if needs[0]:
        d_input, *rest = (layer.product(d_x_gates[d], w.ih) for d, w in enumerate(layer.weights))
        d_input = (d_input.add_(*rest) if rest else d_input).view(input.shape)
    d_weights = (
        weight_gradient(name, int(name.endswith("reverse"))) if needed else None
        for (name, _), needed in zip(spec.weight_shapes(), needs[3:], strict=True)
    )
    return [d_input, *d_state, *d_weights]

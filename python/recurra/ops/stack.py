"""A validated stack of recurrent layers, time-major and batched, on the route that was chosen."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from recurra._spec.recurrence import Extras, Result, Spec
from recurra.ops import layer, routing
from recurra.ops.differentiable import Tensors, twice_differentiable
from recurra.ops.routing import Route


def _by_layer(tensor: Tensor | None, layers: int) -> list[Any]:
    return [None] * layers if tensor is None else list(tensor.chunk(layers))


def run(
    route: Route,
    spec: Spec,
    x: Any,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    extras: Extras,
    dropout: float | None = None,
) -> Result:
    """The layers' masks follow each other along the first axis. `dropout` acts between layers."""
    if route.backend == "stock" and (dropout is None or spec.layers == 1):
        return _stock(spec, x, h0, c0, weights, extras)
    if spec.layers == 1:
        return layer.run(route, spec, x, h0, c0, weights, extras)
    hs, cs = _by_layer(h0, spec.layers), _by_layer(c0, spec.layers)
    masks = list(zip(*(_by_layer(mask, spec.layers) for mask in extras[3:]), strict=True))
    for i in range(spec.layers):
        if i and dropout:  # never cuDNN's, which no seed or checkpoint can repeat
            x = torch.dropout(x, dropout, True)
        own = (spec.part(weights, i, spec.layers), Extras(*extras[:3], *masks[i]))
        x, hs[i], cs[i] = run(route, spec.layer(i), x, hs[i], cs[i], *own)
    return x, torch.cat(hs), torch.cat(cs) if spec.cell.has_c else None


@cache
def _allow_scattered_weights() -> None:
    """cuDNN then copies them, and advises a call that is not the user's to make."""
    warnings.filterwarnings("ignore", "RNN module weights are not part of", module=__name__)


def _reference(spec: Spec, tensors: Tensors) -> Result:
    return run(Route("reference"), spec, *layer.grouped(tensors))


def _stock(
    spec: Spec, x: Tensor, h0: Any, c0: Any, weights: Sequence[Tensor], extras: Extras
) -> Result:
    """torch's own op, for a call without options."""
    batch, has_c = spec.batch_size(x, extras.batch_sizes), spec.cell.has_c
    hx: Any = (
        x.new_zeros(spec.state_shape(batch, spec.state_size)) if h0 is None else h0.contiguous()
    )
    if has_c:
        hx = (
            hx,
            x.new_zeros(spec.state_shape(batch, spec.hidden_size))
            if c0 is None
            else c0.contiguous(),
        )
    name = spec.cell.mode.lower()
    if spec.single_step:
        state = getattr(torch, f"{name}_cell")(x, hx, *weights)
        return (None, state[0], state[1]) if has_c else (None, state, None)

    _allow_scattered_weights()
    tensors = (x, h0, c0, *weights, *extras)
    # cuDNN has a backward pass only after a forward pass in training mode.
    settings = (spec.bias, spec.layers, 0.0, routing.needs_gradient(tensors), spec.bidirectional)
    if extras.batch_sizes is None:
        found = getattr(torch, name)(x, hx, weights, *settings, False)
    else:
        found = getattr(torch, name)(x, extras.batch_sizes.contiguous(), hx, weights, *settings)
    results = (*found[:2], found[2] if has_c else None)
    output, h, c = twice_differentiable(partial(_reference, spec), results, tensors)
    return output, h, c

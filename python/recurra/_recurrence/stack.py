"""A validated stack of recurrent layers, time-major and batched, on the route that was chosen."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from recurra._core.autograd import twice_differentiable
from recurra._core.dtypes import Tensors
from recurra._core.modes import needs_gradient
from recurra._core.profiling import named
from recurra._core.routing import Route
from recurra._recurrence import cuda
from recurra._recurrence.config import Masks, RNNConfig, grouped
from recurra._recurrence.op import LayerOp, PackedLayerOp


def _by_layer(tensor: Tensor | None, layers: int) -> list[Any]:
    return [None] * layers if tensor is None else list(tensor.chunk(layers))


def run(route: Route, config: RNNConfig, tensors: Tensors, dropout: float | None = None) -> Tensors:
    """Takes (input, h0, c0, *weights, *masks), where the layers' masks follow each other along the
    first axis. `dropout` acts between layers."""
    whole = dropout is None or config.layers == 1
    if route.backend == "stock" and whole:
        return _stock(config, *grouped(tensors))
    if route.strategy == "cell" and whole and not needs_gradient(tensors):
        x, h0, c0, weights, masks = grouped(tensors)
        if found := named(LayerOp.NAME, x, cuda.try_step, config, x, h0, c0, weights, masks.reset):
            return found
    if config.layers == 1:
        is_packed = tensors[-len(Masks._fields)] is not None
        return (PackedLayerOp if is_packed else LayerOp)(config).run(route, tensors)

    x, h0, c0, weights, masks = grouped(tensors)
    hs, cs, dropped, zoned = (_by_layer(t, config.layers) for t in (h0, c0, *masks[3:]))
    for i in range(config.layers):
        if i and dropout:  # never cuDNN's, which no seed or checkpoint can repeat
            x = torch.dropout(x, dropout, True)
        own = (*config.part(weights, i, config.layers), *masks[:3], dropped[i], zoned[i])
        x, hs[i], cs[i] = run(route, config.layer(i), (x, hs[i], cs[i], *own))
    return x, torch.cat(hs), torch.cat(cs) if config.cell.has_c else None


@cache
def _allow_scattered_weights() -> None:
    """cuDNN then copies them, and advises a call that is not the user's to make."""
    warnings.filterwarnings("ignore", "RNN module weights are not part of", module=__name__)


def _stock(
    config: RNNConfig, x: Tensor, h0: Any, c0: Any, weights: Sequence[Tensor], masks: Masks
) -> Tensors:
    """torch's own op, for a call without options."""
    batch, has_c = config.batch_size(x, masks.batch_sizes), config.cell.has_c
    hx: Any = (
        x.new_zeros(config.state_shape(batch, config.state_size)) if h0 is None else h0.contiguous()
    )
    if has_c:
        hx = (
            hx,
            x.new_zeros(config.state_shape(batch, config.hidden_size))
            if c0 is None
            else c0.contiguous(),
        )
    name = config.cell.mode.lower()
    if config.single_step:
        state = getattr(torch, f"{name}_cell")(x, hx, *weights)
        return (None, state[0], state[1]) if has_c else (None, state, None)

    _allow_scattered_weights()
    tensors = (x, h0, c0, *weights, *masks)
    # cuDNN has a backward pass only after a forward pass in training mode.
    settings = (config.bias, config.layers, 0.0, needs_gradient(tensors), config.bidirectional)
    if masks.batch_sizes is None:
        found = getattr(torch, name)(x, hx, weights, *settings, False)
    else:
        found = getattr(torch, name)(x, masks.batch_sizes.contiguous(), hx, weights, *settings)
    results = (*found[:2], found[2] if has_c else None)
    return twice_differentiable(partial(run, Route("reference"), config), results, tensors)

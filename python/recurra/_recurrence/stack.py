"""A validated stack of recurrent layers, time-major and batched, on the route that was chosen."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from recurra._core.autograd import twice_differentiable
from recurra._core.dtypes import Tensors
from recurra._core.modes import needs_gradient
from recurra._core.profiling import named
from recurra._core.routing import Route
from recurra._recurrence import cuda, normed, stock
from recurra._recurrence.config import Masks, RNNConfig, grouped
from recurra._recurrence.op import LayerOp, PackedLayerOp


def _by_layer(tensor: Tensor | None, layers: int) -> list[Any]:
    return [None] * layers if tensor is None else list(tensor.chunk(layers))


def run(route: Route, config: RNNConfig, tensors: Tensors, dropout: float | None = None) -> Tensors:
    """Takes (input, h0, c0, *weights, *masks), where the layers' masks follow each other along the
    first axis. `dropout` acts between layers."""
    whole = dropout is None or config.layers == 1
    if route.backend == "stock" and whole:
        return _on_torch(config, tensors)
    if route.strategy == "cell" and whole and not needs_gradient(tensors):
        x, h0, c0, weights, masks = grouped(tensors)
        if found := named(LayerOp.NAME, x, cuda.try_step, config, x, h0, c0, weights, masks.reset):
            return found
    if config.layers == 1 and normed.covers(config):
        if route.backend == "reference" or LayerOp(config).is_empty(tensors):
            return LayerOp(config).reference(tensors)
        return normed.run(config, tensors)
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


def _on_torch(config: RNNConfig, tensors: Tensors) -> Tensors:
    results = stock.forward(config, *grouped(tensors))
    if config.single_step:
        return results
    return twice_differentiable(partial(run, Route("reference"), config), results, tensors)

"""What the GPU report also times: each of recurra's strategies, and the rarer peers."""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from recurra._cell import gpu as cell_gpu
from recurra._core import routing
from recurra._recurrence import cuda
from recurra._tools.benchmarks.contenders import RECURRA, TORCH, Contender
from recurra._tools.oracle.results import leaves, map_tensors
from recurra.kernels.recurrence.launchers import legal_strategies

# cuDNN is at its best on one layer in float16, so a stack is also timed as such layers.
CUDNN_HALF, FLASHRNN, TORCHRL = ("cudnn-float16", "flashrnn", "torchrl")


def rare_peers(row: Any, device: torch.device) -> list[str]:
    lstm = row.module == "LSTM" and not row.proj_size
    simple = not (row.is_cell or row.ragged or row.bidirectional or row.proj_size)
    flash = lstm and simple and row.layers == 1 and row.steps > 1 and device.type == "cuda"
    usable = {
        CUDNN_HALF: lstm,
        FLASHRNN: flash and find_spec(FLASHRNN),
        TORCHRL: simple and find_spec(TORCHRL),
    }
    return [name for name, can in usable.items() if can]


def _single_layers(module: Any, dtype: torch.dtype) -> list[torch.nn.LSTM]:
    layers, weights, directions = [], iter(module.parameters()), 1 + module.bidirectional
    for index in range(module.num_layers):
        width = directions * module.hidden_size if index else module.input_size
        layer = torch.nn.LSTM(width, module.hidden_size, bidirectional=module.bidirectional)
        for own in layer.to(module.weight_ih_l0.device, dtype).parameters():
            own.data.copy_(next(weights))
        layers.append(layer.train(module.training))
    return layers


def _in_half(workload: Any) -> Contender:
    layers = _single_layers(workload.module, torch.float16)
    x, state = map_tensors(
        lambda t: t.detach().half().requires_grad_(t.requires_grad), workload.arguments
    )
    states = (
        [None] * len(layers)
        if state is None
        else list(zip(*(s.chunk(len(layers)) for s in state), strict=True))
    )

    def forward() -> Any:
        y, finals = x, []
        for layer, own in zip(layers, states, strict=True):
            y, final = layer(y, own)
            finals.append(final)
        return y, *(torch.cat(parts) for parts in zip(*finals, strict=True))

    wanted = [leaves(x)[0], *(p for layer in layers for p in layer.parameters())]
    found: Contender = workload.passes(forward, wanted, [t.half() for t in workload.incoming])
    return found


def _flashrnn(workload: Any) -> Contender:
    """Its function takes the input product as (B, T, gates, heads, H), which is timed too."""
    flashrnn = importlib.import_module(FLASHRNN).flashrnn
    module, x, size = workload.module, workload.arguments[0], workload.row.hidden_size

    def forward() -> tuple[Tensor, ...]:
        gates = torch.nn.functional.linear(x.transpose(0, 1), module.weight_ih_l0)
        bias = (module.bias_ih_l0 + module.bias_hh_l0).view(4, 1, size)
        weight = module.weight_hh_l0.view(4, 1, size, size)
        states, _ = flashrnn(gates.unflatten(-1, (4, 1, size)), weight, bias, function="lstm")
        h, c = (state.flatten(2).transpose(0, 1) for state in states)
        return h, h[-1:], c[-1:]

    found: Contender = workload.passes(forward, [x, *module.parameters()], workload.incoming)
    return found


def _torchrl(workload: Any) -> Contender:
    module = workload.row.build(importlib.import_module("torchrl.modules"))
    module.to(workload.device, workload.dtype).load_state_dict(workload.module.state_dict())
    x, state = workload.arguments
    found: Contender = workload.passes(
        lambda: module(x, state), [x, *module.parameters()], workload.incoming
    )
    return found


def _names(workload: Any) -> list[str]:
    row = workload.row
    if row.family == "cells":
        described = (row.case().program(), row.batch, workload.dtype, workload.device)
        return [f"triton:{name}" for name in cell_gpu.legal_strategies(*described)]
    if row.family not in ("recurrence", "options"):
        return ["triton"]
    shape = (row.config(), row.batch, workload.dtype, workload.device)
    names = [f"triton:{name}" for name in legal_strategies(*shape)]
    names += [f"cuda:{name}" for name in cuda.legal_strategies(*shape)]
    return names + (rare_peers(row, workload.device) if row.family == "recurrence" else [])


def contender(workload: Any, name: str) -> Contender:
    """A rare peer; or recurra on "triton", or with "BACKEND:NAME" on one strategy."""
    if peer := {CUDNN_HALF: _in_half, FLASHRNN: _flashrnn, TORCHRL: _torchrl}.get(name):
        return peer(workload)
    own: Contender = workload.contender(RECURRA)

    def forced() -> Any:
        with routing.strategy(name.partition(":")[2]):
            return own.call()

    return own._replace(call=forced)


def more(workload: Any, known: dict[str, Contender], entry: dict[str, Any]) -> dict[str, Contender]:
    """Those that agree with torch. The others' failure is noted, and is not the row's."""
    found, stock = {}, {name: own for name, own in known.items() if name == TORCH}
    for name in _names(workload):
        try:
            own = contender(workload, name)
            workload.check(stock | {name: own} if stock else {RECURRA: own})
            found[name] = own
        except Exception as error:  # a compiler or another package may fail in any way
            entry.setdefault("failed", {})[name] = f"{type(error).__name__}: {error}"[-500:]
    return found

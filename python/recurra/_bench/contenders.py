"""A row as calls to time: one for recurra, and one for each peer that can run it."""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

import recurra
from recurra._bench.rows import Row
from recurra._check.results import leaves

RECURRA, TORCH, ONNX_RUNTIME = "recurra", "torch", "onnxruntime"


class Contender(NamedTuple):
    call: Callable[[], Any]
    # Turns what `call` returned into tensors that are the same for every contender.
    results: Callable[[Any], list[Tensor]]


def has_onnx_runtime() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime"))


class Workload:
    """A row's random weights and data, which every contender shares."""

    def __init__(self, row: Row, device: torch.device, dtype: torch.dtype) -> None:
        self.row, self.device, self.dtype = row, device, dtype
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.module = row.stock_module().to(device, dtype)
            self.arguments = self._arguments()
            self.incoming = self._incoming() if row.train else None

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.device, self.dtype)

    def _arguments(self) -> tuple[Any, Any]:
        row = self.row
        x: Any = self._random(row.steps, row.batch, row.input_size)
        if row.is_cell:
            x = x[0].clone()
        elif row.ragged:
            x = pack_padded_sequence(x, torch.tensor(row.lengths()))
        leaves(x)[0].requires_grad_(row.train)
        if row.steps > 1:
            return x, None
        # A single step carries its state from call to call.
        stack = () if row.is_cell else (row.layers * (1 + row.bidirectional),)
        h = self._random(*stack, row.batch, row.proj_size or row.hidden_size)
        c = self._random(*stack, row.batch, row.hidden_size)
        return x, (h, c) if row.module.startswith("LSTM") else h

    def _incoming(self) -> Tensor:
        width = (self.row.proj_size or self.row.hidden_size) * (1 + self.row.bidirectional)
        return self._random(*leaves(self.arguments)[0].shape[:-1], width)

    def names(self) -> list[str]:
        row = self.row
        plain = not (row.train or row.ragged or row.proj_size)
        onnx = plain and self.device.type == "cpu" and self.dtype == torch.float32
        return [RECURRA, TORCH, *[ONNX_RUNTIME] * (onnx and has_onnx_runtime())]

    def contender(self, name: str) -> Contender:
        """Call it with gradients enabled only if the row trains."""
        if name == ONNX_RUNTIME:
            from recurra._bench.onnx_peer import onnx_call

            call = onnx_call(self.row, self.module, leaves(self.arguments))
            return Contender(call, lambda arrays: [torch.from_numpy(a) for a in arrays])

        module = self.module
        if name == RECURRA:
            module = recurra.convert(copy.copy(module))  # a shallow copy shares the parameters
        x, state = self.arguments
        if not self.row.train:
            return Contender(lambda: module(x, state), leaves)
        wanted = [leaves(x)[0], *module.parameters()]

        def train() -> Sequence[Tensor]:
            output = leaves(module(x, state))[0]
            return output.detach(), *torch.autograd.grad(output, wanted, self.incoming)

        return Contender(train, leaves)

"""The recurrent rows. Their peers are torch's modules and ONNX Runtime."""

from __future__ import annotations

import copy
import dataclasses
import importlib.util
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

import recurra
from recurra._recurrence.config import KINDS, RNNConfig
from recurra._tools.benchmarks.contenders import (
    FROZEN,
    ONNX_INT8,
    ONNX_RUNTIME,
    RECURRA,
    TORCH,
    Contender,
    Row,
    Workload,
    ragged_lengths,
)
from recurra._tools.oracle.results import leaves


@dataclasses.dataclass(frozen=True)
class RecurrentRow(Row):
    family = "recurrence"

    name: str
    like: str
    module: str  # a class of torch.nn
    input_size: int
    hidden_size: int
    steps: int
    batch: int
    train: bool = False
    layers: int = 1
    bidirectional: bool = False
    ragged: bool = False  # packed
    proj_size: int = 0
    gpu_only: bool = False
    peers: bool = True  # other than torch

    @property
    def is_cell(self) -> bool:
        return self.module.endswith("Cell")

    def describe(self) -> str:
        parts = [f"{'bi' * self.bidirectional}{self.module} {self.input_size}>{self.hidden_size}"]
        parts += [f"proj {self.proj_size}"] * bool(self.proj_size)
        parts += [f"x{self.layers}"] * (self.layers > 1)
        parts += ["ragged"] * self.ragged
        return " ".join(parts)

    def stretched(self, factor: int) -> Row:
        return dataclasses.replace(self, steps=self.steps * factor) if self.steps > 1 else self

    def tiny(self) -> Row:
        sizes: dict[str, Any] = {
            "input_size": 4,
            "hidden_size": 12,  # two programs can share it
            "proj_size": min(self.proj_size, 2),
        }
        return dataclasses.replace(self, steps=min(self.steps, 2), batch=1, **sizes)

    def workload(self, device: torch.device, dtype: torch.dtype) -> Workload:
        return RecurrentWorkload(self, device, dtype)

    def config(self) -> RNNConfig:
        kind = KINDS[self.module.removesuffix("Cell").replace("RNN", "RNN_TANH")]
        sizes = (self.input_size, self.hidden_size, self.proj_size, self.layers)
        return RNNConfig(kind, *sizes, True, self.bidirectional, False, self.is_cell)

    def build(self, package: Any = torch.nn, **options: Any) -> torch.nn.Module:
        if not self.is_cell:
            options |= {"num_layers": self.layers, "bidirectional": self.bidirectional}
        if self.proj_size:
            options["proj_size"] = self.proj_size
        kind: type[torch.nn.Module] = getattr(package, self.module)
        return kind(self.input_size, self.hidden_size, **options).train(self.train)


def has_onnx_runtime() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime"))


class RecurrentWorkload(Workload):
    row: RecurrentRow

    def set_up(self) -> None:
        self.module = self.row.build().to(self.device, self.dtype)
        self.arguments = self._arguments()
        self.incoming = [self._incoming()] if self.row.train else []

    def _arguments(self) -> tuple[Any, Any]:
        row = self.row
        x: Any = self.random(row.steps, row.batch, row.input_size)
        if row.is_cell:
            x = x[0].clone()
        elif row.ragged:
            x = pack_padded_sequence(x, torch.tensor(ragged_lengths(row.steps, row.batch)))
        leaves(x)[0].requires_grad_(row.train)
        if row.steps > 1:
            return x, None
        # A single step carries its state from call to call.
        stack = () if row.is_cell else (row.layers * (1 + row.bidirectional),)
        h = self.random(*stack, row.batch, row.proj_size or row.hidden_size)
        c = self.random(*stack, row.batch, row.hidden_size)
        return x, (h, c) if row.module.startswith("LSTM") else h

    def _incoming(self) -> Tensor:
        width = (self.row.proj_size or self.row.hidden_size) * (1 + self.row.bidirectional)
        return self.random(*leaves(self.arguments)[0].shape[:-1], width)

    def names(self) -> list[str]:
        row = self.row
        plain = not (row.train or row.ragged or row.proj_size)
        onnx = plain and row.peers and self.device.type == "cpu" and self.dtype == torch.float32
        return [RECURRA, TORCH, *[ONNX_RUNTIME] * (onnx and has_onnx_runtime())]

    def frozen_names(self) -> list[str]:
        """ONNX Runtime quantises only an LSTM."""
        row = self.row
        if row.train or not row.peers or self.device.type != "cpu" or self.dtype != torch.float32:
            return []
        has_peer = ONNX_RUNTIME in self.names() and row.module.startswith("LSTM")
        return [*FROZEN, *[ONNX_INT8] * has_peer]

    def module_of(self, name: str) -> torch.nn.Module:
        """A shallow copy shares the parameters."""
        if name in FROZEN:
            return recurra.freeze(self.module, FROZEN[name], self.arguments)
        return recurra.convert(copy.copy(self.module)) if name == RECURRA else self.module

    def contender(self, name: str) -> Contender:
        if name in (ONNX_RUNTIME, ONNX_INT8):
            from recurra._tools.benchmarks.onnx_peer import onnx_call

            call = onnx_call(self.row, self.module, leaves(self.arguments), name == ONNX_INT8)
            return Contender(call, lambda arrays: [torch.from_numpy(a) for a in arrays])

        module, (x, state) = self.module_of(name), self.arguments
        wanted = [leaves(x)[0], *module.parameters()]
        return self.passes(lambda: module(x, state), wanted, self.incoming)


MODULES = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell")

_R = RecurrentRow
ROWS = (
    _R("vad-step", "Silero VAD", "LSTMCell", 128, 128, 1, 1),
    _R("g2p-step", "g2p_en", "GRUCell", 256, 256, 1, 1),
    _R("rnnt-step", "Parakeet", "LSTM", 640, 640, 1, 1, layers=2),
    _R("policy-step", "CleanRL", "LSTM", 512, 128, 1, 8),
    _R("diarization", "pyannote", "LSTM", 60, 128, 589, 1, layers=2, bidirectional=True),
    _R("speaker", "Resemblyzer", "LSTM", 40, 256, 160, 8, layers=3),
    _R("denoise", "DeepFilterNet", "GRU", 256, 256, 1000, 1, layers=2),
    _R("codec", "EnCodec", "LSTM", 512, 512, 300, 1, layers=2),
    _R("hydrology", "neuralhydrology", "LSTM", 15, 20, 365, 256, True),
    _R("tagger", "flair", "LSTM", 256, 256, 60, 32, True, bidirectional=True, ragged=True),
    _R("nmt-encoder", "Joey NMT", "GRU", 620, 500, 62, 80, True, bidirectional=True, ragged=True),
    _R("separation", "DPRNN", "LSTM", 128, 128, 100, 64, True, bidirectional=True),
    _R("policy", "recurrent PPO", "GRU", 64, 256, 128, 16, True),
    _R("long-ragged", "", "LSTM", 64, 128, 400, 16, True, ragged=True),
    _R("language-model", "", "LSTM", 512, 512, 50, 64, True),
    _R("flashrnn-768", "FlashRNN", "LSTM", 768, 768, 1024, 16, True, gpu_only=True),
)

"""The workloads. Their shapes come from public models."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Row:
    name: str
    like: str
    module: str  # a class of torch.nn
    input_size: int
    hidden_size: int
    steps: int
    batch: int
    train: bool = False  # forward and backward, with the input's gradient
    layers: int = 1
    bidirectional: bool = False
    ragged: bool = False  # packed, with lengths spread evenly from `steps` down to a quarter
    proj_size: int = 0
    gpu_only: bool = False

    @property
    def is_cell(self) -> bool:
        return self.module.endswith("Cell")

    @property
    def mode(self) -> str:
        return "train" if self.train else "infer"

    def describe(self) -> str:
        parts = [f"{'bi' * self.bidirectional}{self.module} {self.input_size}>{self.hidden_size}"]
        parts += [f"proj {self.proj_size}"] * bool(self.proj_size)
        parts += [f"x{self.layers}"] * (self.layers > 1)
        parts += ["ragged"] * self.ragged
        return " ".join(parts)

    def lengths(self) -> list[int]:
        shortest = max(self.steps // 4, 1) if self.ragged else self.steps
        return [round(n) for n in torch.linspace(self.steps, shortest, self.batch).tolist()]

    def stock_module(self) -> torch.nn.Module:
        options: dict[str, Any] = {}
        if not self.is_cell:
            options = {"num_layers": self.layers, "bidirectional": self.bidirectional}
        if self.proj_size:
            options["proj_size"] = self.proj_size
        kind: type[torch.nn.Module] = getattr(torch.nn, self.module)
        return kind(self.input_size, self.hidden_size, **options).train(self.train)


MODULES = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell")

ROWS = (
    Row("vad-step", "Silero VAD", "LSTMCell", 128, 128, 1, 1),
    Row("g2p-step", "g2p_en", "GRUCell", 256, 256, 1, 1),
    Row("rnnt-step", "Parakeet", "LSTM", 640, 640, 1, 1, layers=2),
    Row("policy-step", "CleanRL", "LSTM", 512, 128, 1, 8),
    Row("diarization", "pyannote", "LSTM", 60, 128, 589, 1, layers=2, bidirectional=True),
    Row("speaker", "Resemblyzer", "LSTM", 40, 256, 160, 8, layers=3),
    Row("denoise", "DeepFilterNet", "GRU", 256, 256, 1000, 1, layers=2),
    Row("codec", "EnCodec", "LSTM", 512, 512, 300, 1, layers=2),
    Row("hydrology", "neuralhydrology", "LSTM", 15, 20, 365, 256, True),
    Row("tagger", "flair", "LSTM", 256, 256, 60, 32, True, bidirectional=True, ragged=True),
    Row("nmt-encoder", "Joey NMT", "GRU", 620, 500, 62, 80, True, bidirectional=True, ragged=True),
    Row("separation", "DPRNN", "LSTM", 128, 128, 100, 64, True, bidirectional=True),
    Row("policy", "recurrent PPO", "GRU", 64, 256, 128, 16, True),
    Row("long-ragged", "", "LSTM", 64, 128, 400, 16, True, ragged=True),
    Row("language-model", "", "LSTM", 512, 512, 50, 64, True),
    Row("flashrnn-768", "FlashRNN", "LSTM", 768, 768, 1024, 16, True, gpu_only=True),
)


def default_rows(device: torch.device) -> list[Row]:
    return [row for row in ROWS if device.type == "cuda" or not row.gpu_only]

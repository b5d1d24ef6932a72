"""The decoder's rows. Their peer is the loop that a careful user writes."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

import recurra
from recurra._tools.benchmarks.contenders import (
    RECURRA,
    TORCH,
    Contender,
    Row,
    Workload,
    ragged_lengths,
)
from recurra._tools.oracle.decoder_cases import eager_loop


@dataclasses.dataclass(frozen=True)
class DecoderRow(Row):
    family = "decoder"

    name: str
    like: str  # the style: Bahdanau's has the additive score, and Luong's the general one
    batch: int
    steps: int  # and keys
    width: int  # of everything
    train: bool = True
    gpu_only: bool = False

    def describe(self) -> str:
        return f"{self.like} LSTM {self.width}, ragged"

    def stretched(self, factor: int) -> Row:
        return dataclasses.replace(self, steps=self.steps * factor)

    def tiny(self) -> Row:
        return dataclasses.replace(self, batch=1, steps=2, width=4)

    def decoder(self) -> Any:
        size, nn = self.width, recurra.nn
        luong = self.like == "Luong"
        attention = (
            nn.LuongAttention(size, size, "general")
            if luong
            else nn.AdditiveAttention(size, size, size)
        )
        return nn.AttentionDecoder(size, size, attention, style=self.like.lower())

    def workload(self, device: torch.device, dtype: torch.dtype) -> Workload:
        return _Workload(self, device, dtype)


class _Workload(Workload):
    row: DecoderRow

    def set_up(self) -> None:
        row, shape = self.row, (self.row.batch, self.row.steps, self.row.width)
        self.decoder = row.decoder().to(self.device, self.dtype)
        self.tensors = [self.random(*shape, spread=0.5).requires_grad_(row.train) for _ in range(2)]
        self.lengths = torch.tensor(ragged_lengths(row.steps, row.batch), device=self.device)
        self.incoming = [self.random(*shape)]

    def names(self) -> list[str]:
        return [RECURRA, TORCH]

    def contender(self, name: str) -> Contender:
        zeros = self.incoming[0].new_zeros(1, self.row.batch, self.row.width)

        def forward() -> Any:
            if name == RECURRA:
                return self.decoder(*self.tensors, self.lengths)[0]
            return eager_loop(self.decoder, *self.tensors, self.lengths, zeros, zeros)[0]  # type: ignore[call-arg]

        return self.passes(forward, [*self.tensors, *self.decoder.parameters()], self.incoming)


ROWS = tuple(
    DecoderRow(name, like, *sizes)
    for name, like in (("decoder", "Bahdanau"), ("decoder-luong", "Luong"))
    for sizes in ((32, 30, 256), (80, 50, 512))
)

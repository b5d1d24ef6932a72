"""Training through a user's own Python loop over a cell module, with one backward pass."""

from __future__ import annotations

import copy
import dataclasses

import torch
from torch import Tensor

import recurra
from recurra._tools.benchmarks.contenders import PLAIN, RECURRA, TORCH, Contender, Row, Workload


@dataclasses.dataclass(frozen=True)
class LoopRow(Row):
    family = "loops"

    name: str
    module: str  # a cell of torch.nn
    width: int
    steps: int
    batch: int
    like: str = ""
    train: bool = True

    def describe(self) -> str:
        return f"{self.module} {self.width}>{self.width}"

    def stretched(self, factor: int) -> Row:
        return dataclasses.replace(self, steps=self.steps * factor)

    def tiny(self) -> Row:
        return dataclasses.replace(self, width=24, steps=3, batch=1)

    def workload(self, device: torch.device, dtype: torch.dtype) -> Workload:
        return _Workload(self, device, dtype)


def _looped(cell: torch.nn.Module, x: Tensor) -> Tensor:
    state, outputs = None, []
    for step in x.unbind():
        state = cell(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs)


class _Workload(Workload):
    row: LoopRow

    def set_up(self) -> None:
        row = self.row
        self.cell = getattr(torch.nn, row.module)(row.width, row.width).to(self.device, self.dtype)
        self.x = self.random(row.steps, row.batch, row.width).requires_grad_()
        self.incoming = [self.random(*self.x.shape)]

    def names(self) -> list[str]:
        return [RECURRA, TORCH, PLAIN]

    def contender(self, name: str) -> Contender:
        weights = list(self.cell.parameters())
        wanted = [self.x, *weights]
        if name == PLAIN:
            layer = getattr(recurra.functional, self.row.module.removesuffix("Cell").lower())
            return self.passes(lambda: layer(self.x, None, weights), wanted, self.incoming)
        cell = recurra.convert(copy.copy(self.cell)) if name == RECURRA else self.cell
        return self.passes(lambda: _looped(cell, self.x), wanted, self.incoming)


ROWS = (
    LoopRow("loop-lstm", "LSTMCell", 128, 100, 16),
    LoopRow("loop-gru", "GRUCell", 256, 50, 8),
    LoopRow("loop-wide", "LSTMCell", 512, 30, 32),
)

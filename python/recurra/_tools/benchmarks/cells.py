"""The rows of `Recurrent`. Their peers loop over the same cell."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import recurra
from recurra._tools.benchmarks.contenders import (
    COMPILED,
    JAX,
    PLAIN,
    RECURRA,
    TORCH,
    Contender,
    Row,
    Workload,
    compiled,
)
from recurra._tools.oracle.cell_cases import CellCase, arguments_of, python_loop
from recurra._tools.oracle.published_cells import CELLS
from recurra._tools.oracle.results import leaves


@dataclasses.dataclass(frozen=True)
class CellRow(Row):
    family = "cells"

    name: str
    like: str  # the cell's class
    inputs: int
    width: int
    steps: int
    batch: int
    train: bool = True
    gpu_only: bool = False
    # Its gradient jumps at some input. Among millions, float32 rounds a few to the other side.
    kinked: bool = False

    def describe(self) -> str:
        return f"{self.like} {self.inputs}>{self.width}"

    def stretched(self, factor: int) -> Row:
        return dataclasses.replace(self, steps=self.steps * factor)

    def tiny(self) -> Row:
        return dataclasses.replace(self, inputs=4, width=4, steps=1, batch=1)

    def case(self) -> CellCase:
        return CellCase(self.like, self.inputs, self.width, 2, self.batch)

    def workload(self, device: torch.device, dtype: torch.dtype) -> Workload:
        return _Workload(self, device, dtype)


class _Workload(Workload):
    row: CellRow

    def set_up(self) -> None:
        row, leading = self.row, (self.row.steps, self.row.batch)
        self.cell = CELLS[row.like](row.inputs, row.width).to(self.device, self.dtype)
        self.arguments = arguments_of(row.like, row.inputs, row.width, leading, self.random)
        self.x = leaves(self.arguments)[0].requires_grad_(row.train)
        self.incoming = [self.random(*leading, row.width)]

    def names(self) -> list[str]:
        has_jax = self.device.type == "cpu" and self.dtype == torch.float32 and find_spec("jax")
        return (
            [RECURRA, TORCH, COMPILED]
            + [JAX] * bool(has_jax)
            + [PLAIN] * (self.row.like == "PlainLSTM")
        )

    def contender(self, name: str) -> Contender:
        if name == JAX:
            from recurra._tools.benchmarks.jax_peer import scan_contender

            return scan_contender(self.cell, self.arguments, self.incoming[0], self.row.train)
        arguments = self.arguments
        module: torch.nn.Module = self.cell
        if name == PLAIN:
            module = recurra.nn.LSTM(self.row.inputs, self.row.width).to(self.device, self.dtype)
            run: Any = module
            arguments = self.x, tuple(part[None] for part in arguments[1])
        elif name == RECURRA:
            run = recurra.nn.Recurrent(module)
        else:
            run = partial(python_loop, compiled(module) if name == COMPILED else module)
        return self.passes(
            lambda: run(*arguments)[0], [self.x, *module.parameters()], self.incoming
        )

    def check(self, contenders: Mapping[str, Contender]) -> dict[str, float]:
        """A kinked row's outputs are compared in float32, and its gradients in float64."""
        if not (self.row.kinked and self.dtype == torch.float32):
            return super().check(contenders)
        super().check({name: _output_only(own) for name, own in contenders.items()})
        exact = self.row.workload(self.device, torch.float64)
        return exact.check({name: exact.contender(name) for name in (RECURRA, TORCH)})


def _output_only(contender: Contender) -> Contender:
    return contender._replace(results=lambda found: contender.results(found)[:1])


ROWS = (
    CellRow("own-lstm", "PlainLSTM", 128, 128, 100, 16),
    CellRow("mgu", "MGU", 64, 128, 100, 16),
    CellRow("dreamer", "DreamerGRU", 512, 512, 64, 16),
    CellRow("sligru", "SLiGRU", 256, 512, 200, 16, kinked=True),
    CellRow("slstm", "SLSTM", 256, 256, 128, 16),
    CellRow("cfc", "CfC", 16, 64, 128, 32),
    CellRow("lif", "LIF", 512, 512, 100, 32),
)

"""Seeded problems for `Recurrent`, and the loop that a user of plain torch would write."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import recurra
from recurra._cell.call import find_plan
from recurra._cell.config import Program
from recurra._cell.validate import as_request
from recurra._tools.oracle.problem import Problem, normal_numbers, random_flags
from recurra._tools.oracle.published_cells import CELLS
from recurra._tools.oracle.results import leaves, map_tensors


def python_loop(step: Callable[..., Any], inputs: Any, state: Any, *context: Any) -> Any:
    """For a step that has one output."""
    one = isinstance(inputs, Tensor)
    outputs = []
    for x in inputs.unbind() if one else zip(*map(Tensor.unbind, inputs), strict=True):
        output, state = step(x, state, *context)
        outputs.append(output)
    return torch.stack(outputs), state


def arguments_of(cell: str, inputs: int, width: int, leading: Any, random: Any) -> tuple[Any, ...]:
    """(inputs, state, *context), for `leading` steps and sequences."""
    x, h, c, peak = random(*leading, inputs), *(random(leading[1], width) for _ in range(3))
    return {
        "PlainLSTM": lambda: (x, (h, c)),
        "SLiGRU": lambda: (x, h, (c > -1).to(c.dtype)),
        "SLSTM": lambda: (x, (h, c, c.abs() + 1, peak)),
        "CfC": lambda: ((x, random(*leading, 1).abs()), h),
    }.get(cell, lambda: (x, h))()


@dataclass(frozen=True, repr=False)
class CellCase(Problem):
    cell: str
    inputs: int = 5
    width: int = 12
    steps: int = 3
    batch: int = 3
    lengths: tuple[int, ...] | None = None
    resets: bool = False
    reverse: bool = False
    seed: int = 0

    def reset(self) -> Tensor | None:
        return random_flags(self.seed, (self.steps, self.batch), 0.3) if self.resets else None

    def stock_module(self, dtype: torch.dtype = torch.float32) -> Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return _Plain(self, CELLS[self.cell](self.inputs, self.width).to(dtype))

    def fused_module(self, stock: Any) -> Module:
        return _Fused(self, copy.deepcopy(stock.cell))

    def arguments(self, dtype: torch.dtype = torch.float32) -> tuple[Any, ...]:
        random = normal_numbers(self.seed, dtype)
        return arguments_of(self.cell, self.inputs, self.width, (self.steps, self.batch), random)

    def program(self) -> Program:
        cell: Any = self.stock_module().cell
        request = as_request(
            cell, self.arguments(), self.lengths, self.reset(), False, self.reverse
        )
        return find_plan(request)[0].analysis.program


class _Fused(recurra.nn.Recurrent):
    reset: Tensor | None

    def __init__(self, case: CellCase, cell: Module) -> None:
        super().__init__(cell, reverse=case.reverse)
        self.lengths = case.lengths
        self.register_buffer("reset", case.reset())

    def forward(self, *arguments: Any) -> Any:  # type: ignore[override]
        return super().forward(*arguments, lengths=self.lengths, reset=self.reset)


class _Plain(Module):
    def __init__(self, case: CellCase, cell: Module) -> None:
        super().__init__()
        self.case, self.cell = case, cell

    def forward(self, *arguments: Any) -> Any:
        case = self.case
        if not (case.lengths or case.resets or case.reverse):
            return python_loop(self.cell, *arguments)
        outputs, states = zip(*(self.alone(b, *arguments) for b in range(case.batch)), strict=True)
        return torch.cat(outputs, 1), [torch.cat(parts) for parts in zip(*states, strict=True)]

    def alone(self, row: int, inputs: Any, *rest: Any) -> Any:
        """One sequence, without its padding."""
        case, reset = self.case, self.case.reset()
        state, *context = map_tensors(lambda t: t[row : row + 1], rest)
        times = range(case.lengths[row] if case.lengths else case.steps)
        outputs = [leaves(state)[0].new_zeros(1, case.width)] * case.steps
        for t in reversed(times) if case.reverse else times:
            boundary = t + case.reverse
            if reset is not None and boundary in times and reset[boundary, row]:
                state = map_tensors(lambda part: part * 0, state)
            x = map_tensors(lambda part, t=t: part[t, row : row + 1], inputs)
            outputs[t], state = self.cell(x, state, *context)
        return torch.stack(outputs), leaves(state)


CASES = (
    CellCase("PlainLSTM", lengths=(2, 0, 3), resets=True),
    CellCase("MGU", reverse=True, lengths=(3, 1, 2), resets=True),
    CellCase("DreamerGRU"),
    CellCase("SLiGRU", width=17),
    CellCase("SLSTM"),
    CellCase("CfC", reverse=True),
)

# Several groups of sequences, slices of columns and blocks of rows.
LARGE_CASES = (
    CellCase("PlainLSTM", 9, 300, 5, 7, lengths=(5, 1, 0, 4, 5, 2, 3)),
    CellCase("DreamerGRU", 16, 331, 4, 9, resets=True),
    CellCase("SLSTM", 8, 132, 12, 37),
    CellCase("SLSTM", 8, 32, 40, 150),
    CellCase("CfC", 3, 33, 6, 150),
)

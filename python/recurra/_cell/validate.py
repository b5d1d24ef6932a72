"""Checks of a call of `Recurrent`, and of the op's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from recurra._cell.config import Operands, Program
from recurra._cell.loop import Request, cuts_of, gives_state_alone
from recurra._cell.structure import flatten
from recurra._core import checks
from recurra._core.dtypes import Tensors, compute_dtype


def _time_first(inputs: dict[str, Tensor], batch_first: bool) -> list[Tensor]:
    if not inputs:
        raise ValueError("inputs must have at least one tensor")
    first_name, first = next(iter(inputs.items()))
    for name, x in inputs.items():
        checks.check_tensor(name, x)
        checks.check_device(name, x, first, first_name)
        if x.dim() < 2:
            raise ValueError(f"{name} must have axes for time and the batch, got {list(x.shape)}")
        if x.shape[:2] != first.shape[:2]:
            sizes = f"{list(x.shape[:2])}, but {first_name} with {list(first.shape[:2])}"
            raise ValueError(f"{name} must have the same length and batch: it begins with {sizes}")
    if first.shape[1 if batch_first else 0] == 0:
        raise ValueError(f"{first_name} must have at least one step")
    return [x.transpose(0, 1) if batch_first else x for x in inputs.values()]


def _zero_state(cell: Any, x: Tensor) -> Any:
    h = x.new_zeros(x.shape[1], cell.hidden_size)
    return (h, h) if isinstance(cell, torch.nn.LSTMCell) else h


def as_request(
    cell: Module,
    arguments: Sequence[Any],
    lengths: Any,
    reset: Any,
    batch_first: bool,
    reverse: bool,
) -> Request:
    """`arguments` are the inputs, the state and the context."""
    if isinstance(arguments[0], PackedSequence):
        raise TypeError("inputs cannot be a PackedSequence: pad it, and pass lengths")
    named: dict[str, Tensor] = {}
    states: dict[str, Tensor] = {}
    context: dict[str, Tensor] = {}
    forms, state = [flatten("inputs", arguments[0], named)], arguments[1]
    inputs = _time_first(named, batch_first)
    steps, batch = inputs[0].shape[:2]
    if state is None and gives_state_alone(cell):
        state = _zero_state(cell, inputs[0])
    forms.append(flatten("state", state, states))
    forms += [flatten(f"context[{i}]", own, context, True) for i, own in enumerate(arguments[2:])]
    for name, part in states.items():
        checks.check_tensor(name, part)
        checks.check_device(name, part, inputs[0], "inputs")
        if (lengths is not None or reset is not None) and part.shape[:1] != (batch,):
            raise ValueError(batch_fault(name, part, batch))
    if lengths is not None:
        lengths = checks.as_lengths("lengths", lengths, batch, steps, inputs[0].device)
    if reset is not None:
        leading = (batch, steps) if batch_first else (steps, batch)
        checks.check_exactly("reset", reset, leading, torch.bool, inputs[0])
        reset = cuts_of(reset.t() if batch_first else reset, lengths, reverse)
    form = tuple, tuple(forms)
    return Request(
        cell, form, inputs, states, list(context.values()), lengths, reset, reverse, arguments[2:]
    )


def batch_fault(name: str, state: Tensor, batch: int) -> str:
    return f"{name} must have the batch of {batch} on its first axis, got {list(state.shape)}"


def check_operands(program: Program, names: Sequence[str], tensors: Tensors) -> None:
    operands, like = Operands.split(program, tensors), tensors[0]
    if like.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(f"states[0] must have dtype float32 or float64, got {like.dtype}")
    if operands.streams[0].dim() != 3 or operands.streams[0].shape[0] == 0:
        raise RuntimeError("streams[0] must be (T, B, width), with at least one step")
    steps, batch = operands.streams[0].shape[:2]
    rows = (1 if t.dim() == 2 and t.shape[0] == 1 else batch for t in operands.fixed)
    shapes = Operands(
        [(batch, width) for width in program.states],
        [(steps, batch, width) for width in program.streams],
        list(zip(rows, program.fixed, strict=True)),
        program.weights,
    )
    narrow = [w.dtype for w in operands.weights[:1] if compute_dtype(w.dtype) == like.dtype]
    for name, tensor, shape in zip(names, tensors, shapes.flat(), strict=False):
        dtype = narrow[0] if narrow and name.startswith("weights") else like.dtype
        checks.check_exactly(name, tensor, shape, dtype, like)
    if tensors[-1] is not None:
        checks.check_exactly("lengths", tensors[-1], (batch,), torch.int64, like)
        checks.as_lengths("lengths", tensors[-1], batch, steps, like.device)

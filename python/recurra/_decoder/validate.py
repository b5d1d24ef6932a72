"""Checks of the tensors of a decoder's loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from recurra._core import checks
from recurra._core.dtypes import compute_dtype
from recurra._decoder.config import Decoding, Inputs
from recurra._recurrence.config import CellOptions
from recurra._recurrence.options import check_options


def check(
    kind: int, options: CellOptions, tensors: Sequence[Any], names: Callable[[], Sequence[str]]
) -> None:
    check_options(kind, 0, options)
    inputs, each = Inputs(*tensors[: len(Inputs._fields)]), 4 + 2 * options.norm
    count = len(tensors) - len(inputs)
    if count == 0 or count % each:
        raise RuntimeError(f"weights must hold {each} tensors for each layer, got {count}")
    for name, rank in (("gates", 3), ("keys", 4), ("values", 4), ("h0", 3)):
        checks.check_tensor(name, tensor := getattr(inputs, name))
        if tensor.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, got {list(tensor.shape)}")
    call, gates = Decoding(kind, options, tensors), inputs.gates
    if call.steps == 0 or call.hidden == 0 or call.heads == 0 or not gates.is_floating_point():
        raise RuntimeError("gates must hold floating-point numbers, for at least one step and head")
    steps, batch, hidden, heads = call.steps, call.batch, call.hidden, call.heads
    state = (call.layers, batch, hidden)
    # None for a tensor that must be absent.
    shapes: list[Any] = [
        (steps, batch, call.cell.gates * hidden),
        (batch, heads, call.keys, inputs.keys.shape[3]),
        (batch, heads, call.keys, inputs.values.shape[3]),
        None if inputs.score_weight is None else (heads, inputs.keys.shape[3]),
        None if inputs.query_weight is None else (call.query_size, hidden),
        (hidden, call.context_size + hidden) if call.feeds else None,
        state,
        state if call.cell.has_c else None,
        (batch, hidden) if call.feeds else None,
        None if inputs.lengths is None else (batch,),
        None if inputs.mask is None else (batch, call.keys),
        None if inputs.dropout_mask is None else (call.layers - 1, steps, batch, hidden),
    ]
    shapes += [shape for i in range(call.layers) for _, shape in call.config(i).weight_shapes()]
    own = {"lengths": torch.int64, "mask": torch.bool, "dropout_mask": compute_dtype(gates.dtype)}
    for name, tensor, shape in zip(names(), tensors, shapes, strict=True):
        if shape is not None:
            checks.check_exactly(name, tensor, shape, own.get(name, gates.dtype), gates)
        elif tensor is not None:
            raise ValueError(f"{name} must be None for this decoder")
    if inputs.query_weight is None and call.query_size != hidden:
        raise RuntimeError(f"keys must be {hidden} wide, as h is; got {list(inputs.keys.shape)}")
    if inputs.dropout_mask is not None and (inputs.dropout_mask.requires_grad or call.layers == 1):
        raise ValueError("dropout_mask needs several layers, and must not require a gradient")
    if inputs.lengths is not None:
        checks.as_lengths("lengths", inputs.lengths, batch, call.keys, gates.device)

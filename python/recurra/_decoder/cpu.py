"""Launchers of the C++ decoder loops, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra._core.dtypes import compute_dtype, dense, readable
from recurra._core.extension import DECLINED, cpu
from recurra._decoder.config import DecoderGradients, Decoding, Inputs, Tape

# Widening once costs little beside a loop that reads every weight at each step.
working_dtype = compute_dtype


def _dense(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(map(dense, tensors))


def prepared(inputs: Inputs) -> Inputs:
    """Laid out as the kernels read them."""
    gates, keys, values, *rest = inputs
    memory = (readable(t) if t.stride(-1) == 1 else dense(t) for t in (keys, values))
    return Inputs(dense(gates), *memory, *_dense(rest))


def _arguments(call: Decoding) -> tuple[Any, ...]:
    return call.kind, call.options, call.inputs, tuple(map(_dense, call.weights))


def forward(call: Decoding, tape: Tape, alignments: Tensor, c: Tensor | None) -> None:
    """Turns `c` from the first state into the last."""
    if not cpu.decoder_forward(*_arguments(call), tape, (alignments, c)):
        raise RuntimeError(DECLINED)


def backward(
    call: Decoding, tape: Tape, incoming: Sequence[Tensor | None], slopes: DecoderGradients
) -> None:
    """`incoming` has the gradients of the outputs and the alignments."""
    if not cpu.decoder_backward(*_arguments(call), tape, _dense(incoming), slopes):
        raise RuntimeError(DECLINED)

"""The launchers of the C++ time loop and the GEMMs around it, for validated arguments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from recurra._cell.bytecode import assemble
from recurra._cell.config import Operands, Program, Timeline
from recurra._core import memory
from recurra._core.dtypes import readable
from recurra._core.extension import DECLINED, cpu
from recurra._core.routing import Route

# A product may write its result over its addend.
IN_PLACE = True
# What passes between the GEMMs and the loop comes in chunks, which stay in the level-3 cache.
CHUNK_BYTES = 2 << 20


@lru_cache(maxsize=1024)
def _code(loop: Program) -> Any:
    return cpu.CellCode(assemble(loop))


def _rows(tensor: Tensor) -> Tensor:
    tensor = readable(tensor)
    if tensor.stride(-1) != 1:  # a gradient of a sum has no strides at all, and needs only one row
        rows = (slice(None if step else 1) for step in tensor.stride()[:-1])
        tensor = tensor[tuple(rows)].contiguous()
    return tensor if tensor.dim() == 3 else tensor[None]


def _weight(weight: Any, like: Tensor) -> Any:
    """A frozen one is the extension's own."""
    return readable(weight).to(like.dtype) if isinstance(weight, Tensor) else weight


def run_loop(
    route: Route, loop: Program, timeline: Timeline, operands: Operands, outputs: Sequence[Tensor]
) -> list[Tensor]:
    """Fills the outputs, and gives the last states."""
    states = [readable(s).clone(memory_format=torch.contiguous_format) for s in operands.states]
    buffers = (*map(_rows, (*operands.streams, *operands.fixed, *states)), *outputs)
    steps, batch, reverse, lengths = timeline
    weights = tuple(_weight(weight, states[0]) for weight in operands.weights)
    if not cpu.scan(_code(loop), steps, batch, reverse, buffers, weights, lengths):
        raise RuntimeError(DECLINED)
    return states


def _tokens(tensor: Tensor) -> Tensor:
    tensor = readable(tensor)
    if tensor.is_contiguous():
        return tensor
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def project(x: Tensor, weight: Tensor, addend: Tensor | None, out: Tensor) -> None:
    """out = x weight' + addend, group by group."""
    if addend is not None:
        addend = _tokens(addend if addend.numel() == out.shape[-1] else addend.expand_as(out))
    if not cpu.project(_tokens(x), _weight(weight, out), addend, out):
        raise RuntimeError(DECLINED)


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
    """grad' x + total, group by group, in the compute dtype."""
    found = memory.new_empty(grad, weight.shape) if total is None else total
    if not cpu.weight_gradient(_tokens(grad), _tokens(x), found, total is not None):
        raise RuntimeError(DECLINED)
    return found

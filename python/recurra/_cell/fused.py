"""A planned call: the work before the time loop, in plain torch, and then the op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from recurra._cell.analyse import WeightPart
from recurra._cell.frozen import FrozenProducts
from recurra._cell.loop import Request, real_tokens, without_padding
from recurra._cell.op import ScanOp
from recurra._cell.outer import replay
from recurra._cell.plans import Plan
from recurra._core import dispatch
from recurra._core.autocast import without_autocast
from recurra._core.dtypes import compute_dtype
from recurra._core.modes import is_plain_eager


def _rows(tensor: Tensor, leading: int, dtype: torch.dtype) -> Tensor:
    """With the other axes as one."""
    rows = tensor.flatten(leading) if tensor.dim() > leading else tensor[..., None]
    return rows.to(dtype)


def _detached_unless(differentiable: bool, tensor: Tensor) -> Tensor:
    return tensor if differentiable else tensor.detach()


def run(
    plan: Plan,
    own: Sequence[Tensor],
    request: Request,
    owner: Any,
    frozen: FrozenProducts | None = None,
) -> list[Tensor]:
    """`own` are the cell's tensors. Gives the outputs with time first, and the last states."""
    states, inputs = list(request.states.values()), request.inputs
    with without_autocast(inputs[0]):
        states = [_rows(state, 1, plan.trace.dtype) for state in states]
        operands = [*states, *_hoisted(plan, own, request, states[0])]
        takes, gives = list(plan.takes_gradient), list(plan.gives_gradient)
        if request.lengths is not None:  # an empty sequence hands its states on
            takes[: len(states)] = gives[-len(states) :] = [True] * len(states)
        tensors = (*map(_detached_unless, takes, operands), request.lengths)
        op = ScanOp(plan.source, request.reverse)
        if frozen and states[0].is_cpu and states[0].dtype == torch.float32 and is_plain_eager():
            count = len(plan.analysis.program.weights)
            op.packed = frozen.replace(plan, own, operands[len(operands) - count :], owner)
        found = dispatch.run(op, tensors, owner)
        kinds = zip(map(_detached_unless, gives, found), plan.trace.kinds, strict=True)
        return [
            (t if len(shape) == 1 else t.view(*t.shape[:-1], *shape)).to(dtype)
            for t, (shape, dtype) in kinds
        ]


def _hoisted(plan: Plan, own: Sequence[Tensor], request: Request, like: Tensor) -> list[Tensor]:
    """The program's streams, fixed inputs and weights."""
    steps, batch = request.inputs[0].shape[:2]
    slots = replay(plan.trace.outer, [*own, *request.context], like.device)
    real = None if request.lengths is None else real_tokens(request.lengths, steps)

    def given(op: str, key: tuple[str, int]) -> Tensor:
        kind, index = key
        if kind == "slot":
            return slots[index].reshape(1, -1).to(like)  # type: ignore[no-any-return]
        if kind == "context":
            return _rows(request.context[index], 1, like.dtype)
        if kind == "input":
            x = request.inputs[index]
            return _rows(x if real is None else without_padding(x, real), 2, like.dtype)
        if kind == "reset":
            return _rows(request.cuts, 2, like.dtype)  # type: ignore[arg-type]
        width = next(node.width for node in plan.analysis.hoisted if node.data == key)
        draw = torch.rand if kind == "uniform" else torch.randn
        return draw(steps, batch, width, dtype=like.dtype, device=like.device)

    # A GPU's tensor cores multiply in 16 bits. A CPU is faster in the compute dtype.
    dtypes = {slots[part.slot].dtype for part in plan.analysis.operands.weights}
    narrow = like.is_cuda and len(dtypes) == 1 and compute_dtype(*dtypes) == like.dtype

    @cache
    def pieces(slot: int, depths: tuple[int, ...]) -> Sequence[Tensor]:
        whole = (
            slots[slot] if narrow and slots[slot].dtype in dtypes else slots[slot].to(like.dtype)
        )
        return whole.split(depths, -1) if len(depths) > 1 else [whole]

    def weight(key: Any) -> Tensor:
        return pieces(*key[:2])[key.piece] if isinstance(key, WeightPart) else pieces(key, ())[0]

    values, count = plan.hoisted(given, weight, like), len(plan.analysis.program.streams)
    streams = [x if x.dim() == 3 else x.expand(steps, batch, -1) for x in values[:count]]
    return [*streams, *values[count:], *map(weight, plan.analysis.operands.weights)]

"""A cell's program on a GPU: the generated Triton loops, whose strategy the autotuner chooses."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from recurra._cell import lower, text
from recurra._cell.config import Operands, Program, Timeline
from recurra._cell.evaluate import grouped
from recurra._core.autotune import measuring, picking
from recurra._core.autotune.measuring import Numbers, Trial
from recurra._core.dtypes import Tensors, compute_dtype
from recurra._core.routing import Route
from recurra.kernels.cell import launchers as kernels
from recurra.kernels.common.cards import bucket
from recurra.kernels.common.launch import compile_side_by_side

# Several threads may read an addend where only one writes the result.
IN_PLACE = False
# A chunk would cost launches, and a persistent kernel its weights.
CHUNK_BYTES = sys.maxsize
# A kernel may be this many times as far from the truth as rounding its inputs moves that.
_SENSITIVITY = 8


def run_loop(
    route: Route, loop: Program, timeline: Timeline, operands: Operands, outputs: Sequence[Tensor]
) -> list[Tensor]:
    return kernels.run_loop(route.strategy, loop, timeline, operands, outputs)  # type: ignore[no-any-return]


def project(x: Tensor, weight: Tensor, addend: Tensor | None, out: Tensor) -> None:
    """out = x weight' + addend, for some steps. With `out`, autocast stays away."""
    groups, columns, depth = weight.shape
    if groups > 1 or weight.dtype != out.dtype:
        found = weight.new_empty(groups, out.numel() // groups // columns, columns)
        found = (
            torch.bmm(grouped(x.to(weight.dtype), groups), weight.mT, out=found)
            .transpose(0, 1)
            .reshape(out.shape)
        )
        out.copy_(found) if addend is None else torch.add(found, addend, out=out)
    elif addend is None:
        torch.mm(x.reshape(-1, depth), weight[0].t(), out=out.view(-1, columns))
    else:
        addend = addend if addend.numel() == columns else addend.expand_as(out)
        operands = addend.reshape(-1, columns), x.reshape(-1, depth), weight[0].t()
        torch.addmm(*operands, out=out.view(-1, columns))


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
    """grad' x + total, group by group."""
    left, right = (grouped(t.to(weight.dtype), weight.shape[0]) for t in (grad, x))
    found = torch.bmm(left.mT, right, out=weight.new_empty(weight.shape))
    return found if total is None else total.add_(found)


def legal_strategies(
    program: Program, batch: int, dtype: torch.dtype, device: torch.device
) -> list[str]:
    """The likelier to be fastest first. `dtype` is that of the weights."""
    loop = lower.forward(program, False).loop
    return [
        *kernels.persistent_plans(
            loop, batch, dtype if loop.weights else compute_dtype(dtype), device
        ),
        "stepwise",
    ]


def _conditions(program: Program) -> set[int]:
    """The places of the streams and fixed inputs that a `where` tests."""
    firsts = {"stream": len(program.states), "fixed": len(program.states) + len(program.streams)}
    tests = (program.nodes[node.args[0].node] for node in program.nodes if node.op == "where")
    return {firsts[node.op] + node.data for node in tests if node.op in firsts}


@dataclass(frozen=True)
class CellTrial(Trial):
    """Its dtype is that of the weights, which sets the check's tolerance."""

    has_strategies = True
    SHORT, LONG, dry_run = 3, (32, 256), compile_side_by_side  # steps

    source: str = field(repr=False)
    digest: str
    batch: int
    ragged: bool
    needs: tuple[bool, ...]

    def candidates(self, device: torch.device) -> list[str]:
        return legal_strategies(text.read(self.source), self.batch, self.dtype, device)

    def numbers_per_length(self) -> int:
        return self.batch * max(node.width for node in text.read(self.source).nodes)

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        """Positive numbers suit most functions. A checked batch ends inside a tile."""
        program, batch = text.read(self.source), self.batch - (checked and self.batch > 2)
        shapes: list[Any] = [(batch, width) for width in program.states]
        shapes += [(length, batch, width) for width in program.streams]
        shapes += [(batch, width) for width in program.fixed]
        tensors = [
            numbers.uniform(*shape, low=0.1).to(compute_dtype(self.dtype)) for shape in shapes
        ]
        for place in _conditions(program):  # such as resets, which would otherwise all be true
            tensors[place] = (tensors[place] < 0.3).to(tensors[place].dtype)
        tensors += [numbers.uniform(*shape) / shape[2] ** 0.5 for shape in program.weights]
        lengths = length - torch.arange(batch, device=numbers.device) % 2 if self.ragged else None
        return (*map(Tensor.requires_grad_, tensors, self.needs), lengths), length

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        return self.call(self.source, False).run(route, tensors)  # type: ignore[no-any-return]

    def fault(self, tensors: Tensors, found: Tensors, truth: Tensors) -> str:
        """A user's cell may magnify rounding, jump, or leave its domain on a sample. How far its
        truth moves when the inputs are disturbed shows how much of that to allow."""
        eps = torch.finfo(torch.float16 if self.tf32 else self.dtype).eps
        numbers = Numbers(tensors[0].device, torch.float64)
        disturbed = [
            (
                t.detach()
                * (1 + max(eps, 1e-5 * (self.dtype == torch.float32)) * numbers.uniform(*t.shape))
            ).requires_grad_(t.requires_grad)
            for t in tensors[:-1]
        ]
        moved = measuring.exact_results(self, [*disturbed, tensors[-1]])
        if any(
            (near.isfinite() != true.isfinite()).any()
            for near, true in zip(moved, truth, strict=True)
        ):
            return ""  # on the edge of its domain, the sample shows nothing
        sizes = [_size(true, true) for true in truth]
        for ours, true, near, size in zip(found, truth, moved, sizes, strict=True):
            size, error = max(size, max(sizes) / 100), _size(ours - true, true)
            if not error <= measuring.allowed_error(self) * size + _SENSITIVITY * _size(
                near - true, true
            ):
                return f"it differs from the reference by {error / (size + 1e-30):.1e}"
        return ""


def _size(tensor: Tensor, truth: Tensor) -> float:
    """Its root mean square, where the truth is finite."""
    return float(tensor.detach().where(truth.isfinite(), 0).square().mean().sqrt())


def autotune(route: Route, op: Any, tensors: Tensors, needs: Sequence[bool]) -> Route:
    (steps, batch, _, lengths), operands = op.parts(tensors)
    like, source = (operands.weights or operands.states)[0], op.source
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    described = (source, digest, bucket(batch), lengths is not None, tuple(needs[:-1]))
    trial = CellTrial(type(op), like.dtype, kernels.uses_tf32(like.dtype), any(needs), *described)
    return picking.pick(route, trial, trial.candidates(like.device), like.device, steps)

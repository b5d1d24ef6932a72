"""Launchers of the generated time loops, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from recurra._cell.config import Operands, Program, Timeline
from recurra._core.dtypes import dense
from recurra._core.precision import matmul_allows_tf32

from ..common import barrier, defaults, plans
from ..common.arguments import aligned, rows_of
from ..common.cards import bucket
from ..common.launch import assembly, bind, card_of, run, wrapped
from ..common.weight_tiles import Shape
from .persistent import Constants, Persistent, blocks_of
from .stepwise import Stepwise, Tile

# Without a product each thread has one unit of one sequence, so that the card has many programs.
_POINTWISE_UNITS = 128

_stepwise = lru_cache(maxsize=256)(Stepwise)
_persistent = lru_cache(maxsize=256)(Persistent)
_blocks = lru_cache(maxsize=256)(blocks_of)


def uses_tf32(dtype: torch.dtype) -> bool:
    """`dtype` is that of the weights, here and below."""
    return dtype == torch.float32 and matmul_allows_tf32()


def persistent_plans(
    loop: Program, batch: int, dtype: torch.dtype, device: torch.device
) -> dict[str, plans.Plan]:
    if (blocks := _blocks(loop)) is None:
        return {}
    if not blocks.gates:
        units = min(bucket(blocks.width), _POINTWISE_UNITS)
        rows, parts = _POINTWISE_UNITS // units, -(-blocks.width // units)
        return {
            "resident": plans.Plan(
                rows, units, parts, (), 0, False, (2**31 - 1) // parts, 0, _POINTWISE_UNITS // 32
            )
        }
    cores = dtype.itemsize == 2 or uses_tf32(dtype)
    return plans.plans(
        plans.Work(blocks.gates, blocks.width, bucket(batch), 1, dtype.itemsize, cores),
        card_of(device),
    )


def _pointer(tensor: Tensor) -> Any:
    """Aligned or not by its width alone, so that no other size changes the binary."""
    whole = tensor.shape[-1] * tensor.element_size() % 16 == 0
    return rows_of(aligned(tensor) if whole else dense(tensor))


def _arguments(
    operands: Operands,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    outputs: Sequence[Tensor],
    lengths: Any,
    *pointers: Any,
) -> tuple[Any, ...]:
    """Up to the strategy's own numbers."""
    given = map(_pointer, (*operands.streams, *operands.fixed))
    spacings = (int(fixed.shape[0] > 1) for fixed in operands.fixed)
    return (
        *given,
        *states,
        *map(aligned, weights),
        *map(rows_of, outputs),
        aligned(lengths),
        *pointers,
        *spacings,
    )


def _wide(like: Tensor) -> Any:
    return tl.float64 if like.dtype == torch.float64 else tl.float32


def _assembly(warps: int) -> dict[str, Any]:
    """Each operation rounds, as torch's does. Otherwise `a - a.floor()` could be negative."""
    return assembly(warps) | {"enable_fp_fusion": False}


@cache
def _table(columns: tuple[int, ...], device: torch.device) -> Tensor | None:
    """It is kept for good, because a CUDA graph may read it."""
    return torch.tensor(columns, dtype=torch.int32, device=device) if columns else None


def _run_stepwise(
    loop: Program,
    timeline: Timeline,
    operands: Operands,
    outputs: Sequence[Tensor],
    dtype: torch.dtype,
) -> list[Tensor]:
    (steps, batch, reverse, lengths), like, tf32 = timeline, operands.states[0], uses_tf32(dtype)
    traits = "large" if batch > 64 else "small", *defaults.precision(dtype.itemsize, tf32)
    own = defaults.of(card_of(like.device).architecture, "stepwise", *traits)
    tile = Tile(own["rows"], own["units"], own["depth_bytes"] // dtype.itemsize)
    stepwise, states = (
        _stepwise(loop, tile),
        [like.new_empty(2, batch, width) for width in loop.states],
    )
    for halves, state in zip(states, operands.states, strict=True):
        halves[0].copy_(state)
    workspace = like.new_empty(batch, stepwise.workspace) if stepwise.workspace else None
    times = list(range(steps))[:: -1 if reverse else 1], [step % 2 for step in range(steps)]
    arguments = _arguments(
        operands,
        states,
        operands.weights,
        outputs,
        lengths,
        workspace,
        _table(stepwise.table, like.device),
    )
    arguments += batch, *times
    launches = []
    for function, tiles, warps in stepwise.stages:
        settings = _assembly(warps or own["warps"]) | {"num_stages": own["stages"] if tiles else 1}
        settings |= {"PRECISION": "tf32" if tf32 else "ieee"} if tiles else {}
        grid = (-(-batch // tile.rows) * tiles or batch,)
        launches.append(
            (bind(function, like.device, WIDE=_wide(like), **settings), grid, arguments)
        )
    run(launches, range(steps))
    return [halves[steps % 2].clone() for halves in states]


def _run_persistent(
    plan: plans.Plan,
    loop: Program,
    timeline: Timeline,
    operands: Operands,
    outputs: Sequence[Tensor],
    dtype: torch.dtype,
) -> list[Tensor]:
    (steps, batch, reverse, lengths), like = timeline, operands.states[0]
    blocks: Any = _blocks(loop)
    cooperative = blocks.gates > 0 and plan.parts > 1
    # The sums of two gates cannot be joined.
    shape = Shape(
        *plan[:5],
        plan.joined and blocks.gates > 2,
        len(plan.chunks),
        cooperative and plan.rows * plan.units > 256,
    )
    kernel = bind(
        _persistent(loop, blocks, cooperative, plan.gathered).function,
        like.device,
        WIDE=_wide(like),
        C=wrapped(
            Constants(
                blocks.gates, blocks.width, _wide(like), "tf32" if uses_tf32(dtype) else "ieee"
            )
        ),
        S=wrapped(shape),
        num_stages=1,
        launch_cooperative_grid=cooperative,
        **_assembly(plan.warps),
    )
    groups, counters, exchange = min(-(-batch // plan.rows), plan.groups), None, None
    if cooperative:
        counters = like.new_zeros(groups * barrier.SPACING.value, dtype=torch.int64)
        exchange = like.new_empty(2, batch, loop.weights[0][2], dtype=dtype)
    states = [like.new_empty(state.shape).copy_(state) for state in operands.states]
    weights = [weight.mT if blocks.gathers else weight for weight in operands.weights]
    times = (steps - 1, -1) if reverse else (0, 1)
    arguments = _arguments(operands, states, weights, outputs, lengths, counters, exchange)
    kernel((groups * plan.parts, 1), *arguments, batch, steps, *times)
    return states


def run_loop(
    strategy: str, loop: Program, timeline: Timeline, operands: Operands, outputs: Sequence[Tensor]
) -> list[Tensor]:
    """Fills the outputs, and gives the last states. A strategy may cover only a program's forward
    loop, and then stepwise stands in."""
    like = (operands.weights or operands.states)[0]
    if plan := persistent_plans(loop, timeline.batch, like.dtype, like.device).get(strategy):
        return _run_persistent(plan, loop, timeline, operands, outputs, like.dtype)
    return _run_stepwise(loop, timeline, operands, outputs, like.dtype)

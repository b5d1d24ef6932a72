"""The plan of each cell and signature: traced once, and found again by its guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from torch.nn import Module

from recurra._cell import lower, text
from recurra._cell.analyse import Analysis, analyse
from recurra._cell.config import NeverFusable, Unfusable
from recurra._cell.evaluate import Evaluator
from recurra._cell.guards import ATOMS, Reach, Snapshot
from recurra._cell.structure import constants_of
from recurra._cell.trace import Signature, Trace, Tracer
from recurra._core import caches
from recurra._core.clean_thread import run_in_clean_thread

# A Python number that changes on every call makes a plan each time.
_MOST_PLANS = 256
_plans: dict[Any, Plan | Unfusable] = caches.new_table()
_reaches: WeakKeyDictionary[type, Reach] = WeakKeyDictionary()
# A trace may change its cell for a moment.
_tracing = Lock()


@dataclass(frozen=True, eq=False)
class Plan:
    trace: Trace
    analysis: Analysis
    source: str  # the program, as the op takes it
    hoisted: Evaluator  # gives its streams and fixed inputs
    names: frozenset[str]  # in the user's code that ran
    takes_gradient: Sequence[bool]  # for each of its inputs
    gives_gradient: Sequence[bool]  # for each of its results


def _reach_of(cell: Module) -> Reach:
    if type(cell) not in _reaches:
        reach = _reaches[type(cell)] = Reach()
        for module in cell.modules():
            if code := getattr(type(module).forward, "__code__", None):
                reach.add(code)
    return _reaches[type(cell)]


def _check_surroundings(names: frozenset[str], on_gpu: bool, with_grad: bool) -> None:
    """A trace is made on the CPU, with gradients."""
    if on_gpu and names & {"is_cuda", "cuda", "is_cpu"}:
        raise Unfusable("its code asks which device it is on")
    if not with_grad and names & {"is_grad_enabled", "is_inference_mode_enabled"}:
        raise Unfusable("its code asks whether gradients are on")


def _new_plan(tracer: Tracer, reset: bool) -> tuple[Plan | Unfusable, bool]:
    """And whether it is for this batch size alone."""
    try:
        trace, alone = tracer.trace()
        analysis = analyse(trace.nodes, trace.outputs, trace.updates, reset)
        source = text.write(analysis.program)
        program = text.read(source)
    except Unfusable as fault:
        return type(fault)(*fault.args), not isinstance(fault, NeverFusable)
    except ValueError:  # what `read` refuses in a saved program
        return Unfusable("its program is too large"), False
    hoisted = Evaluator(analysis.hoisted, (*analysis.operands.streams, *analysis.operands.fixed))
    return Plan(
        trace,
        analysis._replace(program=program),
        source,
        hoisted,
        tracer.ran.names,
        *lower.differentiable(program),
    ), alone


def find(
    cell: Module,
    signature: Signature,
    batch: int | None,
    reset: bool,
    on_gpu: bool,
    with_grad: bool,
) -> tuple[Plan, list[Tensor]]:
    """Gives the cell's own tensors too. Raises Unfusable."""
    for constant in constants_of(signature.forms):
        if not (type(constant) in ATOMS or isinstance(constant, Number | Enum)):
            raise Unfusable(f"its context has a {type(constant).__name__}")
    reach = _reach_of(cell)
    snapshot = Snapshot(cell, reach)
    call = signature, reset, torch.get_default_dtype()
    key = tuple(snapshot.key), call
    if (plan := _plans.get((key, None)) or _plans.get((key, batch))) is None:
        tracer = Tracer(cell, reach, signature, batch)
        with _tracing:
            plan, alone = run_in_clean_thread(lambda: _new_plan(tracer, reset), torch.device("cpu"))
            snapshot = Snapshot(cell, reach)  # the trace has shown more of the cell's code
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        if batch is not None or not alone:
            _plans[(tuple(snapshot.key), call), batch if alone else None] = plan
    if isinstance(plan, Unfusable):
        raise type(plan)(*plan.args)
    _check_surroundings(plan.names, on_gpu, with_grad)
    return plan, snapshot.tensors


def guard(owner: Any) -> Callable[[], bool]:
    """Says whether its cell is still as it is now."""
    alive, reach = ref(owner), copy(_reach_of(owner.cell))
    key = Snapshot(owner.cell, reach).key

    def holds() -> bool:
        try:
            return (own := alive()) is not None and Snapshot(own.cell, reach).key == key
        except Unfusable:
            return False

    return holds

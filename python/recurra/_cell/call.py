"""One call of `Recurrent`: fused if its cell can be, and otherwise the Python loop."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import Module

from recurra._cell import fused, loop, lower, plans, stages
from recurra._cell.config import Unfusable
from recurra._cell.frozen import FrozenProducts
from recurra._cell.loop import Request
from recurra._cell.structure import unflatten
from recurra._cell.trace import Invalid, Signature
from recurra._cell.validate import batch_fault
from recurra._core import modes, routing
from recurra._core.autocast import autocast_dtype
from recurra._core.clean_thread import run_in_clean_thread
from recurra._core.routing import Route

_warned: WeakSet[Module] = WeakSet()


def signature_of(request: Request, fixed: Callable[[Any], Any], same: Callable[..., Any]) -> Any:
    """The fields of a `Signature`. `fixed` makes a plain number of a size, and `same` compares
    two."""

    def kind(tensor: Tensor, leading: int) -> Any:
        return tuple([fixed(size) for size in tensor.shape[leading:]]), tensor.dtype

    first, context = request.inputs[0], []
    for tensor in request.context:
        if tensor.dim() > 0 and same(tensor.shape[0], first.shape[1]):
            context.append((kind(tensor, 1), True))
        else:
            context.append((kind(tensor, 0), False))
    inputs = tuple([kind(x, 2) for x in request.inputs])
    states = tuple([kind(state, 1) for state in request.states.values()])
    return request.forms, inputs, states, tuple(context), autocast_dtype(first)


def _same_size(size: Any, batch: Any) -> Any:
    """An exporter must not be asked to tell a dynamic batch from a fixed width."""
    return isinstance(size, torch.SymInt) == isinstance(batch, torch.SymInt) and size == batch


def odd_state(request: Request) -> str:
    batch = request.inputs[0].shape[1]
    for name, state in request.states.items():
        if state.dim() == 0 or state.shape[0] != batch:
            return batch_fault(name, state, batch)
    return ""


def warn_once(owner: Module, cell: Module, reason: str) -> None:
    if owner not in _warned:
        _warned.add(owner)
        message = f"recurra cannot fuse {type(cell).__name__}, and runs its Python loop: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _why_no_kernel(request: Request, frozen: FrozenProducts | None) -> str:
    """Raises if a backend that was forced cannot run it."""
    like = next((s for s in request.states.values() if s.is_floating_point()), None)
    if like is None or (modes.is_tracing() and not modes.is_onnx_export()):
        return ""
    route = routing.choose([like, *request.inputs, *request.states.values(), *request.context])
    if route.backend != "reference" and modes.is_known(request.inputs[0].shape[1] == 0):
        return "the batch is empty"
    one_step = modes.is_known(request.inputs[0].shape[0] == 1) and not modes.is_captured()
    # With integer weights, a stream of steps should give what the whole sequence does.
    if one_step and not (route.forced or route.reason or (frozen and frozen.is_narrow())):
        return "a time loop gains nothing on one step"
    return route.reason


def find_plan(request: Request) -> tuple[plans.Plan, list[Tensor]]:
    if fault := odd_state(request):
        raise Unfusable(fault)
    first = request.inputs[0]
    batch = None if isinstance(first.shape[1], torch.SymInt) else int(first.shape[1])
    signature = Signature(*signature_of(request, int, _same_size))
    described = (request.cell, signature, batch, request.cuts is not None, first.is_cuda)
    find = partial(plans.find, *described, torch.is_grad_enabled())
    # To torch.jit.trace, a parameter's sizes are tensors.
    return run_in_clean_thread(find, torch.device("cpu")) if modes.is_tracing() else find()


def _unfused(owner: Module, request: Request, fault: Unfusable) -> tuple[Any, Any]:
    """A call that is simply wrong gets the loop's error, and no warning."""
    forced = routing.settings().forced
    if forced and not isinstance(fault, Invalid) and not odd_state(request):
        raise routing.refusal(forced, str(fault)) from None
    routing.announce(owner, Route("loop", str(fault)))
    try:
        found = loop.run(request)
    except (RuntimeError, ValueError) as error:
        if odd := odd_state(request):
            raise ValueError(odd) from error
        raise
    if forced:
        raise routing.refusal(forced, str(fault)) from None
    warn_once(owner, request.cell, str(fault))
    return found


def run(owner: Module, request: Request, frozen: FrozenProducts | None = None) -> tuple[Any, Any]:
    """Gives the outputs with time first, and the last state."""
    if reason := _why_no_kernel(request, frozen):
        routing.announce(owner, Route("loop", reason))
        return loop.run(request)
    try:
        plan, own = find_plan(request)
    except Unfusable as error:
        fault = error
    else:
        if routing.settings().observer:
            described = stages.describe(lower.forward(plan.analysis.program, False).loop)
            routing.announce(owner, Route("stages", ", ".join(described)))
        return unflatten(plan.trace.forms, fused.run(plan, own, request, owner, frozen))  # type: ignore[no-any-return]
    return _unfused(owner, request, fault)

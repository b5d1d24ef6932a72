"""A call of `Recurrent` while Dynamo traces it.

Dynamo sees neither the cell, nor the planning, nor the planned call. The graph gets the guard of
an eager call. Dynamo's own would not do: it lets a Python float vary without compiling again.
"""

from __future__ import annotations

from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module

from recurra._cell import call, fused, loop, plans
from recurra._cell.config import NeverFusable, Unfusable
from recurra._cell.loop import Request
from recurra._cell.structure import unflatten, with_constants
from recurra._cell.trace import Signature
from recurra._compat import add_dynamo_guard, constant_to_dynamo
from recurra._core import modes

# A compiled graph names its plan by its place here.
_plans: list[plans.Plan] = []
_RETRY = "retry"
# Every `Recurrent`, by its id: torch 2.11 cannot pass a module to a constant function.
layers: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _paths(cell: Module, tensors: list[Tensor]) -> tuple[tuple[str, ...], ...]:
    """Dynamo must itself find each tensor, by its attributes' names."""
    found = {}
    for prefix, module in cell.named_modules():
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        for name, value in (*own, *vars(module).items()):
            found[id(value)] = (*filter(None, prefix.split(".")), name)
    if not found.keys() >= set(map(id, tensors)):
        raise NeverFusable("under torch.compile, each of its tensors must be a module's attribute")
    return tuple(found[id(tensor)] for tensor in tensors)


@constant_to_dynamo
def _find(identity: int, signature: Any, batch: int | None, *flags: bool) -> Any:
    """The plan's number and the paths of its tensors, or None. Asking for the owner's identity ties
    the graph to it."""
    owner = layers[identity]
    try:
        plan, tensors = plans.find(owner.cell, Signature(*signature), batch, *flags)
        paths = _paths(owner.cell, tensors)
    except Unfusable as fault:
        if batch is None and not isinstance(fault, NeverFusable):
            return _RETRY
        return call.warn_once(owner, owner.cell, str(fault))
    _allow_in_graph()
    add_dynamo_guard(
        plans.guard(owner), f"recurra: {type(owner.cell).__name__} is as it was traced"
    )
    if plan not in _plans:
        _plans.append(plan)
    return _plans.index(plan), paths


@cache
def _allow_in_graph() -> None:
    torch.compiler.allow_in_graph(_run)


def _run(number: int, own: Any, inputs: Any, states: Any, *rest: Any) -> Any:
    request = Request(None, None, inputs, dict(enumerate(states)), *rest)  # type: ignore[arg-type]
    return unflatten(_plans[number].trace.forms, fused.run(_plans[number], own, request, None))


def _attribute(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = getattr(value, name)
    return value


def run(owner: Module, request: Request) -> tuple[Any, Any]:
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    cell, forms, inputs, named, context, lengths, cuts, reverse, _ = request
    states, found = list(named.values()), None
    if not (call.odd_state(request) or modes.why_unreadable(())):
        forms = with_constants(
            forms, lambda c: guard_scalar(c) if isinstance(c, (int, float)) else c
        )
        signature = call.signature_of(
            request._replace(forms=forms), guard_scalar, lambda a, b: a == b
        )
        flags = cuts is not None, inputs[0].is_cuda, torch.is_grad_enabled()
        found = _find(id(owner), signature, None, *flags)
        if found == _RETRY:
            found = _find(id(owner), signature, guard_scalar(inputs[0].shape[1]), *flags)
    if found is None:
        return loop.run(request)
    number, paths = found
    own = [_attribute(cell, path) for path in paths]
    return _run(number, own, inputs, states, context, lengths, cuts, reverse)  # type: ignore[no-any-return]

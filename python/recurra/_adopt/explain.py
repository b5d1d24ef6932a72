"""Reporting what ran for each module of a model that recurra has, or could take over."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from recurra import nn
from recurra._adopt import switch
from recurra._adopt.convert import (
    HIDDEN_FORWARD,
    TO_RECURRA,
    declared_type,
    hides_forward,
    why_skipped,
)
from recurra._adopt.reports import Report, describe
from recurra._adopt.untouched import untouched
from recurra._core.routing import IN_GRAPH, Route, observe
from recurra._core.table import format_table
from recurra.nn._frozen.base import Frozen
from recurra.nn._tracing import FusedModule

# By the id of the calling module, of None, or of IN_GRAPH.
Routes = dict[int, list[Route]]


def explain(model: Module | Callable[..., Any], /, *inputs: Any, **keyword_inputs: Any) -> str:
    """Calls `model` on the inputs, and says what each of recurra's modules ran on.

    `model` is a module, or one of its methods. Returns a table to print: for each module the kernel
    that ran, or why it was skipped or fell back to the reference; and a frozen
    module's matrices, with their types. The call is a real one, in the
    model's present mode. Buffers, attributes and torch's random state are put back afterwards.
    """
    root = model if isinstance(model, Module) else getattr(model, "__self__", None)
    if not isinstance(root, Module):
        given = type(model).__name__
        raise TypeError(f"model must be a torch.nn.Module or a method of one, got {given}")
    routes = _uncompiled(partial(_routes, root, partial(model, *inputs, **keyword_inputs)))

    rows, fused = [], set()
    for name, module in root.named_modules():
        outcome = _summarise(routes[id(module)])
        if isinstance(module, nn.AttentionDecoder):
            fused |= set(module.modules()) if outcome else set()
            if not outcome and routes[id(module.attention)]:
                outcome = "its modules, a step at a time"
        if isinstance(module, nn.Recurrent) and "stages" in outcome:
            fused |= set(module.modules())
        if not outcome and module not in fused:
            outcome = _why_not_run(module, bool(routes[id(IN_GRAPH)]))
        if outcome:
            kind = getattr(module, "original_name", declared_type(module).__name__)
            rows.append([name or "(model)", kind, outcome])
        for own, matrix in module._frozen_contents().items() if isinstance(module, Frozen) else ():
            shape = " x ".join(map(str, matrix.shape[matrix.shape[:-2] == (1,) :]))
            rows.append([f"  {own}", shape, matrix.precision])
    for name, owner in (("(functional)", None), ("(graph)", IN_GRAPH)):
        if outcome := _summarise(routes[id(owner)]):
            rows.append([name, "", outcome])
    if not rows:
        return Report("The model has no module that recurra covers.")
    return Report(format_table(["module", "type", "ran on"], rows))


def _uncompiled(run: Callable[[], Routes]) -> Routes:
    """A compiled graph no longer knows its modules. Without Dynamo there can be none.

    torch's `scan` and its kin need the compiler. If the fault is the model's own, it is met again.
    """
    if "torch._dynamo" in sys.modules:
        with suppress(Exception), torch.compiler.set_stance("force_eager"):
            return run()
    return run()


def _routes(root: Module, call: Callable[[], Any]) -> Routes:
    routes: Routes = defaultdict(list)
    with untouched(root), _calling_stock_modules(root) as calling:

        def note(owner: object, route: Route) -> None:
            routes[id(calling[-1] if owner is None and calling else owner)].append(route)

        with observe(note):
            call()
    return routes


@contextmanager
def _calling_stock_modules(root: Module) -> Iterator[list[Module]]:
    """Those that are running, while the switch is on: it sees their ops, but not the modules."""
    calling: list[Module] = []

    def leave(*_: object) -> None:
        calling.pop()

    with ExitStack() as hooks:
        for module in root.modules() if switch.is_on() else ():
            recurrent = isinstance(module, torch.nn.RNNBase | torch.nn.RNNCellBase)
            if recurrent and not isinstance(module, FusedModule):
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda m, _: calling.append(m))
                )
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield calling


def _summarise(routes: list[Route]) -> str:
    return "; ".join(
        describe(route) + (f", {count} calls" if (count := routes.count(route)) > 1 else "")
        for route in dict.fromkeys(routes)
    )


def _why_not_run(module: Module, has_graph: bool) -> str:
    """Empty for a module that recurra has nothing to do with."""
    if isinstance(module, FusedModule):
        if hides_forward(module):
            return f"not called, or {HIDDEN_FORWARD}"
        if isinstance(module, Frozen):
            return "not called, or its own forward reads its matrices, unpacked to float32"
        if isinstance(module, nn.MultiheadAttention):
            return "not called; in evaluation, torch's encoder layer may run a fused op of its own"
        return "not called, or part of the graph below" if has_graph else "not called"
    reached = switch.is_on() and isinstance(module, torch.nn.RNNBase | torch.nn.RNNCellBase)
    if reason := why_skipped(module):
        if switch.is_on() and isinstance(module, torch.jit.ScriptModule):
            return "TorchScript; its recurrent calls are under (functional)"
        return "not called" if reached else f"skipped: {reason}"
    if declared_type(module) in TO_RECURRA:
        return (
            "not called" if reached else "stock torch: not converted; call recurra.convert(model)"
        )
    return ""

"""Reporting what ran for each module of a model that recurra has, or could take over."""

from __future__ import annotations

import sys
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import Module

from recurra import nn
from recurra._adopt.convert import TO_RECURRA, check_model, clashing_name, declared_type
from recurra._core import extension
from recurra._core.routing import Route, observe
from recurra._core.table import format_table

_STOCK_NAMES = {stock.__name__ for stock in TO_RECURRA}
_OURS = tuple(getattr(nn, name) for name in nn.__all__)


class _Report(str):
    """Text that shows as it prints, also at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def explain(model: Module, /, *inputs: Any, **keyword_inputs: Any) -> str:
    """Calls `model` once on the inputs, and says what each of recurra's modules ran on.

    Returns a table to print: for each module the kernel that ran, or why it was skipped or fell
    back to the reference. The call is a real one, in the model's present mode.
    """
    check_model(model)
    routes: dict[int, list[Route]] = defaultdict(list)
    with observe(lambda owner, route: routes[id(owner)].append(route)), _uncompiled():
        model(*inputs, **keyword_inputs)

    rows, fused = [], set()
    for name, module in model.named_modules():
        outcome = _summarise(routes[id(module)])
        if isinstance(module, nn.AttentionDecoder):
            fused |= set(module.modules()) if outcome else set()
            if not outcome and routes[id(module.attention)]:
                outcome = "its modules, a step at a time"
        outcome = outcome or ("" if module in fused else _why_not_run(module))
        if outcome:
            kind = getattr(module, "original_name", declared_type(module).__name__)
            rows.append([name or "(model)", kind, outcome])
    if outcome := _summarise(routes[id(None)]):
        rows.append(["(functional)", "", outcome])
    if not rows:
        return _Report("The model has no module that recurra covers.")
    return _Report(format_table(["module", "type", "ran on"], rows))


def _uncompiled() -> AbstractContextManager[Any]:
    """A compiled graph no longer knows its modules. Without Dynamo there can be none."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


def _describe(route: Route) -> str:
    if route.backend == "cpu":
        return f"cpu kernel ({extension.selected_instruction_set()})"
    if route.backend in ("triton", "cuda"):
        return f"{route.backend} kernel" + (f" ({route.strategy})" if route.strategy else "")
    if route.backend == "sdpa":
        return "torch's scaled_dot_product_attention, which is faster here"
    if route.backend == "stock":
        return f"stock torch: {route.reason}"
    return f"reference: {route.reason}"


def _summarise(routes: list[Route]) -> str:
    return "; ".join(
        _describe(route) + (f", {count} calls" if (count := routes.count(route)) > 1 else "")
        for route in dict.fromkeys(routes)
    )


def _why_not_run(module: Module) -> str:
    """Empty for a module that recurra has nothing to do with."""
    if isinstance(module, torch.jit.ScriptModule):
        covered = getattr(module, "original_name", None) in _STOCK_NAMES
        return "skipped: TorchScript modules cannot be converted" if covered else ""
    if isinstance(module, _OURS):
        if "forward" in vars(module):
            return "not called, or its forward was replaced before it was converted"
        if isinstance(module, nn.MultiheadAttention):
            return "not called; in evaluation, torch's encoder layer may run a fused op of its own"
        return "not called"
    if declared_type(module) in TO_RECURRA:
        if own := clashing_name(module):
            return f"skipped: its attribute {own} has the name of one of recurra's options"
        return "stock torch: not converted; call recurra.convert(model)"
    for stock in TO_RECURRA:
        if isinstance(module, stock):
            name = stock.__name__
            return f"skipped: a subclass of torch.nn.{name}; derive it from recurra.nn.{name}"
    if type(module).__module__.startswith("torch.ao.") and type(module).__name__ in _STOCK_NAMES:
        return "skipped: quantized modules cannot be converted"
    return ""

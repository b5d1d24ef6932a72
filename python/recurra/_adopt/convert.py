"""Swapping a model's modules between torch's classes and recurra's."""

from __future__ import annotations

import warnings
from collections import defaultdict
from types import MethodType
from typing import TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from recurra import nn
from recurra.nn._frozen.base import Frozen
from recurra.nn._options import DEFAULTS, WithOptions
from recurra.nn._tracing import FusedModule

M = TypeVar("M", bound=Module)

_DROP_INS = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell", "MultiheadAttention")
TO_RECURRA: dict[type, type] = {
    getattr(torch.nn.modules, name): getattr(nn, name) for name in _DROP_INS
}
TO_TORCH = {ours: stock for stock, ours in TO_RECURRA.items()}

HIDDEN_FORWARD = "its forward has been replaced, and may still call torch's"
_ADVICE = (
    "recurra.enable() reaches torch's recurrent layers and cells in subclasses, TorchScript and "
    "exported programs too."
)
_MOST_NAMES = 8  # for each reason; `explain` lists them all


def convert(model: M) -> M:
    """Puts every LSTM, GRU, RNN, cell and MultiheadAttention on recurra's kernels; returns `model`.

    Only the class of each module changes. It stays the same object with the same parameters and
    hooks, so optimisers, shared modules and state dicts are unaffected. One warning names what it
    had to skip, such as subclasses and TorchScript modules, or says that it found nothing.
    """
    check_model(model)
    skipped: dict[str, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        if reason := why_skipped(module):
            skipped[reason].append(name or "the model")
        elif target := TO_RECURRA.get(declared_type(module)):
            change_class(module, target)
            if hides_forward(module):
                skipped[HIDDEN_FORWARD].append(name or "the model")
    if skipped:
        found = "; ".join(f"{listed(names)} ({reason})" for reason, names in skipped.items())
        warnings.warn(f"recurra.convert skipped {found}. {_ADVICE}", UserWarning, stacklevel=2)
    elif not any(isinstance(module, FusedModule) for module in model.modules()):
        found = f"found nothing to convert in {type(model).__name__}"
        warnings.warn(f"recurra.convert {found}. {_ADVICE}", UserWarning, stacklevel=2)
    return model


def listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {rest} more" * (rest > 0)


def revert(model: M) -> M:
    """Turns recurra's drop-in modules in `model` back into torch's; returns `model`.

    If a module has an option that torch's lacks, it raises ValueError and changes nothing.
    """
    check_model(model)
    for name, module in model.named_modules():
        if isinstance(module, Frozen):
            raise ValueError(f"cannot revert {name or 'the model'}: it is frozen; use the original")
    ours = {name: m for name, m in model.named_modules() if declared_type(m) in TO_TORCH}
    for name, module in ours.items():
        if isinstance(module, WithOptions) and (changed := module._changed()):
            options = ", ".join(f"{option}={value!r}" for option, value in changed.items())
            stock = f"torch.nn.{declared_type(module).__name__}"
            raise ValueError(f"cannot revert {name or 'the model'}: {stock} has no {options}")
    for module in ours.values():
        if isinstance(module, WithOptions):
            for name in (*DEFAULTS._fields, "_has_options"):
                vars(module).pop(name, None)
        change_class(module, TO_TORCH[declared_type(module)])
    return model


def why_skipped(module: Module) -> str:
    """Empty for a module that can be converted, has been, or has nothing to do with recurra."""
    kind = declared_type(module)
    if isinstance(module, torch.jit.ScriptModule):
        covered = getattr(module, "original_name", None) in _DROP_INS
        return "TorchScript modules cannot be converted" if covered else ""
    if isinstance(module, FusedModule):
        return ""
    if kind in TO_RECURRA:
        taken = DEFAULTS._fields if issubclass(TO_RECURRA[kind], WithOptions) else ()
        own = next((name for name in taken if hasattr(module, name)), None)
        return f"its attribute {own} has the name of one of recurra's options" if own else ""
    if kind.__module__.startswith("torch.ao.") and kind.__name__ in _DROP_INS:
        return "quantized modules cannot be converted"
    for stock in TO_RECURRA:
        if isinstance(module, stock):
            name = stock.__name__
            return f"a subclass of torch.nn.{name}; derive it from recurra.nn.{name}"
    return ""


def hides_forward(module: Module) -> bool:
    """Whether the instance has a `forward` of its own, and holds no method that that could call."""
    held = (getattr(value, "__func__", None) for value in vars(module).values())
    return "forward" in vars(module) and type(module).forward not in held


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def declared_type(module: Module) -> type:
    """A module's class, seen through the subclass that `parametrize` makes."""
    return parametrize.type_before_parametrizations(module)


def change_class(module: Module, target: type) -> None:
    actual = type(module)
    if actual is not declared_type(module):  # a new class, because copies share the old one
        target = type(actual.__name__, (target,), dict(vars(actual)))
    module.__class__ = target
    # A wrapper, such as an offloading hook, keeps the method that it replaced in an attribute.
    for name, value in list(vars(module).items()):
        if isinstance(value, MethodType) and value.__func__ is actual.forward:
            own = value.__self__ is module
            vars(module)[name] = MethodType(type(module).forward, module) if own else value

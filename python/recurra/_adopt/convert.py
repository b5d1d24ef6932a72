"""Swapping a model's modules between torch's classes and recurra's."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from recurra import nn
from recurra.nn._options import DEFAULTS, WithOptions

M = TypeVar("M", bound=Module)

_DROP_INS = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell", "MultiheadAttention")
TO_RECURRA: dict[type, type] = {getattr(torch.nn, name): getattr(nn, name) for name in _DROP_INS}
TO_TORCH = {ours: stock for stock, ours in TO_RECURRA.items()}


def convert(model: M) -> M:
    """Puts every LSTM, GRU, RNN, cell and MultiheadAttention on recurra's kernels; returns `model`.

    Only the class of each module changes. It stays the same object with the same parameters and
    hooks, so optimisers, shared modules and state dicts are unaffected. Subclasses of torch's
    modules and TorchScript modules are left alone; `explain` lists them.
    """
    check_model(model)
    for module in model.modules():
        if (target := TO_RECURRA.get(declared_type(module))) and not clashing_name(module):
            _change_class(module, target)
    return model


def revert(model: M) -> M:
    """Turns recurra's drop-in modules in `model` back into torch's; returns `model`.

    If a module has an option that torch's lacks, it raises ValueError and changes nothing.
    """
    check_model(model)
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
        _change_class(module, TO_TORCH[declared_type(module)])
    return model


def clashing_name(module: Module) -> str | None:
    """Of an attribute that the user gave a stock module, and that would pass for an option."""
    if not issubclass(TO_RECURRA[declared_type(module)], WithOptions):
        return None
    return next((name for name in DEFAULTS._fields if hasattr(module, name)), None)


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def declared_type(module: Module) -> type:
    """A module's class, seen through the subclass that `parametrize` makes."""
    return parametrize.type_before_parametrizations(module)


def _change_class(module: Module, target: type) -> None:
    actual = type(module)
    if actual is not declared_type(module):  # a new class, because copies share the old one
        target = type(actual.__name__, (target,), dict(vars(actual)))
    module.__class__ = target

"""Swapping a model's modules between torch's classes and recurra's."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from recurra import nn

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
    return _swap(model, TO_RECURRA)


def revert(model: M) -> M:
    """Turns recurra's drop-in modules in `model` back into torch's; returns `model`."""
    return _swap(model, TO_TORCH)


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def declared_type(module: Module) -> type:
    """A module's class, seen through the subclass that `parametrize` makes."""
    return parametrize.type_before_parametrizations(module)


def _swap(model: M, replacements: dict[type, type]) -> M:
    check_model(model)
    for module in model.modules():
        declared, actual = declared_type(module), type(module)
        target = replacements.get(declared)
        if target is None:
            continue
        if actual is not declared:  # a new class, because copies of the module share the old one
            target = type(actual.__name__, (target,), dict(vars(actual)))
        module.__class__ = target
    return model

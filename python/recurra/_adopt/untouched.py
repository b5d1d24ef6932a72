"""Calling a model without leaving a trace on it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from recurra._compat import buffers_of

T = TypeVar("T")


class _Detaching(TorchFunctionMode):
    """torch refuses to copy a tensor with a history, such as a pruned weight or a kept state."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def detached_copy(value: T, kept: Iterable[object] = ()) -> T:
    """What is `kept` is not copied."""
    with _Detaching():
        return copy.deepcopy(value, {id(own): own for own in kept})


def _is_lazy(module: Module) -> bool:
    return any(map(is_lazy, (*module.parameters(recurse=False), *buffers_of(module).values())))


def copy_attributes(model: Module) -> None:
    """For use under `untouched`, which then also undoes edits of a list, a dict or a tensor that a
    module keeps its state in."""
    modules, torchs = [own for own in model.modules() if not _is_lazy(own)], vars(Module())
    modules = [own for own in modules if not isinstance(own, torch.jit.ScriptModule)]
    tables = [
        {k: v for k, v in vars(own).items() if not (k in torchs or k.startswith("_frozen_"))}
        for own in modules
    ]
    copies = detached_copy(tables, (*model.modules(), *model.parameters()))
    for module, table in zip(modules, copies, strict=True):
        vars(module).update(table)


def _restore(module: Module, attributes: dict[str, Any], buffers: dict[str, Tensor]) -> None:
    table = buffers_of(module)
    for name in set(table.keys()) - buffers.keys():
        del table[name]
    for name, buffer in buffers.items():
        table[name] = buffer
    vars(module).clear()
    vars(module).update(attributes)


@contextmanager
def untouched(model: Module) -> Iterator[None]:
    """Puts back the modules' buffers and attributes, and torch's random state.

    The block works on copies of the buffers, because a graph may have saved the originals. A lazy
    module stays as its first call makes it.
    """
    cards = {p.device.index for p in model.parameters() if p.is_cuda}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=sorted(cards)))
        copies: dict[int, Tensor] = {}  # shared buffers stay shared
        for module in model.modules():
            if _is_lazy(module):
                continue
            buffers = dict(buffers_of(module).items())
            stack.callback(_restore, module, dict(vars(module)), buffers)
            for name, buffer in buffers.items():
                if buffer is not None and id(buffer) not in copies:
                    copies[id(buffer)] = buffer.clone()
                buffers_of(module)[name] = copies.get(id(buffer))
        yield

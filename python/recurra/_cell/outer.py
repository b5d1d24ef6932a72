"""What a step does with tensors that have no batch, such as its parameters.

Those ops are the same at every step, so each call repeats them once, in plain torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slot:
    """A tensor: first come the call's own, then the results of each op."""

    index: int


@dataclass(frozen=True)
class Literal:
    """A tensor that the step makes from Python numbers."""

    values: Any
    dtype: torch.dtype


class OuterOp(NamedTuple):
    function: Callable[..., Any]
    args: Any
    keywords: dict[str, Any]
    tracked: bool  # whether autograd was on
    results: tuple[int | None, ...]  # the slot of each, if it is a tensor
    mutates: bool = False


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_nested(function, part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_nested(function, part) for part in value)
    return function(value)


def nested_leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, value)
    return found


def pruned(ops: Sequence[OuterOp], wanted: Iterable[int]) -> tuple[OuterOp, ...]:
    """An op in place may reach a slot through any alias, so with one of those all are kept."""
    if any(op.mutates for op in ops):
        return tuple(ops)
    needed, kept = set(wanted), []
    for op in reversed(ops):
        if needed.intersection(op.results):
            kept.append(op)
            needed |= {s.index for s in nested_leaves((op.args, op.keywords)) if type(s) is Slot}
    return tuple(reversed(kept))


def replay(ops: Sequence[OuterOp], given: Sequence[Tensor], device: torch.device) -> dict[int, Any]:
    """The tensor in each slot. A trace is made on the CPU, and any device in it means this one."""
    slots: dict[Any, Any] = dict(enumerate(given))

    def filled(value: Any) -> Any:
        if type(value) is Slot:
            return slots[value.index]
        if type(value) is Literal:
            if isinstance(value.values, list):
                return torch.tensor(value.values, dtype=value.dtype, device=device)
            return torch.full((), value.values, dtype=value.dtype, device=device)
        return device if type(value) is torch.device else value

    for function, args, keywords, tracked, results, _ in ops:
        args, keywords = map_nested(filled, args), map_nested(filled, keywords)
        if tracked:
            found = function(*args, **keywords)
        else:
            with torch.no_grad():
                found = function(*args, **keywords)
        slots.update(zip(results, nested_leaves(found), strict=True))
    return slots

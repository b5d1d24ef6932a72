"""Tensors in nested tuples and lists, taken apart and put together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

# "tensor"; a container's type and its parts' forms; or "constant", a value's type and the value.
Form = Any


def flatten(name: str, value: Any, found: dict[str, Tensor], constants: bool = False) -> Form:
    """Adds each tensor to `found`, under the name that a user would give it."""
    if isinstance(value, Tensor):
        found[name] = value
        return "tensor"
    if isinstance(value, (tuple, list)):
        parts = [flatten(f"{name}[{i}]", part, found, constants) for i, part in enumerate(value)]
        return type(value), tuple(parts)
    if constants:
        return "constant", type(value), value
    raise TypeError(f"{name} must be a Tensor or a tuple of them, got {type(value).__name__}")


def _built(form: Form, tensors: Iterator[Tensor]) -> Any:
    if form == "tensor":
        return next(tensors)
    if form[0] == "constant":
        return form[2]
    kind, parts = form[0], [_built(part, tensors) for part in form[1]]
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)


def unflatten(form: Form, tensors: Any) -> Any:
    return _built(form, iter(tensors))


def with_constants(form: Form, function: Any) -> Form:
    """With `function` applied to each."""
    if form == "tensor":
        return form
    if form[0] == "constant":
        return *form[:2], function(form[2])
    return form[0], tuple([with_constants(part, function) for part in form[1]])


def constants_of(form: Form) -> list[Any]:
    if form == "tensor":
        return []
    return [form[2]] if form[0] == "constant" else [c for p in form[1] for c in constants_of(p)]

"""Calls that bypass the dispatcher appear in torch.profiler under the name of their op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from recurra._compat import is_profiling, profiler_event

T = TypeVar("T")


def named(op: str, like: object, function: Callable[..., T], *arguments: Any) -> T:
    """The event has the shape of `like`."""
    if not is_profiling():
        return function(*arguments)
    with profiler_event(f"recurra::{op}", [like] if isinstance(like, Tensor) else []):
        return function(*arguments)

"""Calls that bypass the dispatcher appear in torch.profiler under the name of their op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

T = TypeVar("T")


def named(op: str, like: object, function: Callable[..., T], *arguments: Any) -> T:
    """The event has the shape of `like`."""
    if not profiler._is_profiler_enabled:
        return function(*arguments)
    with _RecordFunctionFast(f"recurra::{op}", [like] if isinstance(like, Tensor) else []):
        return function(*arguments)

"""On a GPU, torch's own FlexAttention runs the call, compiled."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from recurra._core import routing
from recurra._core.modes import why_unreadable
from recurra._core.routing import Route

ROUTE = Route("stock", "its compiled FlexAttention")
_NARROWEST = 16  # of its tensor-core products


def takes(query: Tensor, value: Tensor, dropout_p: float) -> bool:
    if not query.is_cuda or dropout_p or query.dtype == torch.float64:
        return False
    if (
        query.numel() == 0
        or value.numel() == 0
        or min(query.shape[-1], value.shape[-1]) < _NARROWEST
    ):
        return False
    return is_compiling() or not (routing.settings().forced or why_unreadable([query, value]))


def _call(*arguments: Any, **keywords: Any) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(*arguments, **keywords)


@cache
def _compiled() -> Any:
    """A function of our own, so that its recompilations do not count against the user's."""
    return torch.compile(_call)


def attend(*arguments: Any, **keywords: Any) -> Any:
    """Takes the arguments of torch's function."""
    routing.announce(None, ROUTE)
    return (_call if is_compiling() else _compiled())(*arguments, **keywords)

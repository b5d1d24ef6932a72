"""What a call on a GPU has been found to need, kept for the next call with its signature.

That call is neither validated nor routed again. A signature holds the tensors' devices, dtypes,
shapes, strides and alignment, and every switch that bears on the route. It holds no value, stream
or address, so a plan is right on any stream and in any thread.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch._C import _get_deterministic_algorithms, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from recurra._spec import caches, precision
from recurra.kernels.launcher import signature
from recurra.ops import routing

_plans = caches.new_table()


def _key(options: Hashable, values: tuple[Any, ...]) -> Hashable:
    """None for a call that something watches or records, or whose tensors are not plain ones."""
    settings = routing.settings()
    if settings.observer or not routing.may_go_direct(True) or not (known := signature(values)):
        return None
    modes = (is_grad_enabled(), _get_deterministic_algorithms(), precision.switches())
    return options, known, settings, modes


def find(options: Hashable, values: tuple[Any, ...]) -> Any:
    """`values` has the call's tensors and numbers, which need not be valid. None if it is new."""
    if is_dynamo_compiling() or not _plans:
        return None
    return _plans.get(_key(options, values))


def remember(options: Hashable, values: tuple[Any, ...], plan: Any) -> None:
    """A choice that was made during a graph capture has not been checked, and is not kept."""
    key = _key(options, values)
    if key and not (values[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        caches.remember(_plans, key, plan)

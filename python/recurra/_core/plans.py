"""Routes and launch plans, on a GPU and for attention, kept for the next call of a signature.

That call is neither validated nor routed again. A signature holds the tensors' devices, dtypes,
shapes, strides and alignment, and every switch that bears on the route. It holds no value, stream
or address, so a plan is right on any stream and in any thread.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from recurra._compat import is_deterministic
from recurra._core import caches, precision, routing
from recurra._core.call import Call
from recurra._core.dtypes import Tensors
from recurra._core.launcher import signature
from recurra._core.modes import is_plain_eager
from recurra._core.routing import Route

_routes: dict[Hashable, Route] = caches.new_table()


def _key(call: Call, arguments: Tensors) -> tuple[object, ...] | None:
    """None for a call that something watches or records, or whose tensors are not plain ones."""
    settings = routing.settings()
    if settings.observer or not is_plain_eager():
        return None
    config, values = call.signature(arguments)
    switches = (is_grad_enabled(), is_deterministic(), precision.switches())
    known = signature(values)
    return (type(call), config, known, settings, switches) if known else None


def find(call: Call, arguments: Tensors) -> Route | None:
    """The arguments need not be valid."""
    if is_dynamo_compiling() or not _routes:
        return None
    return _routes.get(_key(call, arguments))


def remember(call: Call, arguments: Tensors, route: Route, tensors: Tensors) -> None:
    """A choice that was made during a graph capture has not been checked, and is not kept."""
    key = _key(call, arguments)
    if not key or (tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    if planned := call.plan(route._replace(direct=route.backend in routing.ON_GPU), tensors):
        caches.remember(_routes, key, planned)

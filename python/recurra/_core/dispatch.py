"""The one path from a call to its kernel."""

from __future__ import annotations

from typing import Any

from torch.compiler import is_dynamo_compiling

from recurra._compat import is_any_autocast_enabled
from recurra._core import plans, routing
from recurra._core.autocast import without_autocast
from recurra._core.call import Call
from recurra._core.dtypes import Tensors
from recurra._core.modes import is_captured, is_onnx_export, is_plain_eager, is_tracing
from recurra._core.routing import FAST_SETTINGS, Route, settings


def run(call: Call, arguments: Tensors, owner: object = None) -> Any:
    """`owner` is the calling module."""
    if is_plain_eager():
        if settings() in FAST_SETTINGS and (results := call.fast_path(arguments)) is not None:
            return results
    elif is_any_autocast_enabled() and not call.in_op:
        arguments = call.autocast(arguments)
        with without_autocast(arguments[0]):
            return _route_and_run(call, arguments, owner)
    elif is_dynamo_compiling() and (results := call.traced(arguments)) is not None:
        return results
    return _route_and_run(call, arguments, owner)


def _route_and_run(call: Call, arguments: Tensors, owner: object) -> Any:
    if route := plans.find(call, arguments):
        return call.run(route, call.prepare(arguments))

    call.validate(arguments)
    tensors = call.prepare(arguments)
    if call.has_loop and is_tracing() and not (call.in_op or is_onnx_export()):
        return call.run(Route("op"), tensors)
    route = routing.choose(tensors, call.HAS_CUDA)
    recorded = is_captured() and not call.in_op  # its op will come back here when it runs
    if route.backend in routing.ON_GPU and not (recorded or call.is_empty(tensors)):
        route = call.autotune(route, tensors, call.needs(tensors))
        plans.remember(call, arguments, route, tensors)
    else:
        route = call.untuned(route, tensors)
        if call.PLANS_ON_CPU and route.backend in ("cpu", "sdpa") and not recorded:
            plans.remember(call, arguments, route, tensors)
    routing.announce(routing.IN_GRAPH if call.in_op else owner, route)
    return call.run(route, tensors)

"""What the modules do under tracers that cannot see into a kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy


def is_traced(input: object) -> bool:
    return isinstance(input, Proxy) or (not is_dynamo_compiling() and torch._C._is_tracing())


def trace(
    module: torch.nn.Module, stock: type[torch.nn.Module], input: Any, *rest: Any, **own: Any
) -> Any:
    """torch.jit.trace gets torch's own op, which holds for any length; or None, if the call has
    options. torch.fx keeps only torch.nn's modules whole, so it is given the call as one node;
    hooks it has traced already."""
    own = {name: value for name, value in own.items() if value is not None}
    if isinstance(input, Proxy):
        return input.tracer.create_proxy("call_method", "forward", (module, input, *rest), own)
    if own or getattr(module, "_changed", dict)():
        return None
    return stock.forward(module, input, *rest)

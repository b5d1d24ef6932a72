"""What the modules do under tracers that cannot see into a kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy


def is_traced(input: object) -> bool:
    return isinstance(input, Proxy) or (not is_dynamo_compiling() and torch._C._is_tracing())


def trace(module: torch.nn.Module, stock: type[torch.nn.Module], input: Any, *rest: Any) -> Any:
    """torch.jit.trace gets torch's own op, which holds for any length. torch.fx keeps only
    torch.nn's modules whole, so it is given the call as one node; hooks it has traced already."""
    if isinstance(input, Proxy):
        return input.tracer.create_proxy("call_method", "forward", (module, input, *rest), {})
    return stock.forward(module, input, *rest)

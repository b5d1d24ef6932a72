"""What the modules do under tools that cannot see into a kernel."""

from __future__ import annotations

import warnings
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from recurra._compat import is_jit_tracing
from recurra._core import modes


def is_traced(input: object) -> bool:
    return isinstance(input, Proxy) or (not is_dynamo_compiling() and is_jit_tracing())


def trace(
    module: torch.nn.Module, stock: type[torch.nn.Module], input: Any, *rest: Any, **own: Any
) -> Any:
    """torch.jit.trace gets torch's own op, which holds for any length; or None, if the call has
    options. torch.fx keeps only torch.nn's modules whole, so it is given the call as one node;
    hooks it has traced already."""
    own = {name: value for name, value in own.items() if value is not None}
    if isinstance(input, Proxy):
        return input.tracer.create_proxy("call_method", "forward", (module, input, *rest), own)
    projected = getattr(module, "proj_size", 0) and modes.is_onnx_export()
    if own or projected or getattr(module, "_changed", dict)():
        return None
    return stock.forward(module, input, *rest)


class Unscriptable(torch.nn.Module):
    """torch.jit.script would put a stand-in into the user's own model, so there is none."""

    def __prepare_scriptable__(self) -> NoReturn:
        name = type(self).__name__
        stock = any(base.__module__.startswith("torch.nn.") for base in type(self).__mro__[:-2])
        advice = "call recurra.revert(model) first, or " * stock
        raise RuntimeError(
            f"torch.jit.script cannot compile recurra's {name}: {advice}use torch.jit.trace or "
            "torch.export"
        )


def warn_of_quantization(module: torch.nn.Module) -> None:
    """torch's quantization gives every module a `qconfig`, and then swaps only its own classes.
    Nothing shows whether the user asked for this module, so it cannot be an error."""
    if not isinstance(module, torch.nn.RNN):  # which has no quantized form
        message = (
            f"torch's quantization skips recurra's {type(module).__name__}; to quantize it, call "
            "recurra.revert(model) first"
        )
        warnings.warn(message, UserWarning, stacklevel=2)

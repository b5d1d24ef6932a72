"""What the modules do under tools that cannot see into a kernel."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn.modules import rnn

from recurra._compat import intercept_fx, is_jit_tracing
from recurra._core import modes


class FusedModule(torch.nn.Module):
    """The base of all of recurra's modules."""

    def __prepare_scriptable__(self) -> NoReturn:
        """torch.jit.script would put a stand-in into the user's own model, so there is none."""
        name = type(self).__name__
        advice = "call recurra.revert(model) first, or " * isinstance(self, DropIn)
        raise RuntimeError(
            f"torch.jit.script cannot compile recurra's {name}: {advice}use torch.jit.trace or "
            "torch.export"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _OPACUS and name not in vars(self):
            self.register_forward_pre_hook(_refuse_lost_arguments, with_kwargs=True)
        super().__setattr__(name, value)


# Opacus sets this on a module whose class it does not know. For the per-sample gradients, it then
# calls the module again with the first argument alone.
_OPACUS = "ft_compute_sample_grad"


def _refuse_lost_arguments(module: torch.nn.Module, given: Any, named: dict[str, Any]) -> None:
    more = any(value is not None for value in (*given[1:], *named.values()))
    if more and _OPACUS in vars(module) and module.training and torch.is_grad_enabled():
        raise RuntimeError(
            f"Opacus would get wrong per-sample gradients from recurra's {type(module).__name__}, "
            "because it drops every argument but the first; use the modules of opacus.layers"
        )


class DropIn(FusedModule):
    """One that derives from a module of torch's."""

    def _own_forward(self, *given: Any, **named: Any) -> Any:
        """What `super().forward` is to a user's subclass."""
        forwards: Any = (vars(kind).get("forward") for kind in type(self).__mro__)
        return next(filter(_is_ours, forwards))(self, *given, **named)


def _is_ours(forward: object) -> bool:
    return str(getattr(forward, "__module__", "")).startswith("recurra.nn.")


def _as_leaf(module: DropIn, usual: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """torch.fx keeps only torch.nn's modules whole, and would run this one's hooks on proxies."""
    proxy = next((x for x in (*given, *named.values()) if isinstance(x, Proxy)), None)
    if proxy is None or not _is_ours(type(module).forward):
        return usual(*given, **named)
    tracer: Any = proxy.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), given, named)


intercept_fx(DropIn, _as_leaf)


def is_diverted(module: torch.nn.Module, input: object) -> bool:
    """Whether `divert` may have the call."""
    if isinstance(input, Proxy) or not isinstance(module, DropIn):
        return True
    return not is_dynamo_compiling() and is_jit_tracing()


def divert(
    module: torch.nn.Module, stock: type[torch.nn.Module], input: Any, *rest: Any, **own: Any
) -> Any:
    """The results of a call that is not for the kernels, or None.

    A wrapper may still hold recurra's `forward` of a module that has been reverted. torch.fx gets
    one node. torch.jit.trace gets torch's own op, which holds for any length, unless the call has
    options.
    """
    own = {name: value for name, value in own.items() if value is not None}
    if not isinstance(module, DropIn):
        return stock.forward(module, input, *rest, **own)
    if isinstance(input, Proxy):
        return input.tracer.create_proxy("call_method", "_own_forward", (module, input, *rest), own)
    projected = getattr(module, "proj_size", 0) and modes.is_onnx_export()
    if own or projected or getattr(module, "_changed", dict)():
        return None
    return stock.forward(module, input, *rest)


def warn_of_quantization(module: torch.nn.Module) -> None:
    """torch's quantization gives every module a `qconfig`, and then swaps only its own classes.
    Nothing shows whether the user asked for this module, so it cannot be an error."""
    if not isinstance(module, rnn.RNN):  # which has no quantized form
        message = (
            f"torch's quantization skips recurra's {type(module).__name__}; to quantize it, call "
            "recurra.revert(model) first"
        )
        warnings.warn(message, UserWarning, stacklevel=2)

"""What is active around a call: autograd, a compiler, a tracer, a dispatch mode or a transform."""

from __future__ import annotations

import sys
import warnings

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from recurra._compat import (
    are_transforms_active,
    dispatch_mode_count,
    dual_level,
    has_storage,
    is_any_autocast_enabled,
    is_function_mode_enabled,
    is_jit_tracing,
    is_pre_dispatch,
    is_profiling,
)
from recurra._core.dtypes import Tensors

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def needs_gradient(tensors: Tensors) -> bool:
    if is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def is_captured() -> bool:
    """Whether something records or intercepts ops, so that it must see the registered one."""
    return (
        is_compiling()
        or dispatch_mode_count() > 0
        or (is_function_mode_enabled() and is_pre_dispatch())
    )


def is_tracing() -> bool:
    return not is_dynamo_compiling() and is_jit_tracing()


def is_plain_eager() -> bool:
    """Whether nothing but autograd is active. A single step pays for each Python call, so the two
    functions above are written out."""
    return not (
        is_dynamo_compiling()
        or dispatch_mode_count()
        or (is_function_mode_enabled() and is_pre_dispatch())
        or is_any_autocast_enabled()
        or is_jit_tracing()
        or are_transforms_active()
        or dual_level() >= 0
    )


# The same for the extension, and without gradients or a profiler: what each function must give.
PLAIN_INFERENCE = (
    (is_grad_enabled, (False,)),
    (dispatch_mode_count, (0,)),
    (is_function_mode_enabled, (False,)),
    (is_any_autocast_enabled, (False,)),
    (is_jit_tracing, (False,)),
    (are_transforms_active, (False,)),
    (dual_level, (-1,)),
    (is_profiling, (False,)),
)


def may_differentiate() -> bool:
    """A trace runs in either mode, and torch checks that it is the same in both."""
    return is_grad_enabled() or is_tracing()


def quiet_tracer() -> None:
    """Checks compare sizes, and torch.jit.trace warns of each. torch exempts its own code alike."""
    if is_tracing():
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"recurra\.")  # type: ignore[attr-defined]


def is_onnx_export() -> bool:
    if is_dynamo_compiling() or not (is_compiling() or is_jit_tracing()):
        return False
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def why_unreadable(tensors: Tensors) -> str:
    """Why no kernel can take these tensors, whatever their device; empty if one can."""
    if are_transforms_active():
        return "a torch.func transform is active"
    dual = dual_level() >= 0
    if is_compiling():
        if is_onnx_export():
            return "ONNX export"
        return "forward-mode differentiation" if dual else ""
    if is_jit_tracing():
        return "torch.jit.trace is recording"
    captured = is_captured()
    for tensor in tensors:
        if tensor is None:
            continue
        if dual and forward_ad.unpack_dual(tensor).tangent is not None:
            return "forward-mode differentiation"
        if not captured and type(tensor) not in PLAIN_TYPES:
            return f"{type(tensor).__name__} is a tensor subclass"
        if not captured and not has_storage(tensor):
            return "a tensor is batched by vmap"
    return ""


def is_known(condition: bool) -> bool:
    """False for a condition on a dynamic size, on which a compiler would otherwise specialise."""
    if not is_dynamo_compiling() and type(condition) is bool:
        return condition
    if isinstance(condition, Tensor):  # a size under torch.jit.trace
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def has_values(tensor: Tensor) -> bool:
    """Whether Python may look at a tensor's numbers, which no graph would then do."""
    return not (
        is_dynamo_compiling()
        or type(tensor) not in PLAIN_TYPES
        or dispatch_mode_count()
        or is_jit_tracing()
        or not has_storage(tensor)
    )

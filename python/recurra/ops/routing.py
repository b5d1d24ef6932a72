"""Which backend runs a call, and why."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.jit._trace import TracerWarning

from recurra._spec import KERNEL_DTYPES
from recurra.native import cuda, extension

BACKENDS = ("reference", "cpu", "triton", "cuda")
ON_GPU = BACKENDS[2:]


class Route(NamedTuple):
    # One of BACKENDS; torch's own code, "sdpa" or "stock"; or "op", for a tracer to record.
    backend: str
    reason: str = ""  # why it is the reference or stock torch
    forced: bool = False
    strategy: str = ""  # of a backend that has several
    keeps_reserve: bool = False  # for a backward pass that chooses apart, as an op's does
    direct: bool = False  # to a kernel, with tensors that are known to be plain and not empty


# Is told of each call: the module that made it, if any, and the route that it takes.
Observer = Callable[[object, Route], None]


class _Settings(NamedTuple):
    forced: str | None = None
    observer: Observer | None = None
    strategy: str = ""


_DEFAULT = _Settings()
_ONLY_CPU = _Settings("cpu")
_settings: ContextVar[_Settings] = ContextVar("recurra", default=_DEFAULT)
settings = _settings.get
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


@contextmanager
def _using(settings: _Settings) -> Iterator[None]:
    token = _settings.set(settings)
    try:
        yield
    finally:
        _settings.reset(token)


@contextmanager
def _forcing(settings: _Settings) -> Iterator[None]:
    """A CUDA backward pass would run on a thread of autograd's, which does not see the settings."""
    with _using(settings), torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Runs this thread's recurra calls on one backend; a call that it cannot run raises.

    Args:
        name: "reference", "cpu", "triton" or "cuda".

    A backward pass uses the backend of its forward pass, wherever it is started. Activation
    checkpointing runs the forward pass again, so its backward pass belongs inside the block.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend: name must be one of {', '.join(BACKENDS)}; got {name!r}")
    with _forcing(_settings.get()._replace(forced=name)):
        yield


@contextmanager
def strategy(name: str) -> Iterator[None]:
    """Forces one of the recurrent strategies, and its backend; or, if empty, Triton."""
    forced = "cuda" if name in cuda.STRATEGIES else "triton"
    with _forcing(_settings.get()._replace(forced=forced, strategy=name)):
        yield


def is_forced() -> bool:
    return _settings.get().forced is not None


def forced_strategy() -> str:
    return _settings.get().strategy


@contextmanager
def observe(observer: Observer) -> Iterator[None]:
    with _using(_settings.get()._replace(observer=observer)):
        yield


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def each_needs_gradient(tensors: Sequence[Tensor | None]) -> list[bool]:
    return [needs_gradient([tensor]) for tensor in tensors]


def is_captured() -> bool:
    """Whether something records or intercepts ops, so that it must see the registered one."""
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or (_is_torch_function_mode_enabled() and _is_key_included(_PRE_DISPATCH))
    )


def is_tracing() -> bool:
    return not is_dynamo_compiling() and _is_tracing()


def may_differentiate() -> bool:
    """A trace runs in either mode, and torch checks that it is the same in both."""
    return is_grad_enabled() or is_tracing()


def quiet_tracer() -> None:
    """Checks compare sizes, and torch.jit.trace warns of each. torch exempts its own code alike."""
    if is_tracing():
        warnings.filterwarnings("ignore", category=TracerWarning, module=r"recurra\.")


def is_onnx_export() -> bool:
    if is_dynamo_compiling() or not (is_compiling() or _is_tracing()):
        return False
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def may_go_direct(any_backend: bool = False) -> bool:
    """Whether the CPU kernel, or any kernel, may be called behind torch's back.

    Single steps pay for each Python call here, so `is_captured` is written out.
    """
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or (_is_torch_function_mode_enabled() and _is_key_included(_PRE_DISPATCH))
        or _is_any_autocast_enabled()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ) and (any_backend or _settings.get() in (_DEFAULT, _ONLY_CPU))


def why_unreadable(tensors: Sequence[Tensor | None]) -> str:
    """Why no kernel can take these tensors, whatever their device; empty if one can."""
    if _are_functorch_transforms_active():
        return "a torch.func transform is active"
    dual = forward_ad._current_level >= 0
    if is_compiling():
        if is_onnx_export():
            return "ONNX export"
        return "forward-mode differentiation" if dual else ""
    if _is_tracing():
        return "torch.jit.trace is recording"
    captured = is_captured()
    for tensor in tensors:
        if tensor is None:
            continue
        if dual and forward_ad.unpack_dual(tensor).tangent is not None:
            return "forward-mode differentiation"
        if not captured and type(tensor) not in _PLAIN_TYPES:
            return f"{type(tensor).__name__} is a tensor subclass"
        if not captured and not torch._C._has_storage(tensor):
            return "a tensor is batched by vmap"
    return ""


def is_known(condition: bool) -> bool:
    """False for a condition on a dynamic size, on which a compiler would otherwise specialise."""
    if not is_compiling() and type(condition) is bool:
        return condition
    if isinstance(condition, Tensor):  # a size under torch.jit.trace
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def has_values(tensor: Tensor) -> bool:
    """Whether Python may look at a tensor's numbers, which no graph would then do."""
    return not (
        is_dynamo_compiling()
        or type(tensor) not in _PLAIN_TYPES
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or not torch._C._has_storage(tensor)
    )


def why_unavailable(name: str, device: torch.device) -> str:
    """Why a kernel backend cannot run on a device; empty if it can."""
    if name == "cuda":
        return cuda.why_unavailable(device)
    if name == "cpu":
        if device.type != "cpu":
            return f"no kernel for tensors on {device.type}"
        return f"no CPU kernels: {extension.why_missing}" if extension.cpu is None else ""
    if not _HAS_TRITON:
        return "Triton is not installed"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return ""
    if device.type != "cuda":
        return f"Triton needs CUDA tensors (or TRITON_INTERPRET=1), and these are on {device.type}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later"
    return ""


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"recurra runs on its slow reference; {reason}", RuntimeWarning, stacklevel=2)


def usual_backend(like: Tensor) -> str:
    return "triton" if like.is_cuda else "cpu"


def choose(tensors: Sequence[Tensor | None], like: Tensor, has_cuda: bool = False) -> Route:
    """The route for validated tensors, which have the dtype and device of `like`."""
    compiling = is_compiling()  # a compiled graph holds the op, which chooses again as it runs
    forced = None if compiling else _settings.get().forced
    name = forced or usual_backend(like)
    if name == "reference":
        reason = "chosen with recurra.backend"
    elif name == "cuda" and not has_cuda:
        reason = "there is no CUDA C++ kernel for this op"
    elif like.dtype not in KERNEL_DTYPES:
        reason = f"no kernel for {like.dtype}"
    elif reason := why_unavailable(name, like.device):
        if not forced and not compiling and like.device.type in ("cpu", "cuda"):
            _warn_once(reason)
    else:
        reason = why_unreadable(tensors)

    if not reason:
        return Route(name, forced=forced is not None)
    if forced in (None, "reference"):
        return Route("reference", reason, forced is not None)
    raise refusal(name, reason)


def as_direct(route: Route) -> Route:
    """For the later calls with a signature that has taken this route."""
    return route._replace(direct=route.backend in ON_GPU)


def announce(owner: object, route: Route) -> None:
    if not is_compiling() and (observer := _settings.get().observer):
        observer(owner, route)


def leave_to_stock(owner: object, reason: str) -> None:
    """For a call that a drop-in module hands to its base class."""
    forced = None if is_compiling() else _settings.get().forced
    if forced not in (None, "reference"):
        raise refusal(str(forced), reason)
    announce(owner, Route("stock", reason))


def refusal(name: str, reason: str) -> RuntimeError:
    return RuntimeError(f'recurra.backend("{name}") cannot run this call: {reason}')

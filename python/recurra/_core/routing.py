"""Which backend runs a call, and why."""

from __future__ import annotations

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from recurra._compat import is_counting_flops
from recurra._core import cuda_extension, extension
from recurra._core.dtypes import KERNEL_DTYPES, Tensors
from recurra._core.modes import why_unreadable

BACKENDS = ("reference", "cpu", "triton", "cuda")
ON_GPU = BACKENDS[2:]


class Route(NamedTuple):
    # One of BACKENDS; torch's own code, "sdpa" or "stock"; or "op", for a tracer to record.
    # `Recurrent` also announces its Python "loop", and the "stages" of a fused cell.
    backend: str
    reason: str = ""  # why it is the reference or stock torch
    forced: bool = False
    strategy: str = ""  # of a backend that has several
    keeps_reserve: bool = False  # for a backward pass that chooses apart, as an op's does
    direct: bool = False  # to a kernel, with tensors that are known to be plain and not empty
    plan: Any = None  # the launches of its forward pass, for calls of one signature


# Is told of each call: the module that made it, None or IN_GRAPH; and the route that it takes.
IN_GRAPH = object()
Observer = Callable[[object, Route], None]


class _Settings(NamedTuple):
    forced: str | None = None
    observer: Observer | None = None
    strategy: str = ""
    inlined: bool = False


_DEFAULT = _Settings()
# Under these a call may take the CPU's fast path.
FAST_SETTINGS = [_DEFAULT, _Settings("cpu")]
# Its route, by whether the backend is forced.
FAST_ROUTES = (Route("cpu"), Route("cpu", forced=True))
_settings: ContextVar[_Settings] = ContextVar("recurra", default=_DEFAULT)
settings = _settings.get
_HAS_TRITON = importlib.util.find_spec("triton") is not None


@contextmanager
def no_fast_paths() -> Iterator[None]:
    """For the whole process, so that CPU tensors can stand in for a GPU's."""
    usual, FAST_SETTINGS[:] = FAST_SETTINGS[:], []
    try:
        yield
    finally:
        FAST_SETTINGS[:] = usual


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

    A backward pass uses the backend of its forward pass, wherever it is started, compiled or not.
    Activation checkpointing runs the forward pass again, so its backward pass belongs inside the
    block.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend: name must be one of {', '.join(BACKENDS)}; got {name!r}")
    with _forcing(_settings.get()._replace(forced=name)):
        yield


@contextmanager
def strategy(name: str) -> Iterator[None]:
    """Forces one of the recurrent strategies, and its backend; or, if empty, Triton."""
    forced = "cuda" if name in cuda_extension.STRATEGIES else "triton"
    with _forcing(_settings.get()._replace(forced=forced, strategy=name)):
        yield


@contextmanager
def inlined() -> Iterator[None]:
    """Calls run on their reference, even while another thread compiles or exports."""
    with _using(_Settings("reference", inlined=True)):
        yield


@contextmanager
def observe(observer: Observer) -> Iterator[None]:
    with _using(_settings.get()._replace(observer=observer)):
        yield


def why_unavailable(name: str, device: torch.device) -> str:
    """Why a kernel backend cannot run on a device; empty if it can."""
    if name == "cuda":
        return cuda_extension.why_unavailable(device)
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


def choose(tensors: Tensors, has_cuda: bool = False) -> Route:
    """The backend for validated tensors, by the dtype and device of the first."""
    like = tensors[0]
    compiling = is_compiling()  # a compiled graph holds the op, which chooses again as it runs
    if compiling and not is_dynamo_compiling() and _settings.get().inlined:
        compiling = False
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
    elif not (reason := why_unreadable(tensors)) and not (forced or compiling):
        reason = "FlopCounterMode is active" if is_counting_flops() else ""

    if not reason:
        return Route(name, forced=forced is not None)
    if forced in (None, "reference"):
        return Route("reference", reason, forced is not None)
    raise refusal(name, reason)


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

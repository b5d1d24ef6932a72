"""Which calls the switch leaves to torch, and how the others keep to its habits."""

from __future__ import annotations

import torch
from torch import Tensor

from recurra._compat import are_transforms_active, dual_level
from recurra._core import modes, routing
from recurra._core.autocast import autocast_dtype, cast
from recurra._core.casts import cast_weights
from recurra._core.dtypes import KERNEL_DTYPES, Tensors
from recurra._core.modes import PLAIN_TYPES
from recurra._recurrence.config import LSTM, ConfigFields, RNNConfig


class LeftToTorch(Exception):
    """`invalid` means that no kernel would run under `recurra.backend` either."""

    def __init__(self, reason: str, invalid: bool = False) -> None:
        self.reason, self.invalid = reason, invalid


def why_watched() -> str:
    """Whatever records or transforms ops is shown the ones that it would see without recurra."""
    if modes.is_captured():
        return "a compiler, an exporter or a dispatch mode is active"
    if modes.is_tracing():  # which records a layer as one op, but a cell as its parts
        return "torch.jit.trace is recording"
    if are_transforms_active():
        return "a torch.func transform is active"
    return "forward-mode differentiation" if dual_level() >= 0 else ""


def require_kernel(tensors: Tensors) -> None:
    like = tensors[0]
    backend = routing.settings().forced or routing.usual_backend(like)
    if reason := modes.why_unreadable([t for t in tensors if isinstance(t, Tensor)]):
        raise LeftToTorch(reason)
    if like.dtype not in KERNEL_DTYPES:
        raise LeftToTorch(f"no kernel for {like.dtype}", invalid=True)
    if backend != "reference" and (reason := routing.why_unavailable(backend, like.device)):
        raise LeftToTorch(reason)


def _has_onednn(config: RNNConfig, packed: bool) -> bool:
    """Whether torch has a fused CPU kernel for it."""
    return config.kind == LSTM and not (config.single_step or config.proj_size or packed)


def save_as_torch_would(fields: ConfigFields, packed: bool, arguments: Tensors) -> Tensors:
    """With copies of what torch would not save, which a program may therefore edit in place.

    oneDNN and cuDNN save everything. Otherwise a product saves its operand only for a weight's
    gradient, and saves a copy of one that is not contiguous.
    """
    input, h0, c0, weights = arguments
    given = (input, h0, *weights)
    if not modes.needs_gradient((c0, *given)) or not all(type(t) in PLAIN_TYPES for t in given):
        return arguments
    config = RNNConfig(*fields)
    is_fused = _has_onednn(config, packed) and input.dtype == torch.float32
    if is_fused or (input.is_cuda and not config.single_step) or input.layout != torch.strided:
        return arguments
    frozen = not all(weight.requires_grad for weight in weights)
    time_major = input.transpose(0, 1) if config.batch_first else input
    if frozen or not time_major.is_contiguous():
        input = input.clone()
    return input, h0.clone() if frozen else h0, c0, weights


def cast_as_torch_would(fields: ConfigFields, packed: bool, arguments: Tensors) -> Tensors:
    """To the dtype that torch's results have under autocast.

    On the CPU its products have autocast's dtype, and a gate promotes them to the state's. oneDNN
    and cuDNN have rules of their own. A CUDA cell's arguments are cast before they get here.
    """
    input, h0, c0, weights = arguments
    config, dtype = RNNConfig(*fields), autocast_dtype(input)
    dtypes = {getattr(t, "dtype", None) for t in (input, h0, *weights)}
    if dtype is None or dtypes == {torch.float64}:
        return arguments
    states = {getattr(t, "dtype", None) for t in (h0, c0) if t is not None}
    known = input.is_cpu and len(states) == 1 and dtypes <= {dtype, torch.float32}
    if config.proj_size or _has_onednn(config, packed):  # a projection is a product
        known = known and {input.dtype, h0.dtype} == {dtype}
    if not known:
        raise LeftToTorch("autocast, under which it has dtypes of its own")
    dtype = h0.dtype if config.cell.gates > 1 else dtype
    return *[cast(t, dtype) for t in (input, h0, c0)], cast_weights(weights, dtype)

"""When float32 products may use TF32.

Every GPU call asks, so the switches are read from `torch._C` and from the dictionary behind
`os.environ`. Their public wrappers take ten to thirty times as long.
"""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Any

import torch
from torch._C import _get_cudnn_enabled as is_cudnn_enabled
from torch._C import _get_fp32_precision_getter as _precision

from recurra._spec.recurrence import Spec

_environment: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
# With this at 0, no library of NVIDIA's uses TF32.
_OVERRIDE, _OFF = os.environ.encodekey("NVIDIA_TF32_OVERRIDE"), os.environ.encodevalue("0")


def switches() -> Hashable:
    """Changes whenever an answer of this module does, for the key of a cached plan."""
    return (
        _precision("cuda", "rnn"),
        _precision("cuda", "matmul"),
        is_cudnn_enabled(),
        _environment.get(_OVERRIDE),
    )


def is_tf32(switch: Any) -> bool:
    return switch.fp32_precision == "tf32" and _environment.get(_OVERRIDE) != _OFF


def matmul_allows_tf32() -> bool:
    """By cuBLAS's switch, which `torch.mm` follows."""
    return _precision("cuda", "matmul") == "tf32" and _environment.get(_OVERRIDE) != _OFF


def allows_tf32(spec: Spec) -> bool:
    """By the switch that governs the torch module: cuDNN's if that would run it, else cuBLAS's."""
    op = "rnn" if not spec.single_step and is_cudnn_enabled() else "matmul"
    return _precision("cuda", op) == "tf32" and _environment.get(_OVERRIDE) != _OFF


def uses_tf32(spec: Spec, dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and allows_tf32(spec)

"""When float32 products may use TF32.

Every GPU call asks, so the switches are read from torch's C functions and from the dictionary
behind `os.environ`. Their public wrappers take ten to thirty times as long.
"""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Any

from recurra._compat import fp32_precision, is_cudnn_enabled

_environment: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
# With this at 0, no library of NVIDIA's uses TF32.
_OVERRIDE, _OFF = os.environ.encodekey("NVIDIA_TF32_OVERRIDE"), os.environ.encodevalue("0")


def switches() -> Hashable:
    """Changes whenever an answer of this module does, for the key of a cached plan."""
    return (
        fp32_precision("cuda", "rnn"),
        fp32_precision("cuda", "matmul"),
        is_cudnn_enabled(),
        _environment.get(_OVERRIDE),
    )


def is_tf32(switch: Any) -> bool:
    return switch.fp32_precision == "tf32" and _environment.get(_OVERRIDE) != _OFF


def matmul_allows_tf32() -> bool:
    """By cuBLAS's switch, which `torch.mm` follows."""
    return fp32_precision("cuda", "matmul") == "tf32" and _environment.get(_OVERRIDE) != _OFF


def rnn_allows_tf32(single_step: bool) -> bool:
    """By the switch that governs the torch module: cuDNN's if that would run it, else cuBLAS's."""
    op = "rnn" if not single_step and is_cudnn_enabled() else "matmul"
    return fp32_precision("cuda", op) == "tf32" and _environment.get(_OVERRIDE) != _OFF

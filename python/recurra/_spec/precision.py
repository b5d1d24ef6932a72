"""When float32 products may use TF32."""

from __future__ import annotations

import os
from typing import Any

import torch

from recurra._spec.recurrence import Spec


def is_tf32(switch: Any) -> bool:
    return switch.fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def allows_tf32(spec: Spec) -> bool:
    """By the switch that governs the torch module: cuDNN's if that would run it, else cuBLAS's."""
    backends: Any = torch.backends
    cudnn = backends.cudnn.enabled and not spec.single_step
    return is_tf32(backends.cudnn.rnn if cudnn else backends.cuda.matmul)


def uses_tf32(spec: Spec, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and allows_tf32(spec)

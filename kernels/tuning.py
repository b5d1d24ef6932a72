"""Tile sizes and precision for the stepwise kernels."""

from __future__ import annotations

import os
from typing import Any

import torch

from recurra._spec.recurrence import Spec

# Left to itself, the assembler may stop at 128 registers and spill.
ASSEMBLY = {"enable_fp_fusion": True, "maxnreg": 255}


def is_tf32(switch: Any) -> bool:
    return switch.fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def allows_tf32(spec: Spec) -> bool:
    """By the switch that governs the torch module: cuDNN's if that would run it, else cuBLAS's."""
    backends: Any = torch.backends
    cudnn = backends.cudnn.enabled and not spec.single_step
    return is_tf32(backends.cudnn.rnn if cudnn else backends.cuda.matmul)


def step_constants(spec: Spec, batch: int, dtype: torch.dtype) -> dict[str, Any]:
    """A step is short of parallel work, so tiles are as small as a tensor-core product allows.

    They grow only with the batch, where reading the weights again for each tile would dominate.
    Depth is bounded by shared memory: two stages of four gates' weights and h fill 48 KiB.
    """
    tf32 = dtype == torch.float32 and allows_tf32(spec)
    large = batch > 64 and (tf32 or dtype.itemsize == 2)
    return {
        "ROWS": 32 if large else 16,
        "UNITS": 32 if large else 16,
        "BLOCK": 128 // dtype.itemsize,
        "PRECISION": "tf32" if tf32 else "ieee",
        **ASSEMBLY,
        "maxnreg": 255 if dtype == torch.float64 else None,  # as needed to avoid spills
        "num_warps": 4,
        "num_stages": 3,
    }

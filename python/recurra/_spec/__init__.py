"""The vocabulary that the ops and the backends share. Private."""

from __future__ import annotations

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of state and sums."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory does not hold its values."""
    return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_neg()

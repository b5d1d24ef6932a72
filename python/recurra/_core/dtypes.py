"""The dtypes that kernels take and compute in, and the tensors that they can read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._compat import is_zero_tensor

KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# Arguments, results or gradients; an absent one is None.
Tensors = Sequence[Any]


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of state and sums."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory does not hold its values."""
    return tensor.clone() if is_zero_tensor(tensor) else tensor.resolve_neg()


def dense(tensor: Any) -> Any:
    """None and a frozen matrix stay as they are."""
    return readable(tensor).contiguous() if isinstance(tensor, Tensor) else tensor

"""Following autocast. The ops cast their own arguments, and then run with it switched off."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from recurra._compat import disable_autocast


def autocast_dtype(like: object) -> torch.dtype | None:
    """None if autocast is off on the tensor's device."""
    device = like.device.type if isinstance(like, Tensor) else "meta"
    # torch 2.11's Dynamo cannot trace the last question.
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    enabled = available and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """Dynamo can trace only the slower of the two."""
    if is_dynamo_compiling():
        return torch.autocast(like.device.type, enabled=False)
    return disable_autocast()


def cast(tensor: Any, dtype: torch.dtype | None) -> Any:
    eligible = getattr(tensor, "dtype", None) in (torch.float32, torch.float16, torch.bfloat16)
    return tensor.to(dtype) if dtype and eligible else tensor

"""Following autocast. The ops cast their own arguments, and then run with it switched off."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def autocast_dtype(like: object) -> torch.dtype | None:
    """None if autocast is off on the tensor's device."""
    device = like.device.type if isinstance(like, Tensor) else "meta"
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def cast(tensor: Any, dtype: torch.dtype | None) -> Any:
    eligible = getattr(tensor, "dtype", None) in (torch.float32, torch.float16, torch.bfloat16)
    return tensor.to(dtype) if dtype and eligible else tensor

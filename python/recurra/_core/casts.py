"""One cast of each weight for an autocast block, however many steps use it.

torch keeps such a cache for its own ops, but Python cannot read it. So a sentinel tensor is put
into torch's cache, and owns the casts here: they are freed when torch frees its own.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from recurra._compat import are_transforms_active, dual_level, version_of
from recurra._core.autocast import cast
from recurra._core.dtypes import Tensors
from recurra._core.modes import is_captured, is_tracing

_thread = threading.local()


def _new_sentinel(device: torch.device) -> Tensor:
    """addmm saves nothing for this gradient, so a checkpoint does not see it."""
    with torch.inference_mode(False), torch.enable_grad():
        sentinel = torch.empty((0, 0), dtype=torch.float32, device=device, requires_grad=True)
        empty = sentinel.detach()
        torch.addmm(sentinel, empty, empty)
    sentinel.casts = {}  # type: ignore[attr-defined]
    return sentinel


def _casts(like: Tensor) -> dict[Any, Any] | None:
    """Those of this thread's autocast block. None where a graph must hold its own casts."""
    if is_captured() or is_tracing() or are_transforms_active() or dual_level() >= 0:
        return None
    if not torch.is_autocast_cache_enabled():
        return None
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    sentinel: Any = _thread.sentinel() if hasattr(_thread, "sentinel") else None
    if sentinel is None:
        sentinel = _new_sentinel(like.device)
        _thread.sentinel = weakref.ref(sentinel)
    return sentinel.casts  # type: ignore[no-any-return]


def _is_cached(weight: Any, dtype: torch.dtype | None) -> bool:
    """By torch's rule."""
    if type(weight) is not torch.nn.Parameter or dtype in (None, torch.float32):
        return False
    return weight.requires_grad and weight.dtype == torch.float32 and not weight.is_inference()


def cast_weights(weights: Tensors, dtype: torch.dtype | None) -> list[Any]:
    """Unlike in torch, an edit in place inside the block shows, unless it goes through `.data`."""
    if is_dynamo_compiling():
        return [cast(weight, dtype) for weight in weights]
    found, casts = [], None
    for weight in weights:
        if not _is_cached(weight, dtype) or (casts := casts or _casts(weight)) is None:
            found.append(cast(weight, dtype))
            continue
        key = (id(weight), dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        kept = casts.get(key)
        if kept is None or kept[1] != version_of(weight):
            # Holding the weight keeps its id from being used again.
            kept = casts[key] = (weight.to(dtype), version_of(weight), weight)
        found.append(kept[0])
    return found

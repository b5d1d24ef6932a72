"""torch's functions that are not pointwise, written in indexing and pointwise ops on symbols.

Each takes the recording and torch's arguments, and gives None for a form that it does not cover.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor


def _index(recording: Any, tensor: Tensor, indices: Any) -> Any:
    return recording.index(tensor, [slice(None)] * tensor.dim(), indices)


def _embedding(
    recording: Any,
    input: Any,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    plain = padding_idx is None and max_norm is None and not (scale_grad_by_freq or sparse)
    return _index(recording, weight, input) if plain else None


def _as_tensor(recording: Any, data: Any, dtype: Any = None, device: Any = None) -> Any:
    return None if isinstance(data, (tuple, list)) else data if dtype is None else data.to(dtype)


def _search(recording: Any, sorted_sequence: Any, input: Any, **options: Any) -> Any:
    """A binary search. As in torch, NaN goes to the end."""
    edges, right = sorted_sequence, options.get("right") or options.get("side") == "right"
    if not isinstance(edges, Tensor) or edges.dim() != 1 or options.get("sorter") is not None:
        return None
    count, found = recording.fixed(edges.shape[0]), input.new_zeros((), dtype=torch.int64)
    for power in reversed(range(count.bit_length())):
        further = (found + 2**power).clamp(max=count)
        edge = _index(recording, edges.detach(), further - 1)
        found = found.where(edge > input if right else edge >= input, further)
    return found.int() if options.get("out_int32") else found


def _bucketize(recording: Any, input: Any, boundaries: Any, **options: Any) -> Any:
    return _search(recording, boundaries, input, **options)


def rewrite(recording: Any, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    for torchs, ours in (
        (Tensor.__getitem__, _index),
        (operator.getitem, _index),
        (torch.nn.functional.embedding, _embedding),
        (torch.as_tensor, _as_tensor),
        (torch.searchsorted, _search),
        (torch.bucketize, _bucketize),
    ):
        if function is torchs:
            return ours(recording, *args, **keywords)
    return None

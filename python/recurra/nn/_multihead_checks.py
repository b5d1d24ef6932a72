"""Checks of a MultiheadAttention's call, with torch's types of exception."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from recurra._compat import check_multihead_shapes, has_joint_projection
from recurra._core import caches, checks, modes
from recurra._core.launcher import signature

_passed: dict[Hashable, bool] = caches.new_table()


def check_call(module: Any, *arguments: Any) -> None:
    """Takes the arguments of `_check`, which is a fifth of a small call, and so runs once for each
    signature."""
    sizes = (module.embed_dim, module.kdim, module.vdim, module.num_heads, module.batch_first)
    key = modes.is_plain_eager() and signature((*arguments, *sizes))
    if not key or key not in _passed:
        _check(module, *arguments)
        if key:
            caches.remember(_passed, key, True)


def _check(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
    ignores_mask: bool,
) -> None:
    modes.quiet_tracer()
    masks = {"key_padding_mask": padding, "attn_mask": attn_mask}
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.check_tensor(name, tensor)
    for name, mask in masks.items():
        if mask is not None:
            checks.check_tensor(name, mask)
            checks.check_device(name, mask, query, "query")
            if mask.dtype != torch.bool and not mask.is_floating_point():
                raise AssertionError(f"only bool and floating types of {name} are supported")
    check_multihead_shapes(query, key, value, padding, attn_mask, module.num_heads)
    if is_causal and attn_mask is None:
        raise RuntimeError("Need attn_mask if specifying the is_causal hint.")
    if query.shape[-1] != module.embed_dim:
        raise AssertionError(
            f"query: was expecting embedding dimension of {module.embed_dim}, "
            f"but got {query.shape[-1]}"
        )
    same = has_joint_projection(module)
    if key.shape[:-1] != value.shape[:-1] or (same and key.shape != value.shape):
        raise AssertionError(f"key shape {key.shape} does not match value shape {value.shape}")
    widths = (module.embed_dim,) * 2 if same else (module.kdim, module.vdim)
    for name, tensor, width in zip(("key", "value"), (key, value), widths, strict=True):
        if tensor.shape[-1] != width:
            raise RuntimeError(f"{name} must be {width} wide, got {list(tensor.shape)}")

    batched = query.dim() == 3
    axis = int(batched and module.batch_first)
    batch = query.shape[1 - axis] if batched else 1
    if batched and key.shape[1 - axis] != batch:
        raise RuntimeError(
            f"query {list(query.shape)} and key {list(key.shape)} must have the same batch"
        )
    lengths = (query.shape[axis], key.shape[axis])
    if attn_mask is not None and not ignores_mask:
        rank = attn_mask.dim()
        wanted = lengths if rank == 2 else (batch * module.num_heads, *lengths)
        if attn_mask.shape != wanted:
            raise RuntimeError(
                f"The shape of the {rank}D attn_mask is {attn_mask.shape}, but should be {wanted}."
            )
    if padding is not None and padding.shape != (batch, lengths[1])[not batched :]:
        raise AssertionError(
            f"key_padding_mask {list(padding.shape)} does not fit key {list(key.shape)}"
        )

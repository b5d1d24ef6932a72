"""Checks of an attention call's arguments."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from recurra._attention.config import FARTHEST, AttentionConfig, Inputs
from recurra._core import checks
from recurra._core.dtypes import compute_dtype
from recurra._core.modes import quiet_tracer


def check_numbers(scale: Any, dropout_p: Any) -> None:
    if not checks.is_number(scale):
        raise TypeError(f"scale must be a number or None, got {type(scale).__name__}")
    if isinstance(scale, float) and not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    checks.check_probability("dropout_p", dropout_p)


def check_seed(seed: Tensor | None, dropout_p: float) -> None:
    """A registered op must be given its seed."""
    if (seed is not None) != (dropout_p > 0):
        raise ValueError("seed must be given if, and only if, dropout_p is positive")


def as_config(
    scale: Any, causal: Any, window: Any, offset: Any, dropout_p: Any, need_weights: Any
) -> AttentionConfig:
    usual = type(causal) is type(need_weights) is bool and type(scale) is type(dropout_p) is float
    usual = usual and window is None and type(offset) is int and not (offset or dropout_p)
    if usual and 0 < scale < math.inf:  # a small call cannot afford the checks below
        return AttentionConfig(scale, causal, -1, 0, 0.0, need_weights)
    check_numbers(scale, dropout_p)
    checks.check_flag("causal", causal)
    checks.check_flag("need_weights", need_weights)
    checks.check_integer("position", offset, 0)
    if isinstance(offset, int) and offset > FARTHEST:
        raise ValueError(f"position must be at most {FARTHEST}, got {offset}")
    if window is not None:
        checks.check_integer("window", window, 0)
    window = -1 if window is None else min(int(window), FARTHEST)
    offset = offset if isinstance(offset, torch.SymInt) else int(offset)
    return AttentionConfig(float(scale), causal, window, offset, float(dropout_p), need_weights)


def split_offset(query: Tensor, offset: Any) -> tuple[Any, Any]:
    """The user's `query_offset` as the config's, which is never negative, and each sequence's."""
    if isinstance(offset, Tensor) and offset.dim() == 0 and isinstance(query, Tensor):
        return 0, offset.expand(query.shape[:1])
    if isinstance(offset, (Tensor, list, tuple)):
        return 0, offset
    checks.check_integer("query_offset", offset, -FARTHEST)
    if isinstance(offset, int) and offset > FARTHEST:
        raise ValueError(f"query_offset must be at most {FARTHEST}, got {offset}")
    if offset >= 0:
        return offset, None
    check_query(query)
    return 0, query.new_full(query.shape[:1], offset, dtype=torch.int64)


def _mismatch(what: str, **tensors: Tensor) -> RuntimeError:
    shapes = " and ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
    return RuntimeError(f"{shapes} {what}")


def check_query(query: Tensor) -> None:
    checks.check_tensor("query", query)
    if query.dim() not in (3, 4):
        raise ValueError(
            "query must be (batch, length, width) or (batch, heads, length, width), "
            f"got {list(query.shape)}"
        )
    if not query.is_floating_point():
        raise RuntimeError(f"query must have a floating-point dtype, got {query.dtype}")


def _check_main(query: Tensor, key: Tensor, value: Tensor, weight: Tensor | None) -> None:
    for name, tensor in (("key", key), ("value", value)):
        checks.check_tensor(name, tensor)
        checks.check_like(name, tensor, query, "query")
    if key.dim() != query.dim() or key.shape[:-2] != query.shape[:-2]:
        grouped = key.dim() == query.dim() == 4 and key.shape[0] == query.shape[0]
        if not (
            grouped and 0 < key.shape[1] < query.shape[1] and query.shape[1] % key.shape[1] == 0
        ):
            rule = "must have the same batch and heads, or key a divisor of query's heads"
            raise _mismatch(rule, query=query, key=key)
    if key.shape[-1] != query.shape[-1]:
        raise _mismatch("must have the same width", query=query, key=key)
    if value.shape[:-1] != key.shape[:-1]:
        raise _mismatch("may differ only in width", key=key, value=value)
    if weight is not None:
        checks.check_tensor("weight", weight)
        checks.check_like("weight", weight, query, "query")
        per_head = (query.shape[1] if query.dim() == 4 else 1, query.shape[-1])
        if weight.dim() == 0 or weight.shape != per_head[-weight.dim() :]:
            expected = f"[{per_head[1]}] or {list(per_head)}"
            raise _mismatch(f"do not fit: weight must be {expected}", weight=weight, query=query)


def _check_per_score(name: str, tensor: Tensor, inputs: Inputs, *dtypes: torch.dtype) -> None:
    checks.check_tensor(name, tensor)
    checks.check_device(name, tensor, inputs.query, "query")
    if tensor.dtype not in dtypes:
        hint = "; pass numbers to add to the scores as bias" if name == "mask" else ""
        raise RuntimeError(f"{name} must have dtype {dtypes[0]}, got {tensor.dtype}{hint}")
    full = inputs.scores_shape
    pairs = zip(tensor.shape[::-1], full[::-1], strict=False)
    if tensor.dim() > len(full) or any(size != wanted and size != 1 for size, wanted in pairs):
        raise RuntimeError(
            f"{name} {list(tensor.shape)} does not broadcast to {list(full)}, the scores of "
            f"query {list(inputs.query.shape)} and key {list(inputs.key.shape)}"
        )


def check_inputs(config: AttentionConfig, inputs: Inputs) -> None:
    """All but the query, the lengths, the seed and the offsets."""
    quiet_tracer()
    query, key, value, weight, bias, centers, mask = inputs[:7]
    _check_main(query, key, value, weight)
    if bias is not None:
        _check_per_score("bias", bias, inputs, query.dtype, compute_dtype(query.dtype))
    if mask is not None:
        _check_per_score("mask", mask, inputs, torch.bool)
    if centers is not None:
        checks.check_tensor("centers", centers)
        checks.check_device("centers", centers, query, "query")
        if config.window < 1:
            raise ValueError("centers needs a window of at least 1")
        if not centers.is_floating_point():
            raise RuntimeError(f"centers must have a floating-point dtype, got {centers.dtype}")
        if centers.shape != query.shape[:-1]:
            raise _mismatch("do not fit: a query has one centre", centers=centers, query=query)


def as_inputs(*tensors: Any) -> Inputs:
    """Checks the lengths and offsets, and brings checked tensors to the forms of `Inputs`."""
    query, key, value, weight, bias, centers, mask, lengths, seed, offsets = tensors
    bias = bias if bias is None or bias.dim() else bias.view(1)
    mask = mask if mask is None or mask.dim() else mask.view(1)
    if centers is not None:
        centers = centers.to(compute_dtype(query.dtype))
    if lengths is not None:
        batch, keys = key.shape[0], key.shape[-2]
        lengths = checks.as_lengths("key_lengths", lengths, batch, keys, query.device)
    if offsets is not None:
        offsets = checks.as_integers(
            "query_offset", offsets, query.shape[0], -FARTHEST, FARTHEST, query.device
        )
    return Inputs(query, key, value, weight, bias, centers, mask, lengths, seed, offsets)


def check_op_config(config: AttentionConfig, inputs: Inputs) -> None:
    as_config(*config._replace(window=None if config.window < 0 else config.window))  # type: ignore[arg-type]
    check_query(inputs.query)
    if inputs.weight is not None and config.scale != 1:
        raise ValueError("scale must be 1 with the additive score")
    check_seed(inputs.seed, config.dropout_p)


def check_op(config: AttentionConfig, inputs: Inputs) -> None:
    """The registered op converts nothing."""
    check_inputs(config, inputs)
    for name, given, wanted in zip(Inputs._fields, inputs, as_inputs(*inputs), strict=True):
        if given is not None and wanted is not None:
            checks.check_like(name, given, wanted, "what the op takes")
            if given.dim() != wanted.dim():
                raise RuntimeError(f"{name} must have at least one dimension")
    if (seed := inputs.seed) is not None:
        checks.check_device("seed", seed, inputs.query, "query")
        if seed.shape != (2,) or seed.dtype != torch.int64:
            raise RuntimeError("seed must hold two int64 numbers")

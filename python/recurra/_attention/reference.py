"""Attention in plain torch. It builds every intermediate tensor, (B, H, Q, K, D) included."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from recurra._attention.config import FARTHEST, AttentionConfig, Inputs
from recurra._core.dtypes import compute_dtype

_WORD = 0xFFFFFFFF


def attended(config: AttentionConfig, inputs: Inputs) -> Tensor | None:
    """Which keys each query attends to, in a shape that broadcasts; None if all of them."""
    query, conditions = inputs.query, []
    keys = torch.arange(inputs.key.shape[-2], device=query.device)
    queries = torch.arange(query.shape[-2], device=query.device)[:, None] + config.offset
    if inputs.offsets is not None:
        offsets = inputs.offsets.clamp(-FARTHEST, FARTHEST)
        queries = queries + offsets.view(-1, *[1] * (query.dim() - 1))
    if inputs.mask is not None:
        conditions.append(inputs.mask)
    if inputs.bias is not None:
        conditions.append(inputs.bias != -torch.inf)
    if inputs.key_lengths is not None:
        conditions.append(keys < inputs.key_lengths.view(-1, *[1] * (query.dim() - 1)))
    if config.causal:
        conditions.append(keys <= queries)
    if inputs.centers is not None:
        # Whole numbers, so that no rounding moves an edge. A NaN centre is given keys, and shows.
        at = inputs.centers.detach().nan_to_num(0).clamp(-1e15, 1e15)[..., None]
        low, high = at.ceil().long() - config.window, at.floor().long() + config.window
        conditions.append((keys >= low) & (keys <= high))
    elif config.window >= 0:
        conditions.append((keys - queries).abs() <= config.window)
    if not conditions:
        return None
    allowed = conditions[0]
    for condition in conditions[1:]:
        allowed = allowed & condition
    return allowed[(None,) * (query.dim() - allowed.dim())]


def without_padding(allowed: Tensor, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Zeros for the queries that attend to nothing, and the keys that nothing attends to."""
    used = allowed.any(-2).unsqueeze(-1)
    return [query.where(allowed.any(-1, keepdim=True), 0), key.where(used, 0), value.where(used, 0)]


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on 32-bit words. Signed factors cannot overflow int64."""
    x = x & _WORD
    x = (x ^ x >> 16) * (0x85EBCA6B - 2**32) & _WORD
    x = (x ^ x >> 13) * (0xC2B2AE35 - 2**32) & _WORD
    return x ^ x >> 16


def survivors(seed: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
    """The dropout mask is a hash of a seed and the place, so no backend has to store it."""
    *leading, queries, keys = shape
    count = leading[0] * leading[1] if len(leading) == 2 else leading[0]
    head = torch.arange(count, device=seed.device).view(*leading, 1, 1)
    q = torch.arange(queries, device=seed.device)[:, None]
    a = _scramble(_scramble(seed[0] + head) + q)
    b = _scramble(_scramble(seed[1] + q) + head)
    draw = _scramble(_scramble(a + torch.arange(keys, device=seed.device)) + b)
    return draw >> 8 >= int(p * 2**24)


def forward(config: AttentionConfig, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    """(context, weights)"""
    dtype = inputs.query.dtype
    wide = compute_dtype(dtype)
    query, key, value = (tensor.to(wide) for tensor in inputs[:3])
    if inputs.is_grouped:
        key, value = (tensor.repeat_interleave(inputs.group, 1) for tensor in (key, value))
    allowed = attended(config, inputs)
    if allowed is not None:
        query, key, value = without_padding(allowed, query, key, value)

    if inputs.weight is None:
        # In pieces, because BLAS may take a wide sum in one run, less accurately than a kernel.
        starts = range(0, max(int(query.shape[-1]), 1), 256)
        pieces = [(query[..., i : i + 256], key[..., i : i + 256]) for i in starts]
        scores = (
            functools.reduce(torch.add, [q @ k.transpose(-2, -1) for q, k in pieces]) * config.scale
        )
    else:
        terms = torch.tanh(query.unsqueeze(-2) + key.unsqueeze(-3))
        scores = (terms * inputs.weight.to(wide)[..., None, None, :]).sum(-1)
    if inputs.bias is not None:
        scores = scores + inputs.bias
    if allowed is not None:
        # A row without keys gets any finite scores, and then zeros with the other excluded places.
        scores = scores.where(allowed, -torch.inf).where(allowed.any(-1, keepdim=True), 0)
    weights = scores.softmax(-1)

    if inputs.centers is not None and allowed is not None:
        keys = torch.arange(key.shape[-2], device=key.device, dtype=wide)
        distance = (keys - inputs.centers[..., None]).where(allowed, 0)
        weights = weights * torch.exp(distance.square() * (-2 / config.window**2))
    if inputs.seed is not None:
        p = config.dropout_p
        weights = weights * survivors(inputs.seed, inputs.scores_shape, p)
        weights = weights * (1 / (1 - p) if p < 1 else 0)
    if allowed is None:
        context = weights @ value
    else:
        weights = weights.where(allowed, 0)
        context = (weights @ value).where(allowed.any(-1, keepdim=True), 0)
    return context.to(dtype), weights.to(dtype) if config.need_weights else None

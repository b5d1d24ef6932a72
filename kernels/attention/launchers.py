"""Launchers of the Triton attention kernels, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from recurra._attention.config import STATISTICS, AttentionConfig, Inputs, new_like
from recurra._core.caches import new_table, remember
from recurra._core.dtypes import readable
from recurra._core.launcher import signature
from recurra._core.precision import matmul_allows_tf32

from ..common.arguments import Layout, aligned, layout_of, like_new
from ..common.launch import card_of, processors, run
from . import tuning
from .plans import Backward, Forward, views

_plans = new_table()


def usable(inputs: Inputs) -> Inputs:
    """The kernels read every tensor but the lengths, seed and offsets where it lies."""
    *floats, mask = (None if tensor is None else readable(tensor) for tensor in inputs[:7])
    if mask is not None and inputs.query.dtype == torch.float64:
        # Triton 3.6 cannot compile a float64 product that depends on bytes.
        mask = mask if mask.stride(-1) else mask[..., :1]
        mask = mask.to(torch.int32, memory_format=torch.contiguous_format)
    return Inputs._make((*floats, mask, *map(aligned, inputs[7:])))


def layouts(inputs: Inputs) -> tuple[Layout | None, ...]:
    """Of the strided inputs. Calls that agree in them share their binaries."""
    plain = Inputs._make(None if tensor is None else readable(tensor) for tensor in inputs)
    return tuple([None if t is None else layout_of(t, aligns) for t, aligns in views(plain)])


def keys_to_split(config: AttentionConfig, inputs: Inputs, heads: int) -> int:
    """Enough keys that each pass divides them among programs, which takes further binaries. 0 if
    neither ever does for that many heads."""
    tiles = [tuning.constants(config, inputs, 0, backward).KEYS for backward in (False, True)]
    keys = tuning.fewest_split_keys(max(tiles)) + 3
    splits = tuning.row_splits(heads, config.band(keys), min(tiles), processors(inputs.query))
    return keys if splits > 1 else 0


def _plan(kind: Any, config: AttentionConfig, tensors: tuple[Any, ...], *more: Any) -> Any:
    """A launch plan of one kind, made once for each signature."""
    known = signature(tensors)
    key = (kind, known, config, more, matmul_allows_tf32(), card_of(tensors[0].device))
    plan = _plans.get(key)
    if plan is None:
        plan = kind(config, tensors, *more)
        if known:
            remember(_plans, key, plan)
    return plan


def plan_inference(config: AttentionConfig, inputs: Inputs) -> Forward | None:
    """None unless the kernels can read these tensors, and so all with their signature."""
    if not all(map(is_, usable(inputs), inputs)):
        return None
    return _plan(Forward, config, inputs, False, False)  # type: ignore[no-any-return]


def forward(
    config: AttentionConfig, inputs: Inputs, save: bool, keep_scores: bool
) -> tuple[tuple[Tensor, Tensor | None], Tensor | None]:
    """Gives (context, weights) and, if `save`, the reserve."""
    inputs = usable(inputs)
    plan: Forward = _plan(Forward, config, inputs, save, save and keep_scores)
    return plan.run(inputs)


def _laid_out(sums: Tensor | None, like: Tensor) -> Tensor | None:
    if sums is None:
        return None
    sums = sums.view(like.shape)
    same = like.is_contiguous() and like.dtype == sums.dtype
    return sums if same else new_like(like, like.shape[-1]).copy_(sums)


def _joined(sums: Tensor, axis: int) -> Tensor:
    return sums.squeeze(axis) if sums.shape[axis] == 1 else sums.sum(axis)


def _incoming(config: AttentionConfig, inputs: Inputs, given: Sequence[Tensor | None]) -> list[Any]:
    """However they are given, and if they are not, they get the binaries that were checked."""
    query, found = inputs.query, []
    shapes = ((*query.shape[:-1], inputs.value.shape[-1]), inputs.scores_shape)
    for grad, shape, may_align in zip(given, shapes, (True, False), strict=True):
        if grad is not None:
            grad = like_new(readable(grad), may_align)
        elif may_align or config.need_weights:
            grad = query.new_zeros(shape[-1]).expand(shape)
        found.append(grad)
    return found


def backward(
    config: AttentionConfig,
    inputs: Inputs,
    reserve: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of (context, weights), the needed ones of the first six inputs.

    The last three are in the compute dtype, and have yet to be summed over what was broadcast.
    """
    query, key, value = inputs.query, inputs.key, inputs.value
    reserve, given = aligned(reserve), (*usable(inputs), *_incoming(config, inputs, incoming))
    plan: Backward = _plan(Backward, config, given, reserve.shape[-1] - STATISTICS, needs[0])

    means = d_centers = None
    if any(needs[:2]) or any(needs[3:6]):
        means = reserve.new_empty(plan.means_shape)
        d_centers = reserve.new_empty(plan.means_shape) if needs[5] else None
        run([plan.row_sums], None, (*given, reserve, means, d_centers))
        means, d_centers = _joined(means, -1), None if d_centers is None else _joined(d_centers, -1)

    by_key = inputs.has_key_bias
    wanted = (*needs[:4], needs[4] and not by_key, needs[4] and by_key)
    sums = [reserve.new_zeros(shape) if wanted[i] else None for i, shape in enumerate(plan.sums)]
    if any(needs[:5]):
        run([plan.gradients], None, (*given, reserve, means, *sums))
    d_query, d_key, d_value, d_weight, d_bias, d_key_bias = sums
    if inputs.is_grouped:
        d_key, d_value = (
            t if t is None else t.unflatten(1, (-1, inputs.group)).sum(2) for t in (d_key, d_value)
        )
    return [
        _laid_out(None if d_query is None else _joined(d_query, 1), query),
        _laid_out(d_key, key),
        _laid_out(d_value, value),
        None if d_weight is None else d_weight.sum((0, 2)),
        d_key_bias if by_key else d_bias,
        d_centers,
    ]

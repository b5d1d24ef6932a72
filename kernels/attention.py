"""Launchers of the Triton attention kernels, for arguments that have been validated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra._spec import readable
from recurra._spec.attention import STATISTICS, Inputs, Options, new_like, new_reserve

from . import attention_backward, attention_forward
from . import attention_tuning as tuning
from .launch import launch, on_device, processors
from .operands import disguise, strided

_LONGEST = 2**30  # positions are 32-bit numbers; offsets into tensors have 64 bits


class Sizes(NamedTuple):
    """Each is disguised."""

    heads: int
    queries: int
    keys: int
    window: int
    offset: int
    dropped: int  # of 2^24 draws
    kept: int
    splits: int


# Triton 3.6 mistypes a tuple of tuples unless a constant follows them, hence each `end`.
class Described(NamedTuple):
    """The fields of `Inputs`; all but the last two are `Strided`."""

    query: Any
    key: Any
    value: Any
    weight: Any
    bias: Any
    centers: Any
    mask: Any
    key_lengths: Any
    seed: Any
    end: None = None


class Incoming(NamedTuple):
    context: Any
    weights: Any
    end: None = None


def _per_score(tensor: Tensor | None, inputs: Inputs) -> Any:
    return None if tensor is None else strided(readable(tensor).expand(inputs.scores_shape), False)


def _described(inputs: Inputs) -> Described:
    """The kernels read every tensor where it lies."""
    query, key, value, weight, _, centers, mask, lengths, seed = (
        None if tensor is None else readable(tensor) for tensor in inputs
    )
    if mask is not None and inputs.query.dtype == torch.float64:
        mask = mask.int()  # Triton 3.6 cannot compile a float64 product that depends on bytes
    return Described(
        strided(query),
        strided(key),
        strided(value),
        None if weight is None else strided(weight.view(1, -1, 1, weight.shape[-1])),
        _per_score(inputs.bias, inputs),
        None if centers is None else strided(centers.unsqueeze(-2), False),
        _per_score(mask, inputs),
        None if lengths is None else lengths.contiguous(),
        None if seed is None else seed.contiguous(),
    )


class _Call:
    """What the launches of a pass have in common."""

    def __init__(self, options: Options, inputs: Inputs, reserve: Tensor, backward: bool) -> None:
        self.query, self.described = inputs.query, _described(inputs)
        *leading, self.queries, self.keys = inputs.scores_shape
        self.heads = math.prod(leading)
        if max(self.queries, self.keys) > _LONGEST:
            raise RuntimeError(f"query and key may be at most {_LONGEST} long on a GPU")
        kept = reserve.shape[-1] - STATISTICS
        self.constants = tuning.constants(options, inputs, kept, backward)
        p = options.dropout_p
        self.scale, self.gain = options.scale, 1 / (1 - p) if p < 1 else 0.0
        self.numbers = (
            *(leading[1] if len(leading) == 2 else 1, self.queries, self.keys),
            *(max(options.window, 0), options.offset, int(p * 2**24), kept),
        )
        self.query_tiles = self.heads * -(-self.queries // self.constants.QUERIES)
        self.row_splits = tuning.row_splits(
            self.query_tiles, options.band(self.keys), self.constants.KEYS, processors(self.query)
        )

    def launch(self, kernel: Any, grid: tuple[int, int], splits: int, *arguments: Any) -> None:
        sizes = Sizes(*map(disguise, (*self.numbers, splits)))
        settings = tuning.settings(self.constants, kernel is attention_backward.gradients)
        with on_device(self.query):
            launch(kernel, grid, self.described, sizes, *arguments, **settings)


def forward(
    options: Options, inputs: Inputs, save: bool, keep_scores: bool
) -> tuple[tuple[Tensor, Tensor | None], Tensor | None]:
    """Gives (context, weights) and, if `save`, the reserve."""
    width = inputs.value.shape[-1]
    context = new_like(inputs.query, width)
    weights = inputs.query.new_empty(inputs.scores_shape) if options.need_weights else None
    reserve = new_reserve(options, inputs, options.need_weights or (save and keep_scores))
    if save:
        reserve.fill_(-torch.inf)  # a score that is out of reach is never written
    call = _Call(options, inputs, reserve, False)
    splits, partial = call.row_splits, reserve
    if splits > 1 or width > call.constants.VALUES:
        partial = reserve.new_empty(call.heads, splits, call.queries, width + STATISTICS)
    results = (call.gain, strided(context), weights, reserve, partial)
    call.launch(attention_forward.attend, (call.query_tiles, splits), splits, call.scale, *results)
    if splits > 1:
        call.launch(attention_forward.join_splits, (call.query_tiles, 1), splits, *results)
    return (context, weights), reserve if save else None


def _laid_out(sums: Tensor | None, like: Tensor) -> Tensor | None:
    if sums is None:
        return None
    sums = sums.view(like.shape)
    same = like.is_contiguous() and like.dtype == sums.dtype
    return sums if same else new_like(like, like.shape[-1]).copy_(sums)


def _joined(sums: Tensor, axis: int) -> Tensor:
    return sums.squeeze(axis) if sums.shape[axis] == 1 else sums.sum(axis)


def backward(
    options: Options,
    inputs: Inputs,
    reserve: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of (context, weights), the needed ones of the first six inputs.

    The last three are in the compute dtype, and have yet to be summed over what was broadcast.
    """
    query, key, value = inputs.query, inputs.key, inputs.value
    reserve = reserve.contiguous()
    call = _Call(options, inputs, reserve, True)
    heads, width = call.heads, query.shape[-1]
    grad_context = None if incoming[0] is None else readable(incoming[0])
    given = Incoming(strided(grad_context), _per_score(incoming[1], inputs))
    shared = (call.scale, call.gain, given, reserve)

    means = d_centers = None
    if any(needs[:2]) or any(needs[3:6]):
        shape, splits = (*query.shape[:-1], call.row_splits), call.row_splits
        means, d_centers = reserve.new_empty(shape), reserve.new_empty(shape) if needs[5] else None
        grid = (call.query_tiles, splits)
        call.launch(attention_backward.row_sums, grid, splits, *shared, means, d_centers)
        means, d_centers = _joined(means, -1), None if d_centers is None else _joined(d_centers, -1)

    query_bytes = query.numel() * reserve.element_size() * needs[0]
    splits = tuning.key_splits(
        heads, call.keys, call.constants.KEYS, query_bytes, processors(query)
    )
    shapes = (
        *((heads, splits, call.queries, width), key.shape, value.shape),
        *((query.shape[0], heads // query.shape[0], splits, width), inputs.scores_shape),
    )
    sums = [reserve.new_zeros(shape) if needs[i] else None for i, shape in enumerate(shapes)]
    if any(needs[:5]):
        call.launch(attention_backward.gradients, (heads, splits), splits, *shared, means, *sums)
    d_query, d_key, d_value, d_weight, d_bias = sums
    return [
        _laid_out(None if d_query is None else _joined(d_query, 1), query),
        _laid_out(d_key, key),
        _laid_out(d_value, value),
        None if d_weight is None else d_weight.sum((0, 2)),
        d_bias,
        d_centers,
    ]

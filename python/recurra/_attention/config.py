"""An attention call, as every backend takes it.

Letters: B sequences, H heads (an axis that may be absent), Q queries, K keys, widths D of the
queries and keys and V of the values. The keys and values have H / G heads, each of which a group
of G consecutive query heads shares.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from recurra._core import memory
from recurra._core.dtypes import compute_dtype
from recurra._core.modes import is_known

# A row of the reserve begins with its largest score and the sum of the exponentials.
STATISTICS = 2
# A wider window covers every sequence, and a query that is further away lies past every key.
FARTHEST = 2**40
# Scores are kept for the backward pass while a query's are at most this many times its own size.
# So memory stays linear in the lengths, and beyond that the scores are computed again.
_KEPT_WIDTHS = 4


class Inputs(NamedTuple):
    query: Tensor  # (B, H, Q, D)
    key: Tensor  # (B, H / G, K, D)
    value: Tensor  # (B, H / G, K, V)
    weight: Tensor | None = None  # (D) or (H, D); its presence selects the additive score
    bias: Tensor | None = None  # broadcasts to (B, H, Q, K), as `mask` does
    centers: Tensor | None = None  # (B, H, Q), in the compute dtype
    mask: Tensor | None = None
    key_lengths: Tensor | None = None  # (B), int64
    seed: Tensor | None = None  # of the dropout: (2), int64, each below 2^31
    offsets: Tensor | None = None  # (B), int64: each sequence's, on top of the config's

    @property
    def is_grouped(self) -> bool:
        return bool(self.query.dim() == 4 and self.query.shape[1] != self.key.shape[1])

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.key.shape[1] if self.is_grouped else 1

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:-1], self.key.shape[-2]

    @property
    def has_key_bias(self) -> bool:
        """Whether several queries share the bias. Its gradient is then summed over them at once."""
        bias = self.bias
        return bias is not None and self.query.shape[-2] > 1 and bias.shape[-2:-1] in ((), (1,))

    @property
    def bias_sums_shape(self) -> tuple[int, ...]:
        """Of the bias's gradient, as a kernel gives it."""
        *leading, queries, keys = self.scores_shape
        return *leading, 1 if self.has_key_bias else queries, keys

    def kernel_needs(self, needs: Sequence[bool]) -> tuple[bool, ...]:
        """A bias that a query's keys share has no effect on its softmax, and a gradient of zero."""
        varies = self.bias is not None and self.bias.shape[-1] == self.key.shape[-2]
        return *needs[:4], needs[4] and varies, *needs[5:]

    @property
    def is_empty(self) -> bool:
        return bool(self.query.numel() == 0 or self.value.numel() == 0)


class AttentionConfig(NamedTuple):
    scale: float = 1.0
    causal: bool = False
    window: int = -1  # negative for none
    offset: int = 0  # the position of the first query, for `causal` and `window`
    dropout_p: float = 0.0
    need_weights: bool = False

    def band(self, keys: int) -> int:
        """The most keys that one query can attend to."""
        return keys if self.window < 0 else torch.sym_min(keys, 2 * self.window + 1)


def new_like(tensor: Tensor, width: int) -> Tensor:
    """An empty tensor with rows of another width, which lie in the order of `tensor`'s.

    Heads that were cut from one projection can then be joined again without a copy.
    """
    shape = (*tensor.shape[:-1], width)
    if tensor.is_contiguous():
        return memory.new_empty(tensor, shape)
    if type(tensor) is Tensor and not is_compiling():
        return memory.new_empty(tensor, shape, None, _dense_strides(shape, tensor.stride()))
    order = _order(tensor.stride())
    return torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)


def new_gradient(index: int, tensor: Tensor) -> Tensor:
    """Of an op's argument. The first three are the query, key and value."""
    return new_like(tensor, tensor.shape[-1]) if index < 3 else tensor.new_empty(tensor.shape)


def _order(strides: Sequence[int]) -> list[int]:
    """The axes from the outermost to the innermost, which is the last."""
    order = [0]
    for axis in range(1, len(strides) - 1):  # sorted() cannot take symbolic strides
        place = len(order)
        while place and 0 < strides[order[place - 1]] < strides[axis]:
            place -= 1
        order.insert(place, axis)
    return [*order, len(strides) - 1]


@lru_cache(maxsize=256)
def _dense_strides(shape: tuple[int, ...], like: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(_order(like)):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def new_reserve(config: AttentionConfig, inputs: Inputs, keep_scores: bool) -> Tensor:
    """For each query its statistics and, if they are kept, the scores in its window."""
    query, kept = inputs.query, config.band(inputs.key.shape[-2]) if keep_scores else 0
    shape = (*query.shape[:-1], STATISTICS + kept)
    return memory.new_empty(query, shape, compute_dtype(query.dtype))


def keeps_scores(config: AttentionConfig, inputs: Inputs, on_gpu: bool) -> bool:
    if config.need_weights:
        return True
    if inputs.weight is None and on_gpu:  # tensor cores are quicker than memory
        return False
    limit = _KEPT_WIDTHS * inputs.query.shape[-1]
    narrow = config.window >= 0 and is_known(2 * config.window < limit)
    return narrow or is_known(inputs.key.shape[-2] <= limit)

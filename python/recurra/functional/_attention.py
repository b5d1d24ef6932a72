"""Additive and dot attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra._attention.call import attend
from recurra._attention.validate import split_offset


def additive_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor,
    *,
    mask: Tensor | None = None,
    key_lengths: Tensor | Sequence[int] | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    centers: Tensor | None = None,
    dropout_p: float = 0.0,
    need_weights: bool = False,
    query_offset: int | Tensor | Sequence[int] = 0,
) -> tuple[Tensor, Tensor | None]:
    """Attention with the score sum_d weight_d * tanh(query_d + key_d): gives `context, weights`.

    Args:
        query: (B, [heads,] Q, D), already projected.
        key: (B, [heads,] K, D), already projected. It may have fewer heads than the query, whose
            consecutive heads then share one.
        value: (B, [heads,] K, V), with the key's heads.
        weight: (D) or (heads, D).
        mask: bool, broadcast to (B, [heads,] Q, K). True means attend. With heads, a mask for
            each sequence needs an axis of size 1 for them.
        key_lengths: (B) integers. Later keys are padding.
        bias: added to the scores, and broadcast as `mask` is. -inf excludes a key.
        causal: query i attends to keys up to i.
        window: query i attends to keys within this distance of i.
        centers: (B, [heads,] Q) real positions p that take the place of i for the window. The
            softmax is then multiplied by exp(-(key - p)^2 / (2 (window / 2)^2)).
        dropout_p: the probability of dropping a weight. Pass 0 for evaluation.
        need_weights: whether to return the (B, [heads,] Q, K) weights, rather than None.
        query_offset: an integer, or (B). Query i stands at position i + query_offset, for `causal`
            and `window`.

    A query with no key gives zeros. Nothing in a key or value that no query attends to, NaN
    included, reaches an output or a gradient.
    """
    if weight is None:
        raise TypeError("weight must be a Tensor, got NoneType")
    rest = (mask, key_lengths, bias, causal, window, centers, dropout_p, need_weights)
    return _attend(query_offset, query, key, value, weight, 1.0, *rest)


def dot_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    key_lengths: Tensor | Sequence[int] | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    centers: Tensor | None = None,
    dropout_p: float = 0.0,
    need_weights: bool = False,
    query_offset: int | Tensor | Sequence[int] = 0,
) -> tuple[Tensor, Tensor | None]:
    """Attention with the score scale * (query . key): gives `context, weights`.

    `scale=None` means 1 / sqrt(D). The other arguments are those of `additive_attention`.
    """
    rest = (mask, key_lengths, bias, causal, window, centers, dropout_p, need_weights)
    return _attend(query_offset, query, key, value, None, scale, *rest)


def _attend(query_offset: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    if type(query_offset) is int and query_offset == 0:
        return attend(*arguments)
    offset, offsets = split_offset(arguments[0], query_offset)
    return attend(*arguments, offset=offset, offsets=offsets)  # type: ignore[misc]

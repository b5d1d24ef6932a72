"""Multi-head attention on projections whose heads are still joined."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from recurra._attention import cpu, sdpa
from recurra._attention.call import attend
from recurra._attention.op import AttentionOp
from recurra._core import modes
from recurra._core.dtypes import compute_dtype
from recurra._core.profiling import named
from recurra._core.routing import FAST_SETTINGS, settings


def split(product: Tensor, count: int, heads: int, batch_first: bool) -> Any:
    """(B, T, count * heads * D) or (T, B, ...), to `count` tensors of (B, heads, T, D).

    Torch-Pruning would take a `chunk` for a split of channels, and never finish.
    """
    outer, inner, width = product.shape
    sizes, order = (heads, width // (count * heads)), (0, 2, 1, 3) if batch_first else (1, 2, 0, 3)
    if count == 1:
        return [product.reshape(outer, inner, *sizes).permute(order)]
    return [part.permute(order) for part in product.reshape(outer, inner, count, *sizes).unbind(2)]


def attend_joined(
    parts: Any,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    dropout_p: float,
    need_weights: bool,
    gives_batch_first: bool,
    owner: object,
) -> tuple[Tensor, Any]:
    """From the split query, key and value, the context with its heads joined, and the weights."""
    query, key, value = parts
    if bias is not None and bias.dtype != query.dtype:
        bias = bias.to(compute_dtype(query.dtype))
    context, weights = attend(
        *(query, key, value, None, None, mask, None, bias, causal),
        dropout_p=dropout_p,
        need_weights=need_weights,
        owner=owner,
    )
    joined = context.transpose(1, 2) if gives_batch_first else context.permute(2, 0, 1, 3)
    return joined.flatten(2), weights


def attend_to_itself(product: Tensor, heads: int, batch_first: bool, *rest: Any) -> Any:
    """`product` has the query, key and value; the rest is as for `attend_joined`.

    In CPU inference the native entry splits and joins the heads, because those views would take a
    third of a small call.
    """
    mask, bias, causal, dropout_p, need_weights, gives_batch_first, _ = rest
    lean = modes.is_plain_eager() and settings() in FAST_SETTINGS and product.is_cpu
    if lean and not (dropout_p or modes.needs_gradient((product, bias))):
        shape = product.shape
        dense, length = mask is None and bias is None and not need_weights, shape[batch_first]
        if not (dense and sdpa.is_faster_on_a_cpu(product.dtype, length, length)):
            config = (max(shape[2] // (3 * heads), 1) ** -0.5, causal, -1, 0, 0.0, need_weights)
            given = (config, product, heads, batch_first, gives_batch_first, mask, bias)
            if found := named(AttentionOp.NAME, product, cpu.try_self_attention, *given):
                return found
    return attend_joined(split(product, 3, heads, batch_first), *rest)

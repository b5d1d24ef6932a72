"""Handing dense dot attention to torch's scaled_dot_product_attention, where that is faster."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from recurra._attention.config import AttentionConfig, Inputs
from recurra._attention.op import AttentionOp
from recurra._attention.reference import attended, without_padding
from recurra._compat import has_avx512_bfloat16
from recurra._core import modes
from recurra._core.autograd import twice_differentiable

# On a CPU, fewer queries do not pay for transposing the keys, and more keys leave the cache.
_FEWEST_QUERIES, _MOST_KEYS = 32, 2048
# With less than a vector of keys, torch's CPU kernel turns a row of NaN into zeros.
_FEWEST_KEYS = 16
# On a GPU, torch's fused kernels take no wider head, and no more heads or sequences.
_WIDEST, _MOST_PROGRAMS = 256, 65535
# Up to this many keys, recurra has a CPU kernel for short heads, and less to do in Python.
_SHORT = 32
HAS_BFLOAT16 = has_avx512_bfloat16()


def could_run(config: AttentionConfig, tensors: Sequence[Any]) -> bool:
    """By the options alone. `tensors` are the fields of `Inputs`, and need not be valid."""
    query, _, _, weight, bias, centers, mask, lengths, seed, offsets = tensors
    if config.need_weights or config.window >= 0 or config.offset != 0 or offsets is not None:
        return False
    if config.scale < 1e-30:  # unless it is positive in float32, torch's causal kernel gives NaN
        return False
    if weight is not None or centers is not None or lengths is not None or seed is not None:
        return False
    # On a CPU, dropout takes torch off its fused kernel, and recurra's skips what a mask pads.
    return bool(query.is_cuda or (mask is None and bias is None and not config.dropout_p))


def can_run(config: AttentionConfig, inputs: Inputs) -> bool:
    """Whether one of torch's fused kernels takes the call, and keeps recurra's promises."""
    if not could_run(config, inputs):
        return False
    query, known = inputs.query, modes.is_known
    keys, width = inputs.key.shape[-2:]
    if known(query.shape[-2] == 1) or inputs.value.shape[-1] != width:
        return False
    if known(query.numel() == 0) or known(keys == 0):
        return False
    if inputs.is_grouped and not _takes_groups(config, inputs):
        return False
    if not query.is_cuda:
        return known(keys >= _FEWEST_KEYS)
    fused = query.dtype != torch.float64 and width <= _WIDEST and width % 8 == 0
    return fused and is_safe_on_a_gpu(config, inputs)


def _takes_groups(config: AttentionConfig, inputs: Inputs) -> bool:
    """Only torch's flash kernel does. Its others would copy the keys, and keep every score."""
    query = inputs.query
    if not query.is_cuda or query.dtype.itemsize != 2:
        return False
    square = not config.causal or modes.is_known(query.shape[-2] <= inputs.key.shape[-2])
    return square and inputs.mask is None and inputs.bias is None


def may_win(tensors: Sequence[Any]) -> bool:
    """For a CPU call with a valid query, whose other tensors have not been checked."""
    key = tensors[1]
    if type(key) not in modes.PLAIN_TYPES or key.is_nested or key.dim() < 3:
        return True
    return is_faster(tensors)


def is_faster(inputs: Sequence[Any]) -> bool:
    """For a call that it can run. On a GPU this is the fixed rule, for when nothing is measured."""
    query = inputs[0]
    return query.is_cuda or is_faster_on_a_cpu(query.dtype, query.shape[-2], inputs[1].shape[-2])


def is_faster_on_a_cpu(dtype: torch.dtype, queries: int, keys: int) -> bool:
    known = modes.is_known
    if known(keys <= _SHORT):
        return False
    if dtype.itemsize == 2:  # torch needs the hardware's products to be quick in 16 bits
        return dtype == torch.bfloat16 and HAS_BFLOAT16
    return known(queries < _FEWEST_QUERIES) or known(keys > _MOST_KEYS)


def is_safe_on_a_gpu(config: AttentionConfig, inputs: Inputs) -> bool:
    """Whether torch's CUDA kernels can take the call, and keep recurra's promises."""
    query, bias = inputs.query, inputs.bias
    if torch.are_deterministic_algorithms_enabled():  # their backward pass uses atomics
        return False
    if any(modes.is_known(size > _MOST_PROGRAMS) for size in query.shape[:-2]):
        return False
    if bias is None and inputs.mask is None:
        return True
    if config.causal or modes.is_known(query.shape[-2] * inputs.key.shape[-2] >= 2**31):
        return False  # the one mask that they take would have to be built, or is too large
    # A bias would be rounded to 16 bits; and they crash if it alone wants a gradient.
    alone = modes.needs_gradient([bias]) and not modes.needs_gradient(inputs[:3])
    return bias is None or (bias.dtype == query.dtype and not alone)


def attend(config: AttentionConfig, inputs: Inputs) -> Tensor:
    """The context, with recurra's promises about padding and about double backward."""
    query, key, value = inputs.query, inputs.key, inputs.value
    mask = has_keys = None
    if inputs.mask is not None or inputs.bias is not None:
        allowed: Any = attended(config, inputs)
        query, key, value = without_padding(allowed, query, key, value)
        has_keys = allowed.any(-1, keepdim=True)
        mask = allowed | ~has_keys
        if inputs.bias is not None:
            mask = inputs.bias.to(query.dtype).where(allowed, -torch.inf).where(has_keys, 0)
            # torch saves max + log(sum) for its backward pass, where a huge max swallows the rest.
            top = mask.detach().amax(-1, keepdim=True)
            mask = mask - top.where(top.abs() > 1e3, 0)
        mask = mask.expand(*mask.shape[:-1], key.shape[-2]).contiguous()
    elif config.causal:
        key, value = key[..., : query.shape[-2], :], value[..., : query.shape[-2], :]

    if inputs.query.dim() == 3:  # torch's fused kernels need an axis of heads
        query, key, value = query[:, None], key[:, None], value[:, None]
        mask = None if mask is None else mask[:, None]
    causal = config.causal and mask is None
    context = scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        config.dropout_p,
        causal,
        scale=config.scale,
        enable_gqa=inputs.is_grouped,
    )
    if inputs.query.dim() == 3:
        context = context.squeeze(1)
    if has_keys is not None:
        context = context.where(has_keys, 0)
    if config.dropout_p:
        return context
    reference = AttentionOp(config, False).reference
    return twice_differentiable(reference, (context, None), inputs)[0]  # type: ignore[no-any-return]

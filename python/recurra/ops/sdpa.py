"""Handing dense dot attention to torch's scaled_dot_product_attention, where that is faster."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from recurra._spec.attention import Inputs, Options
from recurra.ops import routing
from recurra.ops.attention_call import Attention
from recurra.ops.differentiable import twice_differentiable
from recurra.reference.attention import attended, without_padding

# On a CPU, fewer queries do not pay for transposing the keys, and more keys leave the cache.
_FEWEST_QUERIES, _MOST_KEYS = 32, 2048
# With less than a vector of keys, torch's CPU kernel turns a row of NaN into zeros.
_FEWEST_KEYS = 16
# On a GPU, torch's fused kernels take no wider head, and no more heads or sequences.
_WIDEST, _MOST_PROGRAMS = 256, 65535
_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def could_run(options: Options, tensors: Sequence[Any]) -> bool:
    """By the options alone. `tensors` are the fields of `Inputs`, and need not be valid."""
    query, _, _, weight, bias, centers, mask, lengths, seed = tensors
    if options.need_weights or options.window >= 0 or options.offset != 0:
        return False
    if options.scale < 1e-30:  # unless it is positive in float32, torch's causal kernel gives NaN
        return False
    if weight is not None or centers is not None or lengths is not None or seed is not None:
        return False
    # On a CPU, dropout takes torch off its fused kernel, and recurra's skips what a mask pads.
    return bool(query.is_cuda or (mask is None and bias is None and not options.dropout_p))


def can_run(options: Options, inputs: Inputs) -> bool:
    """Whether one of torch's fused kernels takes the call, and keeps recurra's promises."""
    if not could_run(options, inputs):
        return False
    query, known = inputs.query, routing.is_known
    keys, width = inputs.key.shape[-2:]
    if known(query.shape[-2] == 1) or inputs.value.shape[-1] != width:
        return False
    if known(query.numel() == 0) or known(keys == 0):
        return False
    if not query.is_cuda:
        return known(keys >= _FEWEST_KEYS)
    fused = query.dtype != torch.float64 and width <= _WIDEST and width % 8 == 0
    return fused and is_safe_on_a_gpu(options, inputs)


def is_faster(inputs: Inputs) -> bool:
    """For a call that it can run. On a GPU this is the fixed rule, for when nothing is measured."""
    query, known = inputs.query, routing.is_known
    if query.is_cuda:
        return True
    if query.dtype.itemsize == 2:  # torch needs the hardware's products to be quick in 16 bits
        return query.dtype == torch.bfloat16 and _HAS_BFLOAT16
    return known(query.shape[-2] < _FEWEST_QUERIES) or known(inputs.key.shape[-2] > _MOST_KEYS)


def is_safe_on_a_gpu(options: Options, inputs: Inputs) -> bool:
    """Whether torch's CUDA kernels can take the call, and keep recurra's promises."""
    query, bias = inputs.query, inputs.bias
    if torch.are_deterministic_algorithms_enabled():  # their backward pass uses atomics
        return False
    if any(routing.is_known(size > _MOST_PROGRAMS) for size in query.shape[:-2]):
        return False
    if bias is None and inputs.mask is None:
        return True
    if options.causal or routing.is_known(query.shape[-2] * inputs.key.shape[-2] >= 2**31):
        return False  # the one mask that they take would have to be built, or is too large
    # A bias would be rounded to 16 bits; and they crash if it alone wants a gradient.
    alone = routing.needs_gradient([bias]) and not routing.needs_gradient(inputs[:3])
    return bias is None or (bias.dtype == query.dtype and not alone)


def attend(options: Options, inputs: Inputs) -> Tensor:
    """The context, with recurra's promises about padding and about double backward."""
    query, key, value = inputs.query, inputs.key, inputs.value
    mask = has_keys = None
    if inputs.mask is not None or inputs.bias is not None:
        allowed: Any = attended(options, inputs)
        query, key, value = without_padding(allowed, query, key, value)
        has_keys = allowed.any(-1, keepdim=True)
        mask = allowed | ~has_keys
        if inputs.bias is not None:
            mask = inputs.bias.to(query.dtype).where(allowed, -torch.inf).where(has_keys, 0)
            # torch saves max + log(sum) for its backward pass, where a huge max swallows the rest.
            top = mask.detach().amax(-1, keepdim=True)
            mask = mask - top.where(top.abs() > 1e3, 0)
        mask = mask.expand(*mask.shape[:-1], key.shape[-2]).contiguous()
    elif options.causal:
        key, value = key[..., : query.shape[-2], :], value[..., : query.shape[-2], :]

    if inputs.query.dim() == 3:  # torch's fused kernels need an axis of heads
        query, key, value = query[:, None], key[:, None], value[:, None]
        mask = None if mask is None else mask[:, None]
    causal = options.causal and mask is None
    context = scaled_dot_product_attention(
        query, key, value, mask, options.dropout_p, causal, scale=options.scale
    )
    if inputs.query.dim() == 3:
        context = context.squeeze(1)
    if has_keys is not None:
        context = context.where(has_keys, 0)
    if options.dropout_p:
        return context
    reference = Attention(options, False).reference
    return twice_differentiable(reference, (context, None), inputs)[0]  # type: ignore[no-any-return]

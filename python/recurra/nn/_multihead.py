"""MultiheadAttention. What _options.py says of attributes holds here too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional
from torch.nn.modules import activation

from recurra._attention.projected import attend_joined, attend_to_itself, split
from recurra._attention.sdpa import HAS_BFLOAT16
from recurra._compat import has_joint_projection
from recurra._core import modes, routing
from recurra.nn._encoder import EncoderMask
from recurra.nn._memory import split_heads
from recurra.nn._multihead_checks import check_call
from recurra.nn._tracing import DropIn, divert

# With fewer, the projections take most of the time on either side.
_FEWEST_BFLOAT16_KEYS = 64


class MultiheadAttention(DropIn, activation.MultiheadAttention):
    """`torch.nn.MultiheadAttention` on fused kernels, with the same arguments and parameters.

    Where torch gives NaN, for a query whose keys are all masked or for NaN in a masked key, this
    gives what the unmasked keys do: with none, the context and the weights are zeros. In
    self-attention a padded position is also a query, so its NaN still reaches the gradients.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        rest = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        if isinstance(query, Proxy) or not isinstance(self, DropIn):
            return divert(self, activation.MultiheadAttention, query, key, value, *rest)
        for tensor in (query, key, value):
            if isinstance(tensor, Tensor) and tensor.is_nested:
                routing.leave_to_stock(self, "nested tensors")
                return super().forward(query, key, value, *rest)

        # torch believes the hint in just this case, and then ignores the mask.
        causal = bool(is_causal) and key_padding_mask is None and not need_weights
        check_call(self, query, key, value, key_padding_mask, attn_mask, bool(is_causal), causal)
        batched, itself = query.dim() == 3, key is query and value is query
        axis = int(batched and self.batch_first)  # of the length
        mask, bias = _masks(self, key_padding_mask, None if causal else attn_mask)
        fused = bool(axis) and itself and bias is None and _has_fast_path(self, query)
        if (
            HAS_BFLOAT16
            and mask is None
            and bias is None
            and _loses(self, key, fused or need_weights)
        ):
            routing.leave_to_stock(self, "it uses the processor's bfloat16 products")
            return super().forward(query, key, value, *rest)
        if not itself and modes.may_differentiate():
            key, value = _without_padding(key, value, mask, bias, axis)

        # A later `view`, and the mask of a later dropout, depend on the output's order in memory.
        how = (causal, self.dropout if self.training else 0.0, bool(need_weights), fused, self)
        has_extra_keys = self.bias_k is not None or self.add_zero_attn
        if itself and has_joint_projection(self) and not has_extra_keys:
            product = _linear(query, self.in_proj_weight, self.in_proj_bias)
            context, weights = attend_to_itself(
                product, self.num_heads, bool(axis), mask, bias, *how
            )
        else:
            q, k, v = _project(self, query, key, value, bool(axis))
            if has_extra_keys:
                k, v, mask, bias = _with_extra_keys(self, k, v, mask, bias)
            context, weights = attend_joined((q, k, v), mask, bias, *how)

        out = self.out_proj
        output = functional.linear(context, out.weight, out.bias)
        if not batched:
            output = output.squeeze(1)
        elif axis and not fused:
            output = output.transpose(0, 1)
        if weights is None:
            return output, None
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights if batched else weights[0]

    def merge_masks(
        self, attn_mask: Tensor | None, key_padding_mask: Tensor | None, query: Tensor
    ) -> tuple[Tensor | None, int | None]:
        """As torch's. `TransformerEncoderLayer` calls it just before its fused op."""
        merged, kind = super().merge_masks(attn_mask, key_padding_mask, query)
        return None if merged is None else EncoderMask.of(merged, self), kind


def _masks(
    module: MultiheadAttention, padding: Tensor | None, attn_mask: Tensor | None
) -> tuple[Any, Any]:
    """torch's two masks, where True excludes and numbers are added, as 4-D (mask, bias)."""
    given, heads = [], module.num_heads
    if padding is not None:
        given.append(padding[:, None, None] if padding.dim() == 2 else padding[None, None, None])
    if attn_mask is not None and attn_mask.dim() == 3:
        given.append(attn_mask.reshape(attn_mask.shape[0] // heads, heads, *attn_mask.shape[1:]))
    elif attn_mask is not None:
        given.append(attn_mask[None, None])
    mask = bias = None
    for tensor in given:
        if tensor.dtype == torch.bool:
            mask = ~tensor if mask is None else mask & ~tensor
        else:
            bias = tensor if bias is None else bias + tensor
    return mask, bias


def _without_padding(
    key: Tensor, value: Tensor, mask: Any, bias: Any, axis: int
) -> tuple[Tensor, Tensor]:
    """The gradient of a projection multiplies padding by zero, which would keep a NaN."""
    if bias is not None:
        mask = bias != -torch.inf if mask is None else mask & (bias != -torch.inf)
    if mask is None:
        return key, value
    used = mask.flatten(1, 2).any(1)[..., None]
    used = used.transpose(0, 1 - axis) if key.dim() == 3 else used[0]
    cleared = key.where(used, 0)
    return cleared, cleared if value is key else value.where(used, 0)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An unbatched input becomes a time-major batch of one."""
    return functional.linear(x if x.dim() == 3 else x[:, None], weight, bias)


def _project(
    module: MultiheadAttention, query: Tensor, key: Tensor, value: Tensor, batch_first: bool
) -> list[Tensor]:
    """Each as (B, heads, length, D). A key that is also the value shares its product."""
    joint, bias = has_joint_projection(module), module.in_proj_bias
    counts = [1, 2] if joint and key is value else [1, 1, 1]
    sizes = [count * module.embed_dim for count in counts]
    apart = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight) if not joint else ()
    weights: Any = apart or module.in_proj_weight.split(sizes)
    biases: Any = [None] * 3 if bias is None else bias.split(sizes)
    products = zip(map(_linear, (query, key, value), weights, biases), counts, strict=True)
    return [x for y, count in products for x in split(y, count, module.num_heads, batch_first)]


def _has_fast_path(module: MultiheadAttention, query: Tensor) -> bool:
    """Whether torch would run batch-first self-attention as one op, whose output is batch-major."""
    if module.training or module.num_heads % 2 or module.bias_k is not None or module.add_zero_attn:
        return False
    if not has_joint_projection(module) or (bias := module.in_proj_bias) is None:
        return False
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    if not modes.may_differentiate():
        return True
    weights = (module.in_proj_weight, bias, module.out_proj.weight, module.out_proj.bias)
    return not modes.is_tracing() and not modes.needs_gradient((query, *weights))


def _loses(module: MultiheadAttention, key: Tensor, has_scores: bool) -> bool:
    """On a CPU with bfloat16 products, for a call without masks. Where torch would hold all the
    scores, it takes them from a GEMM that is faster than recurra's, which works in float32."""
    if not (has_scores and key.dtype == torch.bfloat16 and key.is_cpu and modes.is_plain_eager()):
        return False
    keys = key.shape[int(key.dim() == 3 and module.batch_first)]
    drops = module.training and module.dropout
    return keys >= _FEWEST_BFLOAT16_KEYS and not (drops or routing.settings().forced)


def _with_extra_keys(
    module: MultiheadAttention, k: Tensor, v: Tensor, mask: Any, bias: Any
) -> tuple[Tensor, Tensor, Any, Any]:
    """Those of `add_bias_kv` and `add_zero_attn`, which no mask hides."""
    extra = []
    if module.bias_k is not None and module.bias_v is not None:
        extra.append((module.bias_k, module.bias_v))
    if module.add_zero_attn:
        extra.append((k.new_zeros(1, 1, module.embed_dim),) * 2)

    def joined(x: Tensor, index: int) -> Tensor:
        rows = (split_heads(pair[index].to(x.dtype), module.num_heads) for pair in extra)
        return torch.cat([x, *(row.expand(x.shape[0], -1, -1, -1) for row in rows)], 2)

    mask = None if mask is None else functional.pad(mask, (0, len(extra)), value=True)
    bias = None if bias is None else functional.pad(bias, (0, len(extra)))
    return joined(k, 0), joined(v, 1), mask, bias

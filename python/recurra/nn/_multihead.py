"""MultiheadAttention. What _options.py says of attributes holds here too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional

from recurra._attention.call import attend
from recurra._compat import check_multihead_shapes, has_joint_projection
from recurra._core import checks, modes, routing
from recurra._core.dtypes import compute_dtype
from recurra.nn._memory import split_heads
from recurra.nn._tracing import Unscriptable, trace


class MultiheadAttention(Unscriptable, torch.nn.MultiheadAttention):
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
        if isinstance(query, Proxy):
            return trace(self, torch.nn.MultiheadAttention, query, key, value, *rest)
        if any(isinstance(t, Tensor) and t.is_nested for t in (query, key, value)):
            routing.leave_to_stock(self, "nested tensors")
            return super().forward(query, key, value, *rest)

        axis = _check(self, query, key, value, key_padding_mask, attn_mask, is_causal)
        batched, heads = query.dim() == 3, self.num_heads
        # torch believes the hint in just this case, and then ignores the mask.
        causal = bool(is_causal) and key_padding_mask is None and not need_weights
        mask, bias = _masks(self, key_padding_mask, None if causal else attn_mask)
        itself = key is query and value is query
        if modes.may_differentiate() and not itself:
            key, value = _without_padding(key, value, mask, bias, axis)

        projected = _project(self, query, key, value)
        q, k, v = (x.transpose(0, 1 - axis) if batched else x[None] for x in projected)
        k, v, mask, bias = _with_extra_keys(self, k, v, mask, bias)
        if bias is not None and bias.dtype != q.dtype:
            bias = bias.to(compute_dtype(q.dtype))
        q, k, v = (split_heads(x, heads) for x in (q, k, v))
        context, weights = attend(
            *(q, k, v, None, None, mask, None, bias, causal),
            dropout_p=self.dropout if self.training else 0.0,
            need_weights=bool(need_weights),
            owner=self,
        )

        joined = context.transpose(1, 2).flatten(2)
        # A later `view`, and the mask of a later dropout, depend on the output's order in memory.
        if not batched:
            output = _project_out(self, joined[0])
        elif axis and itself and bias is None and _has_fast_path(self, query):
            output = _project_out(self, joined)
        else:
            output = _project_out(self, joined.transpose(0, 1)).transpose(0, axis)
        if weights is None:
            return output, None
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights if batched else weights[0]


def _check(
    module: MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
) -> int:
    """Raises torch's types of exception. Gives the axis of the length."""
    modes.quiet_tracer()
    masks = {"key_padding_mask": padding, "attn_mask": attn_mask}
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.check_tensor(name, tensor)
    for name, mask in masks.items():
        if mask is not None:
            checks.check_tensor(name, mask)
            checks.check_device(name, mask, query, "query")
            if mask.dtype != torch.bool and not mask.is_floating_point():
                raise AssertionError(f"only bool and floating types of {name} are supported")
    check_multihead_shapes(query, key, value, padding, attn_mask, module.num_heads)
    if is_causal and attn_mask is None:
        raise RuntimeError("Need attn_mask if specifying the is_causal hint.")
    if query.shape[-1] != module.embed_dim:
        raise AssertionError(
            f"query: was expecting embedding dimension of {module.embed_dim}, "
            f"but got {query.shape[-1]}"
        )
    same = has_joint_projection(module)
    if key.shape[:-1] != value.shape[:-1] or (same and key.shape != value.shape):
        raise AssertionError(f"key shape {key.shape} does not match value shape {value.shape}")
    widths = (module.embed_dim,) * 2 if same else (module.kdim, module.vdim)
    for name, tensor, width in zip(("key", "value"), (key, value), widths, strict=True):
        if tensor.shape[-1] != width:
            raise RuntimeError(f"{name} must be {width} wide, got {list(tensor.shape)}")

    batched = query.dim() == 3
    axis = int(batched and module.batch_first)
    batch = query.shape[1 - axis] if batched else 1
    if batched and key.shape[1 - axis] != batch:
        raise RuntimeError(
            f"query {list(query.shape)} and key {list(key.shape)} must have the same batch"
        )
    lengths = (query.shape[axis], key.shape[axis])
    if attn_mask is not None:
        rank = attn_mask.dim()
        wanted = lengths if rank == 2 else (batch * module.num_heads, *lengths)
        if attn_mask.shape != wanted:
            raise RuntimeError(
                f"The shape of the {rank}D attn_mask is {attn_mask.shape}, but should be {wanted}."
            )
    if padding is not None and padding.shape != (batch, lengths[1])[not batched :]:
        raise AssertionError(
            f"key_padding_mask {list(padding.shape)} does not fit key {list(key.shape)}"
        )
    return axis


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


def _project(module: MultiheadAttention, query: Tensor, key: Tensor, value: Tensor) -> Any:
    """Inputs that are one tensor share a product."""
    linear, size, bias = functional.linear, module.embed_dim, module.in_proj_bias
    if not has_joint_projection(module):
        weights: Any = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
        sizes = [size] * 3
    elif query is key and key is value:
        return linear(query, module.in_proj_weight, bias).chunk(3, -1)
    else:
        sizes = [size, 2 * size] if key is value else [size] * 3
        weights = module.in_proj_weight.split(sizes)
    biases: Any = [None] * len(sizes) if bias is None else bias.split(sizes)
    products = list(map(linear, (query, key, value), weights, biases))
    return products if len(products) == 3 else [products[0], *products[1].chunk(2, -1)]


def _project_out(module: MultiheadAttention, joined: Tensor) -> Tensor:
    return functional.linear(joined, module.out_proj.weight, module.out_proj.bias)


def _has_fast_path(module: MultiheadAttention, query: Tensor) -> bool:
    """Whether torch would run batch-first self-attention as one op, whose output is batch-major."""
    plain = module.bias_k is None and not module.add_zero_attn and has_joint_projection(module)
    if module.training or module.num_heads % 2 or module.in_proj_bias is None or not plain:
        return False
    weights = (module.in_proj_weight, module.in_proj_bias, *module.out_proj.parameters())
    allowed = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    return allowed and not modes.is_tracing() and not modes.needs_gradient((query, *weights))


def _with_extra_keys(
    module: MultiheadAttention, k: Tensor, v: Tensor, mask: Any, bias: Any
) -> tuple[Tensor, Tensor, Any, Any]:
    """Those of `add_bias_kv` and `add_zero_attn`, which no mask hides."""
    extra = []
    if module.bias_k is not None and module.bias_v is not None:
        extra.append((module.bias_k, module.bias_v))
    if module.add_zero_attn:
        extra.append((k.new_zeros(1, 1, module.embed_dim),) * 2)
    if not extra:
        return k, v, mask, bias
    k, v = (
        torch.cat([x, *(pair[i].to(x.dtype).expand(x.shape[0], 1, -1) for pair in extra)], 1)
        for i, x in enumerate((k, v))
    )
    mask = None if mask is None else functional.pad(mask, (0, len(extra)), value=True)
    return k, v, mask, None if bias is None else functional.pad(bias, (0, len(extra)))

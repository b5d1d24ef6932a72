"""Importing this registers `attn_implementation="recurra"` with Hugging Face's transformers.

On a CPU, windows, packed documents, biases, soft caps and dropout run on recurra's kernels. Plain
dense attention stays with transformers' own "sdpa" function, as does most of what runs on a GPU.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

from recurra._attention.sdpa import HAS_BFLOAT16
from recurra._compat import constant_to_dynamo
from recurra._core import routing
from recurra._core.dtypes import compute_dtype
from recurra.functional import dot_attention, flex_attention

try:
    from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
except ImportError as error:
    raise ImportError(
        "recurra.transformers needs transformers 5.27 or later: pip install 'recurra[transformers]'"
    ) from error

__all__: list[str] = []

# With fewer queries, tracing the mask's function costs more than the skipped work saves.
_FEWEST_QUERIES = 256
# With bfloat16 instructions torch's products are several times as fast, so more must be skipped.
_NARROW_SHARE = 8


class _Mask(BlockMask):
    """One partial block, so the kernel finds what to skip. A model that reads it as a tensor gets
    `dense()`, the mask of "sdpa"."""

    dense: Callable[[], Tensor]
    ndim = 4

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.dense()[index]


class _Model(NamedTuple):
    knows_causality: bool  # its modules say whether they are causal, so a mask may be skipped
    takes_flags: bool  # in place of eager's mask of numbers
    reads_block_masks: bool  # itself, so that it would mistake ours


@cache
def _model_of(configuration: Any) -> _Model:
    """Nothing is assumed of a model that is not found beside its configuration."""
    module = sys.modules.get(configuration.__module__.replace(".configuration_", ".modeling_"))
    names = vars(module) if module is not None and ".modeling_" in module.__name__ else {}
    if names and "ALL_ATTENTION_FUNCTIONS" not in names:  # it would misread any mask but eager's
        raise ValueError(
            f'attn_implementation="recurra" cannot reach the model of {configuration.__name__}, '
            "which does not use transformers' AttentionInterface"
        )
    own = [
        kind
        for kind in names.values()
        if isinstance(kind, type) and kind.__module__ == names["__name__"]
    ]
    sdpa, flex = (
        any(getattr(kind, name, False) for kind in own)
        for name in ("_supports_sdpa", "_supports_flex_attn")
    )
    return _Model(sdpa, sdpa or flex, "BlockMask" in names)


@constant_to_dynamo
def _traits(configuration: Any) -> tuple[bool, ...]:
    return tuple(_model_of(configuration))


def _is_sparse(function: Any, queries: int, keys: int, padding: Tensor | None, more: Any) -> bool:
    """Whether recurra's kernel, which skips what the mask excludes, is the faster."""
    window = more.get("local_size")
    if queries < _FEWEST_QUERIES or function is masking_utils.bidirectional_mask_function:
        return False
    if HAS_BFLOAT16 and (more.get("dtype") == torch.bfloat16 or torch.is_autocast_enabled("cpu")):
        return bool(window and _NARROW_SHARE * window <= keys)
    if function is masking_utils.causal_mask_function or (window and window >= keys):
        return padding is not None and not bool(padding.all())  # without, torch skips as much
    return True


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **more: Any,
) -> Any:
    if isinstance(q_offset, Tensor):  # a static cache advances its own in place
        q_offset = q_offset.clone()
    given = (batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
    knows_causality, takes_flags, reads_block_masks = _traits(type(more.get("config")))
    if not takes_flags:
        return masking_utils.eager_mask(*given, **more | {"allow_is_bidirectional_skip": False})
    dense: Any = partial(masking_utils.sdpa_mask, *given, **more)
    whole: Any = partial(dense, allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    dense = dense if knows_causality else whole
    if is_compiling() or reads_block_masks:
        return dense()
    on_cpu = torch.device(more.get("device", "cpu")).type == "cpu"
    if not (on_cpu and _is_sparse(mask_function, q_length, kv_length, attention_mask, more)):
        return dense()
    if attention_mask is not None:
        padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        mask_function = masking_utils.and_masks(
            mask_function, masking_utils.padding_mask_function(padding)
        )
    mask_mod = masking_utils.add_offsets_to_mask_function(mask_function, q_offset, kv_offset)
    mask = _whole_block(q_length, kv_length, mask_mod)
    mask.dense = cache(whole)
    return mask


def _whole_block(queries: int, keys: int, mask_mod: Any) -> _Mask:
    one = torch.ones(1, 1, 1, dtype=torch.int32, device="cpu")
    sizes = (queries, keys)
    return _Mask(sizes, one, one[None] - 1, None, None, None, None, None, None, sizes, mask_mod)


def _at(tensor: Tensor, *indices: Any) -> Tensor:
    """Of one that broadcasts to the scores."""
    return tensor[
        tuple(0 if size == 1 else i for size, i in zip(tensor.shape, indices, strict=True))
    ]


def _flex(
    tensors: tuple[Tensor, Tensor, Tensor],
    mask: Any,
    causal: bool,
    numbers: dict[str, Any],
    more: Any,
) -> Tensor:
    cap, bias, sinks = (more.get(name) for name in ("softcap", "position_bias", "s_aux"))
    query, key, _ = tensors
    block_mask, dense = (mask, None) if isinstance(mask, BlockMask) else (None, mask)
    if causal and query.is_cpu:
        function = masking_utils.causal_mask_function
        block_mask, causal = _whole_block(query.shape[2], key.shape[2], function), False

    def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        score = score if cap is None else cap * torch.tanh(score / cap)
        score = score if bias is None else score + _at(bias, b, h, i, j)
        if dense is not None and dense.dtype != torch.bool:
            return score + _at(dense, b, h, i, j)
        if dense is not None:
            return torch.where(_at(dense, b, h, i, j), score, -torch.inf)
        return torch.where(j <= i, score, -torch.inf) if causal else score

    modifies = causal or any(own is not None for own in (cap, bias, dense))
    context, found = flex_attention(
        *tensors,
        score_mod if modifies else None,
        block_mask,
        enable_gqa=True,
        return_aux=AuxRequest(lse=sinks is not None),
        **numbers,
    )
    if sinks is not None:  # a sink is one more score in the softmax, without a value
        share = torch.sigmoid(found.lse - sinks.view(-1, 1))
        context = (context * share.unsqueeze(-1)).to(context.dtype)
    return context  # type: ignore[no-any-return]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    mask, bias = attention_mask, more.get("position_bias")
    if isinstance(mask, _Mask) and bias is not None:  # that has every pair already
        mask = mask.dense()
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(is_causal and mask is None and query.shape[2] > 1)
    numbers = {"scale": scaling, "dropout_p": float(dropout)}
    if (
        isinstance(mask, BlockMask)
        or more.get("softcap") is not None
        or more.get("s_aux") is not None
    ):
        context = _flex((query, key, value), mask, causal, numbers, more)
    elif query.is_cpu and _beats_sdpa(query, key, value, bias, dropout):
        context = _dense(query, key, value, mask, bias, causal=causal, **numbers)
    else:
        routing.announce(None, routing.Route("sdpa"))
        given = (query, key, value, mask, dropout, scaling, is_causal)
        return sdpa_attention_forward(module, *given, **more)  # type: ignore[no-any-return]
    return context.transpose(1, 2).contiguous(), None


def _beats_sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Any, dropout: float) -> bool:
    """Dropout and a bias's gradient take torch off its fused kernel."""
    mixed = not (query.dtype == key.dtype == value.dtype or torch.is_autocast_enabled("cpu"))
    learns = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    return not mixed and bool(dropout or learns)


def _dense(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any, **options: Any
) -> Tensor:
    if mask is not None and mask.dtype != torch.bool:
        mask, bias = None, mask if bias is None else bias + mask
    if bias is not None and bias.dtype != query.dtype:
        bias = bias.to(compute_dtype(query.dtype))
    return dot_attention(query, key, value, mask=mask, bias=bias, **options)[0]


AttentionInterface.register("recurra", _attend)
AttentionMaskInterface.register("recurra", _mask)

"""FlexAttention."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from recurra._attention.validate import check_numbers
from recurra._core import checks
from recurra._core.autocast import autocast_dtype, cast
from recurra._core.modes import quiet_tracer
from recurra._flex import call, gpu, program, validate
from recurra._flex.config import FlexConfig

if TYPE_CHECKING:  # importing it loads Dynamo, which takes seconds
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

# torch's stand-in for no mask has one block of this size, and lengths of 1.
_UNMASKED = 1 << 30


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
    dropout_p: float = 0.0,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, which on a CPU here also has a backward
    pass, and needs no compiler.

    Args:
        query: (B, heads, Q, D).
        key: (B, heads, K, D). With a `block_mask`, all sequences may share one key and value.
        value: (B, heads, K, V).
        score_mod: gives a new score from (score, sequence, head, query index, key index).
        block_mask: torch's `BlockMask`, as from `create_block_mask`.
        scale: multiplies the scores before `score_mod`. None means 1 / sqrt(D).
        enable_gqa: lets consecutive query heads share a head of the key and value.
        return_lse: whether to return `context, log_sum_exp`.
        kernel_options: for torch's kernel on a GPU.
        return_aux: torch's `AuxRequest`; the result is then `context, AuxOutput`.
        dropout_p: the probability of dropping a weight. Pass 0 for evaluation.

    Gradients reach the query, key, value and the tensors that `score_mod` captures. A query with no
    key gives zeros, and a log-sum-exp of minus infinity.
    """
    quiet_tracer()
    validate.check_tensors(query, key, value)
    checks.check_flag("return_lse", return_lse)
    if return_aux is not None and (return_lse or not hasattr(return_aux, "max_scores")):
        raise ValueError("return_aux must be an AuxRequest, and excludes return_lse")
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function, got {type(score_mod).__name__}")
    if block_mask is not None and not hasattr(block_mask, "kv_indices"):
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    dtype = autocast_dtype(query)
    query, key, value = cast(query, dtype), cast(key, dtype), cast(value, dtype)
    if block_mask is not None and key.shape[0] == value.shape[0] == 1 != query.shape[0]:
        key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    validate.check_main(query, key, value, enable_gqa)
    scale = max(int(query.shape[-1]), 1) ** -0.5 if scale is None else scale
    check_numbers(scale, dropout_p)

    sizes = (1, 1) if block_mask is None else block_mask.BLOCK_SIZE
    if block_mask is not None and sizes[0] != _UNMASKED:
        validate.check_lengths(block_mask, query, key)
    config = FlexConfig(program.PLAIN, sizes[0], sizes[1], float(scale), float(dropout_p))
    inputs = call.inputs_of(query, key, value, block_mask, config.dropout_p)
    if gpu.takes(query, value, config.dropout_p):
        validate.check_blocks(config, inputs)
        given = (score_mod, block_mask, config.scale, enable_gqa, return_lse, kernel_options)
        return gpu.attend(query, key, value, *given, return_aux=return_aux)

    mask_mod = None if block_mask is None else block_mask.mask_mod
    context, log_sums, tops = call.attend(config, inputs, mask_mod, score_mod)
    if return_aux is None:
        return (context, log_sums) if return_lse else context
    from torch.nn.attention.flex_attention import AuxOutput

    wanted = (
        log_sums if return_aux.lse else None,
        tops.detach() if return_aux.max_scores else None,
    )
    return context, AuxOutput(*wanted)

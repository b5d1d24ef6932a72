"""A flex attention call as the user makes it: from functions and a BlockMask to the op."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from recurra._cell.config import Unfusable
from recurra._compat import disable_dynamo
from recurra._core import dispatch, routing
from recurra._core.dtypes import Tensors, compute_dtype
from recurra._core.routing import Route
from recurra._flex import hoisted, reference, validate
from recurra._flex.config import FlexConfig, Inputs
from recurra._flex.lower import lower
from recurra._flex.op import FlexOp
from recurra._flex.symbols import Recording


def _fused(query: Tensor, keys: int, mask_mod: Any, score_mod: Any) -> Any:
    """The program's text and its sources; or why there are none."""
    recording = Recording(compute_dtype(query.dtype), query.device)
    spans: list[Any] = []
    try:
        for name, function in (("mask_mod", mask_mod), ("score_mod", score_mod)):
            first = len(recording.steps)
            result = (
                None if function is None else recording.call(name, function, name == "score_mod")
            )
            spans.append(None if result is None else (first, len(recording.steps), result))
        found = lower(tuple(recording.steps), spans[0], spans[1], query.dtype)
    except Unfusable as fault:
        return str(fault)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        # If it fails on tensors too, the reference raises the user's own error.
        return f"it cannot be traced ({type(error).__name__}: {error})"
    if isinstance(found, str):
        return found
    given = {"tensor": recording.tensors, "integer": recording.integers}
    return found[0], hoisted.sources(found[1], found[2], given, query, keys)


@cache
def _warn_once(reason: str) -> None:
    message = f"recurra runs flex_attention on its slow reference, with every score: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def _unfused(reason: str, config: FlexConfig, inputs: Inputs, *functions: Any) -> Tensors:
    validate.check_op(config, inputs, [])
    if (forced := routing.settings().forced) and forced != "reference":
        raise routing.refusal(forced, reason)
    with torch.autocast(inputs.query.device.type, enabled=False):
        results = reference.on_functions(config, inputs, *functions)
    routing.announce(None, Route("reference", reason))
    if not forced:
        _warn_once(reason)
    return results


_unfused_between_graphs = disable_dynamo(_unfused)


def _with_axes(tensor: Any, count: int) -> Any:
    """A BlockMask's lists may lack the axes of sequences and heads."""
    return tensor[(None,) * (count - tensor.dim())] if isinstance(tensor, Tensor) else tensor


def inputs_of(
    query: Tensor, key: Tensor, value: Tensor, block_mask: Any, dropout_p: float
) -> Inputs:
    seed = torch.randint(2**31, (2,), device=query.device) if dropout_p else None
    if block_mask is None:
        return Inputs(query, key, value, seed, None, None, None, None)
    partial = (_with_axes(block_mask.kv_num_blocks, 3), _with_axes(block_mask.kv_indices, 4))
    full = (_with_axes(block_mask.full_kv_num_blocks, 3), _with_axes(block_mask.full_kv_indices, 4))
    return Inputs(query, key, value, seed, *partial, *full)


def _savable(tensor: Any) -> Any:
    """A mask that was cached during validation may be an inference tensor."""
    if is_dynamo_compiling() or not (torch.is_grad_enabled() and isinstance(tensor, Tensor)):
        return tensor
    return tensor.clone() if tensor.is_inference() else tensor


def attend(config: FlexConfig, inputs: Inputs, mask_mod: Any, score_mod: Any) -> Tensors:
    """Gives the op's results. `config` has no program yet."""
    query, keys = inputs.query, inputs.key.shape[2]
    sources: list[Tensor] = []
    has_pairs = query.shape[0] * query.shape[1] * query.shape[2] * keys > 0
    if has_pairs and (mask_mod is not None or score_mod is not None):
        found = _fused(query, keys, mask_mod, score_mod)
        if isinstance(found, str):
            run = _unfused_between_graphs if is_dynamo_compiling() else _unfused
            return run(found, config, inputs, mask_mod, score_mod)
        config, sources = config._replace(program=found[0]), found[1]
    tensors = (*inputs[:3], *map(_savable, (*inputs[3:], *sources)))
    return dispatch.run(FlexOp(config, len(sources)), tensors)  # type: ignore[no-any-return]

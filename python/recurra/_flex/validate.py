"""Checks of a flex attention call's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from recurra._attention import config as attention
from recurra._attention import validate as attention_checks
from recurra._core import checks
from recurra._core.dtypes import compute_dtype
from recurra._core.modes import has_values
from recurra._flex import program
from recurra._flex.config import FlexConfig, Inputs


def check_tensors(query: Any, key: Any, value: Any) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.check_tensor(name, tensor)
        if tensor.dim() != 4:
            raise ValueError(
                f"{name} must be (batch, heads, length, width), got {list(tensor.shape)}"
            )


def check_main(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    checks.check_flag("enable_gqa", enable_gqa)
    heads, key_heads = query.shape[1], key.shape[1]
    if heads != key_heads and not enable_gqa:
        raise ValueError(
            f"query has {heads} heads and key {key_heads}; grouped heads need enable_gqa=True"
        )
    attention_checks.check_query(query)
    try:
        attention_checks.check_inputs(
            attention.AttentionConfig(), attention.Inputs(query, key, value)
        )
    except RuntimeError as error:  # torch's function raises these as ValueError
        raise ValueError(str(error)) from None


def check_lengths(block_mask: Any, query: Tensor, key: Tensor) -> None:
    given, wanted = tuple(block_mask.seq_lengths), (query.shape[2], key.shape[2])
    if given != wanted:
        raise ValueError(
            f"block_mask was made for {given[0]} queries and {given[1]} keys, but query has "
            f"{wanted[0]} and key {wanted[1]}"
        )


def check_blocks(config: FlexConfig, inputs: Inputs) -> None:
    """On a GPU the values are not looked at."""
    if inputs.kv_num_blocks is None and inputs.full_kv_num_blocks is None:
        return
    query, (batch, heads, queries, _) = inputs.query, inputs.query.shape
    for size in (config.block_queries, config.block_keys):
        checks.check_integer("block_mask.BLOCK_SIZE", size, 1)
    rows, columns = (
        -(-queries // config.block_queries),
        -(-inputs.key.shape[2] // config.block_keys),
    )
    for prefix, (counts, indices) in zip(("", "full_"), inputs.lists, strict=True):
        if prefix and counts is None and indices is None:
            continue
        names = (f"block_mask.{prefix}kv_num_blocks", f"block_mask.{prefix}kv_indices")
        for name, tensor in zip(names, (counts, indices), strict=True):
            checks.check_tensor(name, tensor)
            checks.check_device(name, tensor, query, "query")
            if tensor.dtype not in (torch.int32, torch.int64):
                raise ValueError(f"{name} must have dtype int32, got {tensor.dtype}")
        shape = counts.shape
        fits = (
            len(shape) == 3 and shape == inputs.kv_num_blocks.shape and shape == indices.shape[:-1]
        )
        fits = (
            fits and (shape[0] == 1 or shape[0] == batch) and (shape[1] == 1 or shape[1] == heads)
        )
        if not fits or shape[2] < rows:
            raise ValueError(
                f"{names[0]} {list(shape)} and {names[1]} {list(indices.shape)} were not made for "
                f"{batch} sequences, {heads} heads and {rows} rows of blocks"
            )
        if counts.is_cpu and has_values(counts) and has_values(indices) and counts.numel():
            _check_values(names, counts, indices, columns)


def _check_values(names: Sequence[str], counts: Tensor, indices: Tensor, columns: int) -> None:
    least, most = map(int, counts.aminmax())
    if least < 0 or most > indices.shape[-1]:
        wrong = least if least < 0 else most
        raise ValueError(f"{names[0]} must lie between 0 and {indices.shape[-1]}, got {wrong}")
    if most:
        listed = indices[..., :most].where(torch.arange(most, device="cpu") < counts[..., None], 0)
        least, most = map(int, listed.aminmax())
        if least < 0 or most >= max(columns, 1):
            wrong = least if least < 0 else most
            raise ValueError(f"{names[1]} must lie between 0 and {columns - 1}, got {wrong}")


def check_op(config: FlexConfig, inputs: Inputs, sources: Sequence[Tensor]) -> None:
    """The registered op converts nothing."""
    query, key, value = inputs[:3]
    check_tensors(query, key, value)
    check_main(query, key, value, True)
    check_blocks(config, inputs)
    attention_checks.check_numbers(config.scale, config.dropout_p)
    attention_checks.check_seed(inputs.seed, config.dropout_p)
    if inputs.seed is not None:
        checks.check_exactly("seed", inputs.seed, (2,), torch.int64, query)
    if is_dynamo_compiling():  # the op checks the rest when it runs
        return
    kinds = program.read(config.program).sources
    if len(kinds) != len(sources):
        raise ValueError(f"sources must hold {len(kinds)} tensors, got {len(sources)}")
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    for index, (kind, source) in enumerate(zip(kinds, sources, strict=True)):
        sizes = (*source.shape, 1, 1, 1)
        length = (1, queries, keys, queries + keys - 1, sizes[2])[kind.axis]
        shape = (1 if sizes[0] == 1 else batch, 1 if sizes[1] == 1 else heads, length)
        dtype = torch.int64 if kind.integer else compute_dtype(query.dtype)
        checks.check_exactly(f"sources[{index}]", source, shape, dtype, query)

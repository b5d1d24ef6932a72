"""Computes a program's sources in plain torch, so autograd takes their gradients from there.

A step is (op, dtype, arguments, keywords), and gives a (B or 1, heads or 1, length) tensor. An
argument is ("step", "tensor" or "integer", which one), or ("value", itself).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._core.dtypes import compute_dtype
from recurra._flex.program import DISTANCE


def _index(op: str, axis: int, query: Tensor, keys: int) -> Tensor:
    batch, heads, queries, _ = query.shape
    if axis == DISTANCE:
        bounds = (1 - keys, queries) if op == "i" else (0, 1)
    else:
        bounds = (0, {"b": batch, "h": heads, "i": queries, "j": keys}[op])
    shape = {"b": (-1, 1, 1), "h": (1, -1, 1)}.get(op, (1, 1, -1))
    return torch.arange(*bounds, device=query.device).view(shape)


def _run(
    op: str, dtype: torch.dtype, args: list[Any], keywords: Any, query: Tensor, keys: int
) -> Any:
    if op in ("b", "h", "i", "j"):
        return _index(op, args[0], query, keys)
    if op == "full" and isinstance(args[0], Tensor):  # a size, under torch.jit.trace
        return args[0].reshape(1, 1, 1).to(query.device, dtype)
    if op == "full":
        return query.new_full((1, 1, 1), args[0], dtype=dtype)
    if op in ("tensor", "table"):
        return args[0].reshape(1, 1, -1).to(query.device)
    if op == "gather":  # on a CPU, this op's gradient is summed in a fixed order, in its dtype
        table = args[0].to(compute_dtype(dtype)) if args[0].requires_grad else args[0]
        return table.reshape(-1).index_select(0, args[1].flatten()).view(args[1].shape).to(dtype)
    if op == "_to_copy.default":
        return args[0].to(dtype)
    name, overload = op.split(".")
    found = getattr(getattr(torch.ops.aten, name), overload)(*args, **keywords)
    return found[0] if name == "log_sigmoid_forward" else found


def sources(
    steps: Sequence[Any],
    wanted: Sequence[tuple[int, bool]],
    given: dict[str, list[Any]],
    query: Tensor,
    keys: int,
) -> list[Tensor]:
    """`given` has the call's tensors and integers."""
    values: list[Tensor] = []
    given, wide = {**given, "step": values}, compute_dtype(query.dtype)

    def read(kind: str, which: Any) -> Any:
        return which if kind == "value" else given[kind][which]

    for op, dtype, args, keywords in steps:
        named = {name: read(*own) for name, own in keywords}
        values.append(_run(op, dtype, [read(*own) for own in args], named, query, keys))
    return [values[i].to(torch.int64 if integer else wide).contiguous() for i, integer in wanted]

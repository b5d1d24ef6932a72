"""The random ops of a traced step. Each call draws their numbers before its time loop."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from recurra._cell.config import Unfusable
from recurra._cell.graph import Value

_KINDS = ("rand", "randn", "uniform", "normal", "bernoulli")


def record_draw(step: Any, op: Any, name: str, args: Any, keywords: Any) -> Any:
    """Each draw is a stream, of uniform or of normal numbers. The trace itself draws none."""
    kind = name.removesuffix("_like")
    if keywords.get("generator") or kind not in _KINDS:
        raise NotImplementedError
    like, *numbers = args
    in_place = name != op.overloadpacket.__name__
    if kind == "normal" and not in_place:
        raise NotImplementedError
    if in_place:
        found = like
    elif isinstance(like, Tensor):
        found = torch.zeros_like(like, dtype=keywords.get("dtype"))
    else:
        found = torch.zeros(like, dtype=keywords.get("dtype"))

    def draw(width: int) -> Value:
        step.noises += 1
        source = "normal" if kind in ("randn", "normal") else "uniform"
        return step.graph.add("stream", width, (), (source, step.noises))  # type: ignore[no-any-return]

    if (codes := step.like(found, like, draw)) is None:
        raise Unfusable("draws random numbers that all sequences share")
    if kind == "bernoulli":
        chance = numbers[0] if numbers else 0.5 if in_place else like
        codes = step.arrays.pointwise(Value.__lt__, codes, step.read(chance))
    elif numbers:
        first, second = (*numbers, 1)[:2]
        scale = second - first if kind == "uniform" else second
        codes = step.arrays.pointwise(lambda noise: noise * scale + first, codes)
    (step.write if in_place else step.bind)(found, codes)
    return found

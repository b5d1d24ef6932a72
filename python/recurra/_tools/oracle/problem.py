"""What the seeded problems of every family have in common."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import recurra


@dataclass(frozen=True, repr=False)
class Problem:
    """Its first field names it."""

    def __repr__(self) -> str:
        (_, name), *values = ((field, getattr(self, field.name)) for field in fields(self))
        changed = (f"{field.name}={value}" for field, value in values if value != field.default)
        return f"{name}({', '.join(changed)})"

    def stock_module(self, dtype: torch.dtype = torch.float32) -> Module:
        """What a user of plain torch would run."""
        raise NotImplementedError

    def fused_module(self, stock: Module) -> Module:
        return recurra.convert(copy.deepcopy(stock))

    def arguments(self, dtype: torch.dtype = torch.float32) -> tuple[Any, ...]:
        raise NotImplementedError


def random_flags(seed: int, shape: Sequence[int], share: float) -> Tensor:
    return torch.rand(tuple(shape), generator=torch.Generator().manual_seed(seed)) < share


def normal_numbers(seed: int, dtype: torch.dtype) -> Callable[..., Tensor]:
    """A source of tensors, given their shapes, whose numbers differ by dtype only in rounding."""
    generator = torch.Generator().manual_seed(seed)

    def random(*shape: int, spread: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator, dtype=torch.float64) * spread).to(dtype)

    return random

"""Seeded problems for the layer mix, and the formulas as a user of plain torch would write them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from recurra._mix.op import mix
from recurra._tools.oracle.problem import Problem, normal_numbers, random_flags


@dataclass(frozen=True, repr=False)
class MixCase(Problem):
    name: str = "mix"
    sources: int = 3
    outputs: int = 2
    shape: tuple[int, ...] = (2, 3, 5)
    norm: str = "none"
    masked: bool = False
    mean: float = 0.5
    seed: int = 0

    def mask(self) -> Tensor | None:
        if not self.masked:
            return None
        mask = random_flags(self.seed, self.shape[:-1], 0.6)
        mask.view(-1)[0] = True
        return mask

    def stock_module(self, dtype: torch.dtype = torch.float32) -> Module:
        return _Plain(self)

    def fused_module(self, stock: Module) -> Module:
        return _Fused(self)

    def arguments(self, dtype: torch.dtype = torch.float32) -> tuple[Any, ...]:
        """(weights, *layers)"""
        random = normal_numbers(self.seed, dtype)
        layers = (random(*self.shape, spread=1 + i % 3) + self.mean for i in range(self.sources))
        return random(self.sources, self.outputs), *layers


class _WithMask(Module):
    mask: Tensor | None

    def __init__(self, case: MixCase) -> None:
        super().__init__()
        self.norm = case.norm
        self.register_buffer("mask", case.mask())


class _Fused(_WithMask):
    def forward(self, weights: Tensor, *layers: Tensor) -> Any:
        return mix(list(layers), weights, self.norm, self.mask)


class _Plain(_WithMask):
    def normalised(self, x: Tensor) -> Tensor:
        if self.norm == "token":
            return torch.nn.functional.layer_norm(x, x.shape[-1:])
        if self.norm == "none":
            return x
        real = x if self.mask is None else x[self.mask]
        # In two passes. `var` takes one, and in float64 that is too inexact to be the truth.
        return (x - real.mean()) / torch.sqrt((real - real.mean()).square().mean() + 1e-13)

    def forward(self, weights: Tensor, *layers: Tensor) -> Any:
        stack = torch.stack([self.normalised(layer) for layer in layers])
        return torch.einsum("l...,lm->m...", stack, weights).unbind()


CASES = (
    MixCase(sources=1, outputs=1, shape=(7,)),
    MixCase(sources=9, outputs=7, shape=(2, 3, 17), masked=True),
    MixCase(outputs=1, shape=(2, 2, 2, 33), norm="batch", masked=True),
    MixCase(shape=(5, 19), norm="batch"),
    MixCase(shape=(2, 2, 37), norm="token", masked=True),
)

# Several pieces, tasks and groups of layers.
LARGE_CASES = (
    MixCase(sources=13, outputs=1, shape=(3, 50, 257)),
    MixCase(sources=128, outputs=32, shape=(3, 401)),
    MixCase(sources=4, outputs=9, shape=(3, 7, 2100), norm="token"),
    MixCase(sources=10, outputs=1, shape=(4, 30, 130), norm="token", mean=100.0),
    MixCase(sources=5, shape=(3, 9, 1100), norm="batch", masked=True, mean=100.0),
    MixCase(sources=5, shape=(40, 1025), norm="batch"),
)

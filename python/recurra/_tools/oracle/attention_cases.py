"""Seeded problems for attention, and the formulas as a user of plain torch would write them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from recurra._attention.call import attend
from recurra._attention.config import AttentionConfig, Inputs
from recurra._attention.validate import as_config, as_inputs
from recurra._tools.oracle.problem import Problem, normal_numbers, random_flags


@dataclass(frozen=True, repr=False)
class AttentionCase(Problem):
    score: str  # "additive" or "dot"
    queries: int = 4
    keys: int = 5
    width: int = 6
    value_width: int = 3
    batch: int = 2
    heads: int | None = None
    # The axes that these have, among "bhqk". They are broadcast along the others.
    mask: str | None = None
    bias: str | None = None
    lengths: tuple[int, ...] | None = None  # one for each sequence
    causal: bool = False
    window: int | None = None
    centers: bool = False
    offset: int = 0
    dropout_p: float = 0.0
    need_weights: bool = True
    spread: float = 1.0  # of the queries and keys
    seed: int = 0
    offsets: tuple[int, ...] | None = None  # one for each sequence, on top of `offset`
    group: int = 1  # of query heads that share a key head

    @property
    def leading(self) -> tuple[int, ...]:
        return (self.batch,) if self.heads is None else (self.batch, self.heads)

    def shape_of(self, axes: str) -> list[int]:
        sizes = {"b": self.batch, "h": self.heads, "q": self.queries, "k": self.keys}
        return [size if axis in axes else 1 for axis, size in sizes.items() if size is not None]

    def stock_module(self, dtype: torch.dtype = torch.float32) -> Module:
        return _Plain(self)

    def fused_module(self, stock: Module) -> Module:
        return _Fused(self)

    def arguments(self, dtype: torch.dtype = torch.float32) -> tuple[Any, ...]:
        """(query, key, value, weight, bias, centers)"""
        random, leading = normal_numbers(self.seed, dtype), self.leading
        query = random(*leading, self.queries, self.width, spread=self.spread)
        shared = (self.batch, self.heads // self.group) if self.heads else leading
        key = random(*shared, self.keys, self.width, spread=self.spread)
        value = random(*shared, self.keys, self.value_width)
        weight = bias = centers = None
        if self.score == "additive":
            for_all = self.heads is None or self.seed % 2
            weight = random(*(() if for_all else leading[1:]), self.width, spread=self.width**-0.5)
        if self.bias is not None:
            shape = self.shape_of(self.bias)
            bias = random(*shape).masked_fill(random_flags(self.seed + 1, shape, 0.1), -torch.inf)
        if self.centers:
            centers = random(*leading, self.queries, spread=self.keys / 3) + self.keys / 2
        return query, key, value, weight, bias, centers

    def as_call(self, dtype: torch.dtype) -> tuple[AttentionConfig, Inputs]:
        """What a backend is given."""
        scale = 1.0 if self.score == "additive" else self.width**-0.5
        rest = (self.causal, self.window, self.offset, self.dropout_p, self.need_weights)
        config, held = as_config(scale, *rest), _WithConstants(self)
        return config, as_inputs(
            *self.arguments(dtype), held.mask, held.lengths, held.seed, held.offsets
        )


class _WithConstants(Module):
    mask: Tensor | None
    lengths: Tensor | None
    seed: Tensor | None
    offsets: Tensor | None

    def __init__(self, case: AttentionCase) -> None:
        super().__init__()
        self.case = case
        mask = None if case.mask is None else random_flags(case.seed, case.shape_of(case.mask), 0.7)
        self.register_buffer("mask", mask)
        self.register_buffer("lengths", torch.tensor(case.lengths) if case.lengths else None)
        self.register_buffer("offsets", torch.tensor(case.offsets) if case.offsets else None)
        self.register_buffer("seed", torch.tensor([case.seed, 7]) if case.dropout_p else None)


class _Fused(_WithConstants):
    def forward(self, *tensors: Any) -> Any:
        case, (query, key, value, weight, bias, centers) = self.case, tensors
        scale = None if weight is None else 1.0
        return attend(
            *(query, key, value, weight, scale, self.mask, self.lengths, bias),
            *(case.causal, case.window, centers, case.dropout_p, case.need_weights, case.offset),
            seed=self.seed,
            offsets=self.offsets,
        )


def _kept(seed: list[int], shape: torch.Size, p: float) -> Tensor:
    """The dropout mask, in unsigned arithmetic and with no code of the reference's."""

    def murmur(x: Any) -> Any:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ (x >> np.uint32(shift))) * np.uint32(factor)
        return x ^ (x >> np.uint32(16))

    head, query, key = np.indices((shape[:-2].numel(), *shape[-2:]), np.uint32)
    first, second = np.array(seed, np.uint32)
    a, b = murmur(murmur(head + first) + query), murmur(murmur(query + second) + head)
    return torch.from_numpy(murmur(murmur(a + key) + b) // 256 >= int(p * 2**24)).view(shape)


class _Plain(_WithConstants):
    def forward(self, *tensors: Any) -> Any:
        case, (query, key, value, weight, bias, centers) = self.case, tensors
        if case.heads:
            own = torch.arange(case.heads, device=key.device) // case.group
            key, value = key[:, own], value[:, own]
        if weight is None:
            scores = query @ key.mT * case.width**-0.5
        else:
            terms = torch.tanh(query[..., :, None, :] + key[..., None, :, :])
            scores = (terms @ weight[..., None, :, None]).squeeze(-1)
        if bias is not None:
            scores = scores + bias

        keys = torch.arange(case.keys, device=key.device, dtype=torch.float64)
        place = torch.arange(case.queries, device=key.device)[:, None] + case.offset
        if self.offsets is not None:
            place = place + self.offsets.view(case.shape_of("b"))
        distance = keys - (place if centers is None else centers[..., None])
        excluded = scores.isneginf()
        if self.mask is not None:
            excluded = excluded | ~self.mask
        if self.lengths is not None:
            excluded = excluded | (keys >= self.lengths.view(case.shape_of("b")))
        if case.causal:
            excluded = excluded | (keys > place)
        if case.window is not None:
            excluded = excluded | (distance.abs() > case.window)

        weights = scores.masked_fill(excluded, torch.finfo(scores.dtype).min).softmax(-1)
        weights = weights.masked_fill(excluded, 0)
        if centers is not None and case.window:
            weights = weights * torch.exp(-(distance**2) / (2 * (case.window / 2) ** 2)).to(weights)
        if self.seed is not None:
            weights = weights * _kept(self.seed.tolist(), weights.shape, case.dropout_p).to(weights)
            weights = weights / (1 - case.dropout_p)
        return weights @ value, weights if case.need_weights else None


def _both(*sizes: int, **options: Any) -> list[AttentionCase]:
    return [AttentionCase(score, *sizes, **options) for score in ("additive", "dot")]  # type: ignore[arg-type]


# Every option with both scores, for one query and for many, with scores kept and computed again.
CASES = (
    *_both(5, 7, 17, 3, heads=2, lengths=(7, 3), causal=True),
    *_both(3, 19, 2, 18, mask="bqk", bias="k", need_weights=False),
    *_both(18, 21, 5, 1, batch=1, window=2, offset=4, dropout_p=0.25),
    *_both(4, 20, 1, 4, heads=2, window=3, centers=True, bias="hqk", lengths=(20, 11)),
    *_both(1, 35, 9, 5, batch=3, lengths=(35, 0, 17), mask="bk", dropout_p=0.25),
    *_both(1, 18, 3, 2, heads=2, window=7, centers=True, need_weights=False, seed=1),
    AttentionCase("dot", 5, 9, 3, 17, batch=3, heads=3, mask="bk", bias="k", causal=True),
    AttentionCase("dot", 3, 19, 5, 4, heads=4, group=2, offsets=(16, -1), causal=True, bias="hk"),
    AttentionCase("additive", 1, 19, 5, 4, heads=3, group=3, offsets=(17, 2), window=3),
    AttentionCase("additive", spread=0.01),
    AttentionCase("additive", spread=30.0),
)

# Several blocks and strips, parts of a head on several threads, and wide rows.
LARGE_CASES = (
    *_both(131, 150, 33, 65, batch=1, causal=True, need_weights=False),
    *_both(200, 200, 16, 24, heads=3, window=20, mask="bk", dropout_p=0.1),
    *_both(70, 300, 24, 8, batch=1, window=9, centers=True),
    *_both(9, 13, 2048, 2049, lengths=(13, 6)),
    *_both(1, 1500, 129, 257, batch=1, bias="k"),
    *_both(150, 140, 8, 8, batch=1, window=30, bias="k"),
    AttentionCase("dot", 32, 31, 64, 33, batch=9, heads=4, lengths=(0, *range(24, 32)), bias="hqk"),
    *_both(70, 150, 16, 24, batch=1, heads=3, group=3, offsets=(80,), causal=True, bias="hk"),
    *_both(1, 50, 512, 512, batch=9, heads=2),
)

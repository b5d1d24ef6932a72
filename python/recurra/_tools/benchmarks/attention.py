"""The attention rows. Their peers are the formulas as a careful user writes them."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import recurra
from recurra._tools.benchmarks import contenders
from recurra._tools.benchmarks.contenders import COMPILED, RECURRA, TORCH, Contender, Row, Workload
from recurra.functional import additive_attention, dot_attention


@dataclasses.dataclass(frozen=True)
class AttentionRow(Row):
    family = "attention"

    name: str
    like: str
    score: str  # "additive", "dot", or "module" for MultiheadAttention's self-attention
    batch: int
    heads: int
    queries: int
    steps: int  # the number of keys
    width: int  # of a head
    train: bool = False
    ragged: bool = False  # the weights are returned too
    window: int | None = None
    alone: bool = False  # no peer fits in memory
    gpu_only: bool = False
    weights: bool = True  # MultiheadAttention's need_weights

    def describe(self) -> str:
        kind = "MultiheadAttention" if self.score == "module" else self.score
        parts = [f"{kind} {f'{self.heads}x' * (self.heads > 1)}{self.width}"]
        parts += ["one query"] * (self.queries == 1) + ["ragged, weights"] * self.ragged
        parts += [f"window {self.window}"] * (self.window is not None)
        return ", ".join(parts + ["no weights"] * (not self.weights))

    def stretched(self, factor: int) -> Row:
        queries = self.queries * factor if self.queries > 1 else 1
        return dataclasses.replace(self, queries=queries, steps=self.steps * factor)

    def tiny(self) -> Row:
        return dataclasses.replace(self, batch=1, queries=min(self.queries, 2), steps=2, width=4)

    def workload(self, device: torch.device, dtype: torch.dtype) -> Workload:
        return (_Module if self.score == "module" else _Function)(self, device, dtype)


def _additive(query: Tensor, key: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    return (torch.tanh(query.unsqueeze(-2) + key.unsqueeze(-3)) @ weight).softmax(-1) @ value


def _dot(query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
    weights = (query @ key.mT).masked_fill(padding, -torch.inf).softmax(-1)
    return weights @ value, weights


class _Function(Workload):
    row: AttentionRow

    def set_up(self) -> None:
        row = self.row
        leading = (row.batch, row.heads) if row.heads > 1 else (row.batch,)
        # An unscaled dot product starts from small queries.
        spread = row.width**-0.5 if row.ragged else 1.0
        self.tensors = [self.random(*leading, row.queries, row.width, spread=spread)]
        self.tensors += [self.random(*leading, row.steps, row.width) for _ in ("key", "value")]
        if row.score == "additive":
            self.tensors.append(self.random(row.width, spread=row.width**-0.5))
        for tensor in self.tensors:
            tensor.requires_grad_(row.train)
        self.incoming = [self.random(*leading, row.queries, row.width)]

    def names(self) -> list[str]:
        row = self.row
        return [RECURRA] if row.alone else [RECURRA, TORCH, *[COMPILED] * (row.window is None)]

    def contender(self, name: str) -> Contender:
        row, keys = self.row, torch.arange(self.row.steps, device=self.device)
        lengths = torch.tensor(contenders.ragged_lengths(row.steps, row.batch), device=self.device)
        function: Any
        options: dict[str, Any] = {}
        if row.score == "additive":
            function = additive_attention if name == RECURRA else _additive
        elif row.ragged and name == RECURRA:
            function = dot_attention
            options = {"scale": 1.0, "key_lengths": lengths, "need_weights": True}
        elif row.ragged:
            function, options = _dot, {"padding": (keys >= lengths[:, None])[:, None]}
        elif name == RECURRA:
            function, options = dot_attention, {"window": row.window}
        else:
            function = torch.nn.functional.scaled_dot_product_attention
            options = {"attn_mask": (keys - keys[:, None]).abs() <= (row.window or 0)}
        if name == COMPILED:
            function = contenders.compiled(function)
        return self.passes(lambda: function(*self.tensors, **options), self.tensors, self.incoming)

    def check(self, all_of: Mapping[str, Contender]) -> dict[str, float]:
        """Without a peer, the last few queries stand for all."""
        if not self.row.alone:
            return super().check(all_of)
        query, key, value = self.tensors[0][-1:, -8:], self.tensors[1][-1:], self.tensors[2][-1:]
        forward = functools.partial(_additive, query, key, value, self.tensors[3])
        few = self.passes(forward, [query], [self.incoming[0][-1:, -8:]])
        found = all_of[RECURRA].results(all_of[RECURRA].call())[:2]
        contenders.check_agreement(RECURRA, [t[-1:, -8:] for t in found], few.results(few.call()))
        return {}


class _Module(Workload):
    row: AttentionRow

    def set_up(self) -> None:
        row, size = self.row, self.row.heads * self.row.width
        self.module = torch.nn.MultiheadAttention(size, row.heads, batch_first=True)
        self.module.to(self.device, self.dtype).train(row.train)
        self.x, self.incoming = (self.random(row.batch, row.steps, size) for _ in range(2))
        self.x.requires_grad_(row.train)

    def names(self) -> list[str]:
        return [RECURRA, TORCH]

    def contender(self, name: str) -> Contender:
        module = recurra.convert(copy.copy(self.module)) if name == RECURRA else self.module
        x, weights = self.x, self.row.weights
        wanted = [x, *module.parameters()]
        return self.passes(lambda: module(x, x, x, None, weights), wanted, [self.incoming])


def _both(*sizes: Any, **options: Any) -> list[AttentionRow]:
    return [dataclasses.replace(AttentionRow(*sizes, **options), train=t) for t in (False, True)]


ROWS = (
    *_both("additive", "Bahdanau", "additive", 32, 1, 48, 48, 512),
    *_both("additive-heads", "RNMT+", "additive", 16, 4, 100, 100, 128),
    AttentionRow("additive-long", "", "additive", 8, 1, 1000, 1000, 256, True, alone=True),
    AttentionRow("additive-step", "a decoder's step", "additive", 1, 1, 1, 50, 512),
    AttentionRow("additive-step", "a decoder's step", "additive", 64, 1, 1, 50, 512),
    AttentionRow("luong", "Luong", "dot", 64, 1, 50, 50, 1024, True, ragged=True),
    AttentionRow("window", "Longformer", "dot", 4, 8, 2048, 2048, 64, True, window=64),
    *_both("multihead", "Transformer", "module", 32, 8, 128, 128, 64),
)

"""The rows of flex attention. Their peers are SDPA with the dense mask or bias, and in inference
torch's compiled FlexAttention."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from recurra._tools.benchmarks import contenders
from recurra._tools.benchmarks.contenders import COMPILED, RECURRA, TORCH, Contender, Row, Workload
from recurra._tools.oracle.flex_cases import VARIANTS, block_mask_of, dense_attention, indices
from recurra.functional import flex_attention

_UNIT = 64


@dataclasses.dataclass(frozen=True)
class FlexRow(Row):
    family = "flex"
    cpu_only = True  # on a GPU it is torch's kernel

    name: str  # one of VARIANTS
    like: str
    steps: int
    train: bool = False
    batch: int = 1
    heads: int = 8
    width: int = 64

    def describe(self) -> str:
        return f"flex {self.heads}x{self.width}"

    def stretched(self, factor: int) -> Row:
        return dataclasses.replace(self, steps=self.steps * factor)

    def tiny(self) -> Row:
        return dataclasses.replace(self, steps=3, heads=2, width=4)

    def workload(self, device: torch.device, dtype: torch.dtype) -> Workload:
        return _Flex(self, device, dtype)


class _Flex(Workload):
    row: FlexRow

    def set_up(self) -> None:
        row = self.row
        shape = (row.batch, row.heads, row.steps, row.width)
        self.tensors: Any = [self.random(*shape).requires_grad_(row.train) for _ in range(3)]
        table = self.random(row.heads, 4 * _UNIT + 1).requires_grad_(row.train)
        self.variant = VARIANTS[row.name](row.steps, row.heads, table, _UNIT)
        self.wanted = self.tensors + [table] * (self.variant.mask_mod is None)
        self.block_mask = block_mask_of(self.variant, row.heads, row.steps, self.device)
        self.incoming = [self.random(*shape)]

    def names(self) -> list[str]:
        """On a CPU, torch's FlexAttention has no backward pass."""
        return [RECURRA, TORCH, *[COMPILED] * (not self.row.train)]

    def _sdpa(self) -> Any:
        """A mask is made once. A learned bias is made in each call; SDPA cannot cap a score."""
        mask_mod, score_mod, by_head = self.variant
        heads = self.row.heads if by_head or not mask_mod else 1
        b, h, i, j = indices((1, heads, self.row.steps, self.row.steps), self.device)
        mask, (query, key, value) = mask_mod and mask_mod(b, h, i, j), self.tensors
        return lambda: scaled_dot_product_attention(
            query, key, value, mask if mask_mod else score_mod(0, b, h, i, j)
        )

    def contender(self, name: str) -> Contender:
        if name == TORCH:
            return self.passes(self._sdpa(), self.wanted, self.incoming)
        function: Any = flex_attention
        if name == COMPILED:
            from torch.nn.attention import flex_attention as torchs

            function = contenders.compiled(torchs.flex_attention)
        given = (*self.tensors, self.variant.score_mod, self.block_mask)
        return self.passes(lambda: function(*given), self.wanted, self.incoming)

    def check(self, all_of: Mapping[str, Contender]) -> dict[str, float]:
        """Where SDPA computes something else, the dense formula is the truth."""
        if self.variant.mask_mod and self.variant.score_mod:

            def formula() -> Tensor:
                query, key, value = self.tensors
                return dense_attention(query, key, value, *self.variant[:2])[0]

            all_of = {**all_of, TORCH: self.passes(formula, self.wanted, self.incoming)}
        return super().check(all_of)


ROWS = tuple(
    FlexRow(name, like, length, train)
    for name, like, length in (
        ("sliding_window", "ModernBERT", 4096),
        ("longformer", "Longformer", 4096),
        ("big_bird", "Big Bird", 4096),
        ("documents", "packed pretraining", 4096),
        ("relative_bias", "ETC", 1024),
        ("capped_alibi", "Gemma 2, ALiBi", 4096),
    )
    for train in (False, True)
)

"""Variants of flex attention as its users write them, and the dense formula for any of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from recurra._tools.oracle.problem import Problem, normal_numbers
from recurra.functional import flex_attention


class Variant(NamedTuple):
    mask_mod: Any = None
    score_mod: Any = None
    by_head: bool = False  # whether the heads have different masks


def _random(device: Any, *bounds_and_shape: Any) -> Tensor:
    return torch.randint(*bounds_and_shape, generator=torch.Generator().manual_seed(0)).to(device)


def sliding_window(length: int, heads: int, table: Tensor, unit: int = 64) -> Variant:
    """ModernBERT's local layers."""
    return Variant(lambda b, h, i, j: (i - j).abs() <= unit)


def longformer(length: int, heads: int, table: Tensor, unit: int = 64) -> Variant:
    """The first four tokens are global."""
    is_global = torch.arange(length, device=table.device) < 4
    return Variant(lambda b, h, i, j: ((i - j).abs() <= 4 * unit) | is_global[i] | is_global[j])


def big_bird(length: int, heads: int, table: Tensor, unit: int = 64) -> Variant:
    """Among blocks: the first, the neighbours, and three random ones for each head."""
    count = -(-length // unit)
    blocks = torch.arange(count, device=table.device)
    fixed = ((blocks[:, None] - blocks).abs() <= 1) | (blocks[:, None] * blocks == 0)
    draws = _random(table.device, count, (heads, count, 3))
    seen = fixed.repeat(heads, 1, 1).scatter(2, draws, True)
    return Variant(lambda b, h, i, j: seen[h, i // unit, j // unit], by_head=True)


def documents(length: int, heads: int, table: Tensor, unit: int = 64) -> Variant:
    """Packed and causal. With the usual unit, each has 100 to 500 tokens."""
    ends = _random(table.device, 100 * unit // 64, 500 * unit // 64, (length,)).cumsum(0)
    owner = torch.searchsorted(ends, torch.arange(length, device=table.device), right=True)
    return Variant(lambda b, h, i, j: (owner[i] == owner[j]) & (j <= i))


def relative_bias(length: int, heads: int, table: Tensor, unit: int = 64) -> Variant:
    """A learned bias for each clipped distance, as in ETC."""
    reach = 2 * unit
    return Variant(None, lambda s, b, h, i, j: s + table[h, (j - i).clamp(-reach, reach) + reach])


def capped_alibi(length: int, heads: int, table: Tensor, unit: int = 64) -> Variant:
    """A causal window with a soft cap, and a slope for each head."""
    slopes = torch.exp2(-1.0 - torch.arange(heads, device=table.device))
    return Variant(
        lambda b, h, i, j: (j <= i) & (i - j < 8 * unit),
        lambda s, b, h, i, j: 30 * torch.tanh(s / 30) + slopes[h] * (j - i),
    )


# Each takes a (heads, 4 * unit + 1) table, which only `relative_bias` reads.
VARIANTS: dict[str, Callable[..., Variant]] = {
    own.__name__: own
    for own in (sliding_window, longformer, big_bird, documents, relative_bias, capped_alibi)
}


def indices(shape: Sequence[int], device: Any) -> list[Tensor]:
    """Those of the scores, each along its own axis."""
    return [torch.arange(n, device=device).view(-1, *[1] * (3 - i)) for i, n in enumerate(shape)]


def block_mask_of(variant: Variant, heads: int, length: int, device: Any, size: int = 128) -> Any:
    """As `create_block_mask` gives it, but without holding a number for every pair."""
    from torch.nn.attention.flex_attention import BlockMask

    if variant.mask_mod is None:
        return None
    b, h, i, j = indices((1, heads if variant.by_head else 1, length, length), device)
    counts = []
    for rows in i.split(size):
        seen = variant.mask_mod(b, h, rows, j).expand(1, len(h), len(rows), length).sum(2)
        counts.append(torch.nn.functional.pad(seen, (0, -length % size)).unflatten(-1, (-1, size)))
    seen = torch.stack(counts, 2).sum(-1)
    lists: list[Any] = []
    for chosen in ((seen > 0) & (seen < size * size), seen == size * size):
        lists += [
            chosen.sum(-1).int(),
            chosen.int().argsort(dim=-1, descending=True, stable=True).int(),
        ]
    options = {"BLOCK_SIZE": size, "mask_mod": variant.mask_mod, "seq_lengths": (length, length)}
    return BlockMask.from_kv_blocks(*lists, **options)


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, mask_mod: Any = None, score_mod: Any = None
) -> tuple[Tensor, Tensor]:
    """The context and the log-sum-exp, for functions that also take whole axes of indices."""
    own = torch.arange(query.shape[1], device=key.device) // (query.shape[1] // key.shape[1])
    scores = query @ key[:, own].mT * query.shape[-1] ** -0.5
    places = indices(scores.shape, query.device)
    scores = score_mod(scores, *places).to(query.dtype).expand_as(scores) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*places), -torch.inf) if mask_mod else scores
    idle = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(idle, 0)
    context = scores.softmax(-1).masked_fill(idle, 0) @ value[:, own]
    return context, scores.logsumexp(-1).masked_fill(idle.squeeze(-1), -torch.inf)


@dataclass(frozen=True, repr=False)
class FlexCase(Problem):
    variant: str
    length: int = 150
    width: int = 16
    value_width: int = 16
    batch: int = 2
    heads: int = 2
    group: int = 1
    unit: int = 6
    block: int = 32

    def stock_module(self, dtype: torch.dtype = torch.float32) -> Module:
        return _Attention(self, fused=False)

    def fused_module(self, stock: Module) -> Module:
        return _Attention(self, fused=True)

    def arguments(self, dtype: torch.dtype = torch.float32) -> tuple[Any, ...]:
        """(query, key, value, table)"""
        random, shared = (
            normal_numbers(0, dtype),
            (self.batch, self.heads // self.group, self.length),
        )
        query = random(self.batch, self.heads, self.length, self.width)
        table = random(self.heads, 4 * self.unit + 1) if self.variant == "relative_bias" else None
        return query, random(*shared, self.width), random(*shared, self.value_width), table


class _Attention(Module):
    def __init__(self, case: FlexCase, fused: bool) -> None:
        super().__init__()
        self.case, self.fused = case, fused

    def forward(self, query: Tensor, key: Tensor, value: Tensor, table: Tensor | None) -> Any:
        case, like = self.case, query if table is None else table
        variant = VARIANTS[case.variant](case.length, case.heads, like, case.unit)
        if not self.fused:
            return dense_attention(query, key, value, *variant[:2])
        block_mask = block_mask_of(variant, case.heads, case.length, query.device, case.block)
        context, log_sums = flex_attention(
            query, key, value, variant.score_mod, block_mask, enable_gqa=True, return_lse=True
        )
        return context, log_sums.to(context.dtype)


CASES = (
    FlexCase("sliding_window", 131, 17, 3),
    FlexCase("longformer", 333, batch=1, heads=1, block=128),
    FlexCase("big_bird", heads=4, group=2, block=24),
    FlexCase("documents", width=130, value_width=65, batch=1),
    FlexCase("relative_bias", 201, batch=1, heads=3, group=3),
    FlexCase("capped_alibi", block=7),
)

"""Attention on a GPU: the Triton kernels, and the candidates that the autotuner chooses among."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from recurra._attention.config import AttentionConfig, Inputs, keeps_scores
from recurra._core.autotune import picking
from recurra._core.autotune.measuring import Numbers, Trial
from recurra._core.dtypes import Tensors
from recurra._core.precision import matmul_allows_tf32
from recurra._core.routing import Route
from recurra.kernels.attention import launchers as kernels
from recurra.kernels.common.arguments import Layout, laid_out
from recurra.kernels.common.cards import bucket
from recurra.kernels.common.launch import compile_side_by_side

forward, backward, plan_inference = kernels.forward, kernels.backward, kernels.plan_inference

# The reference holds every term of an additive score, so few heads are checked.
_CHECKED_HEADS = 2
# The most scores of a timed sample: where each takes memory or a tanh for each unit, and otherwise.
# Either fills a card, and so more would tell nothing new.
_MOST_COSTLY_SCORES, _MOST_SCORES = 1 << 24, 1 << 28
_FLOATS = Inputs._fields.index("mask")


@dataclass(frozen=True)
class AttentionTrial(Trial):
    SHORT, LONG, dry_run = 40, (128, 4096), compile_side_by_side

    config: AttentionConfig
    heads: int  # of all sequences
    group: int
    width: int
    value_width: int
    single: bool  # there is one query
    layouts: tuple[Layout | None, ...]  # of the inputs up to the mask; None for an absent one
    has_lengths: bool
    has_offsets: bool
    key_bias: bool  # the queries share a bias that wants a gradient
    wanted: tuple[bool, ...]  # which of the inputs want a gradient
    keeps_products: bool  # a dot score is kept for the backward pass
    sdpa: bool
    sdpa_call: Any = field(repr=False, compare=False)

    @property
    def is_additive(self) -> bool:
        return self.layouts[3] is not None

    def candidates(self, device: torch.device) -> list[str]:
        # Where all the scores are returned, plain torch needs no more memory than the kernel.
        plain = self.config.need_weights and not self.is_additive
        return [*["sdpa"] * self.sdpa, "triton", *["reference"] * plain]

    def numbers_per_length(self) -> int:
        return self.heads * max(self.width, self.value_width) // 4 + 1  # it has few tensors

    def checked_samples(self, numbers: Numbers) -> list[Tensors]:
        samples = super().checked_samples(numbers)
        fewest_heads = self.heads // 2 + 1
        if keys := kernels.keys_to_split(self.config, Inputs(*samples[0]), fewest_heads):
            samples.append(self._inputs(numbers, 1, 1 if self.single else 3, keys))
        return samples

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        heads = min(self.heads, _CHECKED_HEADS) if checked else self.heads
        costly = self.is_additive or self.config.need_weights or self.layouts[4] is not None
        most = (_MOST_COSTLY_SCORES if costly else _MOST_SCORES) // heads
        keys = max(min(length, most if self.single else math.isqrt(most)), 2)
        queries = 1 if self.single else keys
        return self._inputs(numbers, heads, queries, keys), queries * keys

    def _inputs(self, numbers: Numbers, heads: int, queries: int, keys: int) -> Tensors:
        spread, device, group = self.width**-0.5, numbers.device, self.group
        batch = -(-heads // group)
        makers: list[Callable[[], Tensor]] = [
            lambda: numbers.uniform(batch, group, queries, self.width),
            lambda: numbers.uniform(batch, 1, keys, self.width),
            lambda: numbers.uniform(batch, 1, keys, self.value_width),
            lambda: numbers.uniform(self.width, low=-spread, high=spread),
            lambda: numbers.uniform(1, 1, 1 if self.key_bias else queries, keys),
            lambda: numbers.uniform(batch, group, queries, low=0, high=keys),
            lambda: numbers.flags(batch, 1, 1, keys, share=0.9),
        ]
        tensors = [
            layout and laid_out(make(), layout, index < 4).requires_grad_(wanted)
            for index, (make, layout, wanted) in enumerate(
                zip(makers, self.layouts, (*self.wanted, False), strict=True)
            )
        ]
        lengths = torch.linspace(keys, keys / 2, batch, device=device).long()
        seed = torch.arange(2, device=device) if self.config.dropout_p else None
        offsets = torch.arange(batch, device=device) % 3 if self.has_offsets else None
        return *tensors, lengths if self.has_lengths else None, seed, offsets

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        inputs = Inputs(*tensors)
        *_, queries, keys = inputs.scores_shape
        config = self.config._replace(offset=keys - queries)  # so that a few queries reach far
        if route.backend == "sdpa":  # its dropout would draw from torch's generator
            return self.sdpa_call(config._replace(dropout_p=0.0)).run(route, inputs)  # type: ignore[no-any-return]
        keeps = self.keeps_products or keeps_scores(config, inputs, True)
        return self.call(config, keeps).run(route, inputs)  # type: ignore[no-any-return]


def autotune(
    route: Route, op: Any, tensors: Tensors, needs: Sequence[bool], sdpa_call: Any = None
) -> Route:
    """`sdpa_call` is given if scaled_dot_product_attention may run this call, and runs it."""
    inputs = Inputs(*tensors)
    config, query, (*leading, queries, keys) = op.config, inputs.query, inputs.scores_shape
    width, is_dot = query.shape[-1], inputs.weight is None
    wanted = inputs.kernel_needs(needs)[:_FLOATS]
    trial = AttentionTrial(
        type(op),
        query.dtype,
        tf32=query.dtype == torch.float32 and matmul_allows_tf32(),
        train=any(wanted),
        config=config._replace(
            scale=width**-0.5 if is_dot else 1.0,
            window=bucket(config.window) if config.window > 0 else config.window,
            offset=0,
            dropout_p=0.25 * bool(config.dropout_p),
        ),
        heads=bucket(math.prod(leading)),
        group=inputs.group,
        width=width,
        value_width=inputs.value.shape[-1],
        single=queries == 1,
        layouts=kernels.layouts(inputs),
        has_lengths=inputs.key_lengths is not None,
        has_offsets=inputs.offsets is not None,
        key_bias=wanted[4] and inputs.has_key_bias,
        wanted=wanted,
        keeps_products=is_dot and any(wanted) and op.keep_scores,
        sdpa=sdpa_call is not None,
        sdpa_call=sdpa_call,
    )
    return picking.pick(route, trial, trial.candidates(query.device), query.device, queries * keys)

"""The candidates for attention: the Triton kernel, and torch's own where that can run the call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from recurra._spec.attention import Inputs, Options
from recurra._spec.precision import matmul_allows_tf32
from recurra.kernels import attention as kernels
from recurra.kernels.arguments import Layout, laid_out
from recurra.kernels.plans import bucket
from recurra.ops import attention, differentiable
from recurra.ops.attention_call import Attention
from recurra.ops.choice import picking
from recurra.ops.choice.measuring import Numbers, Trial
from recurra.ops.differentiable import Tensors
from recurra.ops.routing import Route

# The reference holds every term of an additive score, so few heads are checked.
_CHECKED_HEADS = 2
# The most scores of a timed sample: where each takes memory or a tanh for each unit, and otherwise.
# Either fills a card, and so more would tell nothing new.
_MOST_COSTLY_SCORES, _MOST_SCORES = 1 << 24, 1 << 28
_FLOATS = Inputs._fields.index("mask")


@dataclass(frozen=True)
class Heads(Trial):
    SHORT, LONG = 40, (128, 4096)

    options: Options
    heads: int  # of all sequences
    width: int
    value_width: int
    single: bool  # there is one query
    layouts: tuple[Layout | None, ...]  # of the inputs up to the mask; None for an absent one
    has_lengths: bool
    wanted: tuple[bool, ...]  # which of the inputs want a gradient
    keeps_products: bool  # a dot score is kept for the backward pass
    sdpa: bool

    @property
    def is_additive(self) -> bool:
        return self.layouts[3] is not None

    def candidates(self, device: torch.device) -> list[str]:
        # Where all the scores are returned, plain torch needs no more memory than the kernel.
        plain = self.options.need_weights and not self.is_additive
        return [*["sdpa"] * self.sdpa, "triton", *["reference"] * plain]

    def numbers_per_length(self) -> int:
        return self.heads * max(self.width, self.value_width) // 4 + 1  # it has few tensors

    def checked_samples(self, numbers: Numbers) -> list[Tensors]:
        samples = super().checked_samples(numbers)
        fewest_heads = self.heads // 2 + 1
        if keys := kernels.keys_to_split(self.options, Inputs(*samples[0]), fewest_heads):
            samples.append(self._inputs(numbers, 1, 1 if self.single else 3, keys))
        return samples

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        heads = min(self.heads, _CHECKED_HEADS) if checked else self.heads
        costly = self.is_additive or self.options.need_weights or self.layouts[4] is not None
        most = (_MOST_COSTLY_SCORES if costly else _MOST_SCORES) // heads
        keys = max(min(length, most if self.single else math.isqrt(most)), 2)
        queries = 1 if self.single else keys
        return self._inputs(numbers, heads, queries, keys), queries * keys

    def _inputs(self, numbers: Numbers, heads: int, queries: int, keys: int) -> Tensors:
        spread, device = self.width**-0.5, numbers.device
        makers: list[Callable[[], Tensor]] = [
            lambda: numbers.uniform(heads, 1, queries, self.width),
            lambda: numbers.uniform(heads, 1, keys, self.width),
            lambda: numbers.uniform(heads, 1, keys, self.value_width),
            lambda: numbers.uniform(self.width, low=-spread, high=spread),
            lambda: numbers.uniform(1, 1, queries, keys),
            lambda: numbers.uniform(heads, 1, queries, low=0, high=keys),
            lambda: numbers.flags(heads, 1, 1, keys, share=0.9),
        ]
        tensors = [
            layout and laid_out(make(), layout, index < 4).requires_grad_(wanted)
            for index, (make, layout, wanted) in enumerate(
                zip(makers, self.layouts, (*self.wanted, False), strict=True)
            )
        ]
        lengths = torch.linspace(keys, keys / 2, heads, device=device).long()
        seed = torch.arange(2, device=device) if self.options.dropout_p else None
        return *tensors, lengths if self.has_lengths else None, seed

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        inputs = Inputs(*tensors)
        *_, queries, keys = inputs.scores_shape
        options = self.options._replace(offset=keys - queries)  # so that a few queries reach far
        if route.backend == "sdpa":  # its dropout would draw from torch's generator
            return attention.run_on(route, options._replace(dropout_p=0.0), inputs)
        keeps = self.keeps_products or attention.keeps_scores(options, inputs, True)
        return differentiable.run(route, Attention(options, keeps), inputs)


def choose(
    route: Route, call: Attention, inputs: Inputs, needs: Sequence[bool], sdpa: bool = False
) -> Route:
    """`needs` says which inputs want a gradient, and `sdpa` whether scaled_dot_product_attention
    may run this call."""
    options, query, (*leading, queries, keys) = call.options, inputs.query, inputs.scores_shape
    width, wanted, is_dot = query.shape[-1], tuple(needs[:_FLOATS]), inputs.weight is None
    trial = Heads(
        query.dtype,
        tf32=query.dtype == torch.float32 and matmul_allows_tf32(),
        train=any(wanted),
        options=options._replace(
            scale=width**-0.5 if is_dot else 1.0,
            window=bucket(options.window) if options.window > 0 else options.window,
            offset=0,
            dropout_p=0.25 * bool(options.dropout_p),
        ),
        heads=bucket(math.prod(leading)),
        width=width,
        value_width=inputs.value.shape[-1],
        single=queries == 1,
        layouts=kernels.layouts(inputs),
        has_lengths=inputs.key_lengths is not None,
        wanted=wanted,
        keeps_products=is_dot and any(wanted) and call.keep_scores,
        sdpa=sdpa,
    )
    return picking.pick(route, trial, trial.candidates(query.device), query.device, queries * keys)

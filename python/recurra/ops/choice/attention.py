"""The candidates for attention: the Triton kernel, and torch's own where that can run the call."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from recurra._spec import compute_dtype
from recurra._spec.attention import Inputs, Options
from recurra._spec.precision import is_tf32
from recurra.kernels.plans import bucket
from recurra.ops import attention
from recurra.ops.choice import picking
from recurra.ops.choice.measuring import Numbers, Trial
from recurra.ops.differentiable import Tensors
from recurra.ops.routing import Route

# The reference holds every term of an additive score, so few heads are checked.
_CHECKED_HEADS = 2
# A sample has no more scores than this. That fills a card, and so more would tell nothing new.
_MOST_SCORES = 1 << 26


@dataclass(frozen=True)
class Heads(Trial):
    SHORT, LONG = 40, (128, 4096)

    options: Options
    heads: int  # of all sequences
    width: int
    value_width: int
    single: bool  # there is one query
    given: tuple[bool, ...]  # which of the optional inputs
    sdpa: bool

    def candidates(self, device: torch.device) -> list[str]:
        # Where all the scores are returned, plain torch needs no more memory than the kernel.
        plain = self.options.need_weights and not self.given[0]
        return [*["sdpa"] * self.sdpa, "triton", *["reference"] * plain]

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        heads, device = min(self.heads, _CHECKED_HEADS) if checked else self.heads, numbers.device
        most = _MOST_SCORES // heads
        keys = max(min(length, most if self.single else math.isqrt(most)), 2)
        queries = 1 if self.single else keys
        additive, bias, centers, mask, lengths = self.given
        spread = self.width**-0.5
        floats = [
            numbers.uniform(heads, 1, queries, self.width),
            numbers.uniform(heads, 1, keys, self.width),
            numbers.uniform(heads, 1, keys, self.value_width),
            numbers.uniform(self.width, low=-spread, high=spread) if additive else None,
            numbers.uniform(1, 1, queries, keys) if bias else None,
            numbers.uniform(heads, 1, queries, low=0, high=keys).to(compute_dtype(self.dtype))
            if centers
            else None,
        ]
        return (
            *(t if t is None else t.requires_grad_(self.train) for t in floats),
            numbers.flags(heads, 1, 1, keys, share=0.9) if mask else None,
            torch.linspace(keys, keys / 2, heads, device=device).long() if lengths else None,
            torch.arange(2, device=device) if self.options.dropout_p else None,
        ), queries * keys

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        options = self.options
        if route.backend == "sdpa":  # its dropout would draw from torch's generator
            options = options._replace(dropout_p=0.0)
        return attention.run_on(route, options, Inputs(*tensors))


def choose(route: Route, options: Options, inputs: Inputs, train: bool, sdpa: bool) -> Route:
    """`sdpa` says whether scaled_dot_product_attention may run this call."""
    query, (*leading, queries, keys) = inputs.query, inputs.scores_shape
    width, window = (
        query.shape[-1],
        bucket(options.window) if options.window > 0 else options.window,
    )
    scale = 1.0 if inputs.weight is not None else width**-0.5
    typical = Options(
        scale, options.causal, window, 0, 0.25 * bool(options.dropout_p), options.need_weights
    )
    tf32 = query.dtype == torch.float32 and is_tf32(torch.backends.cuda.matmul)
    sizes = (bucket(math.prod(leading)), width, inputs.value.shape[-1], queries == 1)
    given = tuple([tensor is not None for tensor in inputs[3:-1]])
    trial = Heads(query.dtype, tf32, train, typical, *sizes, given, sdpa)
    return picking.pick(
        route, trial, trial.candidates(query.device), query.device, keys, queries * keys
    )

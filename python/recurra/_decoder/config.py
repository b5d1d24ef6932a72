"""A decoder's teacher-forced loop, as every backend takes it.

    without input feeding:   fed = context(W_q h);   h = cells(gates + W_ih fed, h);   output = h
    with it:                 h = cells(gates + W_ih fed, h)
                             fed = output = tanh(W_o [context(W_q h); h])

The query comes from the top layer. Letters: T steps, B sequences, L layers, K keys; widths H of a
cell, G of its gates, A of a query and V of a context, the last two for all heads together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra._attention import config as attention
from recurra._core.dtypes import compute_dtype
from recurra._core.memory import new_empty
from recurra._recurrence.config import CELLS, CellOptions, RNNConfig

ATTENTION = attention.AttentionConfig(need_weights=True)
# Each part of the reserve begins at a multiple of this many numbers.
_GRAIN = 16


class Inputs(NamedTuple):
    """Each layer's weights follow: those of a cell with biases, and then its norms'."""

    gates: Tensor  # (T, B, G): the tokens' part of the first layer's input product
    keys: Tensor  # (B, heads, K, A / heads)
    values: Tensor  # (B, heads, K, V / heads)
    score_weight: Any  # (heads, A / heads); its presence selects the additive score
    query_weight: Any  # (A, H); without it the query is h
    output_weight: Any  # (H, V + H); its presence selects input feeding
    h0: Tensor  # (L, B, H)
    c0: Any
    feed0: Any  # (B, H)
    lengths: Any  # (B), int64
    mask: Any  # (B, K)
    dropout_mask: (
        Any  # (L - 1, T, B, H), in the compute dtype; it multiplies what a layer passes up
    )


class Tape(NamedTuple):
    """What the forward loop writes. The last two have the compute dtype, and only if it saves."""

    h: Any  # (L, T + 1, B, H), from h0 on
    fed: Any  # (T, B, V); or with input feeding (T + 1, B, H), from feed0 on
    queries: Any  # (T, B, A), if there is a query weight
    joined: Any  # (T, B, V + H), with input feeding
    scores: Any  # (T, B, heads, ...): attention's reserve
    saved: Any  # (L, T, B, ...): the cells' reserve


class DecoderGradients(NamedTuple):
    """The gradients that the backward loop writes. The first two begin as the last state's."""

    h0: Any
    c0: Any
    feed0: Any
    x_gates: Any  # (L, T, B, G)
    h_gates: Any  # the same tensor, if the cell only adds the two
    norms: Any  # (L, all the weights of a layer's norms), in the compute dtype
    queries: Any  # (T, B, A)
    contexts: Any  # (T, B, V)
    outputs: Any  # (T, B, H), before the tanh of input feeding


class Decoding:
    """A call's tensors and sizes. Its results are (outputs, alignments, h_n, c_n), of which the
    first two are (T, B, H) and (T, B, heads, K)."""

    def __init__(self, kind: int, options: CellOptions, tensors: Sequence[Any]) -> None:
        self.kind, self.options, self.cell = kind, options, CELLS[kind]
        count, each = len(Inputs._fields), 4 + 2 * options.norm
        self.inputs = inputs = Inputs(*tensors[:count])
        self.weights = tuple(tuple(tensors[i : i + each]) for i in range(count, len(tensors), each))
        self.layers, self.feeds = len(self.weights), inputs.output_weight is not None
        self.steps, self.batch = inputs.gates.shape[:2]
        self.heads, self.keys = inputs.keys.shape[1:3]
        self.hidden = inputs.h0.shape[-1]
        self.query_size = self.heads * inputs.keys.shape[3]
        self.context_size = self.heads * inputs.values.shape[3]

    def config(self, layer: int) -> RNNConfig:
        width = self.hidden if layer or self.feeds else self.context_size
        return RNNConfig(self.kind, width, self.hidden, single_step=True, options=self.options)

    def attention(self, queries: Tensor) -> attention.Inputs:
        """For (steps, B, A) queries."""
        inputs = self.inputs
        mask = None if inputs.mask is None else inputs.mask[:, None, None]
        given = (inputs.keys, inputs.values, inputs.score_weight, None, None, mask, inputs.lengths)
        return attention.Inputs(self.by_head(queries), *given)

    def by_head(self, rows: Tensor) -> Tensor:
        """(steps, B, width) to (B, heads, steps, width / heads)"""
        split = torch.unflatten(rows, -1, (self.heads, rows.shape[-1] // self.heads))
        return split.permute(1, 2, 0, 3)

    def _tape_shapes(self, save: bool) -> list[Any]:
        steps, batch, hidden = self.steps, self.batch, self.hidden
        return [
            (self.layers, steps + 1, batch, hidden),
            (steps + int(self.feeds), batch, self.config(0).input_size),
            self.inputs.query_weight is not None and (steps, batch, self.query_size),
            self.feeds and (steps, batch, self.context_size + hidden),
            save and (steps, batch, self.heads, attention.STATISTICS + self.keys),
            save and (self.layers, steps, batch, self.config(0).reserve_size),
        ]

    def new_reserve(self, save: bool = True) -> Tensor:
        size = sum(math.prod(list(shape)) + _GRAIN for shape in self._tape_shapes(save) if shape)
        return new_empty(self.inputs.gates, [size], compute_dtype(self.inputs.gates.dtype))

    def tape(self, reserve: Tensor, save: bool = True) -> Tape:
        """Its first four parts have the dtype of the inputs."""
        parts, start = [], 0
        for index, shape in enumerate(self._tape_shapes(save)):
            count = math.prod(shape) if shape else 0
            room = reserve[start : start + count]
            room = room.view(self.inputs.gates.dtype)[:count] if index < 4 and shape else room
            parts.append(room.view(shape) if shape else None)
            start += -(-count // _GRAIN) * _GRAIN
        return Tape(*parts)

    def queries(self, tape: Tape) -> Any:
        return self.attending(tape.h[-1]) if tape.queries is None else tape.queries

    def attending(self, top: Tensor) -> Tensor:
        """Of T + 1 states, those that the queries come from."""
        return top[1:] if self.feeds else top[:-1]

    def new_slopes(self, grad_h: Tensor | None, grad_c: Tensor | None) -> DecoderGradients:
        like, hidden, norm = self.inputs.gates, self.hidden, self.options.norm

        def state(given: Tensor | None) -> Tensor:
            empty = new_empty(like, (self.layers, self.batch, hidden))
            return empty.zero_() if given is None else empty.copy_(given)

        def per_token(width: int) -> Tensor:
            return new_empty(like, (self.steps, self.batch, width))

        x_gates, wide = new_empty(like, (self.layers, *like.shape)), compute_dtype(like.dtype)
        return DecoderGradients(
            state(grad_h),
            state(grad_c) if self.cell.has_c else None,
            like.new_empty(self.batch, hidden) if self.feeds else None,
            x_gates,
            x_gates if self.cell.sums_gates else new_empty(like, x_gates.shape),
            like.new_empty(self.layers, (6 + 2 * norm) * hidden, dtype=wide) if norm else None,
            per_token(self.query_size),
            per_token(self.context_size),
            per_token(hidden) if self.feeds else None,
        )

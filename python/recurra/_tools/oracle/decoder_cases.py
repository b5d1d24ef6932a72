"""Seeded problems for the decoder, and the loop that a careful user of plain torch writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import linear

import recurra
from recurra._tools.oracle.problem import Problem, normal_numbers


def eager_loop(decoder: Any, inputs: Tensor, memory: Tensor, lengths: Any, h: Any, c: Any) -> Any:
    """On the weights of an `AttentionDecoder`, with torch's cells and the keys projected once.

    Gives (outputs, weights, h, c); `c` is None for a GRU.
    """
    attention, heads = decoder.attention, decoder.attention.num_heads
    keys = attention.key_proj(memory) if hasattr(attention, "key_proj") else memory
    keys, values = (
        x.unflatten(-1, (heads, -1)).transpose(1, 2).contiguous() for x in (keys, memory)
    )
    places = torch.arange(memory.shape[1], device=memory.device)
    padding = None if lengths is None else (places >= lengths[:, None])[:, None]
    hs, cs, outputs, alignments = list(h), None if c is None else list(c), [], []

    def attend() -> Tensor:
        query = attention.query_proj(hs[-1]) if hasattr(attention, "query_proj") else hs[-1]
        query = query.view(len(query), heads, 1, -1)
        if attention.weight is None:
            scores = (query @ keys.mT)[:, :, 0]
        elif heads == 1:
            scores = (query + keys).tanh() @ attention.weight
        else:
            scores = ((query + keys).tanh() @ attention.weight.view(heads, -1, 1))[..., 0]
        scores = scores if padding is None else scores.masked_fill(padding, -torch.inf)
        alignments.append(scores.softmax(-1))
        return (alignments[-1][:, :, None] @ values).flatten(1)  # type: ignore[no-any-return]

    fed = inputs.new_zeros(hs[0].shape)
    for x in inputs.unbind(1):
        x = torch.cat([x, fed if decoder.style == "luong" else attend()], 1)
        for i, cell in enumerate(decoder.cells):
            own = (cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
            if cs is None:
                hs[i] = torch.gru_cell(x, hs[i], *own)
            elif not getattr(cell, "layer_norm", None):
                hs[i], cs[i] = torch.lstm_cell(x, (hs[i], cs[i]), *own)
            else:  # RNMT+'s
                sums = linear(x, own[0], own[2]) + linear(hs[i], own[1], own[3])
                sums = sums.unflatten(1, (4, -1))
                sums = sums - sums.mean(2, True)
                sums = (sums / (sums.square().mean(2, True) + 1e-5).sqrt()).flatten(1)
                a, f, g, o = (sums * cell.norm_weight + cell.norm_bias).chunk(4, 1)
                cs[i] = f.sigmoid() * cs[i] + a.sigmoid() * g.tanh()
                hs[i] = o.sigmoid() * cs[i]
            x = hs[i]
        if decoder.style == "luong":
            x = fed = decoder.output_proj(torch.cat([attend(), x], 1)).tanh()
        outputs.append(x)
    weights = torch.stack(alignments, 2)
    last = None if cs is None else torch.stack(cs)
    return torch.stack(outputs, 1), weights if heads > 1 else weights[:, 0], torch.stack(hs), last


@dataclass(frozen=True, repr=False)
class DecoderCase(Problem):
    style: str
    score: str = "additive"  # or one of Luong's
    cell: str = "lstm"
    num_layers: int = 1
    heads: int = 1
    hidden_size: int = 7
    key_dim: int = 6
    steps: int = 3
    keys: int = 4
    batch: int = 2
    ragged: bool = True
    rnmt: bool = False  # a norm for each gate, and no tanh on the output
    seed: int = 0

    def decoder(self, **options: Any) -> Any:
        sizes = (self.hidden_size, self.key_dim)
        options |= {"layer_norm": "per_gate", "output_tanh": False} if self.rnmt else {}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            attention: Any = (
                recurra.nn.AdditiveAttention(
                    *sizes, self.heads * (self.hidden_size + 2), self.heads
                )
                if self.score == "additive"
                else recurra.nn.LuongAttention(*sizes, self.score)
            )
            own = (attention, self.cell, self.style, self.num_layers)
            return recurra.nn.AttentionDecoder(5, self.hidden_size, *own, **options)

    def stock_module(self, dtype: torch.dtype = torch.float32) -> Module:
        return _Run(self, False).to(dtype)

    def fused_module(self, stock: Module) -> Module:
        return _Run(self, True).to(next(stock.parameters()).dtype)

    def arguments(self, dtype: torch.dtype = torch.float32) -> tuple[Any, ...]:
        """(inputs, memory, h[, c])"""
        random, state = (
            normal_numbers(self.seed, dtype),
            (self.num_layers, self.batch, self.hidden_size),
        )
        memory = random(self.batch, self.keys, self.key_dim, spread=min(1, 4 * self.key_dim**-0.5))
        starts = (random(*state, spread=0.5) for _ in range(1 + (self.cell == "lstm")))
        return random(self.batch, self.steps, 5), memory, *starts


class _Run(Module):
    lengths: Tensor | None

    def __init__(self, case: DecoderCase, fused: bool) -> None:
        super().__init__()
        self.decoder, self.fused = case.decoder(), fused
        lengths = torch.linspace(case.keys / 2, case.keys, case.batch).ceil().long()
        self.register_buffer("lengths", lengths if case.ragged else None)

    def forward(self, inputs: Tensor, memory: Tensor, h: Tensor, c: Tensor | None = None) -> Any:
        if not self.fused:
            return eager_loop(self.decoder, inputs, memory, self.lengths, h, c)
        outputs, state, weights = self.decoder(inputs, memory, self.lengths, (h, c))
        return outputs, weights, state.h, state.c


_C = DecoderCase
CASES = (
    _C("bahdanau"),
    _C("luong", "general", "gru", num_layers=2, hidden_size=17, ragged=False),
    _C("bahdanau", heads=2, num_layers=2, steps=2, rnmt=True),
)
# Several strips, slices and blocks of rows, on packed weights.
LARGE_CASES = (
    _C("bahdanau", "dot", "gru", hidden_size=131, key_dim=131, steps=9, keys=21, batch=17),
    _C("luong", "concat", hidden_size=150, key_dim=37, steps=2, keys=70, batch=101),
    _C("luong", heads=3, num_layers=2, hidden_size=97, key_dim=99, steps=12, batch=11, rnmt=True),
    _C("luong", "general", hidden_size=1, key_dim=1, steps=1, keys=2, batch=1),
)

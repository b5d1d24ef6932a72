"""Seeded problems for the recurrent modules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence

from recurra._tools.oracle.problem import Problem, normal_numbers


@dataclass(frozen=True, repr=False)
class Case(Problem):
    module: str  # a class of torch.nn
    input_size: int = 5
    hidden_size: int = 7
    steps: int = 3
    batch: int | None = 2  # None is unbatched
    num_layers: int = 1
    bidirectional: bool = False
    batch_first: bool = False
    bias: bool = True
    proj_size: int = 0
    relu: bool = False
    state: bool = True  # whether an initial state is given
    lengths: tuple[int, ...] | None = None  # packs the batch; replaces `steps` and `batch`
    seed: int = 0

    @property
    def is_cell(self) -> bool:
        return self.module.endswith("Cell")

    def stock_module(self, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
        return self.build(torch.nn).to(dtype)

    def build(self, package: Any, **options: Any) -> torch.nn.Module:
        options["bias"] = self.bias
        if not self.is_cell:
            for name in ("num_layers", "bidirectional", "batch_first"):
                options[name] = getattr(self, name)
        if self.proj_size:
            options["proj_size"] = self.proj_size
        if self.relu:
            options["nonlinearity"] = "relu"
        kind: type[torch.nn.Module] = getattr(package, self.module)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return kind(self.input_size, self.hidden_size, **options)

    def arguments(self, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
        """(input, hx)"""
        random = normal_numbers(self.seed + 1, dtype)
        x: Any
        batch = () if self.batch is None else (self.batch,)
        if self.lengths is not None:
            batch = (len(self.lengths),)
            padded = random(max(self.lengths), *batch, self.input_size)
            ordered = list(self.lengths) == sorted(self.lengths, reverse=True)
            x = pack_padded_sequence(padded, list(self.lengths), enforce_sorted=ordered)
        elif self.is_cell:
            x = random(*batch, self.input_size)
        elif self.batch_first:
            x = random(*batch, self.steps, self.input_size)
        else:
            x = random(self.steps, *batch, self.input_size)
        if not self.state:
            return x, None
        stack = () if self.is_cell else (self.num_layers * (1 + self.bidirectional),)
        h = random(*stack, *batch, self.proj_size or self.hidden_size)
        c = random(*stack, *batch, self.hidden_size)
        return x, (h, c) if self.module.startswith("LSTM") else h


# Every cell and option, with widths of one, primes, and one more than a vector or a tile.
CASES = (
    Case("LSTM", 5, 17, num_layers=2, bidirectional=True, lengths=(2, 4, 1, 3)),
    Case("LSTM", 3, 19, proj_size=5, bidirectional=True, batch_first=True),
    Case("LSTM", 1, 1, batch=None, bias=False, state=False),
    Case("LSTM", 7, 23, proj_size=17, num_layers=2, bias=False, lengths=(3, 1)),
    Case("GRU", 33, 13, bidirectional=True, lengths=(1, 3, 3, 2, 1)),
    Case("GRU", 4, 33, steps=2, batch=17, num_layers=2, batch_first=True, state=False),
    Case("RNN", 6, 16, bidirectional=True),
    Case("RNN", 2, 11, relu=True, num_layers=2, lengths=(3, 2, 2)),
    Case("LSTMCell", 9, 17, batch=3),
    Case("GRUCell", 16, 5, batch=None, bias=False),
    Case("RNNCell", 3, 4, relu=True, state=False),
)

# Long and wide enough for packed weights, several chunks and every division among threads. Too slow
# for Triton's interpreter.
LARGE_CASES = (
    Case("LSTM", 65, 129, steps=40, batch=7, bidirectional=True),
    Case("LSTM", 37, 530, steps=44, batch=3, num_layers=2),
    Case("LSTM", 24, 150, proj_size=70, lengths=tuple(range(25, 0, -1))),
    Case("LSTM", 15, 20, steps=3, batch=257, batch_first=True),
    Case("GRU", 520, 97, lengths=(40, 3, 17, 40, 1, 29, 8, 33, 21, 39, 40, 38, 37, 36, 35)),
    Case("GRU", 64, 320, steps=70, batch=3),
    Case("RNN", 48, 300, steps=11, batch=19, num_layers=2, bidirectional=True),
    Case("LSTMCell", 256, 256, batch=5),
    Case("GRUCell", 100, 200, batch=101),
)

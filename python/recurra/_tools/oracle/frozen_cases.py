"""Frozen modules against stock torch in float64."""

from __future__ import annotations

from typing import NamedTuple

import torch

import recurra
from recurra._tools.oracle.compare import Verdict
from recurra._tools.oracle.results import leaves

# Of the norm of an output's error over its own norm. With torch's initial weights, an integer's
# step is 2^-12 to 2^-15, or 2^-6 to 2^-8, of its row's largest number.
ALLOWED = {"float32": 2e-6, "int16": 1e-3, "int8": 5e-2}


class Case(NamedTuple):
    module: str  # a class of torch.nn
    sizes: tuple[int, ...]  # its arguments
    shape: tuple[int, ...]  # of the input, without its last axis

    def judge(self, precision: str) -> Verdict:
        """Every matrix is in that precision."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            stock = getattr(torch.nn, self.module)(*self.sizes)
            x = torch.randn(*self.shape, self.sizes[0])
            with recurra.backend("cpu"):
                found = leaves(recurra.freeze(stock, precision, (x,), torch.inf)(x))
            expected = leaves(stock.double()(x.double()))
        errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
        worst = float(torch.stack(errors).nan_to_num(torch.inf).max())
        return Verdict(worst / ALLOWED[precision], "output")


CASES = (
    Case("LSTMCell", (5, 3), (1,)),
    Case("LSTMCell", (130, 128), (2,)),
    Case("GRUCell", (67, 49), (13,)),
    Case("RNNCell", (600, 35), (5,)),
    Case("LSTM", (40, 100, 2), (31, 4)),
    Case("GRU", (33, 256), (120, 1)),
    Case("RNN", (17, 64, 2), (9, 3)),
)

"""Seeded problems that the CUDA C++ kernels cover."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from recurra._recurrence import cuda
from recurra._recurrence.config import LSTM, RNNConfig
from recurra._tools.oracle.option_cases import OptionCase
from recurra._tools.oracle.recurrence_cases import Case

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
CELLS = (
    Case("LSTMCell", 131, 3, batch=5),
    Case("GRUCell", 1, 2, bias=False, state=False),
    OptionCase("LSTMCell", 3, 2, batch=3, resets=0.5, cell_clip=0.4, output_tanh=False),
    OptionCase("GRUCell", 3, 2, batch=3, resets=0.5),
)
# Layers with an input of length 1, which the cell kernel also takes.
STEPS = (
    Case("LSTM", 3, 2, steps=1, batch=3, num_layers=2, bidirectional=True, batch_first=True),
    Case("GRU", 3, 2, steps=1, batch=None, num_layers=3, bias=False, state=False),
    OptionCase("LSTM", 3, 2, 1, 3, resets=0.5, cell_clip=0.4, output_tanh=False),
    OptionCase("GRU", 3, 2, 1, 5, bidirectional=True, batch_first=True, resets=0.5),
)
LAYERS = (
    Case("LSTM", 3, 1, steps=2, batch=1, bias=False, state=False),
    Case("GRU", 3, 35, bidirectional=True, lengths=(2, 3)),
    OptionCase(
        "LSTM", 3, 19, 4, bidirectional=True, padded_to=(3, 0, 4), resets=0.3, cell_clip=0.4
    ),
    OptionCase("GRU", 3, 7, num_layers=2, batch_first=True, resets=0.4),
)
# For the tensor cores: several blocks, a second group of sequences with an odd number of them, and
# a group that has no steps.
MMA_LAYERS = (
    *LAYERS,
    Case("LSTM", 3, 37, steps=5, batch=11),
    OptionCase("GRU", 3, 17, 3, 9, padded_to=(0,) * 8 + (3,)),
)
# Whole blocks and clusters, and weights in shared memory.
LARGE_CELLS = (Case("LSTMCell", 300, 257, batch=9), Case("GRUCell", 640, 640, batch=1))
LARGE_STEPS = (Case("LSTM", 300, 257, 1, 9, num_layers=2), Case("GRU", 64, 640, 1, 32))
LARGE_LAYERS = (Case("LSTM", 8, 256, 40, 8, bidirectional=True), Case("GRU", 8, 301, 30, 2))
LARGE_MMA_LAYERS = (
    Case("LSTM", 8, 256, 40, 8, bidirectional=True),
    Case("GRU", 8, 201, bidirectional=True, lengths=tuple(1 + i % 23 for i in range(77))),
)


def cases_for(strategy: str, device: torch.device) -> Sequence[Case]:
    """Those of one strategy that this card can run."""
    small, large = {
        "cell": (CELLS + STEPS, LARGE_CELLS + LARGE_STEPS),
        "cluster": (LAYERS, LARGE_LAYERS),
    }.get(strategy, (MMA_LAYERS, LARGE_MMA_LAYERS))

    def fits(width: int) -> bool:
        """In float32. TF32 may be off, so twice the width in 16 bits stands for that."""
        on_cores = strategy in cuda.ON_TENSOR_CORES
        config = RNNConfig(LSTM, 1, width << on_cores, single_step=strategy == "cell")
        dtype = torch.float16 if on_cores else torch.float32
        return strategy in cuda.legal_strategies(config, 1, dtype, device)

    return [case for own in (small, large) for case in own if fits(case.hidden_size)]

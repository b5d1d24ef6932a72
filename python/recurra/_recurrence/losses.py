"""The CPU calls that torch runs faster. The rule is fixed, so that results are reproducible."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from recurra._compat import has_amx
from recurra._recurrence.config import LSTM, RNN_TANH, ConfigFields

HAS_AMX = has_amx()
# A step's product that fills AMX's tiles, which have 16 rows, many times over.
_AMX_BATCH, _AMX_WIDTH = 16, 128
# One step cannot pay for packing its weights. So where a cell is all GEMM, torch's BLAS wins: from
# these sizes on for any cell, and sooner for an RNNCell, which has no gates to fuse.
_CELL_BATCH, _CELL_WIDTH = 64, 1024
_RNN_BATCH, _RNN_DEPTH = 128, 512
# Each row of a narrow RNNCell is a vector or two, and the loop around them outweighs their work.
_NARROW_BATCH, _NARROW_WIDTH = 1024, 16


def why_torch_wins(fields: ConfigFields, input: Any) -> str:
    """For an unpacked call without options, whose input need not be valid. Empty if it does not."""
    kind, width, hidden, projected, _, _, _, batch_first, single_step, _ = fields
    if single_step:
        if hidden >= _CELL_WIDTH:
            fewest = _CELL_BATCH
        elif kind >= RNN_TANH and hidden + width >= _RNN_DEPTH:
            fewest = _RNN_BATCH
        elif kind >= RNN_TANH and hidden <= _NARROW_WIDTH:
            fewest = _NARROW_BATCH
        else:
            return ""
        if not _is_batch(input, 2) or input.shape[0] < fewest or input.dtype.itemsize < 4:
            return ""
        is_level = kind == LSTM and input.dtype == torch.float32
        return "" if is_level else "its GEMM is faster for one step of this size"
    if not HAS_AMX or kind != LSTM or projected or hidden < _AMX_WIDTH or not _is_batch(input, 3):
        return ""
    wins = input.dtype == torch.bfloat16 and input.shape[0 if batch_first else 1] >= _AMX_BATCH
    return "it uses the processor's AMX units" if wins else ""


def _is_batch(input: Any, rank: int) -> bool:
    return type(input) is Tensor and input.is_cpu and not input.is_nested and input.dim() == rank

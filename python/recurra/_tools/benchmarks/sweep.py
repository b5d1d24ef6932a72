"""Shapes of every drop-in module at which a fused kernel has least to gain."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from recurra._tools.benchmarks.attention import AttentionRow
from recurra._tools.benchmarks.contenders import Row
from recurra._tools.benchmarks.recurrence import MODULES, RecurrentRow

_NARROW = {"bfloat16": torch.bfloat16, "float16": torch.float16}

# (name, input size, hidden size, steps, batch)
_LAYERS = (
    ("small", 16, 16, 1, 1),
    ("small", 8, 16, 20, 4),
    ("short", 64, 64, 2, 512),
    ("wide", 1024, 1024, 4, 1),
    ("wide", 512, 512, 8, 128),
    *((name, 128, 128, 16, 8) for name in _NARROW),
)
_CELLS = (
    ("small", 16, 16, 1, 1),
    ("short", 64, 64, 1, 512),
    ("wide", 1024, 1024, 1, 1),
    ("wide", 512, 512, 1, 128),
    *((name, 128, 128, 1, 8) for name in _NARROW),
)
# (name, batch, heads, length, width of a head)
_ATTENTION = (
    ("small", 1, 4, 8, 16),
    ("short", 512, 8, 4, 4),
    ("short", 32, 8, 16, 32),
    ("wide", 4, 8, 64, 128),
    ("bfloat16", 1, 4, 512, 32),
    *((name, 8, 4, 16, 16) for name in _NARROW),
)


def _shapes() -> Iterator[Any]:
    for module in MODULES:
        for name, width, hidden, steps, batch in _CELLS if module.endswith("Cell") else _LAYERS:
            yield RecurrentRow(name, "", module, width, hidden, steps, batch, peers=False)
    for (name, batch, heads, length, width), weights in product(_ATTENTION, (True, False)):
        yield AttentionRow(name, "", "module", batch, heads, length, length, width, weights=weights)


ROWS: tuple[Row, ...] = tuple(
    dataclasses.replace(row, train=train) for row in _shapes() for train in (False, True)
)


def dtype_of(row: Row) -> torch.dtype:
    return _NARROW.get(row.name, torch.float32)

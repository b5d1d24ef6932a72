"""All the rows. Their shapes come from public models."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from recurra._tools.benchmarks import (
    attention,
    cells,
    decoder,
    flex,
    loops,
    mix,
    options,
    recurrence,
)
from recurra._tools.benchmarks.contenders import Row

_OTHERS: tuple[Any, ...] = (*attention.ROWS, *mix.ROWS)
# What keeps two cores busy leaves most of a GPU idle.
_LARGER = [
    dataclasses.replace(row, name=f"{row.name}-x8", batch=8 * row.batch, gpu_only=True)
    for row in _OTHERS
]
ROWS: tuple[Row, ...] = (
    *recurrence.ROWS,
    *options.ROWS,
    *loops.ROWS,
    *_OTHERS,
    *flex.ROWS,
    *decoder.ROWS,
    *cells.ROWS,
    *_LARGER,
)


def default_rows(device: torch.device) -> list[Row]:
    return [row for row in ROWS if not (row.cpu_only if device.type == "cuda" else row.gpu_only)]

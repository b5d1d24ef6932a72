"""All the rows. Their shapes come from public models."""

from __future__ import annotations

import torch

from recurra._bench import attention, mix, recurrence
from recurra._bench.contenders import Row

ROWS: tuple[Row, ...] = (*recurrence.ROWS, *attention.ROWS, *mix.ROWS)


def default_rows(device: torch.device) -> list[Row]:
    return [row for row in ROWS if device.type == "cuda" or not row.gpu_only]

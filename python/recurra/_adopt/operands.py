"""What a frozen model's matrices are multiplied with, on a sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra._core.routing import backend

# Rows are multiplied out whenever this many have gathered, which bounds their memory.
_CHUNK_ROWS = 1024


class _Moments:
    def __init__(self) -> None:
        self.total: Any = 0
        self.count, self.waiting, self.rows = 0, 0, list[Tensor]()

    def add(self, operand: Tensor) -> None:
        self.rows.append(operand.reshape(-1, operand.shape[-1]).double())
        self.waiting += len(self.rows[-1])
        if self.waiting >= _CHUNK_ROWS:
            self.flush()

    def flush(self) -> None:
        if self.rows:
            rows = torch.cat(self.rows)
            rows = rows[rows.isfinite().all(1)]  # padding may hold anything
            self.total, self.count = self.total + rows.T @ rows, self.count + len(rows)
        self.waiting, self.rows = 0, []


class _Watching(TorchFunctionMode):
    def __init__(self, moments: dict[int, _Moments]) -> None:
        super().__init__()
        self.moments = moments

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1 and id(args[1]) in self.moments:
            self.moments[id(args[1])].add(args[0])
        return func(*args, **(kwargs or {}))


def second_moments(weights: Sequence[Tensor], run: Callable[[], Any]) -> list[tuple[Any, int]]:
    """For each weight, X^T X and the number of rows of X, where X is all that `run` applies it to.
    The reference shows that, because its products are torch's."""
    moments = {id(weight): _Moments() for weight in weights}
    with backend("reference"), _Watching(moments):
        run()
    for own in moments.values():
        own.flush()
    return [(moments[id(w)].total, moments[id(w)].count) for w in weights]

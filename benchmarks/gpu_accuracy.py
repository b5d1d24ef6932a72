"""A row's true results, and the tests' standard of accuracy at the row's full size."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from recurra._tools.benchmarks.contenders import TORCH, Contender, Workload
from recurra._tools.benchmarks.recurrence import RecurrentRow
from recurra._tools.oracle.compare import TF32_ULP, allowed_error, distance


def recast(value: Any, dtype: torch.dtype) -> Any:
    """A copy of a workload, or of one of its fields, with the same numbers in a wider dtype."""
    if isinstance(value, Workload):
        found = copy.copy(value)
        vars(found).update({name: recast(own, dtype) for name, own in vars(value).items()})
        found.dtype = dtype
        return found
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).to(dtype)
    if isinstance(value, PackedSequence):
        return PackedSequence(recast(value.data, dtype), *value[1:])
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().to(dtype).requires_grad_(value.requires_grad)
    if isinstance(value, list | tuple):
        return type(value)(recast(part, dtype) for part in value)
    return value


def _results(contender: Contender) -> list[Tensor]:
    return [part.detach() for part in contender.results(contender.call())]


def _ulp(workload: Workload) -> float:
    """A float32 layer may use TF32 wherever cuDNN may, whether or not cuDNN then does."""
    backends: Any = torch.backends
    layer = isinstance(workload.row, RecurrentRow) and not workload.row.is_cell
    if layer and workload.dtype == torch.float32 and backends.cudnn.rnn.fp32_precision == "tf32":
        return TF32_ULP
    return torch.finfo(workload.dtype).eps


class Standard:
    """The truth is torch's result in float64. Use it with gradients enabled if the row trains."""

    def __init__(self, workload: Workload) -> None:
        self.truth = _results(recast(workload, torch.float64).contender(TORCH))
        stock, ulp = _results(workload.contender(TORCH)), _ulp(workload)
        self.allowed = [
            allowed_error(distance(theirs, truth), truth, workload.dtype, ulp)
            for theirs, truth in zip(stock, self.truth, strict=True)
        ]

    def share(self, contender: Contender) -> float:
        """Its worst error, as a share of what is allowed."""
        found = zip(_results(contender), self.truth, self.allowed, strict=True)
        return max(distance(ours, truth) / allowed for ours, truth, allowed in found)


def verdict(shares: Sequence[float]) -> dict[str, Any]:
    """For an entry of the report."""
    if (worst := max(shares)) <= 1:
        return {"error_share": worst}
    return {"error": f"wrong: {worst:.3g} times the error that is allowed against float64"}

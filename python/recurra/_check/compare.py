"""The standard of accuracy: a kernel may be three times as far from the truth as stock torch."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

import recurra
from recurra._check.problem import Problem
from recurra._check.results import evaluate

STOCK_FACTOR = 3
# On top of that, this many units in the last place of a tensor's largest element.
FLOOR_ULPS = 4


class Verdict(NamedTuple):
    share: float  # the worst error, as a share of what is allowed
    tensor: str

    @property
    def passed(self) -> bool:
        return self.share <= 1


@contextmanager
def without_tf32() -> Iterator[None]:
    backends: Any = torch.backends
    switches = (backends.cudnn.rnn, backends.cuda.matmul)
    previous = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, value in zip(switches, previous, strict=True):
            switch.fp32_precision = value


def _distance(found: Tensor, truth: Tensor) -> float:
    return float((found.cpu().double() - truth).abs().max().nan_to_num(torch.inf))


class Oracle:
    """The true results of a module on some arguments, and the error that each is allowed."""

    def __init__(
        self, stock: Module, arguments: Any, dtype: torch.dtype, fused: Module | None = None
    ) -> None:
        self.arguments, self.dtype = arguments, dtype
        self.module = recurra.convert(copy.deepcopy(stock)) if fused is None else fused
        with recurra.backend("reference"):
            self.truth = evaluate(self.module, arguments, torch.float64)
        # Nothing here is more precise than float64. So in that dtype errors are measured in
        # float32 and scaled to the smaller ulp: stock's, and that of the truth itself.
        measured = torch.float32 if dtype == torch.float64 else dtype
        scale = torch.finfo(dtype).eps / torch.finfo(measured).eps
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LSTM with projections")
            theirs = evaluate(stock, arguments, measured)
        ulp = torch.finfo(dtype).eps
        self.allowed = {
            name: STOCK_FACTOR * scale * _distance(theirs[name], truth)
            + FLOOR_ULPS * ulp * max(float(truth.abs().max()), torch.finfo(dtype).tiny)
            for name, truth in self.truth.items()
        }
        if dtype == torch.float64:
            with recurra.backend("reference"):
                for name, rough in evaluate(self.module, arguments, measured).items():
                    self.allowed[name] += scale * _distance(rough, self.truth[name])

    @classmethod
    def of(cls, case: Problem, dtype: torch.dtype) -> Oracle:
        stock = case.stock_module(dtype)
        return cls(stock, case.arguments(dtype), dtype, case.fused_module(stock))

    def judge(self, backend: str, device: str = "cpu") -> Verdict:
        with recurra.backend(backend), without_tf32():
            found = evaluate(self.module, self.arguments, self.dtype, device)
        verdicts = []
        for name, truth in self.truth.items():
            if found[name].shape != truth.shape or found[name].dtype != self.dtype:
                return Verdict(torch.inf, f"{name}: wrong shape or dtype")
            verdicts.append(Verdict(_distance(found[name], truth) / self.allowed[name], name))
        return max(verdicts)

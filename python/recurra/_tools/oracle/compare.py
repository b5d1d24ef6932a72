"""The standard of accuracy: a kernel may be three times as far from the truth as stock torch."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

import recurra
from recurra._adopt.switch import paused
from recurra._tools.oracle.problem import Problem
from recurra._tools.oracle.results import evaluate

STOCK_FACTOR = 3
# On top of that, this many units in the last place of a tensor's largest element.
FLOOR_ULPS = 4
TF32_ULP = 2.0**-10


class Verdict(NamedTuple):
    share: float  # the worst error, as a share of what is allowed
    tensor: str

    @property
    def passed(self) -> bool:
        return self.share <= 1


@contextmanager
def _float32_products(precision: str) -> Iterator[None]:
    backends: Any = torch.backends
    switches = (backends.cudnn.rnn, backends.cuda.matmul)
    previous = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = precision
        yield
    finally:
        for switch, value in zip(switches, previous, strict=True):
            switch.fp32_precision = value


def without_tf32() -> AbstractContextManager[None]:
    return _float32_products("ieee")


def distance(found: Tensor, truth: Tensor) -> float:
    """The largest error; infinite for NaN, or for another shape."""
    if found.shape != truth.shape:
        return math.inf
    return float((found.to(truth) - truth).abs().max().nan_to_num(math.inf, math.inf))


def allowed_error(stock_error: float, truth: Tensor, dtype: torch.dtype, ulp: float = 0) -> float:
    limits = torch.finfo(dtype)
    floor = FLOOR_ULPS * (ulp or limits.eps) * max(float(truth.abs().max()), limits.tiny)
    if not math.isfinite(allowed := STOCK_FACTOR * stock_error + floor):
        raise RuntimeError("torch's own results are not finite, so they set no standard")
    return allowed


class Oracle:
    """The true results of a module on some arguments, and the error that each is allowed.

    Both come from `stock` alone, which runs none of recurra's maths. With `tf32`, float32 products
    may use TF32, and the floor is in its ulps.
    """

    def __init__(
        self,
        stock: Module,
        arguments: Any,
        dtype: torch.dtype,
        fused: Module | None = None,
        tf32: bool = False,
    ) -> None:
        self.arguments, self.dtype = arguments, dtype
        self.tf32 = tf32 and dtype == torch.float32
        self.module = recurra.convert(copy.deepcopy(stock)) if fused is None else fused
        # Nothing here is more precise than float64. So in that dtype stock's error is measured in
        # float32 and scaled to the smaller ulp. It counts once more, because the truth has it too.
        measured, scale = dtype, 1.0
        if dtype == torch.float64:
            measured = torch.float32
            scale = torch.finfo(dtype).eps / torch.finfo(measured).eps * (1 + 1 / STOCK_FACTOR)
        with warnings.catch_warnings(), paused():
            warnings.filterwarnings("ignore", "LSTM with projections")
            self.truth = evaluate(stock, arguments, torch.float64)
            theirs = evaluate(stock, arguments, measured)
        self.allowed = {
            name: allowed_error(
                scale * distance(theirs[name], truth), truth, dtype, self.tf32 * TF32_ULP
            )
            for name, truth in self.truth.items()
        }

    @classmethod
    def of(cls, case: Problem, dtype: torch.dtype, tf32: bool = False) -> Oracle:
        stock = case.stock_module(dtype)
        return cls(stock, case.arguments(dtype), dtype, case.fused_module(stock), tf32)

    def judge(self, backend: str, device: str = "cpu") -> Verdict:
        with recurra.backend(backend), _float32_products("tf32" if self.tf32 else "ieee"):
            found = evaluate(self.module, self.arguments, self.dtype, device)
        verdicts = []
        for name, truth in self.truth.items():
            if found[name].shape != truth.shape or found[name].dtype != self.dtype:
                return Verdict(torch.inf, f"{name}: wrong shape or dtype")
            verdicts.append(Verdict(distance(found[name], truth) / self.allowed[name], name))
        return max(verdicts)

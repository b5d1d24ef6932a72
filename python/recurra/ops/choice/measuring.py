"""Checking and timing the candidates of a shape class, on samples of its own."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from recurra.native import cuda
from recurra.ops.choice.store import Record
from recurra.ops.differentiable import Tensors
from recurra.ops.routing import Route

# The candidates that are torch's own code. They are timed, but not checked.
TORCH = {
    "stock": Route("stock", "it is faster on this card"),
    "sdpa": Route("sdpa"),
    "reference": Route("reference", "it is faster on this card"),
}
# Of a tensor's largest value. A fault is far above these, and rounding well below.
_ALLOWED = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1.5e-1}
_ALLOWED_IN_TF32 = _ALLOWED[torch.float16]
# Calls in a row overlap their launches with the device's work, as they do in a model.
_ROUNDS, _CALLS, _ENOUGH_SECONDS = 3, 4, 0.03


class Numbers:
    """Seeded tensors that leave torch's generators alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator(device).manual_seed(0)

    def uniform(self, *shape: int, low: float = -1.0, high: float = 1.0) -> Tensor:
        empty = torch.empty(shape, dtype=self.dtype, device=self.device)
        return empty.uniform_(low, high, generator=self.generator)

    def flags(self, *shape: int, share: float) -> Tensor:
        return self.uniform(*shape, low=0) < share


@dataclass(frozen=True)
class Trial:
    """A shape class: what decides which candidate is fastest, but for the sequences' length."""

    has_strategies: ClassVar[bool] = False
    # The length that is checked and timed, and the bounds of the other one that is timed.
    SHORT: ClassVar[int]
    LONG: ClassVar[tuple[int, int]]

    dtype: torch.dtype
    tf32: bool
    train: bool

    def candidates(self, device: torch.device) -> list[str]:
        """In the order of the fixed rule."""
        raise NotImplementedError

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        """A call's tensors, of which those that have a gradient want one; and the call's work."""
        raise NotImplementedError

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        raise NotImplementedError

    def route(self, name: str, forced: bool = False) -> Route:
        backend = "cuda" if name in cuda.STRATEGIES else "triton"
        return TORCH.get(name) or Route(backend, "", forced, name if self.has_strategies else "")


def _passes(trial: Trial, route: Route, tensors: Tensors) -> Callable[[], Tensors]:
    """Gives the results and, in training, the gradients."""
    wanted = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    incoming: list[Tensor] = []

    def run() -> Tensors:
        with torch.set_grad_enabled(trial.train):
            results = [part for part in trial.run(route, tensors) if part is not None]
        if not trial.train:
            return results
        if not incoming:
            numbers = Numbers(results[0].device, trial.dtype)
            incoming.extend(numbers.uniform(*part.shape).to(part.dtype) for part in results)
        return *results, *torch.autograd.grad(results, wanted, incoming, materialize_grads=True)

    return run


def _widened(tensor: Any) -> Any:
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def _fault(trial: Trial, found: Tensors, truth: Tensors) -> str:
    allowed = _ALLOWED_IN_TF32 if trial.tf32 else _ALLOWED[trial.dtype]
    # A gradient that is truly zero is the rounding error of terms as large as the others.
    floor = max(float(part.detach().abs().max()) for part in truth) / 100
    for ours, true in zip(found, truth, strict=True):
        error = float(((ours - true).abs().max() / true.abs().max().clamp(floor + 1e-30)).detach())
        if not error <= allowed:
            return f"it differs from the reference by {error:.1e}"
    return ""


def seconds(trial: Trial, route: Route, tensors: Tensors, work: int) -> float:
    call, device = _passes(trial, route, tensors), tensors[0].device

    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    burst(1)  # compiles, and fills the allocator's cache
    least = burst(1)
    for _ in range(_ROUNDS if least < _ENOUGH_SECONDS else 0):
        least = min(least, burst(_CALLS))
    return least


def _line(points: Sequence[tuple[int, float]]) -> list[float]:
    """[seconds at no work, seconds for each unit of work]"""
    (little, quick), (much, slow) = points
    slope = max(slow - quick, 0) / max(much - little, 1)
    return [slow - slope * much, slope]


def measure(trial: Trial, device: torch.device, length: int) -> tuple[Record, bool]:
    """Gives the record, and whether it would be the same another day.

    Two lengths give each candidate a line, so that a call of any length can be predicted.
    """
    record: Record = {}
    names, lasting = trial.candidates(device), True
    low, high = trial.LONG
    try:
        numbers = Numbers(device, trial.dtype)
        checked = trial.sample(numbers, trial.SHORT, True)[0]
        truth = _passes(trial, Route("reference"), list(map(_widened, checked)))()
        lengths = (trial.SHORT, min(max(length, low), high)) if len(names) > 1 else ()
        samples = [trial.sample(numbers, n, False) for n in lengths]
    except torch.OutOfMemoryError:
        return {}, False

    for name in names:
        route = trial.route(name)
        try:
            if name not in TORCH and (
                fault := _fault(trial, _passes(trial, route, checked)(), truth)
            ):
                record[name] = fault
                continue
            points = [(work, seconds(trial, route, t, work)) for t, work in samples]
            record[name] = _line(points) if points else [0.0, 0.0]
        except Exception as error:  # a compiler or a driver may fail in any way
            lasting = False
            if name in TORCH or isinstance(error, torch.OutOfMemoryError):
                record[name] = [math.inf, 0.0]
            else:
                record[name] = f"{type(error).__name__}: {str(error).strip()[-300:]}"
    return record, lasting

"""Checking and timing the candidates of a shape class, on samples of its own."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor

from recurra._core import cuda_extension
from recurra._core.autotune.store import Record
from recurra._core.dtypes import Tensors
from recurra._core.routing import Route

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
# In one of a timed sample's tensors. A training pass has about twenty such, which is 700 MB.
_MOST_NUMBERS = 1 << 23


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
    """A shape class: all that decides which binaries run and which candidate is fastest, but for
    the sequences' length."""

    has_strategies: ClassVar[bool] = False
    # The length that is checked and timed, and the bounds of the longest that is timed.
    SHORT: ClassVar[int]
    LONG: ClassVar[tuple[int, int]]
    # Inside it, launches only compile.
    dry_run: ClassVar[Callable[[], AbstractContextManager[None]]]

    call: Any = field(repr=False, compare=False)  # what runs a sample
    dtype: torch.dtype
    tf32: bool
    train: bool

    def candidates(self, device: torch.device) -> list[str]:
        """In the order of the fixed rule."""
        raise NotImplementedError

    def stand_ins(self, device: torch.device) -> set[str]:
        """The candidates that cannot win while another of recurra's kernels is right."""
        return set()

    def numbers_per_length(self) -> int:
        """What a typical tensor of a sample grows by."""
        return 1

    def timed_lengths(self) -> list[int]:
        """At the longest the card's time should exceed the host's, and so give the slope."""
        least, most = self.LONG
        longest = min(max(_MOST_NUMBERS // self.numbers_per_length(), least), most)
        return sorted({self.SHORT, max(longest // 8, self.SHORT), longest})

    def checked_samples(self, numbers: Numbers) -> list[Tensors]:
        """Together they launch every binary that a call of this class can."""
        return [self.sample(numbers, self.SHORT, True)[0]]

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        """A call's tensors, of which those that have a gradient want one; and the call's work."""
        raise NotImplementedError

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        raise NotImplementedError

    def differentiated(self, tensors: Tensors, results: Tensors) -> Tensors:
        """The results that are given a gradient."""
        return results

    def fault(self, tensors: Tensors, found: Tensors, truth: Tensors) -> str:
        """What is wrong with a sample's results; empty if nothing."""
        return _fault(self, found, truth)

    def route(self, name: str, forced: bool = False) -> Route:
        backend = "cuda" if name in cuda_extension.STRATEGIES else "triton"
        return TORCH.get(name) or Route(backend, "", forced, name if self.has_strategies else "")


def _passes(trial: Trial, route: Route, tensors: Tensors) -> Callable[[], Tensors]:
    """Gives the results and, in training, the gradients."""
    wanted = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    incoming: list[Tensor] = []

    def run() -> Tensors:
        with torch.set_grad_enabled(trial.train):
            given = trial.run(route, tensors)
        results = [part for part in given if part is not None]
        if not trial.train:
            return results
        ends = [t for t in trial.differentiated(tensors, given) if getattr(t, "requires_grad", 0)]
        if not incoming:
            numbers = Numbers(results[0].device, trial.dtype)
            incoming.extend(numbers.uniform(*part.shape).to(part.dtype) for part in ends)
        return *results, *torch.autograd.grad(ends, wanted, incoming, materialize_grads=True)

    return run


def _widened(tensor: Any) -> Any:
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def exact_results(trial: Trial, tensors: Tensors) -> Tensors:
    return _passes(trial, Route("reference"), list(map(_widened, tensors)))()


def allowed_error(trial: Trial) -> float:
    return _ALLOWED_IN_TF32 if trial.tf32 else _ALLOWED[trial.dtype]


def _fault(trial: Trial, found: Tensors, truth: Tensors) -> str:
    allowed = allowed_error(trial)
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


def _compile(trial: Trial, names: Sequence[str], samples: Sequence[Tensors]) -> None:
    """A dry run finds the binaries. What fails here fails again when it is checked."""
    routes = [route for route in map(trial.route, names) if route.backend == "triton"]
    if routes:
        with type(trial).dry_run():
            for route, tensors in product(routes, samples):
                with suppress(Exception):
                    _passes(trial, route, tensors)()


def _entry(
    trial: Trial, name: str, checks: Sequence[tuple[Tensors, Tensors]], timed: Sequence[Any]
) -> str | list[list[float]]:
    route = trial.route(name)
    for tensors, truth in () if name in TORCH else checks:
        if fault := trial.fault(tensors, _passes(trial, route, tensors)(), truth):
            return fault
    return [[work, seconds(trial, route, tensors, work)] for tensors, work in timed]


def measure(trial: Trial, device: torch.device, names: Sequence[str]) -> tuple[Record, bool]:
    """Gives those candidates' record, and whether it would be the same another day."""
    record: Record = {name: [] for name in names}
    try:
        numbers = Numbers(device, trial.dtype)
        samples = trial.checked_samples(numbers) if set(names) - set(TORCH) else []
        exact = (exact_results(trial, tensors) for tensors in samples)
        checks = list(zip(samples, exact, strict=True))
        lengths = trial.timed_lengths() if len(trial.candidates(device)) > 1 else []
        timed = {own[1]: own for own in (trial.sample(numbers, n, False) for n in lengths)}
    except torch.OutOfMemoryError:
        return record, False

    _compile(trial, names, samples)
    lasting = True
    for name in names:
        try:
            record[name] = _entry(trial, name, checks, list(timed.values()))
        except Exception as error:  # a compiler or a driver may fail in any way
            lasting = False
            if name not in TORCH and not isinstance(error, torch.OutOfMemoryError):
                record[name] = f"{type(error).__name__}: {str(error).strip()[-300:]}"
    return record, lasting

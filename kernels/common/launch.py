"""Launching kernels, once or for each step of a loop; or only compiling them."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from recurra._compat import cuda_stream
from recurra._core import launcher
from recurra._core.caches import planned

from . import binaries
from .arguments import at_step, filled, for_all_steps
from .cards import Card, typical_card

_collected: ContextVar[list[Any] | None] = ContextVar("compiled kernels", default=None)
# It has few multiprocessors, to keep tests small. A program that waited for another would hang it.
INTERPRETER = Card(8, 227 << 10, concurrent=False)
# Each takes a few hundred megabytes, and every process of a distributed job has its own.
_MOST_COMPILERS = 8
_RUNTIME = triton.knobs.runtime

# Left to itself, the assembler may stop at 128 registers and spill.
ASSEMBLY = {"enable_fp_fusion": True, "maxnreg": 255}


def assembly(warps: int) -> dict[str, Any]:
    """A program's warps share 65,536 registers."""
    return ASSEMBLY | {"maxnreg": min(2048 // warps, 255), "num_warps": warps}


def wrapped(constants: Any) -> Any:
    """A named tuple as a kernel takes it."""
    return type(constants)(*map(tl.constexpr, constants))


def card_of(device: torch.device) -> Card:
    if isinstance(driver._active, _AbsentCard):
        return typical_card(driver._active.capability)
    return _real_card(device.index) if device.type == "cuda" else INTERPRETER


@cache
def _real_card(index: int) -> Card:
    properties: Any = torch.cuda.get_device_properties(index)
    sizes = (properties.multi_processor_count, properties.shared_memory_per_block_optin)
    return Card(*sizes, architecture=f"sm_{properties.major}{properties.minor}")


def processors(tensor: torch.Tensor) -> int:
    return card_of(tensor.device).processors


def _finished(compiled: Any) -> Any:
    return compiled.result() if hasattr(compiled, "result") else compiled


class Kernel:
    """A Triton function with its constants and settings, on one device. Make it with `bind`.

    It launches on that device's current stream, whichever device is current.
    """

    def __init__(self, function: Any, device: torch.device, keywords: dict[str, Any]) -> None:
        self.function, self.device, self.keywords = function, device, keywords
        self.index = device.index or 0
        self.interpreted = not isinstance(function, triton.JITFunction)
        self.binaries: dict[bytes, binaries.Binary | None] = {}  # the C++ launcher fills it

    def __call__(self, grid: tuple[int, ...], *arguments: Any) -> None:
        """arguments.py says what they may be."""
        run(((self, grid, arguments),))

    def _current(self) -> AbstractContextManager[Any]:
        """Triton compiles for the current device, and loads and launches on it."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def compile(self, arguments: tuple[Any, ...]) -> Any:
        with self._current():
            return self.function.warmup(*for_all_steps(arguments), grid=(1,), **self.keywords)

    def load(self, arguments: tuple[Any, ...], tensors: tuple[Any, ...]) -> binaries.Binary | None:
        arguments = filled(arguments, tensors)
        with self._current():
            compiled = _finished(self.compile(arguments))  # None if a hook of Triton's declined it
            return compiled and binaries.describe(compiled, arguments, self.index)

    def through_triton(self, grid: tuple[Any, ...], arguments: tuple[Any, ...]) -> Take:
        """The same launch without the C++ launcher."""
        compiled = None if self.interpreted else _finished(self.compile(arguments))
        constants = [self.keywords[name] for name in self.function.arg_names[len(arguments) :]]

        def take(step: int) -> None:
            sizes, given = at_step(grid, step), at_step(arguments, step)
            with self._current():
                if compiled is None:
                    self.function[sizes](*given, **self.keywords)
                else:
                    compiled[(*sizes, 1, 1)[:3]](*given, *constants)

        return take


Take = Callable[[int], None]
# A kernel, its grid and its arguments.
Launch = tuple[Kernel, tuple[Any, ...], tuple[Any, ...]]


@planned
def bind(function: Any, device: torch.device, **keywords: Any) -> Kernel:
    return Kernel(function, device, keywords)


def run(
    launches: Sequence[Launch], steps: range | None = None, tensors: tuple[Any, ...] = ()
) -> None:
    """Takes the launches in turn: once, or for each step. They are all on one device.

    `tensors` fill the slots among their arguments.
    """
    first, collected = launches[0][0], _collected.get()
    hook = _RUNTIME.launch_enter_hook  # a profiler of Triton's must see each launch
    by_triton = first.interpreted or collected is not None or getattr(hook, "calls", hook)
    if launcher.native and not by_triton:
        stream = cuda_stream(first.index)
        if launcher.native.run(launches, steps, tensors, stream):
            return
    launches = [(kernel, grid, filled(arguments, tensors)) for kernel, grid, arguments in launches]
    if collected is not None:
        for kernel, _, arguments in launches:
            if not kernel.interpreted and (compiled := kernel.compile(arguments)) not in collected:
                collected.append(compiled)
        return
    takes = [kernel.through_triton(grid, arguments) for kernel, grid, arguments in launches]
    for step in range(1) if steps is None else steps:
        for take in takes:
            take(step)


@contextmanager
def _collecting() -> Iterator[list[Any]]:
    collected: list[Any] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


@contextmanager
def compile_side_by_side() -> Iterator[None]:
    """Meanwhile this thread's launches compute nothing. Their binaries compile on other threads,
    and are ready when the block ends. One that fails to compile raises when it is launched."""
    threads = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)
    # Triton's compiler changes the warning filters, and overlapping ones would not restore them.
    with warnings.catch_warnings(), ThreadPoolExecutor(threads, "recurra-compile") as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True), _collecting() as collected:
            yield
        for compiled in collected:
            pool.submit(_build_stub, compiled)


def _build_stub(compiled: Any) -> None:
    """Before it loads a binary, Triton 3.6 builds a launcher for it with the C compiler."""
    compiled = _finished(compiled)
    driver.active.launcher_cls(compiled.src, compiled.metadata)


class _AbsentCard:
    """As much of a driver as compiling needs."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> int:
        return -self.capability  # Triton caches by device; no real one has this number

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability, 32)


@contextmanager
def compile_only(capability: int) -> Iterator[list[Any]]:
    """Meanwhile, launches compile for sm_<capability> into the list, and compute nothing."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("kernels cannot be compiled while TRITON_INTERPRET is set")
    previous = driver._active
    driver.set_active(_AbsentCard(capability))
    try:
        with _collecting() as collected:
            yield collected
    finally:
        driver.set_active(previous)


class Resources(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: bool


def resources(compiled: Any) -> Resources:
    """What a compiled kernel needs of a card."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(path)]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(number) for name, number in re.findall(r"\b(REG|STACK):(\d+)", text)}
    tensor_cores = re.search(r"\b(mma\.sync|wgmma|tcgen05\.mma)", compiled.asm["ptx"]) is not None
    shared = compiled.metadata.shared
    return Resources(compiled.name, usage["REG"], usage["STACK"], shared, tensor_cores)

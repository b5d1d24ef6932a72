"""Launching a kernel, or only compiling it for a card that need not be present."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from .plans import Card, typical_card

_collected: ContextVar[list[Any] | None] = ContextVar("compiled kernels", default=None)
# It has few multiprocessors, to keep tests small. A program that waited for another would hang it.
INTERPRETER = Card(8, 227 << 10, concurrent=False)


def on_device(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, and on that device's current stream."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def card_of(device: torch.device) -> Card:
    if isinstance(driver._active, _AbsentCard):
        return typical_card(driver._active.capability)
    return _real_card(device.index) if device.type == "cuda" else INTERPRETER


@cache
def _real_card(index: int) -> Card:
    properties: Any = torch.cuda.get_device_properties(index)
    return Card(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def processors(tensor: torch.Tensor) -> int:
    return card_of(tensor.device).processors


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    collected = _collected.get()
    if collected is None:
        kernel[grid](*arguments, **constants)
    elif (compiled := kernel.warmup(*arguments, grid=grid, **constants)) not in collected:
        collected.append(compiled)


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
    collected: list[Any] = []
    previous, token = driver._active, _collected.set(collected)
    driver.set_active(_AbsentCard(capability))
    try:
        yield collected
    finally:
        driver.set_active(previous)
        _collected.reset(token)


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

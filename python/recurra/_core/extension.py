"""Loads the CPU extension and gives it torch's threads."""

from __future__ import annotations

import ctypes
import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from recurra._compat import native_library
from recurra._core import memory
from recurra._core.dtypes import readable

DECLINED = "recurra's CPU kernel cannot read the memory of an argument"


def _load() -> tuple[Any, str]:
    try:
        module = importlib.import_module("recurra._core._cpu")
    except ModuleNotFoundError:
        return None, "they were not built; install a C++ compiler, then reinstall recurra"
    except ImportError as error:
        return None, f"they failed to load ({error})"
    try:
        library = native_library()
        functions = (library.torch_parallel_for, library.torch_get_num_threads)
        addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
        module.connect(torch.Tensor, torch.nn.Parameter, *addresses)
        module.set_allocators(memory.allocators())
    except (AttributeError, OSError, RuntimeError, ValueError) as error:
        return None, f"they do not work with torch {torch.__version__} ({error})"
    if name := os.environ.get("RECURRA_ISA"):
        try:
            module.select_instruction_set(name)
        except ValueError as error:
            raise ValueError(f"RECURRA_ISA: {error}") from None
    return module, ""


# The extension, or None and the reason.
cpu, why_missing = _load()


def made_readable(tensors: Iterable[Tensor | None]) -> tuple[Any, ...]:
    """For a second try, after a kernel has declined its arguments."""
    return tuple(None if tensor is None else readable(tensor) for tensor in tensors)


def instruction_sets(frozen: bool = False) -> list[str]:
    """Those that this CPU runs, slowest first, and that differ in the kernels for frozen weights,
    or in the others."""
    alike = "bf16" if frozen else "vnni"
    return [name for name in cpu.instruction_sets() if not name.endswith(alike)] if cpu else []


def selected_instruction_set() -> str | None:
    return str(cpu.selected_instruction_set()) if cpu else None


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Selects one for the whole process."""
    previous = cpu.selected_instruction_set()
    cpu.select_instruction_set(name)
    try:
        yield
    finally:
        cpu.select_instruction_set(previous)

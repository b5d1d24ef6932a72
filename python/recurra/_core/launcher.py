"""Loads the C++ launcher of Triton's binaries."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Pointer(NamedTuple):
    tensor: Any  # or a slot: its position among the tensors that a launch plan is run on
    stepped: bool  # step t is given tensor[t]
    may_align: bool  # if not, the binary assumes nothing of the address


def _load() -> Any:
    try:
        module = importlib.import_module("recurra._core._driver")
        module.connect(torch.Tensor, torch.nn.Parameter, Pointer)
    except (ImportError, AttributeError, RuntimeError, ValueError):
        return None
    return module


# None if it was not built. Each call is then planned anew, and Triton's launcher takes each step.
native = _load()

# csrc/launch/signature.h says what it holds. A call whose signature is None is never cached.
signature: Callable[[tuple[Any, ...]], bytes | None] = (
    native.signature if native else lambda values: None
)

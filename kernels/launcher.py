"""Loads the C++ launcher. Unlike the rest of this package, it does not import Triton."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch

from .arguments import Pointer


def _load() -> Any:
    try:
        module = importlib.import_module(f"{__package__}._driver")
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

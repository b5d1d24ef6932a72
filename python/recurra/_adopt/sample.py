"""A model's outputs on some inputs, and how far another model's are from them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from recurra._adopt.untouched import copy_attributes, detached_copy, untouched


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[Tensor | str | bytes]:
    """The numbers and the text in whatever a model returns."""
    if isinstance(value, Tensor | str | bytes):
        yield value
    elif isinstance(value, Number | np.ndarray | np.generic):
        array = np.array(value)
        yield torch.from_numpy(array) if array.dtype.kind in "biufc" else str(array.tolist())
    elif id(value) not in seen and not isinstance(value, Module | type):
        seen[id(value)] = value
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, Sequence):
            slots = (getattr(value, name, None) for name in getattr(value, "__slots__", ()))
            value = [*getattr(value, "__dict__", {}).values(), *slots]
        for part in value:
            yield from _parts(part, seen)


def outputs_of(result: Any) -> list[Any]:
    """Copies, because a model may return a buffer that it writes again."""
    return [p.detach().clone() if isinstance(p, Tensor) else p for p in _parts(result, {})]


def _error(found: Any, expected: Any) -> float:
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)):
        return 0.0 if type(found) is type(expected) and found == expected else math.inf
    if found.shape != expected.shape:
        return math.inf
    if not (expected.is_floating_point() or expected.is_complex()):  # such as tokens
        return float((found != expected).sum()) / max(expected.numel(), 1)
    wide = torch.promote_types(expected.dtype, torch.float64)
    found, expected = found.to(wide), expected.to(wide)
    same = (found == expected) | (found.isnan() & expected.isnan())  # such as masked logits
    error = torch.linalg.vector_norm((found - expected).where(~same, 0))
    size = torch.linalg.vector_norm(expected.where(expected.isfinite(), 0))
    return float((error / size).nan_to_num(math.inf, math.inf)) if error != 0 else 0.0


def relative_error(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """The worst, over the outputs, of the norm of the error over the norm of the output. For
    integers it is the share that differ."""
    if len(found) != len(expected):
        return math.inf
    return max(map(_error, found, expected), default=0.0)


def trial_outputs(model: Module, arguments: Sequence[Any]) -> list[Any]:
    """Neither the model nor the arguments change, and every trial has the same random numbers. The
    model must be one that can be copied."""
    with untouched(model), torch.no_grad():
        copy_attributes(model)
        return outputs_of(model(*detached_copy(arguments)))


class Sample:
    """It is made before the model is changed in place."""

    def __init__(self, model: Module, arguments: Sequence[Any], name: str = "sample") -> None:
        """`name` is that of the arguments in messages."""
        self.model, self.arguments = model, arguments
        try:
            self.expected = trial_outputs(model, arguments)
        except Exception as error:
            told = f"{type(error).__name__}: {error}"
            raise ValueError(f"the model rejects {name}, with {told}") from error
        tensors = [part for part in self.expected if isinstance(part, Tensor)]
        if len(tensors) == len(self.expected) and not any(t.numel() for t in tensors):
            raise ValueError(f"on {name}, the model gives no output to measure the error on")
        if any(t.isnan().any() for t in tensors):
            raise ValueError(f"on {name}, the model's output has NaN")

    def error(self) -> float:
        """Of the model as it is now."""
        return relative_error(trial_outputs(self.model, self.arguments), self.expected)

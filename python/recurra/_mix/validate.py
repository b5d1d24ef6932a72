"""Checks of a mix's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra._core import checks
from recurra._core.dtypes import KERNEL_DTYPES
from recurra._core.modes import quiet_tracer
from recurra._mix.config import result_dtype


def as_layers(layers: Any, name: str = "layers") -> list[Tensor]:
    """Checks a sequence of layers, or a tensor that is their stack."""
    quiet_tracer()
    if layers is None:
        raise TypeError(
            f"{name} must be a sequence of tensors, got None; a Hugging Face model returns its "
            "hidden_states only with output_hidden_states=True"
        )
    if isinstance(layers, Tensor) and layers.dim() > 0:
        layers = layers.unbind()
    if isinstance(layers, (Tensor, str, dict)) or not hasattr(layers, "__iter__"):
        raise TypeError(f"{name} must be a sequence of tensors, got {type(layers).__name__}")
    found = list(layers)
    if not found:
        raise ValueError(f"{name} is empty: there is no {name}[0]")
    for index, layer in enumerate(found):
        own = f"{name}[{index}]"
        checks.check_tensor(own, layer)
        checks.check_device(own, layer, found[0], f"{name}[0]")
        if layer.shape != found[0].shape:
            raise RuntimeError(
                f"{own} has shape {list(layer.shape)}, but {name}[0] has {list(found[0].shape)}"
            )
        if layer.dtype not in KERNEL_DTYPES and not layer.is_complex():
            raise RuntimeError(f"{own} must have 16, 32 or 64-bit floats, got {layer.dtype}")
    return found


def check_count(count: int, expected: int, why: str, name: str = "layers") -> None:
    if count != expected:
        fault = f"{name}[{count}] is missing"
        fault = f"{name}[{expected}] has no weight" if count > expected else fault
        raise RuntimeError(f"{name} holds {count} tensors, but {why}: {fault}")


def check(norm: str, layers: Sequence[Tensor], weights: Tensor, mask: Tensor | None) -> None:
    first = layers[0]
    checks.check_device("weights", weights, first, "layers[0]")
    if weights.dim() not in (1, 2):
        raise ValueError(f"weights must be (L) or (L, M), got {list(weights.shape)}")
    check_count(len(layers), weights.shape[0], f"weights has shape {list(weights.shape)}")
    is_complex = result_dtype(layers).is_complex
    if not (weights.is_floating_point() or (is_complex and weights.is_complex())):
        raise RuntimeError(f"weights must have a floating-point dtype, got {weights.dtype}")
    if is_complex and norm != "none":
        raise RuntimeError("do_layer_norm needs layers of real numbers")
    if first.dim() == 0 and (norm != "none" or mask is not None):
        raise ValueError("layers[0] must have at least one dimension, for a norm or a mask")
    if mask is not None:
        checks.check_tensor("mask", mask)
        checks.check_device("mask", mask, first, "layers[0]")
        if mask.is_floating_point() or mask.is_complex():
            raise RuntimeError(f"mask must have a bool or integer dtype, got {mask.dtype}")
        if mask.shape != first.shape[:-1]:
            raise RuntimeError(
                f"mask must have shape {list(first.shape[:-1])}, a flag for each token of "
                f"layers[0] {list(first.shape)}; got {list(mask.shape)}"
            )

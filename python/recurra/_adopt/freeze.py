"""A copy of a model for inference, whose recurrent modules own packed weights."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from recurra import nn
from recurra._adopt import precisions
from recurra._adopt.convert import change_class, check_model, declared_type, listed
from recurra._adopt.sample import Sample
from recurra._adopt.untouched import detached_copy
from recurra._compat import bake_weights, disable_autocast, registered_parameter
from recurra._core import checks
from recurra._core.packing import PRECISIONS, check_device, check_finite
from recurra.nn._frozen import FREEZABLE, frozen_class
from recurra.nn._frozen.base import Frozen

M = TypeVar("M", bound=Module)

_TOLERANCES = {"float32": 0.0, "int16": 2e-3, "int8": 5e-2}


def freeze(
    model: M,
    precision: str = "float32",
    sample: tuple[Any, ...] | None = None,
    tolerance: float | None = None,
) -> M:
    """Returns a copy of `model` for inference, whose recurrent modules own packed weights.

    The original is untouched. Inputs, outputs and state stay float32. The copy is in evaluation
    mode, and has no backward pass.

    Args:
        precision: Of the weights: "float32", or on the CPU "int16" or "int8".
        sample: A tuple of the model's positional arguments, like those that it will be given. With
            it, as few matrices as can be are kept in a wider type to stay within `tolerance`.
            Without it, the first layer's input product stays float32.
        tolerance: For each of the sample's outputs, the most that the norm of its error may be,
            over its own norm. The default is 2e-3 for "int16", and 5e-2 for "int8".
    """
    check_model(model)
    _check_arguments(precision, sample, tolerance)
    with torch.inference_mode(False), torch.no_grad(), disable_autocast():
        frozen = detached_copy(model).eval()
        for name, module in _candidates(frozen):
            if isinstance(module, FREEZABLE):
                _check_weights(module, name + "." * bool(name), precision)
        # With a sample, lazy modules get their weights here.
        trial = None if sample is None else Sample(frozen, sample)
        modules = _freeze_modules(frozen, precision)
        frozen.requires_grad_(False)
        if trial is None or precision == "float32":
            precisions.by_default(modules, precision)
        else:
            limit = _TOLERANCES[precision] if tolerance is None else tolerance
            precisions.by_sample(modules, precision, trial, limit)
    return frozen


def _check_arguments(precision: Any, sample: Any, tolerance: Any) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f'precision must be "float32", "int16" or "int8", got {precision!r}')
    if sample is not None and type(sample) not in (tuple, list):
        raise TypeError(
            "sample must be a tuple of the model's arguments, such as (input,); got "
            f"{type(sample).__name__}"
        )
    if tolerance is None:
        return
    if not checks.is_number(tolerance):
        raise TypeError(f"tolerance must be a number, got {type(tolerance).__name__}")
    if not 0 <= tolerance <= math.inf:
        raise ValueError(f"tolerance must be at least 0, got {tolerance}")
    if sample is None:
        raise ValueError("tolerance needs a sample to measure the error on")


def _candidates(model: Module) -> Iterator[tuple[str, Module]]:
    """The modules inside a `Recurrent` are part of its cell, and their products are its own."""
    loops = (module for module in model.modules() if isinstance(module, nn.Recurrent))
    inner = {module for loop in loops for module in loop.cell.modules()}
    return ((name, module) for name, module in model.named_modules() if module not in inner)


def _freeze_modules(model: Module, precision: str) -> list[Frozen]:
    found: list[Any] = []
    skipped: dict[str, list[str]] = defaultdict(list)
    for name, module in list(_candidates(model)):
        if not isinstance(module, FREEZABLE):
            reason = _why_out_of_reach(module)
        elif not (reason := _freeze_one(module, name + "." * bool(name), precision)):
            found.append(module)
        if reason:
            skipped[reason].append(name or "the model")
    if skipped:
        told = "; ".join(f"{listed(names)} ({reason})" for reason, names in skipped.items())
        warnings.warn(f"recurra.freeze skipped {told}.", UserWarning, stacklevel=3)
    elif not found:
        message = f"recurra.freeze found no recurrent module in {type(model).__name__}."
        warnings.warn(message, UserWarning, stacklevel=3)
    return found


def _why_out_of_reach(module: Module) -> str:
    """Empty for a module that is not recurrent."""
    kind = type(module)
    if getattr(module, "original_name", kind.__name__) not in {k.__name__ for k in FREEZABLE}:
        return ""
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript modules cannot be frozen"
    return "quantized modules cannot be frozen" * kind.__module__.startswith("torch.ao.")


def _check_weights(module: Module, prefix: str, precision: str) -> None:
    for name, tensor in module.named_parameters(recurse=isinstance(module, nn.Recurrent)):
        if is_lazy(tensor):
            continue
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            raise TypeError(
                f"{prefix}{name} has dtype {tensor.dtype}, but freeze takes float32; call "
                "model.float() first"
            )
        check_device(precision, tensor.device)
        check_finite(prefix + name, tensor)


def _freeze_one(module: Any, prefix: str, precision: str) -> str:
    """Freezes it, or says why not."""
    trained = any(parameter.requires_grad for parameter in module.parameters())
    if not isinstance(module, nn.Recurrent | Frozen):
        names = vars(module).get("_flat_weights_names", ("weight_ih", "weight_hh"))
        bake_weights(module)
        if any(registered_parameter(module, name) is None for name in names):
            return "a weight is no parameter, so something else may set it before each call"
        _check_weights(module, prefix, precision)  # some may have been computed just now
    for name, tensor in module.named_parameters():
        if is_lazy(tensor):
            raise ValueError(f"{prefix}{name} is not initialised; call the model, or give a sample")
    if not (trained or isinstance(module, Frozen)):
        module._frozen_trained = False
    if not isinstance(module, Frozen) or isinstance(module, nn.Recurrent):
        change_class(module, frozen_class(declared_type(module)))
        module._frozen_begin(precision, prefix)
    return ""

"""Checks of single arguments, which every family makes."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor

from recurra._core.modes import has_values

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise RuntimeError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_device(name: str, tensor: Tensor, like: Tensor, like_name: str = "input") -> None:
    if tensor.device != like.device:
        raise RuntimeError(
            f"{name} is on device {tensor.device}, but {like_name} is on {like.device}"
        )


def check_like(name: str, tensor: Tensor, like: Tensor, like_name: str = "input") -> None:
    if tensor.dtype != like.dtype:
        raise RuntimeError(f"{name} has dtype {tensor.dtype}, but {like_name} has {like.dtype}")
    check_device(name, tensor, like, like_name)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} should be of type bool, got: {type(value).__name__}")


def check_integer(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, SymInt, Integral)):
        raise TypeError(f"{name} should be of type int, got: {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def is_number(value: object) -> bool:
    return isinstance(value, (float, int, SymFloat, Real)) and not isinstance(value, bool)


def check_probability(name: str, value: Any) -> None:
    if not is_number(value) or not 0 <= value <= 1:
        raise ValueError(f"{name} should be a number in range [0, 1], got {value!r}")


def as_lengths(name: str, lengths: Any, batch: int, most: int, device: torch.device) -> Tensor:
    return as_integers(name, lengths, batch, 0, most, device)


def as_integers(
    name: str, given: Any, batch: int, least: int, most: int, device: torch.device
) -> Tensor:
    """A tensor or a list with an integer for each sequence, checked, as int64 on the device.

    Looking at values on a GPU would stall it, so there the kernels clamp them instead.
    """
    if isinstance(given, Sequence) and not isinstance(given, str):
        for number in given:
            check_integer(name, number, least)
            if number >= 2**63:
                raise ValueError(f"{name} must lie between {least} and {most}, got {number}")
        given = torch.tensor(given, dtype=torch.int64, device="cpu")
    check_tensor(name, given)
    if given.dtype not in _INTEGERS:
        raise RuntimeError(f"{name} must have an integer dtype, got {given.dtype}")
    if given.shape != (batch,):
        raise RuntimeError(f"{name} must have shape [{batch}], got {list(given.shape)}")
    if given.is_cpu and has_values(given) and batch:
        values = given.tolist()
        if min(values) < least or max(values) > most:
            wrong = min(values) if min(values) < least else max(values)
            raise ValueError(f"{name} must lie between {least} and {most}, got {wrong}")
    return given.to(device, torch.int64).contiguous()  # type: ignore[no-any-return]


def check_exactly(
    name: str, tensor: Any, shape: Sequence[int], dtype: torch.dtype, like: Tensor
) -> None:
    check_tensor(name, tensor)
    if tensor.dtype != dtype:
        raise RuntimeError(f"{name} must have dtype {dtype}, got {tensor.dtype}")
    if tensor.shape != tuple(shape):
        raise RuntimeError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    check_device(name, tensor, like)

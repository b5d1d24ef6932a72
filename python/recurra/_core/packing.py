"""A frozen weight matrix: floats or integers, and their packed form on the CPU.

Row j of an integer matrix stands for `values[j] * scales[j]`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from recurra._core import extension, rounding

# From the widest.
PRECISIONS = {"float32": torch.float32, "int16": torch.int16, "int8": torch.int8}
_NAMES = {dtype: name for name, dtype in PRECISIONS.items()}
# csrc/packed/matrix.h has the reasons for these.
_MOST_INTEGER_DEPTH, _LINE_WORDS = 1 << 16, 16


def check_device(precision: str, device: torch.device) -> None:
    if precision != "float32" and device.type != "cpu":
        raise ValueError(
            f'precision "{precision}" is for the CPU, but the weights would be on {device}; '
            'freeze with "float32" there'
        )


def check_finite(name: str, tensor: Tensor) -> None:
    if not tensor.is_meta and not tensor.isfinite().all():
        raise ValueError(f"{name} is not finite: it holds NaN or infinity")


def _by_blocks(rows: int, gates: int) -> Tensor:
    """The rows in the order of the recurrent kernels: by blocks of units, then by gates."""
    units = torch.arange(rows, device="cpu").view(gates, -1)
    return torch.cat([block.flatten() for block in units.split(_LINE_WORDS, 1)])


class Matrix:
    """It never changes. On the CPU it holds its numbers only in packed form."""

    def __init__(self, values: Tensor, scales: Tensor | None = None, gates: int = 1) -> None:
        """`values` are (rows, depth), or (groups, rows, depth)."""
        self.shape, self.device, self.gates = values.shape, values.device, gates
        self.precision = _NAMES[values.dtype]
        check_device(self.precision, self.device)
        self._scales = None if scales is None else scales.detach().clone()
        self.packed: Any = None  # for the extension
        if extension.cpu is None or not values.is_cpu or not values.numel():
            self._unpacked = values.detach().clone(memory_format=torch.contiguous_format)
            return
        order = _by_blocks(self.shape[-2], gates)
        grouped = values.detach().reshape(-1, *self.shape[-2:]).index_select(1, order)
        self.packed = extension.cpu.PackedMatrix(
            grouped.contiguous().numpy(),
            None if scales is None else scales[..., order].numpy(force=True),
        )

    @classmethod
    def of(cls, weight: Tensor, precision: str, gates: int = 1) -> Matrix:
        """From finite float32 numbers. Rows that are too long for integer sums stay as they are."""
        if precision == "float32" or not 0 < weight.shape[-1] <= _MOST_INTEGER_DEPTH:
            return cls(weight, None, gates)
        check_device(precision, weight.device)
        return cls(*rounding.nearest(weight.detach(), PRECISIONS[precision]), gates)

    def plain(self) -> tuple[Tensor, Tensor | None]:
        """The values and scales that it was made from."""
        scales = None if self._scales is None else self._scales.clone()
        if self.packed is None:
            return self._unpacked.clone(), scales
        inverse = _by_blocks(self.shape[-2], self.gates).argsort()
        values = torch.from_numpy(self.packed.unpack())
        return values.index_select(1, inverse).view(self.shape), scales

    def as_floats(self) -> Tensor:
        """The caller must not edit it."""
        if self.packed is None and self._scales is None:
            return self._unpacked
        values, scales = self.plain()
        return values if scales is None else values * scales[..., None]

    @property
    def nbytes(self) -> int:
        return int((self.packed or self._unpacked).nbytes)

    def __deepcopy__(self, memo: object) -> Matrix:
        return self

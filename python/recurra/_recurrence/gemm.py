"""A layer's GEMMs, with TF32 exactly where the torch module that it replaces may use it.

`torch.mm` follows cuBLAS's switch, and a recurrent layer follows cuDNN's. By default they differ.
The switches are global, so changing one around a product would reach other threads. Where they
differ, this makes the call that `torch.mm` would, with the other math mode on the thread's handle.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_float, c_int, c_void_p
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from recurra import _compat
from recurra._core.caches import planned
from recurra._core.precision import matmul_allows_tf32, rnn_allows_tf32
from recurra._recurrence.config import RNNConfig

# cublasOperation_t and cublasMath_t
_AS_IS, _TRANSPOSED = 0, 1
_DEFAULT_MATH, _TF32_MATH = 0, 3
_INT_MAX = 2**31 - 1
# torch keeps its handles in the pointer mode in which alpha and beta are read on the host.
_SCALARS = (c_float * 2)(0, 1)
_ZERO, _ONE = (ctypes.addressof(_SCALARS) + i * ctypes.sizeof(c_float) for i in range(2))


def tf32_override(config: RNNConfig, dtype: torch.dtype) -> bool | None:
    """Whether a layer's products use TF32; None where `torch.mm` would choose the same."""
    if dtype is not torch.float32:
        return None
    tf32 = rnn_allows_tf32(config.single_step)
    return None if tf32 == matmul_allows_tf32() else tf32


def mm(config: RNNConfig, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """out = a @ b. With `out`, autocast stays away: it may be on around a float32 backward pass."""
    return planned_mm(tf32_override(config, a.dtype), a, b, out)


def planned_mm(override: bool | None, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """The same, for a launch plan that has read the switches."""
    if override is not None and _by_other_switch(override, a, b, out, False):
        return out
    return torch.mm(a, b, out=out)


def addmm(config: RNNConfig, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """out += a @ b"""
    override = tf32_override(config, a.dtype)
    if override is not None and _by_other_switch(override, a, b, out, True):
        return out
    return torch.addmm(out, a, b, out=out)


def _by_other_switch(tf32: bool, a: Tensor, b: Tensor, out: Tensor, add: bool) -> bool:
    """False where the product is left to torch."""
    cublas = cublas_of(a.get_device())
    if cublas is not None and cublas.gemm(a, b, out, add, tf32):
        return True
    if tf32 or not a.is_cuda:
        return False
    exact = torch.mm(a.double(), b.double())  # slow, but never less precise than was asked
    out.copy_(exact.add_(out) if add else exact)
    return True


class _Matrix(NamedTuple):
    """A row-major tensor as cuBLAS sees it, which is as its column-major transpose."""

    operation: int
    leading: int  # the stride of its outer axis


@planned
def _matrix(shape: tuple[int, ...], strides: tuple[int, ...]) -> _Matrix | None:
    """None if cuBLAS cannot address it. An axis of size 1 may have any stride."""
    for operation, outer, inner in ((_AS_IS, 0, 1), (_TRANSPOSED, 1, 0)):
        leading = strides[outer] if shape[outer] > 1 else shape[inner]
        dense = strides[inner] == 1 or shape[inner] == 1
        if dense and 0 < shape[inner] <= leading <= _INT_MAX and 0 < shape[outer] <= _INT_MAX:
            return _Matrix(operation, leading)
    return None


def _operand(tensor: Tensor) -> tuple[Tensor, _Matrix | None]:
    """Copied, if cuBLAS cannot read its values where it lies."""
    shape = tensor.shape
    matrix = _matrix(shape, tensor.stride())
    if matrix is None or tensor.is_neg() or _compat.is_zero_tensor(tensor):
        tensor = tensor.new_empty(shape).copy_(tensor)
        matrix = _matrix(shape, tensor.stride())
    return tensor, matrix


class Cublas:
    """Raises AttributeError if the library is not, and does not link, cuBLAS."""

    def __init__(self, library: ctypes.CDLL, device: int) -> None:
        self.device = device
        self.sgemm, self.set_math_mode = library.cublasSgemm_v2, library.cublasSetMathMode
        self.status_name = library.cublasGetStatusName
        operations, sizes = (c_int, c_int), (c_int, c_int, c_int)
        scalar, matrix = c_void_p, (c_void_p, c_int)
        self.sgemm.argtypes = (
            c_void_p,
            *operations,
            *sizes,
            scalar,
            *matrix,
            *matrix,
            scalar,
            *matrix,
        )
        self.set_math_mode.argtypes = [c_void_p, c_int]
        self.status_name.argtypes, self.status_name.restype = [c_int], c_char_p

    def gemm(self, a: Tensor, b: Tensor, out: Tensor, add: bool, tf32: bool) -> bool:
        """As out' = b' a', on the current stream. False for sizes that cuBLAS cannot take."""
        (a, left), (b, right) = _operand(a), _operand(b)
        (rows, depth), (other_depth, columns), shape = a.shape, b.shape, out.shape
        result = _matrix(shape, out.stride())
        if depth != other_depth or shape != (rows, columns):
            return False
        if left is None or right is None or result is None or result.operation != _AS_IS:
            return False
        previous = _compat.exchange_cuda_device(self.device)
        try:
            # Each time, torch gives the handle the current stream, a workspace and its own mode.
            handle = _compat.cublas_handle()
            status = self.set_math_mode(handle, _TF32_MATH if tf32 else _DEFAULT_MATH)
            status = status or self.sgemm(
                handle,
                right.operation,
                left.operation,
                columns,
                rows,
                depth,
                _ONE,
                b.data_ptr(),
                right.leading,
                a.data_ptr(),
                left.leading,
                _ONE if add else _ZERO,
                out.data_ptr(),
                result.leading,
            )
            self.set_math_mode(handle, _DEFAULT_MATH if tf32 else _TF32_MATH)
        finally:
            if previous != self.device:
                _compat.restore_cuda_device(previous)
        if status:
            raise RuntimeError(f"CUDA error: {self.status_name(status).decode()} in cublasSgemm")
        return True


@cache
def cublas_of(device: int) -> Cublas | None:
    """The cuBLAS that torch has loaded, if it has one and drives this device with it."""
    if device < 0 or not torch.cuda.is_initialized():
        return None
    try:
        return Cublas(_compat.native_library(), device)
    except (AttributeError, OSError):
        return None

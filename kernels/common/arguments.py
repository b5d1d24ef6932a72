"""What a launch may be given: tensors, numbers, None, the pointers below, and tuples of these.

In a loop, a list or a range holds an integer for each step. So may an axis of the grid.

Triton compiles a binary for each combination of types, Nones, alignments, and integers that are 1
or a multiple of 16. The helpers here keep a kernel to one binary where a second would gain nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra._compat import is_zero_tensor
from recurra._core.launcher import Pointer


def slot(position: int, may_align: bool = True) -> Pointer:
    return Pointer(position, False, may_align)


def unaligned(tensor: Tensor) -> Pointer:
    return Pointer(tensor, False, False)


def _has_aligned_rows(tensor: Tensor) -> bool:
    return tensor.shape[-1] * tensor.element_size() % 16 == 0


def rows_of(view: Tensor) -> Pointer:
    """For some rows of a buffer, whose alignment could otherwise depend on the batch size."""
    return Pointer(view, False, _has_aligned_rows(view))


def each_step(tensor: Tensor, may_align: bool = True) -> Pointer:
    """The same for a buffer whose first axis is the step."""
    return Pointer(tensor, True, may_align and _has_aligned_rows(tensor))


@cache
def null(dtype: torch.dtype, device: torch.device) -> Tensor:
    """An absent tensor, for a kernel that asks `is_given`. Unlike None, it has no binary of its
    own."""
    return torch.empty(0, dtype=dtype, device=device)


def aligned(tensor: Tensor | None) -> Any:
    """For a tensor that is passed without its strides: itself, or a copy that lies as a new one
    does."""
    if tensor is None:
        return None
    plain = tensor.is_contiguous() and not (tensor.is_neg() or is_zero_tensor(tensor))
    if plain and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Layout(NamedTuple):
    """All that a binary depends on, of a tensor that is passed with its strides."""

    dtype: torch.dtype
    column: int  # stands for the last stride: 0, 1, 16 for a multiple of that, or else 2
    grain: int  # 16 if the address is aligned, and the width and other strides are its multiples


def layout_of(tensor: Tensor, may_align: bool = True) -> Layout:
    sizes, steps = tensor.shape, tensor.stride()
    outer = (step for size, step in zip(sizes[:-1], steps, strict=False) if size > 1)
    regular = may_align and not any(n % 16 for n in (*outer, sizes[-1], tensor.data_ptr()))
    last = 1 if sizes[-1] == 1 else steps[-1]
    return Layout(tensor.dtype, last if last < 2 else 2 if last % 16 else 16, 16 if regular else 1)


def laid_out(tensor: Tensor, layout: Layout, may_align: bool = True) -> Tensor:
    """A new tensor's numbers, in a view with that layout. Its rows may overlap."""
    tensor = tensor.to(layout.dtype)
    if layout_of(tensor, may_align) == layout:
        return tensor
    flat, spare = tensor.flatten(), 1 + tensor.shape[-1] * layout.column
    room = torch.cat([flat, flat[torch.arange(spare, device=flat.device) % len(flat)]])
    strides = (*tensor.stride()[:-1], layout.column)
    return room.as_strided(tensor.shape, strides, int(layout.grain == 1))


def like_new(tensor: Tensor, may_align: bool = True) -> Tensor:
    """The tensor, or a copy if it would not be given the binary that a new tensor is."""
    _, column, grain = layout_of(tensor, may_align)
    same = column == 1 and (grain == 16 or not may_align or tensor.shape[-1] % 16 > 0)
    return tensor if same else tensor.clone(memory_format=torch.contiguous_format)


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple) and not isinstance(argument, Pointer):
        for part in argument:
            yield from leaves(part)
    else:
        yield argument


def _mapped(function: Callable[[Any], Any], argument: Any) -> Any:
    if not isinstance(argument, tuple) or isinstance(argument, Pointer):
        return function(argument)
    parts = [_mapped(function, part) for part in argument]
    return type(argument)(*parts) if hasattr(argument, "_fields") else tuple(parts)


def filled(arguments: tuple[Any, ...], tensors: tuple[Any, ...]) -> Any:
    """With each slot's tensor in its place. That may be None, or itself a pointer."""

    def value(leaf: Any) -> Any:
        if not isinstance(leaf, Pointer) or not isinstance(leaf.tensor, int):
            return leaf
        given = tensors[leaf.tensor]
        if isinstance(given, Pointer):
            return given._replace(may_align=given.may_align and leaf.may_align)
        return None if given is None else leaf._replace(tensor=given)

    return _mapped(value, arguments)


def at_step(arguments: tuple[Any, ...], step: int) -> Any:
    """With plain tensors and numbers."""

    def value(leaf: Any) -> Any:
        if isinstance(leaf, Pointer):
            return leaf.tensor[step] if leaf.stepped else leaf.tensor
        return leaf[step] if isinstance(leaf, list | range) else leaf

    return _mapped(value, arguments)


class _Address:
    """All that Triton asks of a tensor to compile for it."""

    def __init__(self, pointer: Pointer) -> None:
        tensor, self.dtype = pointer.tensor, pointer.tensor.dtype
        moves = pointer.stepped and len(tensor) > 1
        stride = tensor.stride(0) * tensor.element_size() if moves else 0
        self.address: int = tensor.data_ptr() | stride | (not pointer.may_align)

    def data_ptr(self) -> int:
        return self.address


def for_all_steps(arguments: tuple[Any, ...]) -> Any:
    """Arguments for which Triton compiles a binary that is right at every step."""

    def value(leaf: Any) -> Any:
        if isinstance(leaf, Pointer):
            return _Address(leaf)
        if isinstance(leaf, list | range):
            return 3 if min(leaf) >= -(2**31) and max(leaf) < 2**31 else 2**31 + 3
        return leaf

    return _mapped(value, arguments)

"""A table of integers and addresses on the device, for a kernel that loops over a list of tensors.

A tuple of pointers would unroll that loop, and a copy from the host would wait or break a graph
capture. So the table is written by a kernel, which takes its entries as arguments.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ASSEMBLY, bind, run
from .operands import disguise, reveal

# Entries that one launch writes: enough for both passes of a 25-layer encoder's mix.
_ENTRIES = 64
_WIDE = tl.constexpr(2**31)
_ZERO = disguise(_WIDE.value)


def pack(number: int) -> int:
    """Like `disguise`, and always an int64: no size or address has a binary of its own."""
    return 2 * number + _ZERO


@triton.jit
def unpack(number: tl.tensor) -> tl.tensor:
    return reveal(number) - _WIDE


@triton.jit
def write_table(table: tl.tensor, start: tl.tensor, entries: tl.tuple) -> None:
    for i in tl.static_range(len(entries)):
        tl.store(table + unpack(start) + i, unpack(entries[i]))


def new_table(
    device: torch.device, numbers: Sequence[int], tensors: Sequence[Tensor | None]
) -> Tensor:
    """The numbers, which are packed, and then each tensor's address, or zero for None."""
    kernel = bind(write_table, device, num_warps=1, **ASSEMBLY)
    if kernel.interpreted and device.type != "cpu":  # it would follow the addresses on the host
        raise RuntimeError("with TRITON_INTERPRET set, this kernel takes only CPU tensors")
    entries = (*numbers, *[_ZERO if t is None else 2 * t.data_ptr() + _ZERO for t in tensors])
    entries += (_ZERO,) * (-len(entries) % _ENTRIES)
    table = torch.empty(len(entries), dtype=torch.int64, device=device)
    # A temporary among them must outlive the launches that are given the table.
    table.untyped_storage().targets = tensors  # type: ignore[attr-defined]
    starts = range(0, len(entries), _ENTRIES)
    run([(kernel, (1,), (table, pack(i), entries[i : i + _ENTRIES])) for i in starts])
    return table

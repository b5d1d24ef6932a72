"""Large CPU tensors whose memory is used again, so that writing them causes no page faults.

malloc may give a freed result back to the system, and the next call then spends longer on faults
than on its kernel. So the storages of sizes that recur are kept, and handed out again once nothing
else refers to them. They are torch's own, and a tensor on one is like any other.
"""

from __future__ import annotations

import math
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from recurra._compat import is_deterministic, storage_users, tensor_makers
from recurra._core.modes import has_values

# Below this, glibc never maps a block by itself, nor trims the heap for it alone.
LEAST_BYTES = 128 << 10
# The sizes that are remembered, so that a second request for one is recognised.
_MOST_SIZES = 64
# A request looks at no more storages than this, however many a program holds on to.
_MOST_TRIES = 32
# In the order of Dtype in csrc/core/view.h.
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def _limit() -> int:
    text = os.environ.get("RECURRA_KEEP_MB") or "256"
    if not text.strip().isdecimal():
        raise ValueError(f"RECURRA_KEEP_MB must be a whole number of MiB, got {text!r}")
    return int(text) << 20


class _Kept:
    def __init__(self, size: int) -> None:
        self.storage = UntypedStorage(size, device="cpu")
        self.address, self.size = self.storage.data_ptr(), size
        self.alone = self._references()

    def _references(self) -> tuple[int, int]:
        return storage_users(self.storage), sys.getrefcount(self.storage)

    def is_free(self) -> bool:
        return self._references() == self.alone

    def is_unchanged(self) -> bool:
        """Its last user may have resized it, shared it with a process, or given it to NumPy."""
        own = self.storage
        return own.resizable() and (own.data_ptr(), own.nbytes()) == (self.address, self.size)


class Pool:
    """It refers to at most `limit` bytes, in use or not, and lets go of the sizes that were asked
    for longest ago."""

    def __init__(self, limit: int) -> None:
        self.limit, self.total, self._until_sweep = limit, 0, 0
        self._by_size: OrderedDict[int, list[_Kept]] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, size: int) -> UntypedStorage | None:
        """None if the caller is to allocate. It never waits, so a fork cannot leave it stuck."""
        if size > self.limit or not self._lock.acquire(blocking=False):
            return None
        try:
            return self._take(size)
        finally:
            self._lock.release()

    def _take(self, size: int) -> UntypedStorage | None:
        self._until_sweep -= 1
        if self._until_sweep < 0:
            self._sweep()
        if (own := self._by_size.get(size)) is None:
            self._by_size[size] = []
            if len(self._by_size) > _MOST_SIZES:
                self._drop_oldest()
            return None
        self._by_size.move_to_end(size)
        # The newest is likeliest to be in a cache, and the oldest to be free.
        for kept in own[::-1] if len(own) <= _MOST_TRIES else own[:_MOST_TRIES]:
            if kept.is_free():
                own.remove(kept)
                if kept.is_unchanged():
                    own.append(kept)
                    vars(kept.storage).clear()
                    return kept.storage
                self.total -= size
        while self.total + size > self.limit and len(self._by_size) > 1:
            self._drop_oldest()
        if self.total + size > self.limit:
            return None
        own.append(_Kept(size))
        self.total += size
        return own[-1].storage

    def _sweep(self) -> None:
        """A storage that has been shared holds a file descriptor, and one that has grown breaks the
        bound. Each request pays for looking at about four."""
        for own in self._by_size.values():
            own[:] = filter(_Kept.is_unchanged, own)
        self.total = sum(size * len(own) for size, own in self._by_size.items())
        self._until_sweep = sum(map(len, self._by_size.values())) // 4

    def _drop_oldest(self) -> None:
        size, dropped = self._by_size.popitem(last=False)
        self.total -= size * len(dropped)


pool = Pool(_limit())


def _reused(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int]) -> Tensor | None:
    size = math.prod(shape) * dtype.itemsize
    # In deterministic mode torch fills a new tensor.
    if size < LEAST_BYTES or is_deterministic() or (storage := pool.take(size)) is None:
        return None
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def new_empty(
    like: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    strides: Sequence[int] = (),
) -> Tensor:
    """`like.new_empty`, on any device and under any mode. `strides` must leave no gaps."""
    may_reuse = has_values(like) and like.is_cpu
    if may_reuse and (found := _reused(shape, dtype or like.dtype, strides)) is not None:
        return found
    if strides:
        return like.new_empty_strided(shape, strides, dtype=dtype)
    return like.new_empty(size=shape, dtype=dtype)  # by name, torch parses it a microsecond sooner


def _for_kernel(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    found = _reused(shape, dtype, ())
    return torch.empty(shape, dtype=dtype, device="cpu") if found is None else found


class Allocators(NamedTuple):
    """How the extension makes its results. See csrc/python/allocate.cpp."""

    in_python: Callable[[Sequence[int], torch.dtype], Tensor]
    least_kept: int
    is_deterministic: Callable[[], bool]
    dtypes: tuple[torch.dtype, ...]
    codes: Any  # of the dtypes, in torch's C interface
    empty_strided: int
    release: int
    wrap: int


def allocators() -> Allocators:
    return Allocators(_for_kernel, LEAST_BYTES, is_deterministic, _DTYPES, *tensor_makers(_DTYPES))

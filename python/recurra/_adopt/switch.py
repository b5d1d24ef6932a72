"""One switch for the process, which puts torch's own recurrent modules on recurra's kernels."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.modules import rnn

from recurra._adopt import entries, tally
from recurra._adopt.tally import Counts, Tally
from recurra._compat import (
    call_composite,
    destroy_library,
    offer_calls,
    variable_functions,
)
from recurra._recurrence import stock
from recurra._recurrence.stock import OPS, PACKED, PADDED, STEP

_MODULES = {PADDED: (rnn.LSTM, rnn.GRU, rnn.RNN), STEP: (rnn.LSTMCell, rnn.GRUCell, rnn.RNNCell)}
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA")
# Inference mode skips those. Under a backend's own key, a kernel would stop torch's tracers from
# decomposing the op, so it goes under the last key before them.
_LAST_KEY = "BackendSelect"
# The dispatcher does not own a kernel while it runs, and another thread may be inside one, waiting
# for the GIL, as it is unregistered. So the kernels of this many installations are kept alive.
_kernels: deque[list[Any]] = deque(maxlen=256)


def _install(undo: ExitStack) -> None:
    for op in OPS:
        stock.bypasses[op] = partial(call_composite, op.overload)
    undo.callback(stock.bypasses.clear)
    library = torch.library.Library("aten", "IMPL")
    undo.callback(destroy_library, library, [op.overload for op in OPS])
    for op in OPS:
        for key in _AUTOGRAD_KEYS:
            library.impl(op.overload, entries.kernel(op), key)
        library.impl(op.overload, entries.last_kernel(op), _LAST_KEY, with_keyset=True)
    keys = (*_AUTOGRAD_KEYS, _LAST_KEY)
    _kernels.append([torch.library.get_kernel(op.overload, key) for op in OPS for key in keys])
    for op in OPS:
        if op.form != PACKED and op.function not in vars(variable_functions):
            setattr(variable_functions, op.function, entries.shortcut(op))
            undo.callback(vars(variable_functions).pop, op.function, None)
    for form, kinds in _MODULES.items():
        for kind in kinds:
            undo.enter_context(offer_calls(kind, entries.first_offer(form)))


class _Period:
    """From the first `enable` until the last block ends, or `disable` is called."""

    def __init__(self) -> None:
        self.users, self.tally, self.undo = 0, Tally(), ExitStack()


_lock = threading.RLock()
_current: _Period | None = None
_paused: set[_Period | None] = set()


def _make_current(period: _Period | None) -> None:
    global _current
    if _current is not None:
        ended, _current = _current, None
        entries.count_in(None)
        ended.undo.close()
    if period is not None:
        with ExitStack() as undo:
            _install(undo)
            period.undo = undo.pop_all()
        _current = period
        entries.count_in(period.tally)


if hasattr(os, "register_at_fork"):  # so that no child inherits half a switch
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Switch:
    """What `enable` returns. As a context manager, it undoes that call at the end of the block."""

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        with _lock:
            period = _current or _Period()
            if period is not _current:
                _make_current(period)
            period.users += 1
            self._period, self._first = period, period.tally.counts()
            self._last: Counts | None = None

    def __enter__(self) -> Switch:
        with _lock:
            if self._last is not None or self._period is not _current:
                self._begin()
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            if self._last is not None:
                return
            self._last = self._period.tally.counts()
            self._period.users -= 1
            if self._period is _current and not self._period.users:
                _make_current(None)

    def report(self) -> str:
        """A table to print, of every thread's calls since `enable`, until now or the block's end.

        For each shape it has the calls, the time of their forward passes, what ran them, and why if
        that was torch. On a GPU the time is the host's.
        """
        last = self._period.tally.counts() if self._last is None else self._last
        return tally.report(self._first, last)


def enable() -> Switch:
    """Runs every LSTM, GRU and RNN call of stock torch on recurra's kernels, in all threads.

    No module is touched. Whatever recurra cannot run, or would run more slowly, goes to torch's own
    kernel. It stays on until `disable`, or to the end of the block in `with recurra.enable():`.
    """
    return Switch()


def disable() -> None:
    """Undoes every `enable` that is in force, and leaves torch as it was. Converted modules stay on
    recurra's kernels."""
    with _lock:
        _paused.clear()
        _make_current(None)


def is_on() -> bool:
    return _current is not None


@contextmanager
def paused() -> Iterator[None]:
    """For whatever must be stock torch: a standard of accuracy, or a benchmark's peer."""
    with _lock:
        _paused.add(period := _current)
        _make_current(None)
    try:
        yield
    finally:
        with _lock:
            if period in _paused and period and period.users and _current is None:
                _make_current(period)
            _paused.discard(period)

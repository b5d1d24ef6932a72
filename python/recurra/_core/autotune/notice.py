"""Telling the user, once, why a first call is slow."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Timer

from recurra._core.autotune import store

# Seconds of tuning that may yet pass in silence; None once it has been said.
_patience: float | None = 2.0


def _say() -> None:
    global _patience
    _patience = None
    with suppress(OSError, ValueError, AttributeError):  # stderr may be closed, or None
        sys.stderr.write(
            "recurra is tuning its GPU kernels for this model: it compiles, checks and times them "
            f"once for each new shape, and keeps the results in {store.folder()}\n"
        )
        sys.stderr.flush()


@contextmanager
def if_slow() -> Iterator[None]:
    """The blocks' times add up. One block runs at a time."""
    global _patience
    if _patience is None:
        yield
        return
    timer, start = Timer(max(_patience, 0), _say), time.monotonic()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if _patience is not None:
            _patience -= time.monotonic() - start

"""Running torch code in a new thread, which has none of the caller's modes."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

import torch

T = TypeVar("T")


def run_in_clean_thread(function: Callable[[], T], device: torch.device) -> T:
    """On the caller's stream.

    Autocast, gradient modes, dispatch modes and a checkpoint's hooks all belong to a thread.
    """
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> T:
        # The caller may be the very thread that autograd would give a backward pass to.
        alone = torch.autograd.set_multithreading_enabled(False)
        if stream is None:
            with alone:
                return function()
        with alone, torch.cuda.device(device), torch.cuda.stream(stream):
            return function()

    def report() -> None:
        try:
            outcome.set_result(run())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor would refuse the work once the main thread has ended.
    outcome: Future[T] = Future()
    thread = Thread(target=report, name="recurra")
    thread.start()
    try:
        return outcome.result()
    finally:
        thread.join()

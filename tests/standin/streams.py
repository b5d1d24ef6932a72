"""Each thread's current device and streams, with torch.cuda's names.

Work is done as soon as it is given, so nothing ever has to wait.
"""

import itertools
import threading
from contextlib import contextmanager

import torch

from . import driver

_by_handle = {}
_handles = itertools.count(0x1000, 0x10)


def index_of(device=None):
    """Of anything that torch.cuda takes for a device."""
    if device is not None and not isinstance(device, int):
        if (device := torch.device(device)).type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = device.index
    if device is not None and device >= driver.DEVICES:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return driver.current_device() if device is None else device


class Stream:
    def __init__(self, device=None, priority=0, *, handle=None):
        self.device_index = index_of(device)
        self.device = torch.device("cuda", self.device_index)
        self.cuda_stream = next(_handles) if handle is None else handle
        self.capture = None  # the graph that it is recording
        _by_handle[self.cuda_stream] = self

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


_defaults = [Stream(index, handle=0) for index in range(driver.DEVICES)]


class _Thread(threading.local):
    def __init__(self):
        self.streams = list(_defaults)


_thread = _Thread()


def by_handle(handle):
    """The null handle stands for the current device's default stream."""
    return _by_handle.get(handle) if handle else default_stream()


def default_stream(device=None):
    return _defaults[index_of(device)]


def current_stream(device=None):
    return _thread.streams[index_of(device)]


def current_handle(index):
    return _thread.streams[index].cuda_stream


def set_device(device):
    if (index := index_of(device)) >= 0:
        driver.set_device(index)


class device:
    """As in torch, it gives a thread no context unless the device changes."""

    def __init__(self, device):
        self.index = index_of(device)

    def __enter__(self):
        self.previous = driver.current_device()
        if self.index != self.previous:
            set_device(self.index)

    def __exit__(self, *_):
        if self.previous != driver.current_device():
            set_device(self.previous)


@contextmanager
def stream(chosen):
    chosen = chosen or current_stream()
    previous = current_stream(chosen.device_index)
    with device(chosen.device_index):
        _thread.streams[chosen.device_index] = chosen
        try:
            yield
        finally:
            _thread.streams[chosen.device_index] = previous

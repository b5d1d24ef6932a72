"""CUDA graphs, and the ban on waiting for the device that a capture brings.

A capture records the launches and torch ops on its stream. They also run meanwhile, since later
ones need their results. At its end their effects are undone: on a card they would have had none.
"""

import functools
import warnings
from contextlib import contextmanager

import torch

from . import memory, streams

_sync_debug_mode = "default"
_UNWRITTEN_BYTE = 0xFF  # NaN in every float type


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = ("default", "warn", "error")[mode] if isinstance(mode, int) else mode


def is_current_stream_capturing():
    return streams.current_stream().capture is not None


def synchronize(device=None):
    """Is called wherever the host would wait for a card."""
    if streams.current_stream(device).capture:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def synchronize_implicitly(device):
    synchronize(device)
    if _sync_debug_mode == "error":
        raise RuntimeError("called a synchronizing CUDA operation")
    if _sync_debug_mode == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


@contextmanager
def _unobserved():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def _frozen(value):
    """With tensors whose shapes stay as they are now, and that autograd does not know."""
    if isinstance(value, tuple | list):
        return [_frozen(part) for part in value]
    if isinstance(value, dict):
        return {name: _frozen(part) for name, part in value.items()}
    return value.data if isinstance(value, torch.Tensor) else value


def _run_again(op, arguments, keywords, results):
    found = memory.tensors_in(op(*arguments, **keywords))
    for position, tensor in results.items():
        tensor.copy_(found[position])


class CUDAGraph:
    def __init__(self):
        self._work = []
        self._before = {}  # each storage that the work touches, and its bytes; None if it is new

    def _remember(self, storages):
        with _unobserved():
            for storage in storages:
                if storage is not None and storage not in self._before:
                    self._before[storage] = storage.clone()

    def record(self, work, storages):
        """Call it before the work is done."""
        self._remember(storages)
        self._work.append(work)

    def record_op(self, op, arguments, keywords):
        """Runs it too."""
        given = [memory.storage_of(t) for t in memory.tensors_in((arguments, keywords))]
        self._remember(given)
        result = op(*arguments, **keywords)
        new = {}
        for position, tensor in enumerate(memory.tensors_in(result)):
            if (storage := memory.storage_of(tensor)) not in given:
                self._before[storage], new[position] = None, tensor
        writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if writes or (new and "empty" not in op.__name__):
            with _unobserved():
                frozen = _frozen((arguments, keywords, new))
            self._work.append(functools.partial(_run_again, op, *frozen))
        return result

    def _undo(self):
        with _unobserved():
            for storage, before in self._before.items():
                if before is None:
                    storage.fill_(_UNWRITTEN_BYTE)
                else:
                    storage.copy_(before)

    def replay(self):
        with _unobserved():
            for work in self._work:
                work()


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    stream = stream or streams.Stream()
    with streams.stream(stream):
        stream.capture = cuda_graph
        try:
            yield
        finally:
            stream.capture = None
            cuda_graph._undo()

"""Which storages count as being on which device. All of them really lie in the host's memory."""

import bisect
import weakref

import torch

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# torch keeps a storage's Python object, and so its attributes, for as long as the storage lives.
_placed = weakref.WeakValueDictionary()


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in tensors_in(part)]
    return tensors_in(tuple(value.values())) if isinstance(value, dict) else []


def storage_of(tensor):
    """None for a tensor that has no memory of its own."""
    with torch._C.DisableTorchFunction():
        if type(tensor) in _PLAIN_TYPES and tensor.is_cpu and torch._C._has_storage(tensor):
            return tensor.untyped_storage()
    return None


def device_of(tensor):
    """Its index; None for the host."""
    return getattr(storage_of(tensor), "standin_device", None)


def place(tensor, device):
    if (storage := storage_of(tensor)) is not None:
        storage.standin_device = device
        if device is not None:
            _placed[id(storage)] = storage


def span(storage):
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def finder(device):
    """A function from an address to the device's storage that holds it or ends there, or None."""
    live = (reference() for reference in _placed.valuerefs())
    by_start = {s.data_ptr(): s for s in live if s is not None and s.standin_device == device}
    starts = sorted(by_start)

    def find(address):
        if (count := bisect.bisect_right(starts, address)) == 0:
            return None
        storage = by_start[starts[count - 1]]
        return storage if address <= span(storage)[1] else None

    return find

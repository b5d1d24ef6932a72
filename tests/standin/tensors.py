"""Makes CPU tensors pass for CUDA ones, by two of torch's modes on every thread.

The function mode answers Python's questions about a tensor's device, and takes requests for one.
The dispatch mode sees each op, also those that autograd runs from C++, and places its results.
"""

import atexit
import functools
import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from . import graphs, streams
from .memory import device_of, place, storage_of, tensors_in

_DEVICE_QUERIES = {
    Tensor.device.__get__: lambda index: torch.device("cuda", index),
    Tensor.is_cuda.__get__: lambda index: True,
    Tensor.is_cpu.__get__: lambda index: False,
    Tensor.get_device: lambda index: index,
}
# These compute nothing, and `_parse_to` and `device` must be given the device that was asked for.
_UNTOUCHED = {
    *("__get__", "__set__", "_parse_to", "device", "_has_compatible_shallow_copy_type"),
    *("untyped_storage", "data_ptr", "size", "stride", "dim", "numel", "is_contiguous"),
}
# These take indices or lengths from the host, or copy between devices.
_MAY_MIX = {
    *("copy_", "__getitem__", "__setitem__", "grad", "backward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "_pack_padded_sequence", "_pad_packed_sequence"),
}
_GIVE_LENGTHS = ("_pack_padded_sequence", "_pad_packed_sequence")


class _Thread(threading.local):
    # That of the function being run. Its C++ takes its tensors for the CPU's, and makes more there.
    device = None


_thread = _Thread()


def _index(device):
    """None for the host, or for "meta"."""
    is_cuda = isinstance(device, int) or torch.device(device).type == "cuda"
    return streams.index_of(device) if is_cuda else None


def _first_device(tensors):
    return next((index for index in map(device_of, tensors) if index is not None), None)


def _place_new(result, given, device):
    old = {storage_of(tensor) for tensor in given}
    for tensor in tensors_in(result):
        if storage_of(tensor) not in old:
            place(tensor, device)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, non_blocking):
        ctx.source = device_of(tensor)
        if None in (ctx.source, device) and tensor.numel():
            wait = graphs.synchronize if non_blocking else graphs.synchronize_implicitly
            wait(ctx.source if device is None else device)
        place(copy := tensor.clone(), device)
        return copy

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, ctx.source, False), None, None


def _moved(tensor, device, non_blocking=False):
    return tensor if device == device_of(tensor) else _Move.apply(tensor, device, non_blocking)


def _to(tensor, *arguments, copy=False, **keywords):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **keywords)
    if tensor.is_meta or (device is not None and device.type == "meta"):
        return tensor.to(*arguments, copy=copy, **keywords)
    like = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
    wanted = device_of(tensor if like is None else like)
    if like is None and device is not None:
        wanted = _index(device)
    layout = layout or torch.preserve_format
    converted = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
    return _moved(converted, wanted, non_blocking)


def _cuda(tensor, device=None, non_blocking=False):
    return _moved(tensor, streams.index_of(device), non_blocking)


_TRANSFERS = {Tensor.to: _to, Tensor.cuda: _cuda, Tensor.cpu: lambda tensor: _moved(tensor, None)}


def _require_one_device(name, tensors):
    if name in _MAY_MIX or name.startswith("_foreach"):
        return
    counted = (t for t in tensors if storage_of(t) is not None and t.numel())
    if len({device_of(t) for t in counted if t.dim() or device_of(t) is not None}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if function in _DEVICE_QUERIES and (index := device_of(arguments[0])) is not None:
            return _DEVICE_QUERIES[function](index)
        if name in _UNTOUCHED:
            return function(*arguments, **keywords)
        if function in _TRANSFERS:
            return _TRANSFERS[function](*arguments, **keywords)

        given = tensors_in((arguments, keywords))
        if (device := _first_device(given)) is not None:
            _require_one_device(name, given)
            if name in ("numpy", "__array__"):
                raise TypeError(f"can't convert cuda:{device} device type tensor to numpy")
            if name == "tolist":
                graphs.synchronize_implicitly(device)
        if (
            keywords.get("device") is not None
            and (device := _index(keywords["device"])) is not None
        ):
            keywords = keywords | {"device": "cpu"}
        outer, _thread.device = _thread.device, device
        try:
            result = function(*arguments, **keywords)
        finally:
            _thread.device = outer
        if name not in ("grad", "backward"):
            _place_new(result, given, device)
        if name in _GIVE_LENGTHS:
            place(result[1], None)
        return _moved(result, device) if name == "as_tensor" else result


def _reads_values(op, tensors):
    """Whether the host must see the numbers, for a result or for its shape."""
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors[1:])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


class _Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        given = tensors_in((arguments, keywords))
        device = _first_device(given) if given else _thread.device
        if device is None:
            return op(*arguments, **keywords)
        if op.namespace == "recurra":  # its body is Python, which needs both modes again
            with _Functions(), self:
                cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return op.redispatch(cpu, *arguments, **keywords)
        if _reads_values(op, given):
            graphs.synchronize_implicitly(device)
        graph = streams.current_stream(device).capture
        result = graph.record_op(op, arguments, keywords) if graph else op(*arguments, **keywords)
        _place_new(result, given, device)
        return result


def _enter_modes():
    torch._C._push_on_torch_function_stack(_Functions())
    torch._C._push_on_torch_dispatch_stack(_Ops())


def _leave_modes():
    """torch would free them after the thread has lost the GIL."""
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()


def _with_modes(start_thread):
    @functools.wraps(start_thread)
    def start(thread):
        _enter_modes()
        try:
            start_thread(thread)
        finally:
            _leave_modes()

    return start


def _with_function_mode(backward):
    """A mode is off during the function that it handles, and so for all of `Tensor.backward`."""

    @functools.wraps(backward)
    def run(*arguments):
        if torch._C._len_torch_function_stack():
            return backward(*arguments)
        with _Functions():
            return backward(*arguments)

    return run


def install():
    node = torch.autograd.function.BackwardCFunction
    for name in {"apply", "apply_boxed"} & set(vars(node)):
        setattr(node, name, _with_function_mode(getattr(node, name)))
    threading.Thread._bootstrap_inner = _with_modes(threading.Thread._bootstrap_inner)
    _enter_modes()
    atexit.register(_leave_modes)

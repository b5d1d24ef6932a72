"""Replaces the parts of torch.cuda that recurra, its tests and Triton use."""

import warnings
from types import SimpleNamespace

import torch

from . import Unsupported, driver, graphs, streams

_PROPERTIES = SimpleNamespace(
    name="stand-in H100",
    major=9,
    minor=0,
    multi_processor_count=driver.PROCESSORS,
    shared_memory_per_block_optin=driver.SHARED_BYTES,
)


def _for_any_device(value):
    def get(device=None):
        streams.index_of(device)  # which checks it
        return value

    return get


def _lacking(what):
    def refuse(*arguments, **keywords):
        raise Unsupported(f"the stand-in has no {what}")

    return refuse


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return torch._C.Generator("cpu")


def install_devices():
    """Enough for Triton to compile and launch."""
    # A torch that was built for CUDA asks its runtime once, and warns that the driver is lacking.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")
        torch.cuda.is_available()
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: driver.DEVICES,
        current_device=driver.current_device,
        set_device=streams.set_device,
        device=streams.device,
        get_device_capability=_for_any_device((_PROPERTIES.major, _PROPERTIES.minor)),
        get_device_name=_for_any_device(_PROPERTIES.name),
        get_device_properties=_for_any_device(_PROPERTIES),
        is_bf16_supported=lambda including_emulation=True: True,
        Stream=streams.Stream,
        stream=streams.stream,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        is_current_stream_capturing=graphs.is_current_stream_capturing,
        synchronize=graphs.synchronize,
    )
    torch._C._cuda_getDevice = driver.current_device
    torch._C._cuda_getCurrentRawStream = streams.current_handle


def install_the_rest():
    """What goes with tensors on those devices. They draw from the CPU's generator."""
    vars(torch.cuda).update(
        CUDAGraph=graphs.CUDAGraph,
        graph=graphs.graph,
        set_sync_debug_mode=graphs.set_sync_debug_mode,
        default_generators=(torch.default_generator,) * driver.DEVICES,
        get_rng_state=lambda device="cuda": torch.get_rng_state(),
        set_rng_state=lambda state, device="cuda": torch.set_rng_state(state),
        manual_seed_all=lambda seed: None,
        empty_cache=lambda: None,
        mem_get_info=_lacking("device memory to measure"),
        memory_allocated=_lacking("device memory to measure"),
        max_memory_allocated=_lacking("device memory to measure"),
        reset_peak_memory_stats=_lacking("device memory to measure"),
    )
    torch.Generator = _Generator
    torch.backends.cudnn.is_acceptable = lambda tensor: False

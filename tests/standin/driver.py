"""The Python side of libcuda.cpp. Importing this loads it, as the process's CUDA driver."""

import ctypes
from ctypes import POINTER, c_bool, c_int, c_uint, c_void_p
from enum import IntEnum

from . import build

PATH = build.driver()
# Whoever opens libcuda.so.1 from now on is given this one. PyDLL's calls keep the GIL.
_library = ctypes.PyDLL(str(PATH), ctypes.RTLD_GLOBAL)
if not hasattr(ctypes.PyDLL("libcuda.so.1"), "standin_on_launch"):
    raise RuntimeError("the stand-in must be installed before a real CUDA driver is loaded")
_library.cuCtxSetCurrent.argtypes = [c_void_p]


class Error(IntEnum):
    INVALID_VALUE = 1
    INVALID_CONTEXT = 201
    INVALID_HANDLE = 400
    LAUNCH_OUT_OF_RESOURCES = 701
    LAUNCH_FAILED = 719
    COOPERATIVE_LAUNCH_TOO_LARGE = 720


class Function(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("loaded", c_bool))


class Request(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("stream", c_void_p),
        ("grid", c_uint * 3),
        ("threads", c_uint),
        ("shared_bytes", c_uint),
        ("cooperative", c_bool),
        ("parameters", POINTER(c_void_p)),
    )


def _asked(function, *arguments, kind=c_int):
    value = kind()
    if function(ctypes.byref(value), *arguments):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return value.value


DEVICES = _asked(_library.cuDeviceGetCount)
# CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT and _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
PROCESSORS, SHARED_BYTES = (_asked(_library.cuDeviceGetAttribute, n, 0) for n in (16, 97))


def primary_context(device):
    return _asked(_library.cuDevicePrimaryCtxRetain, device, kind=c_void_p)


def current_context():
    """None on a thread that has not been given one."""
    return _asked(_library.cuCtxGetCurrent, kind=c_void_p)


def current_device():
    """As the CUDA runtime has it: that of the current context, or else the first."""
    device = _library.standin_current_device()
    return device if device > 0 else 0


def set_device(device):
    _library.cuCtxSetCurrent(primary_context(device))


def enter_green_context(device):
    """Gives its handle. It shares the primary context's kernels."""
    _library.cuCtxSetCurrent(primary_context(device) + DEVICES)
    return current_context()


def on_launch(function):
    """`function(request)` gives the driver's error code."""
    callback = ctypes.CFUNCTYPE(c_int, POINTER(Request))(lambda request: function(request[0]))
    _library.callback = callback  # keeps it alive
    _library.standin_on_launch(callback)

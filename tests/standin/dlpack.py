"""Makes DLPack's C exchange interface give a tensor's pretended device.

recurra's extensions read tensors through it. So the CPU kernels decline these tensors, and the
launcher tells the devices apart, as each would with a card.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_uint32, c_void_p, py_object

import torch

from . import memory

_NAME = b"dlpack_exchange_api"
_CUDA = 2  # kDLCUDA


class _TensorStart(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32))


_Describe = ctypes.PYFUNCTYPE(c_int, py_object, POINTER(_TensorStart))


class _Exchange(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("older", c_void_p),
        ("owning_functions", c_void_p * 3),
        ("describe", _Describe),
        ("current_stream", c_void_p),
    )


def _python_api(name, *types):
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


_open_capsule = _python_api("PyCapsule_GetPointer", POINTER(_Exchange), py_object, c_char_p)
_new_capsule = _python_api("PyCapsule_New", py_object, POINTER(_Exchange), c_char_p, c_void_p)
_original = _open_capsule(torch.Tensor.__dlpack_c_exchange_api__, _NAME)[0]


@_Describe
def _describe(tensor, description):
    try:
        _original.describe(tensor, description)
    except Exception:
        return -1
    if (device := memory.device_of(tensor)) is not None:
        description[0].device_type, description[0].device_id = _CUDA, device
    return 0


_table = _Exchange.from_buffer_copy(_original)
_table.describe = _describe


def install():
    torch.Tensor.__dlpack_c_exchange_api__ = _new_capsule(_table, _NAME, None)

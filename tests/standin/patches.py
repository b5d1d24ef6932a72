"""All that the stand-in changes inside recurra."""

import os

import torch

from recurra._cell import guards
from recurra._core import cuda_extension, extension, launcher, modes
from recurra.kernels.cell import source


def _one_instruction(name):
    """NVIDIA's sine and cosine call functions and use local memory, which the executor lacks. These
    are for float64, which PTX itself has no such instruction for."""
    call = f'"{name}.approx.f64 $0, $1;", "=d,d", [{{0}}.to(tl.float64)], tl.float64, True, 1'
    return f"tl.inline_asm_elementwise({call}).to(WIDE)"


def install():
    source._EXPRESSIONS |= {name: _one_instruction(name) for name in ("sin", "cos")}

    # The stand-in's own dispatch mode is no reason to leave a fast path.
    modes.dispatch_mode_count = lambda: max(torch._C._len_torch_dispatch_stack() - 1, 0)

    # Its changes to torch are no part of a user's cell.
    guards._PACKAGES += (os.path.dirname(__file__) + os.sep,)

    # The CUDA C++ kernels call the CUDA runtime, which needs a real driver.
    cuda_extension.load = lambda: (None, "the stand-in cannot run them")

    # An extension that was loaded before dlpack.py had its turn must look its table up again.
    extension._load()
    launcher._load()

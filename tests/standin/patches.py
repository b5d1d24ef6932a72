"""All that the stand-in changes inside recurra."""

import torch

from recurra._core import cuda_extension, extension, launcher, modes


def install():
    # The stand-in's own dispatch mode is no reason to leave a fast path.
    modes.dispatch_mode_count = lambda: max(torch._C._len_torch_dispatch_stack() - 1, 0)

    # The CUDA C++ kernels call the CUDA runtime, which needs a real driver.
    cuda_extension.load = lambda: (None, "the stand-in cannot run them")

    # An extension that was loaded before dlpack.py had its turn must look its table up again.
    extension._load()
    launcher._load()

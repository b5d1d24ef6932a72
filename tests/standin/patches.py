"""All that the stand-in changes inside recurra."""

import sys

import torch

from recurra.native import cuda, extension
from recurra.ops import routing


def install():
    # The stand-in's own dispatch mode is no reason to leave a fast path.
    routing._len_torch_dispatch_stack = lambda: max(torch._C._len_torch_dispatch_stack() - 1, 0)

    # The CUDA C++ kernels call the CUDA runtime, which needs a real driver.
    cuda.load = lambda: (None, "the stand-in cannot run them")

    # An extension that was loaded before dlpack.py had its turn must look its table up again.
    extension._load()
    if launcher := sys.modules.get("recurra.kernels.launcher"):
        launcher._load()

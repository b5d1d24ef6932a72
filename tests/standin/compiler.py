"""Points Triton at the stand-in's driver. Its compiler and its launcher are left as they are."""

import triton
from triton.backends.nvidia.compiler import CUDABackend

from . import driver


def install(ptxas):
    if triton.knobs.runtime.interpret:
        raise RuntimeError("the stand-in cannot be installed while TRITON_INTERPRET is set")
    triton.knobs.nvidia.libcuda_path = str(driver.PATH.parent)
    if not ptxas:
        own_key = CUDABackend.hash
        CUDABackend.make_cubin = lambda *arguments: b"not assembled"
        # Triton's disk cache must never give such a binary to a real card.
        CUDABackend.hash = lambda backend: f"{own_key(backend)}-not-assembled"


def report_to(card):
    triton.knobs.compilation.listener = card.on_compile
    triton.knobs.runtime.kernel_load_end_hook.add(card.on_load)

"""Loads the CUDA C++ extension."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import torch

# The first takes one step, of a cell or of a layer, and the others a sequence. The order is that of
# the fixed rule, and of csrc/cuda/job.h.
STRATEGIES = ("cell", "mma-cluster", "mma-grid", "cluster")


@cache
def load() -> tuple[Any, str]:
    """The extension, or None and the reason. Loading it asks nothing of a driver."""
    try:
        module = importlib.import_module("recurra._core._cuda")
        module.connect(torch.Tensor, torch.nn.Parameter)
    except ModuleNotFoundError:
        return None, "they were not built; install nvcc, then reinstall recurra"
    except (ImportError, AttributeError, RuntimeError, ValueError) as error:
        return None, f"they failed to load ({error})"
    return module, ""


def why_unavailable(device: torch.device) -> str:
    module, reason = load()
    if module is None:
        return f"no CUDA C++ kernels: {reason}"
    if device.type != module.device_type or torch.version.hip:
        return f"the CUDA C++ kernels need tensors on an NVIDIA GPU, and these are on {device.type}"
    return ""

"""The versions and hardware that a result depends on."""

from __future__ import annotations

import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import recurra
from recurra._core import cuda_extension, extension


def package_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def describe_machine() -> dict[str, Any]:
    return {
        "recurra": recurra.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": package_version("triton"),
        "cpu": _cpu_name(),
        "threads": torch.get_num_threads(),
        "instruction_set": extension.selected_instruction_set(),
        "cuda_kernels": "built" if cuda_extension.load()[0] else cuda_extension.load()[1],
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
    }

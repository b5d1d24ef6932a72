"""The peak memory of a call, beyond its weights and inputs."""

from __future__ import annotations

import ctypes
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from recurra._tools.benchmarks.contenders import Row

_RESET_PEAK = Path("/proc/self/clear_refs")


def can_measure(device: torch.device) -> bool:
    return device.type == "cuda" or _RESET_PEAK.exists()


def peak_bytes(row: Row, name: str, device: torch.device, dtype: torch.dtype) -> int:
    """Measured in a new process, so that no allocator or kernel has memory left from before."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, row, name, device, dtype, torch.get_num_threads()).result()


def _status() -> dict[str, int]:
    text = Path("/proc/self/status").read_text()
    return {name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}


def _measure(row: Row, name: str, device: torch.device, dtype: torch.dtype, threads: int) -> int:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(row.train)
    # A tiny row first, and a parallel op, so that libraries have started up.
    row.tiny().workload(device, dtype).contender(name).call()
    torch.ones(1 << 20).sum()
    call = row.workload(device, dtype).contender(name).call

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - held
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    _RESET_PEAK.write_text("5")
    before = _status()
    call()
    after = _status()
    code = after["RssFile"] - before["RssFile"]
    return max(after["VmHWM"] - before["VmRSS"] - code, 0)

"""Timing contenders against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

ROUNDS, FEWEST_ROUNDS = 5, 3  # the latter where single calls outlast a burst
# Idle OpenMP and ONNX Runtime workers spin for a while, and would slow the next contender.
_SETTLE_SECONDS = 0.05


def finished(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """`call`, made to wait for the device."""

    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize(device)

    return call_and_wait if device.type == "cuda" else call


def _burst(call: Callable[[], Any], seconds: float) -> list[float]:
    clock = time.perf_counter
    times: list[float] = []
    end = clock() + seconds
    while not times or clock() < end:
        start = clock()
        call()
        times.append(clock() - start)
    return times


def median_times(
    calls: Mapping[str, Callable[[], Any]],
    seconds: float,
    on_cpu: bool,
    around: Mapping[str, Callable[[], Any]] | None = None,
) -> dict[str, float]:
    """Seconds a call. Contenders take turns in bursts, so that drift hits them alike.

    `around` gives the context of a contender's bursts, if it needs one.
    """
    settle = _SETTLE_SECONDS if on_cpu else 0.0
    share = seconds / (ROUNDS * len(calls))
    medians: dict[str, list[float]] = {name: [] for name in calls}
    late = time.perf_counter() + 2 * seconds
    for done in range(ROUNDS):
        if done == FEWEST_ROUNDS and time.perf_counter() > late:
            break
        for name, call in calls.items():
            time.sleep(min(settle, share))
            # The start of a burst wakes threads and fills caches, and is not counted.
            with (around or {}).get(name, nullcontext)():
                times = _burst(call, share)
            medians[name].append(statistics.median(times[(len(times) + 1) // 3 :]))
    return {name: statistics.median(values) for name, values in medians.items()}


def milliseconds(
    contenders: Mapping[str, Any], device: torch.device, seconds: float
) -> dict[str, float]:
    """For the benchmarks' contenders."""
    calls = {name: finished(contender.call, device) for name, contender in contenders.items()}
    around = {name: contender.around for name, contender in contenders.items()}
    times = median_times(calls, seconds, device.type == "cpu", around)
    return {name: 1e3 * each for name, each in times.items()}

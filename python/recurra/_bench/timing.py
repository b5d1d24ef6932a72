"""Timing contenders against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from recurra._bench.contenders import TORCH, Contender

ROUNDS = 5
# Idle OpenMP and ONNX Runtime workers spin for a while, and would slow the next contender.
_SETTLE_SECONDS = 0.05
# Contenders may differ by this share of a tensor's largest value, or else the row is an error.
_AGREEMENT = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 3e-2, torch.bfloat16: 2e-1}
_TF32_AGREEMENT = 2e-2


class DisagreementError(Exception):
    """A contender's results are not torch's, so its time would mean nothing."""


def check_agreement(contenders: Mapping[str, Contender]) -> None:
    expected = contenders[TORCH].results(contenders[TORCH].call())
    like = expected[0]
    limit = _TF32_AGREEMENT if like.is_cuda and like.dtype == torch.float32 else None
    limit = limit or _AGREEMENT[like.dtype]
    for name, contender in contenders.items():
        if name == TORCH:
            continue
        found = torch.cat([part.flatten() for part in contender.results(contender.call())])
        for ours, theirs in zip(found.split([e.numel() for e in expected]), expected, strict=True):
            error = float((ours - theirs.flatten()).abs().max() / theirs.abs().max().clamp(1e-3))
            if not error <= limit:
                raise DisagreementError(f"{name} differs from torch by {error:.1e}")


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


def median_times(calls: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """Seconds a call. Contenders take turns in bursts, so that drift hits them alike."""
    share = seconds / (ROUNDS * len(calls))
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(min(_SETTLE_SECONDS, share))
            # The start of a burst wakes threads and fills caches, and is not counted.
            times = _burst(call, share)
            medians[name].append(statistics.median(times[(len(times) + 1) // 3 :]))
    return {name: statistics.median(values) for name, values in medians.items()}

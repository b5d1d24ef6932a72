"""The fastest right candidate for a call."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from threading import Lock

import torch

from recurra.ops import routing
from recurra.ops.apart import run_apart
from recurra.ops.choice import measuring, store
from recurra.ops.choice.measuring import Trial
from recurra.ops.routing import Route

# Two measurements at a time would spoil each other.
_measuring = Lock()
_warned: set[tuple[type, str]] = set()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_measured_on(device: torch.device) -> bool:
    """The interpreter's times mean nothing."""
    return device.type == "cuda"


def _record(trial: Trial, device: torch.device, length: int) -> store.Record:
    """Empty where nothing has been measured, and nothing may be now."""
    record = store.recall(trial, device)
    if record is None and not is_capturing(device):
        with _measuring:
            if (record := store.recall(trial, device)) is None:
                record, lasting = run_apart(
                    lambda: measuring.measure(trial, device, length), device
                )
                store.keep(trial, device, record, lasting)
    return record or {}


def _warn(trial: Trial, name: str, fault: str) -> None:
    if (type(trial), name) not in _warned:
        _warned.add((type(trial), name))
        message = f"recurra does not use its {name} kernel for {trial}: {fault}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def pick(
    route: Route, trial: Trial, allowed: Sequence[str], device: torch.device, length: int, work: int
) -> Route:
    """`allowed` names the candidates that can run this call, in the order of the fixed rule.

    `length` is that of the call's sequences, and `work` what its time grows with.
    """
    if route.keeps_reserve:
        allowed = [name for name in allowed if name not in measuring.TORCH]
    if route.forced:
        allowed = [name for name in allowed if trial.route(name).backend == route.backend]
        if wanted := trial.has_strategies and routing.forced_strategy():
            if wanted not in allowed:
                raise routing.refusal(route.backend, f"the {wanted} strategy does not cover it")
            return trial.route(wanted, True)
    if not is_measured_on(device) or os.environ.get("RECURRA_TUNE") == "0":
        return trial.route(allowed[0], route.forced)
    # Times differ from run to run, so they must not decide which sums are taken.
    fixed = torch.are_deterministic_algorithms_enabled()
    record = (store.recall(trial, device) or {}) if fixed else _record(trial, device, length)

    right = []
    for name in allowed:
        if isinstance(fault := record.get(name), str):
            _warn(trial, name, fault)
        else:
            right.append(name)
    if not right:
        reason = f"its kernel failed on this card: {record[allowed[0]]}"
        if route.forced:
            raise routing.refusal(route.backend, reason)
        return Route("reference", reason)
    times = {n: t[0] + t[1] * work for n in right if isinstance(t := record.get(n), list)}
    best = right[0] if fixed or not times else min(times, key=times.__getitem__)
    return trial.route(best, route.forced)

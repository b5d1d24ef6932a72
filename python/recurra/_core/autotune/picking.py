"""The fastest right candidate for a call."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from threading import Lock

import torch

from recurra._core import routing
from recurra._core.autotune import measuring, notice, store
from recurra._core.autotune.measuring import Trial
from recurra._core.clean_thread import run_in_clean_thread
from recurra._core.routing import Route

# Two measurements at a time would spoil each other.
_measuring = Lock()
# The classes whose measurement met a fault that may pass, such as a lack of memory.
_transient: set[Trial] = set()
_warned: set[tuple[type, str]] = set()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_measured_on(device: torch.device) -> bool:
    """The interpreter's times mean nothing."""
    return device.type == "cuda"


def _contenders(
    trial: Trial, device: torch.device, allowed: Sequence[str], record: store.Record
) -> list[str]:
    """Those that could win. A stand-in is not even compiled until the kernels before it fail."""
    stand_ins = trial.stand_ins(device)
    first = [name for name in allowed if name not in stand_ins]
    ours = (name for name in first if name not in measuring.TORCH)
    return list(allowed) if all(isinstance(record.get(name), str) for name in ours) else first


def _record(trial: Trial, device: torch.device, allowed: Sequence[str]) -> store.Record:
    """With an entry for each contender, unless nothing may be measured now."""

    def look() -> tuple[store.Record, list[str]]:
        record = store.recall(trial, device) or {}
        return record, [n for n in _contenders(trial, device, allowed, record) if n not in record]

    record, missing = look()
    if not missing or is_capturing(device):
        return record
    with _measuring, notice.if_slow():
        record, missing = look()
        while missing:
            more, lasting = run_in_clean_thread(
                partial(measuring.measure, trial, device, missing), device
            )
            if not lasting:
                _transient.add(trial)
            store.keep(trial, device, record | more, trial not in _transient)
            record, missing = look()
    return record


def _predicted(points: Sequence[Sequence[float]], work: int) -> float:
    """By straight lines between the times that were measured, the last of which goes on."""
    for (little, quick), (much, slow) in pairwise(points):
        if work <= much or much == points[-1][0]:
            return quick + max(slow - quick, 0) * max(work - little, 0) / max(much - little, 1)
    return points[0][1]


def _warn(trial: Trial, name: str, fault: str) -> None:
    if (type(trial), name) not in _warned:
        _warned.add((type(trial), name))
        message = f"recurra does not use its {name} kernel for {trial}: {fault}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def pick(
    route: Route, trial: Trial, allowed: Sequence[str], device: torch.device, work: int
) -> Route:
    """`allowed` names the candidates that can run this call, in the order of the fixed rule.

    `work` is what its time grows with.
    """
    if route.keeps_reserve:
        allowed = [name for name in allowed if name not in measuring.TORCH]
    if route.forced:
        allowed = [name for name in allowed if trial.route(name).backend == route.backend]
        if wanted := trial.has_strategies and routing.settings().strategy:
            if wanted not in allowed:
                raise routing.refusal(route.backend, f"the {wanted} strategy does not cover it")
            return trial.route(wanted, True)
    if not is_measured_on(device) or os.environ.get("RECURRA_TUNE") == "0":
        return trial.route(allowed[0], route.forced)
    # Times differ from run to run, so they must not decide which sums are taken.
    fixed = torch.are_deterministic_algorithms_enabled()
    record = (store.recall(trial, device) or {}) if fixed else _record(trial, device, allowed)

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
    timed = ((name, record.get(name)) for name in _contenders(trial, device, allowed, record))
    times = {name: _predicted(t, work) for name, t in timed if t and isinstance(t, list)}
    best = right[0] if fixed or not times else min(times, key=times.__getitem__)
    return trial.route(best, route.forced)

"""One row, from its description to its entry in the report."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from recurra._adopt import switch
from recurra._core.routing import observe
from recurra._tools import timing
from recurra._tools.benchmarks import memory
from recurra._tools.benchmarks.contenders import (
    COMPILED,
    ENABLED,
    JAX,
    RECURRA,
    TORCH,
    DisagreementError,
    Row,
)
from recurra._tools.benchmarks.recurrence import RecurrentWorkload


def labels(row: Row) -> dict[str, Any]:
    """The start of its entry."""
    return {
        "name": row.name,
        "family": row.family,
        "layer": row.describe(),
        "steps": row.steps,
        "batch": row.batch,
        "mode": row.mode,
        "ms": {},
    }


def noting_route(entry: dict[str, Any]) -> AbstractContextManager[None]:
    return observe(
        lambda _, route: entry.update(
            backend=route.backend, **({"strategy": route.strategy} if route.strategy else {})
        )
    )


@switch.paused()
def measure(
    row: Row,
    device: torch.device,
    dtype: torch.dtype,
    seconds: float,
    weigh: bool,
    compile: bool,
    more: Any = None,
    enabled: bool = False,
) -> dict[str, Any]:
    """A row that cannot run, or whose contenders disagree, has an "error" and no times.

    `more` gives further contenders, for the GPU report. With `enabled`, a recurrent row is also
    timed under `recurra.enable`, and frozen.
    """
    entry = labels(row)
    try:
        workload = row.workload(device, dtype)
        names = [name for name in workload.names() if compile or name not in (COMPILED, JAX)]
        contenders = {name: workload.contender(name) for name in names}
        if enabled and isinstance(workload, RecurrentWorkload):
            contenders |= {name: workload.contender(name) for name in workload.frozen_names()}
            contenders[ENABLED] = contenders[TORCH]._replace(around=switch.enable)
        with torch.set_grad_enabled(row.train):
            with noting_route(entry):
                contenders[RECURRA].call()
            if errors := workload.check(contenders):
                entry["errors"] = errors
            contenders |= more(workload, contenders, entry) if more else {}
            entry["ms"] = timing.milliseconds(contenders, device, seconds)
        if weigh:
            entry["peak_mb"] = {
                name: memory.peak_bytes(row, name, device, dtype) / 1e6
                for name in (RECURRA, TORCH)
                if name in names
            }
    except (DisagreementError, RuntimeError) as error:
        entry["error"] = str(error)
    return entry

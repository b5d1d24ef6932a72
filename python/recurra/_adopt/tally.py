"""The calls that the switch has seen, and the table that reports them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from recurra._adopt.reports import Report, describe
from recurra._core.routing import Route
from recurra._core.table import format_table
from recurra._recurrence.config import CELLS, RNNConfig
from recurra._recurrence.stock import STEP, AtenOp

# Lengths may differ at every call of a long-lived process. Later shapes share a row.
MOST_SHAPES = 1000

Counts = dict[Any, tuple[int, float]]


class _Seen(NamedTuple):
    """A key, which is a plain tuple because that is quicker to make. The key of calls whose shapes
    are not known is (the op or None, the reason)."""

    fields: Any
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    grad: bool
    backend: str
    strategy: str
    reason: str


class Tally:
    def __init__(self) -> None:
        self._entries: dict[Hashable, list[Any]] = {}
        # What the native entry's callers have worked out, by the keys that it makes.
        self.notes: dict[bytes, Any] = {}

    def entry(self, key: Any) -> list[Any]:
        """[calls, seconds]"""
        if key not in self._entries and len(self._entries) >= MOST_SHAPES and len(key) > 2:
            key = (None, _Seen(*key).backend)
        return self._entries.get(key) or self._entries.setdefault(key, [0, 0.0])

    def add(self, key: Any, seconds: float) -> None:
        entry = self.entry(key)
        entry[0] += 1
        entry[1] += seconds

    def counts(self) -> Counts:
        """Calls and seconds so far."""
        return {key: (entry[0], entry[1]) for key, entry in self._entries.copy().items()}


def _name(kind: int, single_step: bool) -> str:
    name, _, activation = CELLS[kind].mode.partition("_")
    return name + "Cell" * single_step + " relu" * (activation == "RELU")


def _layer(config: RNNConfig) -> str:
    name = "bi" * bool(config.bidirectional) + _name(config.kind, config.single_step)
    parts = [f"{name} {config.input_size}>{config.hidden_size}"]
    parts += [f"proj {config.proj_size}"] * bool(config.proj_size)
    return " ".join(parts + [f"x{config.layers}"] * (config.layers > 1))


def _row(key: Any, calls: int, seconds: float) -> list[str]:
    figures = [str(calls), f"{1e3 * seconds:.2f}"]
    if key[0] is None:
        return ["(other shapes)", "", "", *figures, describe(Route(key[1]))]
    if isinstance(op := key[0], AtenOp):
        name = _name(op.kind, op.form == STEP)
        return [name, "", "", str(calls), "", describe(Route("stock", key[1]))]
    seen = _Seen(*key)
    config = RNNConfig(*seen.fields)
    packed = ["packed"] * (len(seen.shape) == 2 and not config.single_step)
    input = [
        *packed,
        str(list(seen.shape)),
        str(seen.dtype).removeprefix("torch."),
        str(seen.device),
    ]
    route = Route(seen.backend, seen.reason, strategy=seen.strategy)
    return [
        _layer(config),
        " ".join(input),
        "on" if seen.grad else "off",
        *figures,
        describe(route),
    ]


def report(before: Mapping[Any, tuple[int, float]], after: Counts) -> Report:
    """Of the calls between two readings, with the most time first."""
    found = []
    for key, (calls, seconds) in after.items():
        calls_before, seconds_before = before.get(key, (0, 0.0))
        if calls > calls_before:
            found.append((key, calls - calls_before, seconds - seconds_before))
    if not found:
        return Report("recurra saw no call of torch's LSTM, GRU or RNN, or of their cells.")
    rows = [_row(*entry) for entry in sorted(found, key=lambda entry: -entry[2])]
    header = ["layer", "input", "grad", "calls", "forward ms", "ran on"]
    return Report(format_table(header, rows, right=(3, 4)))

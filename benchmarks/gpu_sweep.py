"""Times other tiles, warps and plans against the defaults, and gives the winners as defaults."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from statistics import geometric_mean
from typing import Any, NamedTuple

import gpu_peers
import torch
from gpu_accuracy import Standard, verdict
from triton.errors import TritonError

from recurra._tools import timing
from recurra._tools.benchmarks.attention import AttentionRow
from recurra._tools.benchmarks.contenders import Contender, DisagreementError, Row
from recurra._tools.benchmarks.options import OptionRow
from recurra._tools.benchmarks.recurrence import RecurrentRow
from recurra.kernels.common import defaults, launch
from recurra.kernels.common.defaults import Settings, Table

# A candidate must beat the defaults by this much in its worst round, or it may be noise.
LEAST_GAIN = 1.03
_ROUNDS = 3


class Candidate(NamedTuple):
    entry: str  # of the defaults
    settings: Settings
    rows: tuple[Row, ...]  # to which that entry applies
    dtype: torch.dtype
    strategy: str

    @property
    def key(self) -> str:
        return f"{self.entry}: " + ", ".join(f"{k} {v}" for k, v in self.settings.items())

    def table(self, device: torch.device) -> Table:
        architecture = launch.card_of(device).architecture
        return defaults.updated(defaults.current, architecture, self.entry, self.settings)


def _each(names: str, *values: Any) -> list[Settings]:
    columns = names.split()
    return [dict(zip(columns, v if len(columns) > 1 else [v], strict=True)) for v in values]


def _layer(module: str, width: int, steps: int, batch: int, **more: Any) -> RecurrentRow:
    """A narrow input keeps torch's products out of the time."""
    return RecurrentRow("", "", module, 16, width, steps, batch, **{"train": True} | more)


def _normed(width: int, batch: int) -> OptionRow:
    """Short, because a norm amplifies rounding errors from step to step."""
    return OptionRow("", "", "LSTM", 16, width, 32, batch, True, layer_norm="per_gate")


_DTYPES = {"16-bit": torch.bfloat16, "tf32": torch.float32, "ieee": torch.float32}
_WARPS = _each("warps", 2, 4, 8, 16)
_PLANS = _each("rows units", (16, 8), (16, 16), (16, 32), (32, 8))
_PIPELINES = _each("depth_bytes stages", (128, 3), (128, 4), (256, 2), (256, 3))
_SMALL = _each("rows units warps", (16, 8, 2), (16, 16, 2), (16, 16, 4), (16, 32, 4), (32, 16, 4))
_LARGE = _each("rows units warps", (32, 16, 4), (32, 32, 4), (32, 32, 8), (64, 16, 4), (64, 32, 8))
_NORMS = _each("warp_units", 32, 64, 128, 256)
_BOTH, _HALF = ("16-bit", "tf32"), ("16-bit",)
# An entry, its precisions, its rows and its candidates.
_RECURRENT: Sequence[tuple[str, Sequence[str], Sequence[Row], Sequence[Settings]]] = (
    ("cooperative width-1024", _BOTH, [_layer("LSTM", 768, 256, 16)], _PLANS),
    (
        "cooperative width-512",
        _BOTH,
        [_layer("LSTM", 512, 256, 1, train=False), _layer("LSTM", 512, 256, 64)],
        _PLANS,
    ),
    (
        "cooperative width-256",
        _BOTH,
        [_layer("GRU", 256, 256, 16), _layer("LSTM", 256, 256, 32, bidirectional=True)],
        _PLANS,
    ),
    ("cooperative width-128", ["tf32"], [_layer("LSTM", 128, 256, 64, bidirectional=True)], _PLANS),
    ("resident width-128", _HALF, [_layer("LSTM", 128, 512, 64)], _WARPS),
    ("resident width-64", _BOTH, [_layer("LSTM", 64, 512, 64)], _WARPS),
    ("resident width-32", _BOTH, [_layer("LSTM", 20, 512, 256)], _WARPS),
    (
        "stepwise small",
        _BOTH,
        [_layer("LSTM", 512, 64, 16), _layer("LSTM", 2048, 32, 64, proj_size=512)],
        _SMALL + _PIPELINES,
    ),
    ("stepwise large", _BOTH, [_layer("LSTM", 1024, 64, 128)], _LARGE + _PIPELINES),
    ("norm width-256", _HALF, [_normed(256, 16)], _NORMS),
    ("norm width-1024", _HALF, [_normed(1024, 128)], _NORMS),
)

_TILES = "queries keys warps"
# The same, with one row, which is trained for the backward entry.
_ATTENTION = (
    (
        "additive",
        AttentionRow("", "", "additive", 64, 4, 100, 100, 128),
        _each(_TILES, (16, 8, 4), (16, 8, 8), (16, 16, 4), (16, 16, 8), (16, 32, 8), (32, 16, 8)),
    ),
    (
        "dot narrow",
        AttentionRow("", "", "dot", 4, 8, 2048, 2048, 64, window=64),
        _each(_TILES, (16, 32, 4), (32, 32, 4), (32, 32, 8), (64, 32, 4), (64, 64, 4), (64, 64, 8)),
    ),
    (
        "dot wide",
        AttentionRow("", "", "dot", 512, 1, 50, 50, 1024, ragged=True),
        _each(_TILES, (16, 32, 4), (32, 32, 4), (32, 32, 8), (64, 64, 8)),
    ),
    (
        "one-query",
        AttentionRow("", "", "additive", 512, 1, 1, 200, 512),
        _each("keys warps", (16, 4), (16, 8), (32, 8)),
    ),
)


def candidates() -> Iterator[Candidate]:
    """Those of one entry follow each other, and the likeliest gains come first."""
    for name, precisions, rows, settings in _RECURRENT:
        strategy = name.split()[0].replace("norm", "stepwise")
        for precision in precisions:
            for own in settings:
                yield Candidate(f"{name} {precision}", own, (*rows,), _DTYPES[precision], strategy)
    for name, row, settings in _ATTENTION:
        for direction in ("forward", "backward"):
            rows = (dataclasses.replace(row, train=direction == "backward"),)
            for precision in ("16-bit", "ieee"):
                for own in settings:
                    yield Candidate(
                        f"{name} {direction} {precision}", own, rows, _DTYPES[precision], ""
                    )


class _Bench:
    """A row on a forced strategy, under whichever defaults are in force."""

    def __init__(self, row: Row, device: torch.device, dtype: torch.dtype, strategy: str) -> None:
        self.row, self.workload = row, row.workload(device, dtype)
        self.contender: Contender = gpu_peers.contender(self.workload, f"triton:{strategy}")
        self.standard: Standard | None = None

    def binaries(self) -> list[Any]:
        """Compiles them, and runs none. There are none on the interpreter."""
        with (
            torch.set_grad_enabled(self.row.train),
            torch.autograd.set_multithreading_enabled(False),
            launch._collecting() as compiled,
        ):
            self.contender.call()
        return list(compiled)

    def share(self) -> float:
        with torch.set_grad_enabled(self.row.train):
            self.standard = self.standard or Standard(self.workload)
            return self.standard.share(self.contender)

    def milliseconds(self, seconds: float) -> float:
        with torch.set_grad_enabled(self.row.train):
            self.contender.call()  # a change of defaults has emptied the launch plans
            return timing.milliseconds({"": self.contender}, self.workload.device, seconds)[""]


_bench = lru_cache(maxsize=2)(_Bench)


def _benches(candidate: Candidate, device: torch.device) -> list[_Bench]:
    return [_bench(row, device, candidate.dtype, candidate.strategy) for row in candidate.rows]


def _binaries(benches: Sequence[_Bench]) -> list[Any]:
    return [compiled for bench in benches for compiled in bench.binaries()]


def _spilled(binaries: Sequence[Any]) -> int:
    return sum(launch.resources(compiled).spilled_bytes for compiled in binaries)


def warm(candidate: Candidate, device: torch.device) -> None:
    """Compiles the candidate's binaries."""
    with defaults.using(candidate.table(device)):
        _binaries(_benches(candidate, device))


def _gain(bench: _Bench, table: Table, seconds: float) -> float:
    """The defaults' time over the table's, in the worst of the rounds in which they take turns."""
    gains = []
    for _ in range(_ROUNDS):
        usual = bench.milliseconds(seconds / (2 * _ROUNDS))
        with defaults.using(table):
            gains.append(usual / bench.milliseconds(seconds / (2 * _ROUNDS)))
    return min(gains)


def _compare(candidate: Candidate, device: torch.device, seconds: float) -> dict[str, Any]:
    benches, table = _benches(candidate, device), candidate.table(device)
    usual = _binaries(benches)
    with defaults.using(table):
        own = _binaries(benches)
        if own and [compiled.hash for compiled in own] == [compiled.hash for compiled in usual]:
            return {"rejected": "it is what the defaults give"}
        if (spilled := _spilled(own)) > _spilled(usual):
            return {"rejected": f"it spills {spilled} bytes"}
        shares = [bench.share() for bench in benches]
    if max(shares) > 1:
        return verdict(shares)
    gains = [_gain(bench, table, seconds / len(benches)) for bench in benches]
    with defaults.using(table):  # a race may show late
        found = verdict([*shares, *(bench.share() for bench in benches)])
    return found if "error" in found else found | {"gain": geometric_mean(gains)}


def measure(candidate: Candidate, device: torch.device, seconds: float) -> dict[str, Any]:
    """The entry has a "gain", or why it was "rejected", or an "error" such as wrong results."""
    entry: dict[str, Any] = {"entry": candidate.entry, "settings": candidate.settings}
    try:
        return entry | _compare(candidate, device, seconds)
    except (TritonError, DisagreementError, RuntimeError) as error:
        # A tile may be more than the compiler or the card can take, which is no fault.
        kind = "rejected" if isinstance(error, TritonError) else "error"
        return entry | {kind: f"{type(error).__name__}: {str(error).strip()[-300:]}"}


def winners(measured: Mapping[str, Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """For each entry of the defaults, its fastest right candidate, if that clearly gains."""
    good = [own for own in measured.values() if own.get("gain", 0) >= LEAST_GAIN]
    return list({own["entry"]: own for own in sorted(good, key=lambda own: own["gain"])}.values())


def improved(measured: Mapping[str, Mapping[str, Any]], device: torch.device) -> Table:
    """The defaults in force, with the winners under the card's architecture."""
    table, architecture = defaults.current, launch.card_of(device).architecture
    for own in sorted(winners(measured), key=lambda own: own["entry"]):
        table = defaults.updated(table, architecture, own["entry"], own["settings"])
    return table

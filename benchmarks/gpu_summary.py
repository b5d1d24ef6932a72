"""The tables and geometric means of a GPU report. It needs no torch, so it prints at once."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

from gpu_processes import ROOT

Entries = dict[str, dict[str, Any]]

format_table: Callable[..., str] = runpy.run_path(str(ROOT / "python/recurra/_core/table.py"))[
    "format_table"
]
# The headline's columns: the peer, and recurra's contender.
_RATIOS = {
    "same dtype": ("torch", "recurra"),
    "float16 layers": ("cudnn-float16", "recurra"),
    "both under autocast": ("torch-autocast", "recurra-autocast"),
}


def _ratio(entry: dict[str, Any], peer: str, ours: str = "recurra") -> float | None:
    ms = {} if "error" in entry else entry["ms"]
    return ms[peer] / ms[ours] if peer in ms and ours in ms else None


def _ran_on(entry: dict[str, Any]) -> str:
    return str(entry.get("strategy") or entry.get("backend", ""))


def _means(ratios: dict[str, list[float]]) -> Entries:
    return {name: {"ratio": geometric_mean(own), "rows": len(own)} for name, own in ratios.items()}


def _lines(means: Entries) -> list[str]:
    return [
        f"{name}: geometric mean {own['ratio']:.2f}x over {own['rows']} rows"
        for name, own in sorted(means.items())
    ]


def headline_means(entries: Entries) -> Entries:
    """Of the rows that are right. One counts as cuDNN's only if torch ran it on cuDNN."""
    ratios: dict[str, list[float]] = {}
    for entry in entries.values():
        peer = "cuDNN" if entry.get("cudnn") else "torch without cuDNN"
        for column, pair in _RATIOS.items():
            if ratio := _ratio(entry, *pair):
                ratios.setdefault(f"{peer}, {column}", []).append(ratio)
        if ratio := _ratio(entry, "torch"):
            ratios.setdefault(f"{peer}, same dtype, {entry['dtype']}", []).append(ratio)
    return _means(ratios)


def _notes(entries: Entries) -> list[str]:
    """What a reader must know to trust the table, each once."""
    notes = []
    for key, entry in entries.items():
        notes += [f"{key}: {entry['error']}"] if "error" in entry else []
        notes += [f"{key}: {name}: {why}" for name, why in entry.get("failed", {}).items()]
        notes += [*entry.get("warnings", ()), *filter(None, [entry.get("without_cuda")])]
        if launcher := entry.get("launcher"):
            whose = (
                "the C++ launcher" if launcher == "C++" else "Triton's launcher, which is slower"
            )
            notes.append(f"Triton kernels went through {whose}.")
        if dtype := entry.get("dtypes", {}).get("torch-autocast"):
            notes.append(f"Under bfloat16 autocast, torch's module gave {dtype}.")
    return list(dict.fromkeys(notes))


def headline(entries: Entries, total: int) -> str:
    lines = []
    for key, entry in entries.items():
        ratios = [_ratio(entry, *pair) for pair in _RATIOS.values()]
        times = ["FAILED", ""]
        if "error" not in entry:
            times = [f"{entry['ms'][name]:.3f}" for name in ("recurra", "torch")]
        peer = "cuDNN" if entry.get("cudnn") else "torch"
        lines.append(
            [key, _ran_on(entry), peer, *times, *(f"{r:.2f}x" if r else "" for r in ratios)]
        )
    header = ["row", "ran on", "peer", "ms", "peer's ms", *_RATIOS]
    right = sum("error" not in entry for entry in entries.values())
    table = format_table(header, lines, right=range(3, len(header)))
    count = f"{right} of {total} headline rows are timed, and right against float64."
    return "\n".join([table, *_notes(entries), count, *_lines(headline_means(entries))])


def rows(entries: Entries) -> str:
    lines = []
    ratios: dict[str, list[float]] = {}
    for key, entry in entries.items():
        found = {name: r for name in entry.get("ms", ()) if (r := _ratio(entry, name))}
        others = [f"{name} {ratio:.2f}x" for name, ratio in found.items() if name != "recurra"]
        others += [f"{name} FAILED" for name in entry.get("failed", ())]
        time = f"{entry['ms']['recurra']:.3f}" if found else "FAILED"
        lines.append([key, time, _ran_on(entry), ", ".join(others)])
        for peer in {"torch", "compiled", "copy"} & found.keys():
            name = f"{entry['family']}, {entry['dtype']}, {peer}"
            ratios.setdefault(name, []).append(found[peer])
    table = format_table(["row", "ms", "ran on", "others' time over that"], lines, right=(1,))
    return "\n".join([table, *_lines(_means(ratios))])

"""A run's results as a table and as a chart. Both are made from what `--json` writes."""

from __future__ import annotations

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from recurra._bench.contenders import ONNX_RUNTIME, RECURRA, TORCH
from recurra._table import format_table

Report = dict[str, Any]
_LABELS = {TORCH: "torch", ONNX_RUNTIME: "ONNX Runtime"}
_MODES = {"infer": "inference", "train": "training"}


def speed_up(row: Report, peer: str) -> float | None:
    return row["ms"][peer] / row["ms"][RECURRA] if peer in row["ms"] else None


def geometric_means(rows: list[Report]) -> dict[str, dict[str, float]]:
    means: dict[str, dict[str, float]] = {}
    for mode in _MODES:
        for peer in _LABELS:
            ratios = [r for row in rows if row["mode"] == mode and (r := speed_up(row, peer))]
            if ratios:
                means.setdefault(mode, {})[peer] = geometric_mean(ratios)
    return means


def _heading(report: Report) -> str:
    machine = report["machine"]
    parts = [report["device_name"], report["dtype"], f"torch {machine['torch']}"]
    if report["device"] == "cpu":
        parts[1:1] = [f"{machine['threads']} threads", machine["instruction_set"] or "no kernels"]
    return ", ".join(parts)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def as_text(report: Report) -> str:
    rows = report["rows"]
    peers = [peer for peer in _LABELS if any(peer in row["ms"] for row in rows)]
    weighed = [RECURRA, TORCH] if any("peak_mb" in row for row in rows) else []
    header = ["row", "layer", "T", "B", "mode", "recurra ms"]
    for peer in peers:
        header += [f"{'ORT' if peer == ONNX_RUNTIME else peer} ms", "speed-up"]
    header += [f"{name} MB" for name in weighed]
    lines, notes = [], []
    for row in rows:
        line = [row["name"], row["layer"], str(row["steps"]), str(row["batch"]), row["mode"]]
        line.append(_number(row["ms"].get(RECURRA)))
        for peer in peers:
            ratio = speed_up(row, peer)
            line += [_number(row["ms"].get(peer)), f"{ratio:.2f}x" if ratio else ""]
        line += [f"{row['peak_mb'][name]:.1f}" if "peak_mb" in row else "" for name in weighed]
        lines.append(line)
        if "error" in row:
            notes.append(f"{row['name']} FAILED: {row['error']}")
        elif row["backend"] == "reference":
            notes.append(f"{row['name']} ran on the reference, not on a kernel")
    means = [
        f"{_MODES[mode].capitalize()}, geometric mean: "
        + ", ".join(f"{ratio:.2f}x {_LABELS[peer]}" for peer, ratio in ratios.items())
        for mode, ratios in report["geometric_means"].items()
    ]
    table = format_table(header, lines, right=(2, 3, *range(5, len(header))))
    return "\n".join([_heading(report), "", table, "", *means, *notes])


def draw_chart(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    timed = [row for row in report["rows"] if row["ms"]]
    modes = [mode for mode in _MODES if mode in report["geometric_means"]]
    groups = [[row for row in timed if row["mode"] == mode] for mode in modes]
    height = 1.3 + 0.3 * max(map(len, groups), default=1)
    figure = Figure(figsize=(max(5 * len(modes), 7), height), layout="constrained")
    figure.suptitle(f"recurra's speed-up ({_heading(report)})", fontsize=10)
    for index, (mode, rows) in enumerate(zip(modes, groups, strict=True)):
        axes = figure.add_subplot(1, len(modes), index + 1)
        means = report["geometric_means"][mode]
        thickness = 0.8 / len(means)
        for place, (peer, mean) in enumerate(means.items()):
            points = [(i, r) for i, row in enumerate(rows) if (r := speed_up(row, peer))]
            bars = axes.barh(
                [i - 0.4 + (place + 0.5) * thickness for i, _ in points],
                [ratio for _, ratio in points],
                thickness,
                color="#2f6db5" if peer == TORCH else "#e69f3c",
                label=f"over {_LABELS[peer]} (mean {mean:.1f}x)",
            )
            axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
        axes.axvline(1, color="0.3", linewidth=0.8, linestyle=":")
        axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=9)
        axes.invert_yaxis()
        axes.margins(x=0.12, y=0.02)
        axes.set_title(_MODES[mode].capitalize(), fontsize=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=130)

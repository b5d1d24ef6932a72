"""A run's results as a table and as a chart. Both are made from what `--json` writes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from recurra._core.table import format_table
from recurra._tools.benchmarks.contenders import (
    COMPILED,
    COPY,
    ENABLED,
    FROZEN,
    JAX,
    ONNX_INT8,
    ONNX_RUNTIME,
    PLAIN,
    RECURRA,
    TORCH,
)

Report = dict[str, Any]
_LABELS = {TORCH: "torch", COMPILED: "torch.compile", ONNX_RUNTIME: "ONNX Runtime"}
_COLUMNS = {TORCH: "torch", COMPILED: "compiled", ONNX_RUNTIME: "ORT", JAX: "JAX"}
_COLUMNS |= {COPY: "copy", PLAIN: "plain"}
_COLOURS = {TORCH: "#2f6db5", COMPILED: "#3d9970", ONNX_RUNTIME: "#e69f3c"}
_MODES = {"infer": "inference", "train": "training"}
_LEVEL = 0.95  # a ratio from here up is within the noise of one


def speed_up(row: Report, peer: str) -> float | None:
    return row["ms"][peer] / row["ms"][RECURRA] if peer in row["ms"] else None


def _enabled_speed_up(row: Report) -> float | None:
    return row["ms"][TORCH] / row["ms"][ENABLED] if ENABLED in row["ms"] else None


def summarised(rows: list[Report], by: Callable[[list[float]], Any]) -> dict[str, dict[str, Any]]:
    """The speed-ups of the recurrent rows. The others are too unlike each other for that."""
    means: dict[str, dict[str, Any]] = {}
    rows = [row for row in rows if row["family"] == "recurrence"]
    for mode in _MODES:
        for peer in _LABELS:
            ratios = [r for row in rows if row["mode"] == mode and (r := speed_up(row, peer))]
            if ratios:
                means.setdefault(mode, {})[peer] = by(ratios)
    return means


def _heading(report: Report) -> str:
    machine = report["machine"]
    parts = [report["device_name"], report["dtype"], f"torch {machine['torch']}"]
    if report["device"] == "cpu":
        parts[1:1] = [f"{machine['threads']} threads", machine["instruction_set"] or "no kernels"]
    return ", ".join(parts)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _table(rows: list[Report]) -> str:
    peers = [peer for peer in _COLUMNS if any(peer in row["ms"] for row in rows)]
    weighed = [RECURRA, TORCH] if any("peak_mb" in row for row in rows) else []
    header = ["row", "layer", "T", "B", "mode", "recurra ms"]
    for peer in peers:
        header += [f"{_COLUMNS[peer]} ms", "bandwidth" if peer == COPY else "speed-up"]
    switched = any(ENABLED in row["ms"] for row in rows)
    header += ["enabled ms", "over torch"] * switched
    header += [f"{name} MB" for name in weighed]
    lines = []
    for row in rows:
        line = [row["name"], row["layer"], str(row["steps"]), str(row["batch"]), row["mode"]]
        line.append(_number(row["ms"].get(RECURRA)))
        for peer in peers:
            ratio = speed_up(row, peer)
            shown = "" if not ratio else f"{ratio:.0%}" if peer == COPY else f"{ratio:.2f}x"
            line += [_number(row["ms"].get(peer)), shown]
        if switched:
            ratio = _enabled_speed_up(row)
            line += [_number(row["ms"].get(ENABLED)), f"{ratio:.2f}x" if ratio else ""]
        peaks = row.get("peak_mb", {})
        lines.append(line + [f"{peaks[name]:.1f}" if name in peaks else "" for name in weighed])
    return format_table(header, lines, right=(2, 3, *range(5, len(header))))


def _frozen(rows: list[Report]) -> str:
    """Each precision against what it would replace."""
    peers = dict(zip(FROZEN, (ONNX_RUNTIME, "frozen", ONNX_INT8), strict=True))
    header = ["frozen", "float32 ms", "over ORT", "int16 ms", "over float32", "error"]
    header += ["int8 ms", "over ORT int8", "error", "ORT's error"]
    lines, ratios = [], {name: list[float]() for name in peers}
    for row in rows:
        line, ms, errors = [row["name"]], row["ms"], row["errors"]
        for name, peer in peers.items():
            ratios[name] += [ms[peer] / ms[name]] if peer in ms else []
            line += [_number(ms[name]), f"{ratios[name][-1]:.2f}x" if peer in ms else ""]
            line += [f"{errors[name]:.1e}"] if name in errors else []
        lines.append([*line, f"{errors[ONNX_INT8]:.1e}" if ONNX_INT8 in errors else ""])
    single, double, quad = (f"{geometric_mean(own):.2f}x" if own else "" for own in ratios.values())
    lines.append(["geometric mean", "", single, "", double, "", "", quad, "", ""])
    return format_table(header, lines, right=range(1, len(header)))


def _note(row: Report) -> str | None:
    if "error" in row:
        return f"{row['name']} FAILED: {row['error']}"
    where = {
        "stock": "stock torch",
        "reference": "the reference, not on a kernel",
        "loop": "the Python loop",
        "sdpa": "torch's own attention",
    }
    return f"{row['name']} ran on {where[row['backend']]}" if row["backend"] in where else None


def _losses(rows: list[Report]) -> str:
    """The verdict of a sweep."""
    found = []
    for row in rows:
        for how, ratio in (
            ("converted", speed_up(row, TORCH)),
            ("enabled", _enabled_speed_up(row)),
        ):
            shape = f"{row['layer']}, T {row['steps']}, B {row['batch']}"
            found += [(ratio, f"{row['name']} {shape}, {row['mode']}, {how}")] if ratio else []
    slow = [entry for entry in sorted(found) if entry[0] < _LEVEL]
    lines = [f"{len(slow)} of {len(found)} times are under {_LEVEL}x torch. The lowest:"]
    return "\n".join(
        lines + [f"  {ratio:.2f}x  {what}" for ratio, what in slow or sorted(found)[:1]]
    )


def as_text(report: Report) -> str:
    parts = [_heading(report)]
    for family in dict.fromkeys(row["family"] for row in report["rows"]):
        parts.append(_table([row for row in report["rows"] if row["family"] == family]))
        if family == "recurrence":
            lines = (
                f"{_MODES[mode].capitalize()}, over {_LABELS[peer]}: median {median(own):.2f}x, "
                f"from {min(own):.2f}x to {max(own):.2f}x, "
                f"geometric mean {geometric_mean(own):.2f}x"
                for mode, peers in summarised(report["rows"], list).items()
                for peer, own in peers.items()
            )
            parts.append("\n".join(lines))
            if frozen := [row for row in report["rows"] if "frozen" in row["ms"]]:
                parts.append(_frozen(frozen))
    if report.get("sweep"):
        parts.append(_losses(report["rows"]))
    parts.append("\n".join(filter(None, map(_note, report["rows"]))))
    return "\n\n".join(filter(None, parts))


def _draw_panel(axes: Any, title: str, rows: list[Report], means: dict[str, float]) -> None:
    peers = [peer for peer in _LABELS if any(peer in row["ms"] for row in rows)]
    thickness = 0.8 / len(peers)
    for place, peer in enumerate(peers):
        points = [(i, r) for i, row in enumerate(rows) if (r := speed_up(row, peer))]
        bars = axes.barh(
            [i - 0.4 + (place + 0.5) * thickness for i, _ in points],
            [ratio for _, ratio in points],
            thickness,
            color=_COLOURS[peer],
            label=f"over {_LABELS[peer]}" + (f" (median {means[peer]:.1f}x)" if means else ""),
        )
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    axes.axvline(1, color="0.3", linewidth=0.8, linestyle=":")
    names = [row["name"] for row in rows]
    for i, row in enumerate(rows):
        if sum(other["name"] == row["name"] for other in rows) > 1:
            names[i] += f", B {row['batch']}"
    axes.set_yticks(range(len(rows)), names, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.02)
    axes.set_title(title, fontsize=10, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize=8, frameon=False)


def draw_chart(report: Report, path: Path) -> None:
    """A column for each mode; the recurrent rows above, and the others below."""
    from matplotlib.figure import Figure

    panels: dict[tuple[bool, str], list[Report]] = {}
    for row in report["rows"]:
        if TORCH in row["ms"]:
            panels.setdefault((row["family"] != "recurrence", row["mode"]), []).append(row)
    levels, modes = (sorted({key[i] for key in panels}) for i in (0, 1))
    height = 0.4 + len(levels) * (0.8 + 0.27 * max(map(len, panels.values()), default=1))
    figure = Figure(figsize=(max(5 * len(modes), 7), height), layout="constrained")
    figure.suptitle(f"recurra's speed-up ({_heading(report)})", fontsize=10)
    for (other, mode), rows in panels.items():
        place = levels.index(other) * len(modes) + modes.index(mode) + 1
        title = "Other rows" if other else "Recurrent layers"
        title += f", {_MODES[mode]}"
        means = {} if other else report["medians"][mode]
        _draw_panel(figure.add_subplot(len(levels), len(modes), place), title, rows, means)
    figure.savefig(path, dpi=110)

"""Time recurra beside its peers on this machine."""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import os
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from recurra._bench import memory, report
from recurra._bench.contenders import Row
from recurra._bench.measure import measure
from recurra._bench.recurrence import MODULES, RecurrentRow, has_onnx_runtime
from recurra._bench.rows import ROWS, default_rows
from recurra._machine import describe_machine, package_version
from recurra._table import format_table

_SHAPE_SIZES = ("input_size", "hidden_size", "steps", "batch", "layers", "proj_size")
_SHAPE_FLAGS = ("bidirectional", "ragged")


def _positive(kind: type) -> Callable[[str], Any]:
    def positive(text: str) -> Any:
        value = kind(text)
        if not 0 < value < math.inf:
            raise ValueError(text)
        return value

    positive.__name__ = f"positive {kind.__name__}"
    return positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, _positive(int)
    add(
        "rows",
        nargs="*",
        metavar="ROW",
        help="names, patterns such as '*-step', or recurrence, options, attention, mix or decoder",
    )
    add("--list", action="store_true", help="list the rows, and time nothing")
    add("--mode", choices=("infer", "train"), help="only these rows")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--dtype", default="float32", choices=("float32", "float64", "bfloat16", "float16"))
    add("--threads", type=count, help="CPU threads of every contender (default: torch's)")
    add("--seconds", type=_positive(float), default=1.0, help="of timing a row (default: 1)")
    add("--compile", action="store_true", help="also time torch.compile where it is a peer")
    add("--stretch", type=count, default=1, metavar="N", help="make sequences N times as long")
    add("--memory", action="store_true", help="also measure peak memory, a process for each")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON (default: print it)")
    add("--chart", type=Path, metavar="FILE", help="draw a chart to a .png, .svg or .pdf file")

    group = parser.add_argument_group("your own shape", "Timed for inference and for training.")
    group.add_argument("--module", choices=MODULES)
    for name in _SHAPE_SIZES:
        group.add_argument(f"--{name.replace('_', '-')}", type=count, metavar="N")
    group.add_argument("--bidirectional", action="store_true", default=None)
    group.add_argument("--ragged", action="store_true", default=None, help="pack the batch")


def _own_rows(options: argparse.Namespace, parser: argparse.ArgumentParser) -> list[Row]:
    values = {name: getattr(options, name) for name in (*_SHAPE_SIZES, *_SHAPE_FLAGS)}
    given = {name: value for name, value in values.items() if value is not None}
    if options.module is None:
        if given:
            parser.error(f"--{next(iter(given)).replace('_', '-')} needs --module")
        return []
    if not {"input_size", "hidden_size"} <= given.keys():
        parser.error("--module needs --input-size and --hidden-size")
    cell = options.module.endswith("Cell")
    for name in given.keys() - {"input_size", "hidden_size", "batch"} if cell else ():
        parser.error(f"--{name.replace('_', '-')} does not apply to {options.module}")
    projection = given.get("proj_size")
    if projection and (options.module != "LSTM" or projection >= given["hidden_size"]):
        parser.error("--proj-size needs --module LSTM and a larger --hidden-size")
    shape: dict[str, Any] = {"steps": 1 if cell else 100, "batch": 1} | given
    return [
        RecurrentRow("yours", "", options.module, train=train, **shape) for train in (False, True)
    ]


def _select(
    options: argparse.Namespace, parser: argparse.ArgumentParser, device: torch.device
) -> list[Row]:
    rows = _own_rows(options, parser)
    usual = default_rows(device)

    def matches(row: Row, pattern: str) -> bool:
        matched = fnmatchcase(row.name, pattern) or row.family == pattern
        return row.name == pattern or (matched and row in usual)

    for pattern in options.rows:
        if not any(matches(row, pattern) for row in ROWS):
            parser.error(f"no row matches {pattern!r}; see --list")
    rows += [row for row in ROWS if any(matches(row, p) for p in options.rows)]
    rows = [row for row in rows or usual if options.mode in (None, row.mode)]
    if not rows:
        parser.error(f"none of these rows has --mode {options.mode}")
    return [row.stretched(options.stretch) for row in rows]


def _device(name: str | None, parser: argparse.ArgumentParser) -> torch.device:
    present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    present += ["cuda"] * (len(present) > 1)
    if name is not None and name not in present:
        parser.error(f"--device {name} is not here; choose from {', '.join(present)}")
    return torch.device(name or present[-1])


def _check_outputs(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Before the minute of timing, not after it."""
    for flag, name in (("--json", options.json), ("--chart", options.chart)):
        if name not in (None, "-"):
            path = Path(name)
            if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
                parser.error(f"{flag}: cannot write to {path}")
    if options.chart and options.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error("--chart: the file must end in .png, .svg or .pdf")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: pip install matplotlib")


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    device = _device(options.device, parser)
    rows = _select(options, parser, device)
    if options.list:
        lines = [[r.name, r.like, r.describe(), str(r.steps), str(r.batch), r.mode] for r in rows]
        print(format_table(["row", "like", "layer", "T", "B", "mode"], lines, right=(3, 4)))
        return 0
    _check_outputs(options, parser)
    if options.memory and not memory.can_measure(device):
        parser.error("--memory needs Linux, or a CUDA device")
    if options.threads:
        torch.set_num_threads(options.threads)
    if device.type == "cpu" and not has_onnx_runtime():
        print("To compare with ONNX Runtime too: pip install onnx onnxruntime", file=sys.stderr)

    dtype, entries = getattr(torch, options.dtype), []
    for row in (progress := tqdm(rows, unit="row", leave=False, disable=None)):
        progress.set_description(row.name)
        entries.append(
            measure(row, device, dtype, options.seconds, options.memory, options.compile)
        )
    machine = describe_machine() | {"onnxruntime": package_version("onnxruntime")}
    on_gpu = device.type == "cuda"
    results = {
        "machine": machine,
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if on_gpu else machine["cpu"],
        "dtype": options.dtype,
        "rows": entries,
        "geometric_means": report.geometric_means(entries),
    }
    as_json = json.dumps(results, indent=1)
    print(as_json if options.json == "-" else report.as_text(results))
    if options.json not in (None, "-"):
        Path(options.json).write_text(as_json + "\n")
    if options.chart:
        report.draw_chart(results, options.chart)
    return 1 if any("error" in entry for entry in entries) else 0

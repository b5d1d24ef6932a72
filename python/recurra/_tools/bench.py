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
from statistics import geometric_mean, median
from typing import Any

import torch
from tqdm import tqdm

from recurra._core.table import format_table
from recurra._tools.benchmarks import memory, report, sweep
from recurra._tools.benchmarks.contenders import Row
from recurra._tools.benchmarks.measure import measure
from recurra._tools.benchmarks.recurrence import MODULES, RecurrentRow, has_onnx_runtime
from recurra._tools.benchmarks.rows import ROWS, default_rows
from recurra._tools.machine import describe_machine, package_version

_MODES = {"infer": "inference eval", "train": "training"}
_DTYPES = {
    "float32": "fp32 f32 float",
    "float64": "fp64 f64 double",
    "bfloat16": "bf16",
    "float16": "fp16 f16 half",
}
_SHAPE_SIZES = {
    "input_size": "required with --module",
    "hidden_size": "required with --module",
    "steps": "the sequence length (default: 100; a cell takes one step)",
    "batch": "(default: 1)",
    "layers": "(default: 1)",
    "proj_size": "of an LSTM (default: no projection)",
}
_SHAPE_FLAGS = ("bidirectional", "ragged")


def _positive(kind: type) -> Callable[[str], Any]:
    def positive(text: str) -> Any:
        value = kind(text)
        if not 0 < value < math.inf:
            raise ValueError(text)
        return value

    positive.__name__ = f"positive {kind.__name__}"
    return positive


def _plain(name: str) -> str:
    return name.lower().removeprefix("torch.").removeprefix("nn.").replace("_", "").replace("-", "")


def _one_of(names: dict[str, str]) -> dict[str, Any]:
    """A flag's keywords. It takes each name, or its other spellings, in any case."""
    spellings = {_plain(own): name for name, more in names.items() for own in (name, *more.split())}
    return {"choices": list(names), "type": lambda text: spellings.get(_plain(text), text)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, _positive(int)
    parser.epilog = "Names may be in any case, and short: --module lstm --dtype bf16."
    add(
        "rows",
        nargs="*",
        metavar="ROW",
        help="a name, a pattern such as '*-step', a module such as lstm, or a family: recurrence, "
        "options, loops, attention, flex, mix, decoder or cells (default: all for the device)",
    )
    add("--list", action="store_true", help="list the rows, and time nothing")
    add(
        "--sweep",
        action="store_true",
        help="time small, wide, short and 16-bit shapes of every drop-in module instead",
    )
    add("--mode", **_one_of(_MODES), help="only these rows (default: both)")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one, else cpu)")
    add("--dtype", **_one_of(_DTYPES), help="(default: float32)")
    threads = torch.get_num_threads()
    add("--threads", type=count, help=f"CPU threads of every contender (default: {threads})")
    add("--seconds", type=_positive(float), default=1.0, help="to time each row for (default: 1)")
    add(
        "--compile",
        action="store_true",
        help="also time torch.compile and JAX where they are peers",
    )
    add("--stretch", type=count, default=1, metavar="N", help="multiplies lengths (default: 1)")
    add("--memory", action="store_true", help="also measure peak memory, a process for each")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON (without FILE, print it)")
    add("--chart", type=Path, metavar="FILE", help="draw a chart to a .png, .svg or .pdf file")

    group = parser.add_argument_group("your own shape", "Timed for inference and for training.")
    group.add_argument("--module", **_one_of(dict.fromkeys(MODULES, "")), help="(default: none)")
    for name, usage in _SHAPE_SIZES.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=count, metavar="N", help=usage)
    flag: dict[str, Any] = {"action": "store_true", "default": None}
    group.add_argument("--bidirectional", **flag, help="run both directions")
    group.add_argument("--ragged", **flag, help="pack sequences of different lengths")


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
    if options.sweep and (rows or options.dtype or options.chart):
        parser.error("--sweep has its own shapes and dtypes, and no chart")
    known = sweep.ROWS if options.sweep else ROWS
    usual = list(known) if options.sweep else default_rows(device)

    def matches(row: Row, pattern: str) -> bool:
        groups = map(_plain, (row.family, getattr(row, "module", row.family)))
        matched = fnmatchcase(row.name, pattern.lower()) or _plain(pattern) in groups
        return _plain(row.name) == _plain(pattern) or (matched and row in usual)

    for pattern in options.rows:
        if not any(matches(row, pattern) for row in known):
            parser.error(f"no row matches {pattern!r}; see --list")
    rows += [row for row in known if any(matches(row, p) for p in options.rows)]
    rows = [row for row in rows or usual if options.mode in (None, row.mode)]
    if not rows:
        parser.error(f"none of these rows has --mode {options.mode}")
    return [row.stretched(options.stretch) for row in rows]


def _device(name: str | None, parser: argparse.ArgumentParser) -> torch.device:
    present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    present += ["cuda"] * (len(present) > 1)
    name = name and name.lower().replace("gpu", "cuda")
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
    if device.type == "cpu" and not (options.sweep or has_onnx_runtime()):
        print("To compare with ONNX Runtime too: pip install onnx onnxruntime", file=sys.stderr)

    dtype_name, entries = options.dtype or "float32", []
    for row in (progress := tqdm(rows, unit="row", leave=False, disable=None)):
        progress.set_description(row.name)
        dtype = sweep.dtype_of(row) if options.sweep else getattr(torch, dtype_name)
        how = (options.seconds, options.memory, options.compile)
        entries.append(measure(row, device, dtype, *how, enabled=True))
    machine = describe_machine() | {"onnxruntime": package_version("onnxruntime")}
    on_gpu = device.type == "cuda"
    results = {
        "machine": machine,
        "device": device.type,
        "device_name": torch.cuda.get_device_name(device) if on_gpu else machine["cpu"],
        "dtype": dtype_name,
        "sweep": options.sweep,
        "rows": entries,
        "geometric_means": report.summarised(entries, geometric_mean),
        "medians": report.summarised(entries, median),
    }
    as_json = json.dumps(results, indent=1)
    print(as_json if options.json == "-" else report.as_text(results))
    if options.json not in (None, "-"):
        Path(options.json).write_text(as_json + "\n")
    if options.chart:
        report.draw_chart(results, options.chart)
    return 1 if any("error" in entry for entry in entries) else 0

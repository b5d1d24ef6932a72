"""The parts of gpu_report.py that import recurra. Each runs in a process of its own."""

from __future__ import annotations

import contextlib
import json
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from recurra._bench.contenders import COMPILED, COPY, RECURRA, TORCH, Row
from recurra._bench.measure import measure
from recurra._bench.rows import ROWS
from recurra._check import cuda_cases
from recurra._check.attention_cases import AttentionCase
from recurra._check.cases import Case
from recurra._check.compare import without_tf32
from recurra._check.decoder_cases import DecoderCase
from recurra._check.mix_cases import MixCase
from recurra._check.option_cases import CASES
from recurra._check.results import evaluate
from recurra._machine import describe_machine
from recurra._table import format_table
from recurra.ops.routing import backend, strategy

REHEARSAL = "--rehearse" in sys.argv
DEVICE = torch.device("cpu") if REHEARSAL else torch.device("cuda", 0)
# Of timing a row.
SECONDS = 0.001 if REHEARSAL else 0.5


def all_rows() -> dict[str, tuple[Row, torch.dtype]]:
    return {
        f"{row.name}: {row.describe()}, B {row.batch}, {row.mode}, {str(dtype)[6:]}": (
            row.tiny() if REHEARSAL else row,
            dtype,
        )
        for row in ROWS
        for dtype in row.gpu_dtypes
    }


def describe(path: str) -> None:
    machine = describe_machine() | {"rehearsal": REHEARSAL}
    if not REHEARSAL:
        if not torch.cuda.is_available():
            sys.exit("torch sees no CUDA device here. --rehearse runs without one.")
        card = torch.cuda.get_device_properties(DEVICE)
        machine |= {"card": card.name, "capability": f"sm_{card.major}{card.minor}"}
        machine |= {"multiprocessors": card.multi_processor_count}
        machine |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    Path(path).write_text(json.dumps({"machine": machine, "keys": list(all_rows())}))


def entry_of(key: str, seconds: float) -> dict[str, Any]:
    row, dtype = all_rows()[key]
    with backend("triton") if REHEARSAL else contextlib.nullcontext():
        entry = measure(row, DEVICE, dtype, seconds, False, not REHEARSAL, full=True)
    if not REHEARSAL:
        torch.cuda.synchronize()  # a fault ends this process, and so cannot spoil the next row
        torch.cuda.empty_cache()
    return entry | {"dtype": str(dtype)[6:]}


def warm(*keys: str) -> None:
    for key in keys:
        print(key, entry_of(key, 1e-6).get("error", ""))


def time(path: str, *keys: str) -> None:
    for key in keys:
        line = json.dumps(entry_of(key, SECONDS))
        with Path(path).open("a") as file:
            file.write(line + "\n")


def exercise() -> None:
    """Each kernel once, on sizes that end inside a tile. The tests compile the same ones."""
    recurrent = Case("LSTM", 3, 19, bidirectional=True, lengths=(2, 4, 1))
    work = [(recurrent, name) for name in ("resident", "cooperative", "stepwise")]
    work += [(CASES[0], "cooperative"), (CASES[1], "stepwise")]
    covered = cuda_cases.cases_for(DEVICE)
    work += [(own, "cell") for own in cuda_cases.CELLS[:1] if own in covered]
    work += [(own, "cluster") for own in cuda_cases.LAYERS[1:3] if own in covered]
    others = [
        DecoderCase("luong"),
        AttentionCase("additive"),
        AttentionCase("dot"),
        MixCase(norm="token"),
    ]
    for case, name in work[1:2] if REHEARSAL else [*work, *((case, "") for case in others)]:
        module = case.fused_module(case.stock_module())
        with strategy(name):
            found = evaluate(module, case.arguments(), torch.bfloat16, str(DEVICE))
        if not all(tensor.isfinite().all() for tensor in found.values()):
            sys.exit(f"{case} on {name or 'Triton'} is not finite")


def show(path: str) -> None:
    report = json.loads(Path(path).read_text())
    lines = []
    ratios: dict[str, list[float]] = {}
    for key, entry in report["rows"].items():
        ms = entry.get("ms", {})
        others = [
            f"{name} {time / ms[RECURRA]:.2f}x" for name, time in ms.items() if name != RECURRA
        ]
        others += [f"{name} FAILED" for name in entry.get("failed", ())]
        ran = entry.get("strategy") or entry.get("backend", "")
        lines.append([key, f"{ms[RECURRA]:.3f}" if ms else "FAILED", ran, ", ".join(others)])
        for peer in {TORCH, COMPILED, COPY} & ms.keys():
            name = f"{entry['family']}, {entry['dtype']}, {peer}"
            ratios.setdefault(name, []).append(ms[peer] / ms[RECURRA])
    if report["machine"]["rehearsal"]:
        print("A rehearsal on the interpreter: these times say nothing of a GPU.")
    print(format_table(["row", "ms", "ran on", "others' time over that"], lines, right=(1,)))
    for name, own in sorted(ratios.items()):
        print(f"{name}: geometric mean {geometric_mean(own):.2f}x over {len(own)} rows")


def main() -> None:
    name, *arguments = (word for word in sys.argv[1:] if word != "--rehearse")
    with contextlib.ExitStack() as stack:
        if REHEARSAL and name not in ("describe", "show"):
            sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
            from interpreter import checked_interpreter

            stack.enter_context(checked_interpreter())
            stack.enter_context(without_tf32())  # which the CPU peers would not share
        parts: dict[str, Any] = {
            part.__name__: part for part in (describe, warm, time, exercise, show)
        }
        parts[name](*arguments)


if __name__ == "__main__":
    main()

"""The parts of gpu_report.py that import recurra. Each runs in a process of its own."""

from __future__ import annotations

import contextlib
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import gpu_headline as headline
import gpu_peers
import gpu_sweep as sweep
import torch

from recurra._core import cuda_extension
from recurra._core.autotune import measuring, store
from recurra._core.routing import backend, strategy
from recurra._core.table import format_table
from recurra._tools.benchmarks.contenders import Row
from recurra._tools.benchmarks.measure import measure as measure_row
from recurra._tools.benchmarks.rows import ROWS
from recurra._tools.machine import describe_machine
from recurra._tools.oracle import cuda_cases
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.cell_cases import CellCase
from recurra._tools.oracle.compare import without_tf32
from recurra._tools.oracle.decoder_cases import DecoderCase
from recurra._tools.oracle.mix_cases import MixCase
from recurra._tools.oracle.option_cases import CASES
from recurra._tools.oracle.recurrence_cases import Case
from recurra._tools.oracle.results import evaluate
from recurra.kernels.common import defaults

REHEARSAL = "--rehearse" in sys.argv
DEVICE = torch.device("cpu") if REHEARSAL else torch.device("cuda", 0)
# Of timing a row.
SECONDS = 0.001 if REHEARSAL else 0.5
# A report may be resumed beside another CPU, and its builds are still under way.
_HOST = ("cpu", "threads")
_BUILT = ("instruction_set", "cuda_kernels")


class Job(NamedTuple):
    warm: Callable[[], object]  # compiles what it needs
    measure: Callable[[], dict[str, Any]]  # gives its entry in the report


def sized(row: Row) -> Row:
    return row.tiny() if REHEARSAL else row


def _by_key(rows: Sequence[Row]) -> dict[str, tuple[Row, torch.device, torch.dtype]]:
    return {
        f"{row.name}: {row.describe()}, B {row.batch}, {row.mode}, {str(dtype)[6:]}": (
            sized(row),
            DEVICE,
            dtype,
        )
        for row in rows
        for dtype in row.gpu_dtypes
    }


def _entry(
    function: Any, row: Row, device: torch.device, dtype: torch.dtype, seconds: float
) -> Any:
    return function(row, device, dtype, seconds) | {"dtype": str(dtype)[6:]}


def jobs(part: str) -> dict[str, Job]:
    if part == "sweep":
        tried = [own._replace(rows=tuple(map(sized, own.rows))) for own in sweep.candidates()]
        return {
            own.key: Job(
                partial(sweep.warm, own, DEVICE), partial(sweep.measure, own, DEVICE, SECONDS)
            )
            for own in tried
        }
    if part == "headline":
        return {
            key: Job(partial(headline.warm, *own), partial(_entry, headline.measure, *own, SECONDS))
            for key, own in _by_key(headline.ROWS).items()
        }
    full = partial(measure_row, weigh=False, compile=not REHEARSAL, more=gpu_peers.more)
    return {
        key: Job(partial(_entry, full, *own, 1e-6), partial(_entry, full, *own, SECONDS))
        for key, own in _by_key(ROWS).items()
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
    found = {
        "machine": {name: own for name, own in machine.items() if name not in (*_HOST, *_BUILT)},
        "host": {name: machine[name] for name in _HOST},
        "defaults": store.defaults_digest,
        "keys": {part: list(jobs(part)) for part in ("headline", "time", "sweep")},
    }
    Path(path).write_text(json.dumps(found))


def _settle() -> None:
    if not REHEARSAL:
        torch.cuda.synchronize()  # a fault ends this process, and so cannot spoil the next row
        torch.cuda.empty_cache()


def warm(part: str, *keys: str) -> None:
    every, failures = jobs(part), 0
    for key in keys:
        print(key)
        try:
            every[key].warm()
        except Exception:  # the measurement will meet it again, and report it
            traceback.print_exc()
            failures += 1
        _settle()
    if failures:
        sys.exit(f"{failures} of {len(keys)} failed")


def _announced(try_candidate: Any, trial: Any, name: str, *rest: Any) -> Any:
    """So that the log names a kernel that hangs or faults."""
    print(f"trying {name}...", end=" ")
    found = try_candidate(trial, name, *rest)
    print("done")
    return found


def measure(part: str, path: str, *keys: str) -> None:
    every = jobs(part)
    for key in keys:
        with patch.object(measuring, "_entry", partial(_announced, measuring._entry)):
            entry = every[key].measure()
        print(key, *(entry.get(field, "") for field in ("error", "rejected", "warnings")))
        _settle()
        with Path(path).open("a") as file:
            file.write(json.dumps(entry) + "\n")


def conclude(report: str, path: str) -> None:
    """Writes the defaults that the sweep has found so far."""
    measured = json.loads(Path(report).read_text())["sweep"]
    Path(path).write_text(defaults.as_text(sweep.improved(measured, DEVICE)))
    lines = [
        [own["entry"], json.dumps(own["settings"]), f"{own['gain']:.2f}x"]
        for own in reversed(sweep.winners(measured))
    ]
    print(format_table(["entry", "settings", "gain"], lines, right=(2,)))
    timed = sum("gain" in own for own in measured.values())
    print(f"{timed} of {len(measured)} candidates were right and timed.")
    print(f"To adopt the winners, copy {path} to kernels/defaults.json.")


def exercise() -> None:
    """Each kernel once, on sizes that end inside a tile. The tests compile the same ones."""
    recurrent = Case("LSTM", 3, 19, bidirectional=True, lengths=(2, 4, 1))
    work: list[tuple[Any, str]] = [
        (recurrent, name) for name in ("resident", "cooperative", "stepwise")
    ]
    work += [(CASES[0], "cooperative"), (CASES[1], "stepwise")]
    work += [(CellCase("PlainLSTM", 3, 19), name) for name in ("resident", "cooperative")]
    work += [(CellCase(cell), "stepwise") for cell in ("DreamerGRU", "SLSTM")]
    for name in cuda_extension.STRATEGIES:
        covered = cuda_cases.cases_for(name, DEVICE)
        work += [(own, name) for own in covered[: 1 if name == "cell" else 5 : 2]]
    others = [
        DecoderCase("luong"),
        AttentionCase("additive"),
        AttentionCase("dot"),
        AttentionCase("dot", heads=4, group=2, offsets=(3, -1), causal=True),
        MixCase(norm="token"),
    ]
    for case, name in work[1:2] if REHEARSAL else [*work, *((case, "") for case in others)]:
        module = case.fused_module(case.stock_module())
        with strategy(name):
            found = evaluate(module, case.arguments(), torch.bfloat16, str(DEVICE))
        if not all(tensor.isfinite().all() for tensor in found.values()):
            sys.exit(f"{case} on {name or 'Triton'} is not finite")


def main() -> None:
    name, *arguments = (word for word in sys.argv[1:] if word != "--rehearse")
    with contextlib.ExitStack() as stack:
        if REHEARSAL and name not in ("describe", "conclude"):
            sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
            from interpreter import checked_interpreter

            stack.enter_context(checked_interpreter())
            stack.enter_context(without_tf32())  # which the CPU peers would not share
            stack.enter_context(backend("triton"))
        parts: dict[str, Any] = {
            part.__name__: part for part in (describe, warm, measure, conclude, exercise)
        }
        parts[name](*arguments)


if __name__ == "__main__":
    main()

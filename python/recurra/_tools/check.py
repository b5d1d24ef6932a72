"""Show versions and devices, and compare each kernel that can run here with stock torch."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from recurra._core import cuda_extension, extension
from recurra._core.dtypes import KERNEL_DTYPES
from recurra._core.routing import strategy, why_unavailable
from recurra._core.table import format_table
from recurra._recurrence.cuda import ON_TENSOR_CORES
from recurra._tools.machine import describe_machine
from recurra._tools.oracle import (
    attention_cases,
    cell_cases,
    cuda_cases,
    decoder_cases,
    flex_cases,
    frozen_cases,
    mix_cases,
    option_cases,
    recurrence_cases,
)
from recurra._tools.oracle.compare import Oracle, Verdict
from recurra._tools.oracle.problem import Problem

_TABLES = (recurrence_cases, option_cases, attention_cases, mix_cases, decoder_cases, cell_cases)
CASES = tuple(case for table in _TABLES for case in table.CASES)
LARGE_CASES = tuple(case for table in _TABLES for case in table.LARGE_CASES)


class _Target(NamedTuple):
    name: str
    backend: str
    device: str
    cases: Sequence[Any]
    dtypes: Sequence[torch.dtype] = KERNEL_DTYPES
    setting: Callable[[], AbstractContextManager[None]] = nullcontext
    tf32: bool = False  # whether float32 is multiplied in TF32


def _capability(text: str) -> int:
    found = re.fullmatch(r"(?:sm_?)?(\d{2,3})", text.lower())
    if not found or int(found[1]) < 80:
        raise argparse.ArgumentTypeError(f"expected sm_80 or later, such as sm_90; got {text!r}")
    return int(found[1])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compile-for",
        type=_capability,
        action="append",
        metavar="sm_NN",
        help="instead of comparing, compile the GPU kernels for this architecture; needs no GPU",
    )
    parser.add_argument(
        "--rows",
        action="store_true",
        help="with --compile-for: the kernels of every benchmark row, not a sample of each kind",
    )


def _targets() -> Iterator[_Target]:
    yield _Target("reference", "reference", "cpu", CASES)
    for name in extension.instruction_sets():
        setting = functools.partial(extension.instruction_set, name)
        yield _Target(
            f"cpu ({name})", "cpu", "cpu", CASES + LARGE_CASES + flex_cases.CASES, setting=setting
        )
    if not why_unavailable("triton", torch.device("cpu")):
        dtypes = (torch.float32, torch.float16)  # the interpreter's bfloat16 products are wrong
        yield _Target("triton (interpreter)", "triton", "cpu", CASES, dtypes)
        return
    for index in range(torch.cuda.device_count()):
        if not why_unavailable("triton", torch.device("cuda", index)):
            yield _Target(f"triton (cuda:{index})", "triton", f"cuda:{index}", CASES)
        for name in cuda_extension.STRATEGIES:
            if own := cuda_cases.cases_for(name, torch.device("cuda", index)):
                title, setting = f"cuda {name} (cuda:{index})", functools.partial(strategy, name)
                given = (own, cuda_cases.DTYPES, setting, name in ON_TENSOR_CORES)
                yield _Target(title, "cuda", f"cuda:{index}", *given)


def _judged(target: _Target, oracle: Callable[..., Oracle], dtype: Any, case: Problem) -> Verdict:
    return oracle(case, dtype, target.tf32).judge(target.backend, target.device)


def _runs() -> Iterator[tuple[_Target, str, Callable[[Any], Verdict]]]:
    """Each with the name of its dtype, and what judges one of its cases."""
    targets, oracle = list(_targets()), functools.cache(Oracle.of)
    for dtype in KERNEL_DTYPES:
        for target in (target for target in targets if dtype in target.dtypes):
            judge = functools.partial(_judged, target, oracle, dtype)
            yield target, str(dtype).removeprefix("torch."), judge
    for name in extension.instruction_sets(frozen=True):
        setting = functools.partial(extension.instruction_set, name)
        target = _Target(f"frozen ({name})", "cpu", "cpu", frozen_cases.CASES, setting=setting)
        for precision in frozen_cases.ALLOWED:
            yield target, precision, methodcaller("judge", precision)


def _compare() -> tuple[int, list[str]]:
    """Prints a table. Gives the number of comparisons, and a line for each mismatch."""
    rows, failures = [], []
    for target, kind, judge in tqdm(list(_runs()), leave=False, disable=None):
        verdicts = []
        for case in target.cases:
            try:
                with target.setting():
                    verdict = judge(case)
            except Exception as error:  # a kernel that fails to compile or launch is a finding too
                verdict = Verdict(torch.inf, f"{type(error).__name__}: {error}")
            verdicts.append(verdict)
            if not verdict.passed:
                failures.append(f"MISMATCH {target.name} {kind} {case}: {verdict.tensor}")
        worst = max(verdicts)
        outcome = "ok" if worst.passed else "FAILED"
        rows.append([target.name, kind, str(len(verdicts)), f"{worst.share:.0%}", outcome])
    header = ["kernel", "dtype", "cases", "worst error / allowed", "result"]
    print(format_table(header, sorted(rows), right=(2, 3)), *failures, "", sep="\n")
    return sum(int(row[2]) for row in rows), failures


def _compile(capabilities: Sequence[int], every_row: bool) -> tuple[int, list[str]]:
    from recurra._tools.benchmarks.compiling import row_jobs  # these import Triton
    from recurra._tools.oracle.compiling import report, sample_jobs

    jobs = {own: list((row_jobs if every_row else sample_jobs)(own)) for own in capabilities}
    failures = [line for capability, own in jobs.items() for line in report(capability, own)]
    return sum(map(len, jobs.values())), failures


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    machine = describe_machine()
    if options.compile_for and machine["triton"] is None:
        parser.error("--compile-for needs Triton: pip install triton")
    if options.rows and not options.compile_for:
        parser.error("--rows needs --compile-for")
    machine["gpus"] = ", ".join(machine["gpus"])
    if extension.cpu is None:
        machine["instruction_set"] = f"no CPU kernels: {extension.why_missing}"
    for name, value in machine.items():
        print(f"{name.replace('_', ' ') + ':':17}{value or 'none'}")
    print()
    if options.compile_for:
        count, failures = _compile(options.compile_for, options.rows)
        checks, passed = "compilations", "succeed, and their kernels fit the card"
    else:
        count, failures = _compare()
        checks, passed = "comparisons", "with stock torch in float64 are within tolerance"
        if len(list(_targets())) == 1:
            passed += ", but no kernel can run here: recurra uses its slow reference"
    if failures:
        print(f"FAILED: {len(failures)} of {count} {checks}; each is listed above.")
    else:
        print(f"PASSED: all {count} {checks} {passed}.")
    return 1 if failures else 0

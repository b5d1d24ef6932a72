"""Show versions and devices, and compare each kernel that can run here with the reference."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from tqdm import tqdm

from recurra._check import (
    attention_cases,
    cases,
    cuda_cases,
    decoder_cases,
    mix_cases,
    option_cases,
)
from recurra._check.compare import Oracle, Verdict
from recurra._check.problem import Problem
from recurra._machine import describe_machine
from recurra._spec import KERNEL_DTYPES
from recurra._table import format_table
from recurra.native import extension
from recurra.ops.routing import why_unavailable

_TABLES = (cases, option_cases, attention_cases, mix_cases, decoder_cases)
CASES = tuple(case for table in _TABLES for case in table.CASES)
LARGE_CASES = tuple(case for table in _TABLES for case in table.LARGE_CASES)


class _Target(NamedTuple):
    name: str
    backend: str
    device: str
    cases: Sequence[Problem]
    dtypes: Sequence[torch.dtype] = KERNEL_DTYPES
    setting: Callable[[], AbstractContextManager[None]] = nullcontext


def _capability(text: str) -> int:
    found = re.fullmatch(r"sm_(\d{2,3})", text)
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
    for name in extension.instruction_sets():
        setting = functools.partial(extension.instruction_set, name)
        yield _Target(f"cpu ({name})", "cpu", "cpu", CASES + LARGE_CASES, setting=setting)
    if not why_unavailable("triton", torch.device("cpu")):
        dtypes = (torch.float32, torch.float16)  # the interpreter's bfloat16 products are wrong
        yield _Target("triton (interpreter)", "triton", "cpu", CASES, dtypes)
        return
    for index in range(torch.cuda.device_count()):
        if not why_unavailable("triton", torch.device("cuda", index)):
            yield _Target(f"triton (cuda:{index})", "triton", f"cuda:{index}", CASES)
        if own := cuda_cases.cases_for(torch.device("cuda", index)):
            yield _Target(f"cuda (cuda:{index})", "cuda", f"cuda:{index}", own, cuda_cases.DTYPES)


def _compare() -> bool:
    targets = list(_targets())
    if not targets:
        print("No kernel can run here, so there is nothing to compare.")
        return True
    rows, failures = [], []
    oracle = functools.cache(Oracle.of)
    runs = [(target, dtype) for dtype in KERNEL_DTYPES for target in targets]
    for target, dtype in tqdm(runs, leave=False, disable=None):
        if dtype not in target.dtypes:
            continue
        verdicts, kind = [], str(dtype).removeprefix("torch.")
        for case in target.cases:
            try:
                with target.setting():
                    verdict = oracle(case, dtype).judge(target.backend, target.device)
            except Exception as error:  # a kernel that fails to compile or launch is a finding too
                verdict = Verdict(torch.inf, f"{type(error).__name__}: {error}")
            verdicts.append(verdict)
            if not verdict.passed:
                failures.append(f"MISMATCH {target.name} {kind} {case}: {verdict.tensor}")
        worst = max(verdicts)
        outcome = "ok" if worst.passed else "FAILED"
        rows.append([target.name, kind, str(len(verdicts)), f"{worst.share:.0%}", outcome])
    header = ["kernel", "dtype", "cases", "worst error / allowed", "result"]
    print(format_table(header, sorted(rows), right=(2, 3)), *failures, sep="\n")
    return not failures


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
    if not options.compile_for:
        return 0 if _compare() else 1

    from recurra._check.compiling import report  # imports Triton

    outcomes = [report(capability, options.rows) for capability in options.compile_for]
    return 0 if all(outcomes) else 1

"""What the GPU path costs the host, and how much a first epoch compiles. It needs no GPU.

The real launchers run against the stand-in's driver, which here does nothing. Times are in units of
one three-argument Triton launch from the same run. The last line is JSON.
"""

from __future__ import annotations

import importlib
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton
import triton.language as tl

import recurra
from recurra._core import launcher, routing
from recurra._core.autotune import measuring, notice
from recurra.kernels.common import cards, launch

TITLES = {
    "step": "A further stepwise step, in the slower pass",
    "layer": "A persistent layer, forward, torch's products apart",
    "attention": "One query of attention",
    "decoder": "A further decoder step, both passes",
}
# Each round calls everything, so that a busy moment of the machine reaches all alike.
_ROUNDS, _SECONDS_EACH = 60, 0.03
# With fewer, the noise of a call's fixed cost would hide that of its steps.
_FEW_STEPS, _MORE_STEPS = 2, 1000

Timed = tuple[Callable[[], AbstractContextManager[Any]], Callable[[], Any]]


@triton.jit  # type: ignore[untyped-decorator]
def _bare(source: tl.tensor, target: tl.tensor, number: tl.tensor) -> None:
    tl.store(target, tl.load(source) + number)


def _stand_in(mode: str) -> Any:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    return importlib.import_module("standin").install(mode)


def _least_seconds(timed: dict[Any, Timed]) -> dict[Any, float]:
    least = dict.fromkeys(timed, math.inf)
    for _ in range(_ROUNDS):
        for name, (context, call) in timed.items():
            with context():
                end = time.perf_counter() + _SECONDS_EACH
                while (start := time.perf_counter()) < end:
                    call()
                    least[name] = min(least[name], time.perf_counter() - start)
    return least


def _passes(module: Any, *inputs: Any, backward: bool) -> Callable[[], Any]:
    def both() -> Any:
        output = module(*inputs)[0]
        return torch.autograd.grad(output, inputs[0], output)

    return both if backward else lambda: module(*inputs)


def _calls() -> dict[Any, Timed]:
    number, gru = torch.zeros(16), recurra.nn.GRU(8, 256)
    query, keys, weight = torch.zeros(1, 1, 512), torch.zeros(1, 50, 512), torch.zeros(512)
    decoder = recurra.nn.AttentionDecoder(16, 16, recurra.nn.AdditiveAttention(16, 16, 16))

    def layer(strategy: str, steps: int, backward: bool) -> Timed:
        x = torch.zeros(steps, 1, 8, requires_grad=True)
        return lambda: routing.strategy(strategy), _passes(gru, x, backward=backward)

    def attend() -> Any:
        return recurra.functional.additive_attention(query, keys, keys, weight)

    timed: dict[Any, Timed] = {
        "unit": (nullcontext, lambda: _bare[(1,)](number, number, 3)),
        "layer": layer("cooperative", _FEW_STEPS, False),
        "attention": (nullcontext, attend),
    }
    for steps in (_FEW_STEPS, _FEW_STEPS + _MORE_STEPS):
        timed["forward", steps] = layer("stepwise", steps, False)
        timed["both", steps] = layer("stepwise", steps, True)
        inputs = (torch.zeros(2, steps, 16, requires_grad=True), torch.zeros(2, 8, 16))
        timed["decoder", steps] = nullcontext, _passes(decoder, *inputs, backward=True)
    return timed


def host_seconds() -> dict[str, float]:
    """CPU tensors take the route of CUDA ones on an H100, and no kernel runs."""
    _stand_in("bare")
    os.environ.update(RECURRA_TUNE="0", TRITON_DEFAULT_FP_FUSION="1")
    torch.set_num_threads(1)
    with (
        patch.object(routing, "why_unavailable", lambda name, device: ""),
        patch.object(routing, "usual_backend", lambda like: "triton"),
        patch.object(launch, "INTERPRETER", cards.typical_card(90)),
        routing.no_fast_paths(),
        patch("torch.mm", lambda a, b, out: out),
    ):
        torch.set_flush_denormal(True)  # torch's own ops meet memory that nothing has written
        least = _least_seconds(_calls())

    def further(name: str) -> float:
        return (least[name, _FEW_STEPS + _MORE_STEPS] - least[name, _FEW_STEPS]) / _MORE_STEPS

    step = max(further("forward"), further("both") - further("forward"))
    whole = {name: least[name] for name in ("unit", "layer", "attention")}
    return whole | {"step": step, "decoder": further("decoder")}


def _epoch(model: Any) -> None:
    """Training, evaluation, a short last batch, a large batch, and a loss on the last state."""

    def run(batch: int) -> Any:
        return model(torch.randn(8, batch, model.input_size, device="cuda"))

    run(8)[0].sum().backward()
    with torch.no_grad():
        run(8)
    run(3)[0].sum().backward()
    run(128)[0].sum().backward()
    run(8)[1][0].sum().backward()


def first_use() -> tuple[int, int]:
    """How many binaries two models' first epochs compile, and how many of them go unchecked.

    No kernel runs, so each passes its check; and a scripted clock lets recurra's kernels win.
    """
    card = _stand_in("launch")
    checked: set[str] = set()
    passes = measuring._passes

    def watched(trial: Any, route: Any, tensors: Any) -> Any:
        card.launches.clear()
        return (lambda: ()) if route.backend == "reference" else passes(trial, route, tensors)

    def check(*_: Any) -> str:
        checked.update(each.kernel.hash for each in card.launches)
        return ""

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, RECURRA_CACHE_DIR=folder, RECURRA_TUNE="1"),
        patch.object(notice, "if_slow", nullcontext),
        patch.multiple(measuring, _passes=watched, _fault=check),
        patch.object(measuring, "seconds", lambda _, route, *rest: 1 + (route.backend == "stock")),
    ):
        for width, layers in ((256, 3), (64, 2)):
            _epoch(recurra.convert(torch.nn.LSTM(40, width, layers)).cuda())
    compiled = [each.hash for each in card.compiled]
    return len(compiled), len(set(compiled) - checked)


def _apart(function: Callable[[], Any]) -> Any:
    """A process can install the stand-in only once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def main() -> None:
    if launcher.native is None:
        sys.exit("the C++ launcher is not built; run `make build`")
    seconds = _apart(host_seconds)
    compiles, unchecked = _apart(first_use)
    unit = seconds["unit"]
    print(f"torch {torch.__version__}, Triton {triton.__version__}; a unit is {unit * 1e6:.1f} us")
    for name, title in TITLES.items():
        print(f"{title:54}{seconds[name] / unit:6.2f} units {seconds[name] * 1e6:6.1f} us")
    print(f"Compiles in two models' first epochs: {compiles}, of which {unchecked} unchecked")
    figures = {name: round(seconds[name] / unit, 3) for name in TITLES}
    print(json.dumps(figures | {"compiles": compiles}))
    sys.exit(bool(unchecked))


if __name__ == "__main__":
    main()

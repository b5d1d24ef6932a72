"""The C++ launcher, as the stand-in's driver sees it."""

import dataclasses
import functools
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_identical, outcome, pair

import recurra
from recurra._core.routing import strategy
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.decoder_cases import DecoderCase
from recurra._tools.oracle.recurrence_cases import Case

pytest.importorskip("triton")

import triton
import triton.language as tl

from recurra._core import launcher
from recurra.kernels.common import launch
from recurra.kernels.common.arguments import each_step, slot

pytestmark = pytest.mark.gpu

GRU = Case("GRU", 8, 16, steps=3)
DECODER = DecoderCase("luong", "general", "gru", hidden_size=16, key_dim=16)
WORK = [
    (GRU, "resident"),
    (GRU, "stepwise"),
    (AttentionCase("additive", 1, 5, 16, 16), ""),
    (DECODER, ""),
]
each_work = pytest.mark.parametrize(("case", "name"), WORK, ids=str)


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    assert launcher.native is not None
    monkeypatch.setenv("RECURRA_TUNE", "0")


@triton.jit
def scaled(source, target, count, number, factor, wide_factor: tl.float64, BLOCK: tl.constexpr):
    """target = source * factor + number * wide_factor"""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    found = tl.load(source + index, index < count) * factor + number * wide_factor.to(tl.float32)
    tl.store(target + index, found, index < count)


def kernel():
    return launch.bind(scaled, torch.device("cuda", 0), BLOCK=16, enable_fp_fusion=True)


def numbers(*shape):
    return torch.randint(99, shape).float().cuda()


def test_a_binary_is_never_given_what_it_was_not_compiled_for(card):
    """Triton makes a constant of 1, and assumes multiples of 16, alignment and 32 bits."""
    room = numbers(40)
    for start, count, number in [(0, 32, 1), (0, 32, 2), (1, 32, 16), (0, 19, 3), (0, 19, 2**33)]:
        source, target = room[start:][:count], torch.zeros(33, device="cuda")
        kernel()((2,), source, target, count, number, 2.0, 0.5)
        assert torch.equal(target[:count], source * 2 + number / 2) and not target[count:].any()
    assert len({each.function for each in card.launches}) == 5


def test_a_loop_gives_each_step_its_own_rows_numbers_and_grid(card):
    source, target = numbers(4, 19), torch.zeros(4, 19, device="cuda")
    arguments = (each_step(source), slot(0)._replace(stepped=True), [1, 16, 19, 0], range(4))
    launch.run([(kernel(), ([1, 1, 2, 0],), (*arguments, 1.0, 1.0))], range(4)[::-1], (target,))
    assert [each.grid[0] for each in card.launches] == [2, 1, 1]
    for step, count in enumerate([1, 16, 19, 0]):
        assert torch.equal(target[step, :count], source[step, :count] + step)
        assert not target[step, count:].any()


def test_what_would_reach_the_wrong_memory_is_refused_before_any_launch(card):
    rows = numbers(2, 16)
    for error, source, count in [
        (IndexError, each_step(rows), 16),
        (IndexError, rows, [16, 16]),
        (ValueError, rows.cpu(), 16),
        (ValueError, rows.to("cuda:1"), 16),
        (TypeError, "rows", 16),
    ]:
        with pytest.raises(error):
            launch.run([(kernel(), (1,), (source, rows, count, 2, 1.0, 1.0))], range(3))
    assert not card.launches


def test_a_drivers_error_is_raised_and_the_next_call_is_right(card):
    _, ours, arguments = pair(GRU, "cuda", torch.float16)
    with strategy("stepwise"):
        expected = outcome(ours, arguments)
        card.fail_next_launch(after=1)
        with pytest.raises(RuntimeError, match="CUDA error 701"):
            ours(*arguments)
        assert_identical(outcome(ours, arguments), expected)


@each_work
def test_a_plan_follows_the_stream_and_the_device(card, case, name):
    found = []
    for device in (0, 1, 0):
        _, ours, arguments = pair(case, f"cuda:{device}", torch.float16)
        for stream in (torch.cuda.Stream(device), torch.cuda.default_stream(device)):
            card.launches.clear()
            with strategy(name), torch.cuda.stream(stream), torch.cuda.device(0):
                found.append([part.cpu() for part in outcome(ours, arguments)])
                assert torch.cuda.current_device() == 0
            assert {each.stream for each in card.launches} == {stream.cuda_stream}
            assert_identical(found[-1], found[0])


def test_a_threads_own_context_stays_and_a_thread_without_one_is_left_with_one(card):
    from standin import driver  # importing it loads the stand-in's driver

    source, target = numbers(16), numbers(16)

    def contexts(enter):
        own = enter()
        kernel()((1,), source, target, 16, 3, 1.0, 1.0)
        return own, card.launches[-1].context, driver.current_context()

    primary = driver.primary_context(0)
    assert contexts(lambda: primary) == (primary,) * 3
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(contexts, driver.current_context).result() == (None, primary, primary)
        green, *found = pool.submit(contexts, lambda: driver.enter_green_context(0)).result()
    assert green != primary and found == [green, green]


def test_compiling_side_by_side_leaves_the_warning_filters(card):
    before = list(warnings.filters)
    with launch.compile_side_by_side():
        warnings.simplefilter("ignore", DeprecationWarning)  # as overlapping compiles leave it
    assert warnings.filters == before


@each_work
def test_threads_share_a_plan_and_nothing_else(card, case, name):
    """Each begins without a context, and is left on the device that it had."""
    _, ours, arguments = pair(case, "cuda:1", torch.float16)
    inputs = [(arguments[0] * scale, *arguments[1:]) for scale in (1, 2, 3)]
    together = threading.Barrier(len(inputs))

    def run(own, wait=lambda: None):
        with strategy(name), torch.no_grad():
            wait()
            return ours(*own), torch.cuda.current_device()

    expected = list(map(run, inputs))
    with ThreadPoolExecutor(len(inputs)) as pool:
        found = list(pool.map(lambda own: run(own, together.wait), inputs))
    assert [device for _, device in found] == [0, 0, 0]
    assert_identical([own for own, _ in found], [own for own, _ in expected])


@each_work
@pytest.mark.parametrize("why", ["not built", "a profiler's hook"])
def test_tritons_own_launcher_gives_the_same_launches(card, monkeypatch, case, name, why):
    def run():
        card.launches.clear()
        with strategy(name):
            return outcome(ours, arguments), [(each.function, each.grid) for each in card.launches]

    _, ours, arguments = pair(case, "cuda", torch.float16)
    (expected, launches), hooked = run(), []
    if why == "not built":
        monkeypatch.setattr(launcher, "native", None)
    else:
        monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [hooked.append])
    found, again = run()
    assert_identical(found, expected)
    assert again == launches and len(hooked) == (0 if why == "not built" else len(launches))


def python_calls(function):
    """How often recurra's own Python is entered, or calls C."""
    calls, folders = [], tuple(map(str, (*recurra.__path__, *recurra.kernels.__path__)))

    def note(frame, event, _):
        if event in ("call", "c_call") and frame.f_code.co_filename.startswith(folders):
            calls.append(event)

    function()
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize(("case", "name"), [WORK[1], WORK[3]], ids=str)
def test_no_python_runs_for_a_step(card, monkeypatch, case, name):
    monkeypatch.setattr(card, "executes", False)
    counts = []
    for steps in (3, 30):
        _, ours, arguments = pair(dataclasses.replace(case, steps=steps), "cuda", torch.float16)
        card.launches.clear()
        with strategy(name):
            counts.append(python_calls(functools.partial(outcome, ours, arguments)))
        assert len(card.launches) > 4 * steps
    assert counts[0] == counts[1] > 0

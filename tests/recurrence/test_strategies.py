"""Each strategy of the Triton recurrence, and the plans of the persistent ones."""

import itertools

import pytest
import torch
from support import assert_accurate, assert_same, each_case, oracle, outcome, pair

from recurra._core.routing import strategy
from recurra._tools.oracle.option_cases import CASES, OptionCase
from recurra._tools.oracle.recurrence_cases import Case

pytest.importorskip("triton")

from recurra.kernels.common import launch, plans
from recurra.kernels.common.cards import Card, typical_card
from recurra.kernels.common.plans import Work

H100 = typical_card(90)
COVERED = [
    Case("LSTM", 3, 19, bidirectional=True, lengths=(2, 4, 1)),
    Case("GRU", 3, 17, num_layers=2, bias=False, state=False),
    Case("RNN", 3, 9, steps=2, bidirectional=True),
    CASES[0],
    OptionCase("GRU", 2, 11, lengths=(1, 3), bidirectional=True, resets=0.5, zoneout=0.5),
]


# The other files run the first strategy that fits, which for these is the resident one.
@pytest.mark.parametrize("name", ["cooperative", "stepwise"])
@each_case(COVERED)
def test_each_strategy(triton_kernel, case, name):
    stock, ours, arguments = pair(case, triton_kernel.device)
    with strategy(name):
        assert_same(outcome(ours, arguments), outcome(stock, arguments))
        assert_accurate(oracle(case, torch.bfloat16), triton_kernel)


def test_a_group_takes_several_tiles_and_a_width_several_chunks(triton_kernel, monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETER", Card(10, 227 << 10))
    plan = plans.cooperative(Work(1, 290, 33, 1, 2, True), launch.INTERPRETER)
    assert (plan.groups, plan.rows, plan.chunks) == (1, 16, (32, 16))
    case = OptionCase("RNN", 2, 290, 2, padded_to=(2, 1) * 8 + (0,) * 16 + (2,))
    with strategy("cooperative"):
        assert_accurate(oracle(case, torch.float16), triton_kernel)


def test_a_strategy_that_does_not_cover_a_call_is_refused(triton_kernel):
    _, ours, arguments = pair(Case("LSTM", proj_size=3), triton_kernel.device)
    with strategy("resident"), pytest.raises(RuntimeError, match="resident strategy does not"):
        ours(*arguments)


@pytest.mark.parametrize("card", [*map(typical_card, (80, 86, 90, 120)), Card(14, 163 << 10)])
def test_every_plan_covers_its_layer_and_fits_its_card(card):
    widths = [1, 8, 9, 20, 127, 128, 129, 500, 768, 1024, 1536, 2048, 5000]
    numbers = [(2, True), (4, True), (4, False), (8, False)]
    count = 0
    for *sizes, number in itertools.product([1, 3, 4], widths, [1, 17, 999], [1, 2], numbers):
        work = Work(*sizes, *number)
        for name, plan in plans.plans(work, card).items():
            count += 1
            assert (plan.parts - 1) * plan.units < work.width <= plan.parts * plan.units
            weights = work.gates * plan.units * work.width * work.itemsize
            assert weights < plan.shared_bytes <= card.shared_bytes
            assert (plan.parts == 1) == (name == "resident")
            if name == "cooperative":
                assert 0 < plan.groups * plan.parts * work.directions <= card.processors
                assert 0 <= plans.WARPS * sum(plan.chunks) - work.width < 128
    assert count > 200


@pytest.mark.parametrize(
    ("itemsize", "directions", "resident", "cooperative"),
    [(2, 1, 128, 1408), (2, 2, 128, 1056), (4, 1, 64, 1024), (4, 2, 64, 640)],
)
def test_the_widest_lstm_on_an_h100(itemsize, directions, resident, cooperative):
    def widest(plan):
        return max(
            n for n in range(1, 3000) if plan(Work(4, n, 1, directions, itemsize, True), H100)
        )

    assert (widest(plans.resident), widest(plans.cooperative)) == (resident, cooperative)


def test_a_large_batch_gets_the_plan_with_the_fewest_turns():
    small, large = (plans.cooperative(Work(4, 256, n, 1, 2, True), H100) for n in (16, 256))
    assert (small.rows, small.units, small.parts) == (16, 16, 16)
    assert large.rows * large.groups >= 256


def test_programs_that_run_in_turn_never_wait_for_each_other():
    work = Work(4, 33, 1, 1, 2, True)
    assert list(plans.plans(work, Card(8, 227 << 10))) == ["resident", "cooperative"]
    assert list(plans.plans(work, launch.INTERPRETER)) == ["resident"]

"""The second cooperative plan, and turns through a batch."""

import itertools

import pytest
import torch
from support import assert_accurate, oracle

from recurra._core.routing import observe, strategy
from recurra._tools.oracle.recurrence_cases import Case

pytest.importorskip("triton")

from recurra.kernels.common import launch, plans
from recurra.kernels.common.cards import Card, typical_card
from recurra.kernels.common.plans import Work

H100 = typical_card(90)._replace(architecture="any")  # whatever a sweep has found for it


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (Work(4, 768, 16, 1, 2, True), {"cooperative": 48, "cooperative-fine": 96}),
        (Work(4, 256, 32, 2, 4, True), {"cooperative": 64, "cooperative-fine": 128}),
        (Work(4, 768, 32, 1, 2, True), {"cooperative": 96}),  # most of the card is at work
        (Work(4, 256, 8, 1, 4, True), {"cooperative": 16}),  # 16 more are not worth two compiles
        (Work(4, 1024, 16, 1, 4, True), {"cooperative": 128}),  # only the finest fits
        (Work(4, 5000, 16, 1, 2, True), {}),
    ],
)
def test_the_multiprocessors_that_each_plan_uses(work, expected):
    found = plans.plans(work, H100)
    assert {name: plans.programs(plan, work) for name, plan in found.items()} == expected


@pytest.mark.parametrize("card", [typical_card(n) for n in (80, 86, 90, 120)])
def test_a_second_plan_fits_uses_more_of_the_card_and_takes_no_more_turns(card):
    count = 0
    for sizes in itertools.product([1, 3, 4], range(40, 1500, 53), [1, 32, 64], [1, 2], [2, 4]):
        work = Work(*sizes, True)
        if second := plans.cooperative_fine(work, card):
            count, first = count + 1, plans.cooperative(work, card)
            assert 2 * plans.programs(first, work) < card.processors
            assert plans.programs(first, work) < plans.programs(second, work)
            assert second.groups * second.parts * work.directions <= card.processors
            assert plans.turns(second, work.batch) == plans.turns(first, work.batch)
    assert count > 20


def test_an_epoch_of_a_middling_layer_needs_one_shape():
    works = [Work(4, 256, batch, 1, 4, True) for batch in (8, 4, 128)]
    assert len({plan for work in works for plan in plans.plans(work, H100).values()}) == 1


def test_turns():
    shared = plans.cooperative(Work(4, 768, 16, 1, 2, True), H100)  # two groups of 16 sequences
    assert [plans.turns(shared, batch) for batch in (1, 32, 33, 128)] == [1, 1, 2, 4]
    assert plans.turns(plans.resident(Work(4, 64, 1, 1, 2, True), H100), 10**6) == 1


def test_the_second_plan_can_be_forced(triton_kernel, monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETER", Card(64, 227 << 10))
    case, routes = Case("RNN", 2, 380, steps=2, batch=1), []
    expected = oracle(case, torch.float16)
    with strategy("cooperative-fine"), observe(lambda _, route: routes.append(route.strategy)):
        assert_accurate(expected, triton_kernel)
    assert set(routes) == {"cooperative-fine"}

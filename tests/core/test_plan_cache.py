"""A call with a known signature is neither validated nor routed again, and any other is."""

import pytest
import torch
from support import assert_identical, assert_same, each_case, outcome, pair, relaid

import recurra
from recurra._core import caches, plans, routing
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.option_cases import OptionCase
from recurra._tools.oracle.recurrence_cases import Case
from recurra._tools.oracle.results import map_tensors
from recurra.functional import additive_attention

pytest.importorskip("triton")

GRU = Case("GRU", 2, 3, steps=2, batch=2)


@pytest.fixture
def routed(triton_kernel, monkeypatch):
    """Has an entry for each call that was routed."""
    calls, choose = [], routing.choose
    monkeypatch.setattr(routing, "choose", lambda *given: calls.append(1) or choose(*given))
    return calls


@each_case(
    [
        Case("LSTM", steps=2, num_layers=2, batch_first=True),
        Case("LSTM", steps=2, bidirectional=True, batch_first=True, bias=False),
        Case("GRU", steps=2, batch=None, state=False),
        Case("GRUCell"),
        OptionCase("GRU", 2, 3, 2, resets=0.5),
        AttentionCase("additive", 1, bias="bk", mask="bk"),
    ]
)
def test_a_second_call_has_the_result_of_its_own_tensors(triton_kernel, routed, case):
    stock, ours, arguments = pair(case, triton_kernel.device)
    for scale in (1, -2):
        own = map_tensors(lambda t, s=scale: t * t.isfinite().mul(s).add(t.isinf()), arguments)
        assert_same(outcome(ours, own), outcome(stock, own))
        with torch.no_grad():
            assert_same(ours(*own), stock(*own))
    assert len(routed) == 2


def test_any_other_layout_is_a_new_signature(triton_kernel, routed):
    _, ours, (query, key, *rest) = pair(AttentionCase("dot", 1), triton_kernel.device)
    with torch.no_grad():
        expected = ours(query, key, *rest)
        for other in [*relaid(key), *relaid(key)]:
            assert_same(ours(query, other, *rest), expected)
    assert len(routed) == 1 + 3 + 1  # a lazily negated tensor never has one


def test_a_planned_layer_reads_any_layout(triton_kernel, routed):
    stock, ours, (x, h) = pair(GRU, triton_kernel.device)
    for given in [*((other, h) for other in relaid(x)), *((x, other) for other in relaid(h))]:
        for _ in range(2):
            assert_same(ours(*given), stock(x, h))
    for name, weight in stock.named_parameters():
        for other in [*relaid(weight.detach()), torch.stack([-weight, weight]).detach()[1]]:
            setattr(ours, name, torch.nn.Parameter(other))
            for _ in range(2):
                assert_same(ours(x, h), stock(x, h))


def test_a_planned_layer_sees_new_weights(triton_kernel, routed):
    stock, ours, arguments = pair(GRU, triton_kernel.device)
    for _ in range(3):
        for weight in (*stock.parameters(), *ours.parameters()):
            weight.data = 1.5 * weight.data
        assert_same(outcome(ours, arguments), outcome(stock, arguments))
    assert len(routed) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resident", "cooperative"])
@each_case([Case("GRU", 2, 33, steps=4, batch=1), Case("LSTM", 2, 33, bidirectional=True)])
def test_a_planned_layer_launches_what_the_general_path_does(gpu, card, monkeypatch, case, name):
    _, ours, arguments = pair(case, "cuda", torch.bfloat16)

    def call():
        card.launches.clear()
        with routing.strategy(name):
            found = ours(*arguments)
        return found, [(launch.kernel.hash, launch.grid) for launch in card.launches]

    _, (found, launches) = call(), call()
    caches.forget_plans()
    monkeypatch.setattr("recurra.kernels.recurrence.plain_layer.plan_for", lambda *_: None)
    expected, general = call()
    assert_identical(found, expected)
    assert len(launches) == 1 and launches == general


def test_bad_input_after_good_is_still_refused(triton_kernel, routed):
    _, ours, (x, h) = pair(GRU, triton_kernel.device)
    lengths = torch.tensor([2, 1])
    ours(x, h), ours(x, h, lengths=lengths)
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        ours(x, h[:, :1])
    with pytest.raises(RuntimeError, match="hx has dtype"):
        ours(x, h.float())
    with pytest.raises(ValueError, match="lengths must lie"):
        ours(x, h, lengths=lengths + 1)
    ours.weight_hh_l0.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="weight_hh_l0 has been freed"):
        ours(x, h)

    query, weight = x.detach(), x.detach()[0, 0]
    additive_attention(query, query, query, weight, key_lengths=lengths)
    with pytest.raises(ValueError, match="key_lengths must lie"):
        additive_attention(query, query, query, weight, key_lengths=lengths + 1)


def test_each_switch_and_watcher_is_heeded(triton_kernel, routed):
    _, ours, arguments = pair(GRU, triton_kernel.device, torch.float32)
    expected = ours(*arguments)
    assert_identical(ours(*arguments), expected)
    assert len(routed) == 1
    assert "triton" in recurra.explain(ours, *arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours(*arguments)
    assert "recurra::recurrent_layer" in {event.name for event in profile.events()}
    with pytest.raises(RuntimeError, match="transform is active"):
        torch.func.grad(lambda scale: ours(*arguments)[0].sum() * scale)(arguments[0][0, 0, 0])

    routed.clear()
    with routing.strategy("stepwise"):
        ours(*arguments)
    with recurra.backend("reference"):
        assert "Recurra" not in type(ours(*arguments)[1].grad_fn).__name__
    torch.backends.cudnn.rnn.fp32_precision = "tf32"  # the fixture restores it
    ours(*arguments)
    assert len(routed) == 3


def test_dropout_is_drawn_anew(triton_kernel, routed):
    query = torch.ones(1, 9, 4, device=triton_kernel.device)
    first, second = (
        recurra.functional.dot_attention(query, query, query, dropout_p=0.5)[0] for _ in range(2)
    )
    assert len(routed) == 1 and not torch.equal(first, second)


def test_the_plans_are_bounded(triton_kernel, monkeypatch):
    monkeypatch.setattr(caches, "MOST_PLANS", 2)
    _, ours, (x, _) = pair(GRU, triton_kernel.device)
    for steps in (1, 2, 3):
        ours(x[:1].expand(steps, -1, -1))
        assert 0 < len(plans._routes) <= 2


@pytest.mark.gpu
def test_a_route_from_a_graph_capture_is_not_kept(card, monkeypatch):
    monkeypatch.setattr(card, "executes", False)
    _, ours, arguments = pair(Case("GRU", 8, 16), "cuda", torch.float16)
    with torch.no_grad(), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ours(*arguments)
    assert card.launches and not plans._routes

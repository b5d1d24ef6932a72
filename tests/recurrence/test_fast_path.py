"""Which calls the CPU's native entry takes, with no validation in Python."""

import pytest
import torch
from support import assert_same, each_case, outcome, pair
from torch.nn.utils import parametrize, prune

import recurra
from recurra._recurrence import validate
from recurra._recurrence.op import LayerOp
from recurra._tools.oracle.recurrence_cases import Case

CELLS = [Case("LSTMCell"), Case("GRUCell", bias=False), Case("RNNCell", relu=True, state=False)]
LAYERS = [Case("LSTM", batch_first=True, bidirectional=True), Case("GRU", batch_first=True)]


def captured(module, arguments, how):
    torch._dynamo.reset()
    if how == "exported":
        return torch.export.export(module, arguments).module()
    module = torch.compile(module, backend="aot_eager", fullgraph=True)
    for _ in range(2):  # torch runs a graph's first call under a dispatch mode
        outcome(module, arguments) if torch.is_grad_enabled() else module(*arguments)
    return module


@each_case([*LAYERS, Case("RNN"), *CELLS])
def test_training(case, monkeypatch):
    stock, ours, arguments = pair(case)
    monkeypatch.setattr(validate, "check_call", None)
    assert_same(outcome(ours, arguments), outcome(stock, arguments))
    assert ours(*arguments)[0].stride() == stock(*arguments)[0].stride()


@each_case([*LAYERS, Case("LSTM", num_layers=2, proj_size=3), *CELLS])
@torch.no_grad()
def test_inference_is_one_native_call(case, monkeypatch):
    stock, ours, arguments = pair(case)
    monkeypatch.setattr("recurra._recurrence.call.dispatch", None)
    assert_same(ours(*arguments), stock(*arguments))


def _replace(module, name):
    setattr(module, name, torch.nn.Parameter(getattr(module, name).sin()))


@pytest.mark.parametrize(
    "change",
    [
        _replace,
        lambda module, name: getattr(module, name).data.mul_(2),
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        lambda module, name: parametrize.register_parametrization(module, name, torch.nn.Tanh()),
        lambda module, _: module.register_forward_pre_hook(lambda _, own: (-own[0], *own[1:])),
        lambda module, _: setattr(module, "batch_first", False),
        lambda module, _: setattr(module, "dropout", 1.0),
    ],
    ids=["replaced", "edited", "pruned", "parametrized", "hooked", "layout", "dropout"],
)
@each_case([Case("GRU", num_layers=2, batch_first=True, state=False), CELLS[0]])
@torch.no_grad()
def test_that_call_sees_every_change_of_the_module(case, change):
    stock, ours, arguments = pair(case)
    ours(*arguments)
    for module in (stock, ours):
        change(module.train(), next(module.named_parameters())[0])
    assert_same(ours(*arguments), stock(*arguments))


def test_the_functional_form_in_training(monkeypatch):
    stock, _, (x, h) = pair(LAYERS[1])
    monkeypatch.setattr(validate, "check_call", None)
    found = recurra.functional.gru(x, h, list(stock.parameters()), batch_first=True)
    assert found[0].requires_grad
    assert_same(found, stock(x, h))


@pytest.mark.filterwarnings("error:recurra")
@pytest.mark.parametrize("how", ["exported", "compiled"])
@each_case([*CELLS, LAYERS[1]])
@torch._dynamo.config.patch(allow_rnn=True)
def test_a_graph_takes_it_too(case, how, monkeypatch):
    stock, ours, arguments = pair(case)
    training = captured(ours, arguments, how)
    with monkeypatch.context() as patch:
        patch.setattr(LayerOp, "parse" if case.is_cell else "validate", None)
        assert_same(outcome(training, arguments), outcome(stock, arguments))
    with torch.no_grad():
        inference = captured(ours, arguments, how)
        monkeypatch.setattr(LayerOp, "parse" if case.is_cell else "validate", None)
        assert_same(inference(*arguments), stock(*arguments))


@torch.no_grad()
def test_a_compiled_cell_still_refuses_bad_input():
    _, ours, (x, (h, c)) = pair(CELLS[0])
    torch._dynamo.reset()
    compiled = torch.compile(ours, backend="aot_eager")
    for arguments, message in [
        ((x[:, 1:], (h, c)), "input_size"),
        ((x, (h[1:], c)), "batch size"),
        ((x, (h, c.float())), r"hx\[1\] has dtype"),
        ((x, (h, 3)), r"hx\[1\] must be a Tensor"),
        ((x[None], (h, c)), "Expected input to be 1D or 2D"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            compiled(*arguments)


@torch.no_grad()
def test_the_op_of_a_step_is_seen_and_checked():
    op, (_, cell, (x, h)) = torch.ops.recurra.recurrent_layer.default, pair(Case("GRUCell"))
    plain = (None, None, None, None, None, None, 0, 1e-5, True, 0.0)
    arguments = (False, x, h, None, list(cell.parameters()), None, "GRU", True, False, *plain)
    assert [part.numel() for part in op(*arguments)] == [0, h.numel(), 0, 0]
    with torch.autograd.profiler.profile() as profile:
        op(*arguments)
    assert [event.name for event in profile.function_events].count("recurra::recurrent_layer") == 1
    with recurra.backend("cuda"), pytest.raises(RuntimeError, match="cannot run"):
        op(*arguments)
    for index, value in [(2, 3), (3, h), (4, []), (4, 7), (6, "QRNN"), (8, True), (10, h), (13, 1)]:
        with pytest.raises((RuntimeError, ValueError)):
            op(*arguments[:index], value, *arguments[index + 1 :])


def test_the_backward_op_of_a_step_is_checked():
    ops, (stock, cell, (x, h)) = torch.ops.recurra, pair(Case("GRUCell"))
    plain = (None, None, None, None, None, None, 0, 1e-5, True, 0.0)
    layer = (x, h, None, list(cell.parameters()), None, "GRU", True, False, *plain)
    expected = torch.autograd.grad(stock(x, h), stock.weight_hh, h)
    with torch.no_grad():
        reserve = ops.recurrent_layer.default(True, *layer)[-1]
        needs = [index == 4 for index in range(12)]
        arguments = (reserve, [None, h, None], needs, *layer)
        backward = ops.recurrent_layer_backward.default
        assert_same(tuple(backward(*arguments)), expected)
        for index, value, name in [
            (0, reserve[:, 1:], "reserve"),
            (0, 3, "reserve"),
            (1, [None, h[1:], None], "incoming"),
            (1, [h], "incoming"),
            (2, needs[1:], "needs"),
            (2, [*needs, False], "needs"),
            (2, [True] * 3 + needs[3:], "needs"),
            (2, [*needs[:-1], True], "needs"),
            (3, x[:, 1:], "input"),
        ]:
            with pytest.raises((RuntimeError, ValueError), match=name):
                backward(*arguments[:index], value, *arguments[index + 1 :])

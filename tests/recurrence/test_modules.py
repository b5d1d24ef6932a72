"""The modules as objects: what torch and its users do to them."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import SMALL, TESTS, assert_identical, assert_same, each_case, outcome, pair, python
from torch.nn.utils import parametrizations, parametrize, prune

import recurra
from recurra import functional as F
from recurra._adopt.convert import TO_RECURRA
from recurra._tools.oracle.recurrence_cases import LARGE_CASES, Case
from recurra._tools.oracle.results import leaves, map_tensors

LAYER_AND_CELL = [Case("LSTM", steps=40), Case("GRUCell")]


def recurrent_name(case):
    return "weight_hh" if case.is_cell else "weight_hh_l0"


@pytest.mark.parametrize("name", [stock.__name__ for stock in TO_RECURRA])
def test_construction_is_torchs(name):
    modules = []
    for package in (torch.nn, recurra.nn):
        torch.manual_seed(0)
        modules.append(getattr(package, name)(8, 4))
    stock, ours = modules
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    assert vars(ours).keys() == vars(stock).keys()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_torchs_own_samples_and_error_cases():
    pytest.importorskip("expecttest")
    assert "6 modules" in python(TESTS / "scripts" / "torch_samples.py").stdout


@each_case()
def test_functional_forms(kernel, case):
    stock, _, (x, state) = pair(case, kernel.device)
    function = getattr(F, case.module.lower().replace("cell", "_cell"))
    options = {"nonlinearity": "relu"} if case.relu else {}
    if case.is_cell:
        found = function(x, state, *stock.parameters(), **options)
    else:
        for name in ("num_layers", "batch_first", "bidirectional"):
            options[name] = getattr(case, name)
        found = function(x, state, list(stock.parameters()), **options)
    assert_same(found, stock(x, state))


@pytest.mark.parametrize("missing", ["bias_ih", "bias_hh"])
def test_a_cell_with_one_bias(missing):
    stock, ours, arguments = pair(Case("GRUCell"))
    for cell in (stock, ours):
        setattr(cell, missing, None)
    assert_same(outcome(ours, arguments), outcome(stock, arguments))


@each_case(LAYER_AND_CELL)
def test_edited_weights_are_seen(compiled_kernel, case):
    stock, ours, arguments = pair(case, compiled_kernel.device)
    for module in (stock, ours):
        optimiser = torch.optim.Adam(module.parameters(), lr=0.1, fused=True)
        module(*arguments)
        for weight in module.parameters():
            weight.data.mul_(0.5)
            weight.grad = torch.ones_like(weight)
        optimiser.step()
    with torch.no_grad():
        assert_same(ours(*arguments), stock(*arguments))


def drop_weights(module, name):
    module.raw = module._parameters.pop(name)
    module.register_forward_pre_hook(lambda m, _: setattr(m, name, m.raw * (m.raw > 0)))


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        torch.nn.utils.weight_norm,
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        drop_weights,
    ],
)
@each_case(LAYER_AND_CELL)
def test_computed_weights(case, wrap, convert_first):
    stock, ours, arguments = pair(case)
    if not convert_first:
        recurra.revert(ours)
    for module in (stock, ours):
        wrap(module, recurrent_name(case))
    recurra.convert(ours)
    for _ in range(2):
        assert_same(outcome(ours, arguments), outcome(stock, arguments))
        with torch.no_grad():
            for weight in (*stock.parameters(), *ours.parameters()):
                weight.add_(0.1)
            assert_same(ours(*arguments), stock(*arguments))
    assert "cpu kernel" in recurra.explain(ours, *arguments)


def test_parametrizations_survive_conversion_both_ways():
    lstm = parametrizations.weight_norm(torch.nn.LSTM(3, 4), "weight_hh_l0")
    untouched = copy.deepcopy(lstm)
    assert isinstance(recurra.convert(lstm), recurra.nn.LSTM)
    assert not isinstance(untouched, recurra.nn.LSTM)
    assert not isinstance(recurra.revert(lstm), recurra.nn.LSTM)
    parametrize.remove_parametrizations(recurra.convert(lstm), "weight_hh_l0")
    assert type(lstm) is recurra.nn.LSTM


def test_torchs_bookkeeping_of_weights():
    stock, ours, arguments = pair(Case("LSTM", num_layers=2, proj_size=3))
    ours.flatten_parameters()
    assert ours._flat_weights_names == stock._flat_weights_names
    assert_identical(ours.all_weights, stock.all_weights)
    for module in (stock, ours):  # as meta-learning libraries do
        module._flat_weights = [2 * weight for weight in module._flat_weights]
    assert_same(ours(*arguments), stock(*arguments))
    for module in (stock, ours):  # as functional_call does
        module._parameters["bias_ih_l1"] = torch.ones_like(module.bias_ih_l1)
    assert_same(ours(*arguments), stock(*arguments))


@each_case()
def test_copies_and_pickles(case):
    _, ours, arguments = pair(case)
    data = pickle.dumps(ours)
    assert b"recurra.nn" in data and b"recurra.nn._" not in data
    for twin in (copy.deepcopy(ours), pickle.loads(data)):
        assert type(twin) is type(ours)
        assert_identical(twin(*arguments), ours(*arguments))


def test_state_dicts_move_both_ways():
    stock, ours = torch.nn.GRU(3, 4, 2), recurra.nn.GRU(3, 4, 2)
    x = torch.randn(5, 3)
    for source, destination in [(stock, ours), (ours, stock)]:
        source.reset_parameters()
        torch.save(source.state_dict(), file := io.BytesIO())
        file.seek(0)
        destination.load_state_dict(torch.load(file))
        torch.testing.assert_close(ours(x), stock(x))


@each_case([SMALL[0], SMALL[4]])
def test_the_meta_device(case):
    stock, ours, arguments = pair(case)
    expected = stock(*arguments)
    found = ours.to("meta")(*map_tensors(lambda t: t.to("meta"), arguments))
    assert [(t.shape, t.is_meta) for t in leaves(found)] == [
        (t.shape, True) for t in leaves(expected)
    ]
    ours.to_empty(device="cpu").load_state_dict(stock.state_dict())
    assert_same(ours(*arguments), expected)


def test_several_python_threads_share_a_module():
    _, ours, arguments = pair(LARGE_CASES[5], dtype=torch.float32)

    def work(_):
        torch.set_num_threads(4)
        with recurra.backend("cpu"):
            return outcome(ours, arguments)

    expected = work(None)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(work, range(12)):
            assert_identical(found, expected)


def test_a_data_loader_forks_after_use():
    assert python(TESTS / "scripts" / "fork_after_use.py").stdout.strip() == "4 batches agree"

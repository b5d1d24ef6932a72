"""Converted modules under the tools that come with torch, and under wrappers of `forward`."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
from support import SMALL, assert_identical, assert_same, each_case, loss, outcome, pair
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.flop_counter import FlopCounterMode
from zoo import Model, each_model, inputs

import recurra


class Net(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.core, self.head = core, nn.Linear(4, 2)
        self.double()

    def forward(self, x):
        attends = isinstance(self.core, nn.MultiheadAttention)
        return self.head(self.core(*[x] * (3 if attends else 1))[0])


CORES = {
    "LSTM": lambda: nn.LSTM(4, 4, batch_first=True),
    "GRU": lambda: nn.GRU(4, 4, 2, batch_first=True),
    "attention": lambda: nn.MultiheadAttention(4, 2, batch_first=True),
}
X = torch.linspace(-2, 2, 60, dtype=torch.float64).sin().view(3, 5, 4)


@pytest.fixture(params=CORES)
def twins(request):
    stock = Net(CORES[request.param]())
    return stock, recurra.convert(copy.deepcopy(stock))


def on_recurra(model):
    with torch.profiler.profile() as profile:
        model(X)
    return any(event.name.startswith("recurra::") for event in profile.events())


# torch.fx


@pytest.mark.parametrize("hooked_first", [True, False])
def test_a_traced_model_runs_its_hooks_on_tensors(twins, hooked_first):
    seen, (stock, ours) = [], twins
    traced = None if hooked_first else torch.fx.symbolic_trace(ours)
    ours.core.register_forward_hook(lambda module, given, result: seen.append(type(result[0])))
    assert_same((traced or torch.fx.symbolic_trace(ours))(X), stock(X))
    assert seen == [torch.Tensor]


def test_a_pruned_model_is_traced_as_torchs_is_and_still_trains(twins):
    graphs = []
    for model in twins:
        name = next(name for name, _ in model.core.named_parameters())
        prune.l1_unstructured(model.core, name, 0.5)
        graphs.append(torch.fx.symbolic_trace(model))
    assert graphs[0].code == graphs[1].code
    assert_same(*(outcome(graph, [X]) for graph in graphs))
    assert_same(*(model(X) for model in twins))


def test_a_subclass_is_traced_through_once():
    class Negated(recurra.nn.GRU):
        def forward(self, x):
            return super().forward(-x)

    model = Net(Negated(4, 4))
    assert_identical(torch.fx.symbolic_trace(model)(X), model(X))


# torch.export


def namespaces(program):
    return {getattr(node.target, "namespace", "aten") for node in program.graph.nodes}


def test_a_converted_program_decomposes_to_aten(twins):
    stock, ours = (model.eval() for model in twins)
    program = torch.export.export(ours, (X,))
    decomposed = program.run_decompositions()
    assert namespaces(decomposed) <= {"aten", "prims"}
    assert_same(decomposed.module()(2 * X), stock(2 * X))
    assert "recurra" in namespaces(program) & namespaces(program.run_decompositions({}))


@each_model()
def test_every_family_decomposes(name):
    model, arguments = Model(name).eval(), inputs()
    decomposed = torch.export.export(model, arguments).run_decompositions()
    assert namespaces(decomposed) <= {"aten", "prims"}
    torch.testing.assert_close(decomposed.module()(*arguments), model(*arguments))


def test_only_a_loop_of_dynamic_length_keeps_its_op(twins):
    stock, ours = (model.eval() for model in twins)
    for axis in (0, 1):
        shapes = ({axis: torch.export.Dim("size")},)
        program = torch.export.export(ours, (X,), dynamic_shapes=shapes).run_decompositions()
        assert ("recurra" in namespaces(program)) == (axis and isinstance(ours.core, nn.RNNBase))
        longer = torch.cat([X, -X], axis)
        assert_same(program.module()(longer), stock(longer))


# Counting and per-sample gradients


@each_case([case for case in SMALL if case.lengths is None and case.module != "LSTM"])
def test_flops_are_counted_as_torchs_are(case):
    def flops(module):
        with FlopCounterMode(display=False) as counter:
            loss(module(*arguments)).backward()
        return counter.get_total_flops()

    stock, ours, arguments = pair(case)
    assert flops(ours) == flops(stock) > 0


def test_attentions_flops_are_counted():
    x = torch.randn(2, 3, 5, 4)
    with FlopCounterMode(display=False) as counter:
        recurra.functional.dot_attention(x, x, x)
    assert counter.get_total_flops() == 2 * (2 * 3) * (2 * 5 * 5 * 4)


@pytest.mark.parametrize("core", ["LSTM", "GRU"])
def test_expanded_weights_get_each_samples_gradient(core):
    stock = Net(CORES[core]())
    ours = recurra.convert(copy.deepcopy(stock))
    call_for_per_sample_grads(ours, batch_size=len(X))(X).square().sum().backward()
    for index, x in enumerate(X):
        expected = torch.autograd.grad(stock(x[None]).square().sum(), list(stock.parameters()))
        assert_same([weight.grad_sample[index] for weight in ours.parameters()], expected)


def test_expanded_weights_refuse_an_option():
    layer = recurra.nn.LSTM(4, 4, batch_first=True, cell_clip=0.1).double()
    with pytest.raises(RuntimeError, match="cannot take recurra's options"):
        call_for_per_sample_grads(layer, batch_size=len(X))(X)


def test_a_tool_that_drops_the_state_is_refused():
    cell, x = recurra.nn.GRUCell(4, 4), torch.randn(2, 4)
    cell.ft_compute_sample_grad = print  # as Opacus marks it
    assert cell(x).requires_grad and cell(x, None).requires_grad
    for call in (lambda: cell(x, x), lambda: cell(x, hx=x)):
        with pytest.raises(RuntimeError, match="Opacus would get wrong per-sample gradients"):
            call()
    assert cell.eval()(x, x).shape == (2, 4)
    del cell.ft_compute_sample_grad
    assert cell.train()(x, x).shape == (2, 4)


# Quantization, which looks up classes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("static", [False, True])
def test_quantization_is_the_same_under_the_switch(static):
    model, x = Net(CORES["LSTM"]()).float().eval(), X.float()

    def quantized():
        if not static:
            return quantization.quantize_dynamic(model)
        whole = nn.Sequential(quantization.QuantStub(), model, quantization.DeQuantStub()).eval()
        whole.qconfig = quantization.default_qconfig
        (observed := quantization.prepare(whole))(x)
        return quantization.convert(observed)

    expected = quantized()(x)
    with recurra.enable():
        assert not list(quantized().parameters())
        assert_identical(quantized()(x), expected)


# Wrappers of forward, such as offloading hooks


def wrap_by_attribute(module):
    module.unwrapped = module.forward
    module.forward = functools.partial(lambda own, *given: own.unwrapped(*given), module)


def wrap_by_closure(module):
    forward = module.forward
    module.forward = lambda *given: forward(*given)


def test_convert_reaches_a_forward_that_a_wrapper_keeps(twins):
    model = twins[0]
    expected = model(X)
    wrap_by_attribute(model.core)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        recurra.convert(model)
    assert on_recurra(model)
    assert_same(model(X), expected)


def test_convert_warns_of_a_forward_that_it_cannot_reach(twins):
    wrap_by_closure(twins[0].core)
    with pytest.warns(UserWarning, match=r"core \(its forward has been replaced"):
        recurra.convert(twins[0])


@pytest.mark.parametrize("wrap", [wrap_by_attribute, wrap_by_closure])
def test_revert_after_wrapping_runs_on_torch(twins, wrap):
    stock, ours = twins
    wrap(ours.core)
    assert_identical(recurra.revert(ours)(X), stock(X))
    assert not on_recurra(ours)


# Plain uses


@pytest.mark.parametrize("cached", [False, True])
def test_a_parametrized_layer_trains_and_is_copied(cached):
    def trained(layer):
        with parametrize.cached() if cached else torch.enable_grad():
            sum(layer(X)[0].sum() for _ in range(2)).backward()
        return [weight.grad for weight in layer.parameters()]

    stock = parametrizations.weight_norm(nn.LSTM(4, 4).double(), "weight_hh_l0")
    ours = recurra.convert(copy.deepcopy(stock))
    assert_same(trained(ours), trained(stock))
    assert_same(outcome(copy.deepcopy(ours), [X]), outcome(stock, [X]))


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"])
def test_a_class_can_be_put_in_the_place_of_torchs(name, monkeypatch):
    stock = getattr(nn, name)(4, 3).double()
    monkeypatch.setattr(nn, name, getattr(recurra.nn, name))
    ours = getattr(nn, name)(4, 3).double()
    ours.load_state_dict(stock.state_dict())
    assert_same(pickle.loads(pickle.dumps(ours))(X[0]), stock(X[0]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_same(torch.jit.trace(ours, X[0])(X[1]), stock(X[1]))
    assert type(recurra.revert(ours)) is type(stock)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_batch_first_output_is_no_view(target, layers):
    layer = recurra.nn.GRU(4, 4, layers, batch_first=True).to(target.device)
    output, _ = layer(X.float().to(target.device))
    assert not output.detach_().requires_grad

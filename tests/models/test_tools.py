"""Packages that inspect or rewrite a model give the same answers with recurra as without."""

import copy
import signal
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import recurra

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-3, 3, 60).sin().view(3, 5, 4)


class Net(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 2)
        self.attends = kind is nn.MultiheadAttention
        self.core = kind(8, 2 if self.attends else 8, batch_first=True)

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.core(x, x, x)[0] if self.attends else self.core(x)[0])


class Step(nn.Module):
    def __init__(self, has_state):
        super().__init__()
        self.cell, self.start = nn.GRUCell(4, 8), nn.Linear(4, 8) if has_state else None

    def forward(self, x):
        return self.cell(x, self.start(x)) if self.start else self.cell(x)


def on_recurra(call):
    with torch.profiler.profile() as profile:
        call()
    return any(event.name.startswith("recurra::") for event in profile.events())


def each_samples_gradients(model, batch):
    found = [torch.autograd.grad(model(x[None]).sum(), list(model.parameters())) for x in batch]
    return [torch.stack(parts) for parts in zip(*found, strict=True)]


def private_gradients(model):
    from opacus import GradSampleModule

    GradSampleModule(model, loss_reduction="sum")(X[:, 0]).sum().backward()
    return [weight.grad_sample for weight in model.parameters()]


def test_opacus_gets_right_gradients_or_an_error():
    stock = Step(has_state=False)
    expected = each_samples_gradients(stock, X[:, 0])
    assert_close(private_gradients(recurra.convert(stock)), expected)
    with pytest.raises(RuntimeError, match="Opacus would get wrong"):
        private_gradients(recurra.convert(Step(has_state=True)))
    messages = []
    for around in (nullcontext, recurra.enable):
        with around(), pytest.raises(RuntimeError) as caught:
            private_gradients(Step(has_state=True))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def validated():
    from opacus.validators import ModuleValidator

    return len(ModuleValidator.validate(Net())), ModuleValidator.fix(Net()).state_dict()


def counted():
    from thop import profile

    return profile(Net(), (X,), verbose=False)


def batch_gradients():
    from backpack import backpack, extend, extensions

    model = extend(Net())
    with backpack(extensions.BatchGrad()):
        model(X).sum().backward()
    found = [weight.grad_batch for weight in model.parameters()]
    assert_close(found, each_samples_gradients(Net(), X))
    return found


@pytest.mark.parametrize("ask", [validated, counted, batch_gradients])
def test_a_tool_that_looks_up_classes_works_under_the_switch(ask):
    expected = ask()
    with recurra.enable() as on:
        assert_close(ask(), expected)
    assert ask is validated or "cpu kernel" in on.report()


@pytest.fixture
def _time_limit():
    previous = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("it does not end"))
    signal.setitimer(signal.ITIMER_VIRTUAL, 30)
    yield
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.usefixtures("_time_limit")
@pytest.mark.parametrize("kind", [nn.MultiheadAttention, nn.LSTM])
@pytest.mark.parametrize("how", ["convert", "enable"])
def test_torch_pruning_narrows_the_same_channels(kind, how):
    import torch_pruning

    def narrowed(model):
        graph = torch_pruning.DependencyGraph().build_dependency(model, example_inputs=X)
        graph.get_pruning_group(
            model.first, torch_pruning.prune_linear_out_channels, [1, 5]
        ).prune()
        return model.state_dict(), model(X)

    expected = narrowed(Net(kind))
    with recurra.enable() if how == "enable" else nullcontext():
        model = recurra.convert(Net(kind)) if how == "convert" else Net(kind)
        assert_close(narrowed(model), expected)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_accelerates_offloading_follows_convert_and_revert(kind):
    from accelerate import cpu_offload

    stock = Net(kind)
    for first, then in ((recurra.revert, recurra.convert), (recurra.convert, recurra.revert)):
        model = then(cpu_offload(first(copy.deepcopy(stock)), torch.device("cpu")))
        assert_close(model(X), stock(X))
        assert on_recurra(lambda model=model: model(X)) == (then is recurra.convert)

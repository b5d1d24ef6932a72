"""convert, revert, explain and backend."""

import copy
import threading
import warnings

import pytest
import torch
from support import SMALL, assert_same, outcome, pair, python
from torch import nn

import recurra
from recurra._core import extension

pytestmark = pytest.mark.filterwarnings("ignore:recurra.convert")


class OwnLSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(-x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(3, 3)
        self.again = nn.ModuleList([self.encoder])
        self.cell = nn.LSTMCell(3, 3)
        self.unused = nn.RNN(3, 3)
        self.own = OwnLSTM(3, 3)
        self.head = nn.Linear(3, 1)

    def forward(self, x, *, scale=1):
        x = self.again[0](self.encoder(x)[0])[0]
        return scale * self.head(self.cell(self.own(x)[0][-1])[0])


def report(*arguments, **named):
    lines = recurra.explain(*arguments, **named).splitlines()[2:]
    return {line.split()[0]: " ".join(line.split()[1:]) for line in lines}


def test_convert_and_revert_work_in_place():
    model, x = Model().double(), torch.randn(4, 2, 3).double()
    expected, types = model(x), [type(module) for module in model.modules()]
    identities = list(map(id, (*model.modules(), *model.parameters())))
    calls = []
    model.encoder.register_forward_hook(lambda *_: calls.append(1))

    assert recurra.convert(recurra.convert(model)) is model
    assert [type(m) for m in (model.again[0], model.cell, model.unused, model.own)] == [
        *(recurra.nn.GRU, recurra.nn.LSTMCell, recurra.nn.RNN),
        OwnLSTM,
    ]
    assert list(map(id, (*model.modules(), *model.parameters()))) == identities
    assert_same(model(x), expected)
    assert len(calls) == 2

    assert recurra.revert(model) is model
    assert [type(module) for module in model.modules()] == types
    assert torch.equal(model(x), expected)


def test_an_existing_optimiser_keeps_working():
    found = []
    for change in (recurra.convert, lambda model: model):
        torch.manual_seed(0)
        model, x = Model().double(), torch.randn(4, 2, 3).double()
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in range(4):
            if step == 1:
                change(model)
            optimiser.zero_grad()
            model(x).square().sum().backward()
            optimiser.step()
        found.append(list(model.parameters()))
    assert_same(*found)


@pytest.mark.parametrize("grad", [False, True])
def test_explain_names_the_kernel_or_the_reason(grad):
    model, x = Model(), torch.randn(4, 2, 3)
    assert "not converted" in report(model, x)["encoder"]
    kernel = f"cpu kernel ({extension.selected_instruction_set()})"
    with torch.set_grad_enabled(grad):
        assert report(recurra.convert(model), x, scale=2) == {
            "encoder": f"GRU {kernel}, 2 calls",
            "cell": f"LSTMCell {kernel}",
            "unused": "RNN not called",
            "own": "OwnLSTM skipped: a subclass of torch.nn.LSTM; derive it from recurra.nn.LSTM",
        }
    assert recurra.explain(model.head, x) == "The model has no module that recurra covers."


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_modules_are_left_alone():
    model = nn.Sequential(torch.jit.script(nn.GRUCell(3, 3)))
    kind = type(model[0])
    assert type(recurra.convert(model)[0]) is kind
    assert "TorchScript" in report(model, torch.randn(2, 3))["0"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_one_warning_names_all_that_was_skipped():
    model = Model()
    model.scripted = torch.jit.script(nn.GRUCell(3, 3))
    model.many = nn.ModuleList(OwnLSTM(1, 1) for _ in range(9))
    model.unused.zoneout = 0.1
    with pytest.warns(UserWarning, match="recurra.convert skipped") as caught:
        recurra.convert(model)
    (warning,) = caught
    assert warning.filename == __file__ and type(model.cell) is recurra.nn.LSTMCell
    for part in (
        "unused (its attribute zoneout",
        "own, many.0, many.1",
        "many.6 and 2 more (a subclass of torch.nn.LSTM",
        "scripted (TorchScript",
        "recurra.enable()",
    ):
        assert part in str(warning.message)


def test_finding_nothing_warns_but_converting_twice_does_not():
    with pytest.warns(UserWarning, match=r"nothing to convert in Linear.*recurra\.enable"):
        recurra.convert(nn.Linear(1, 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        recurra.convert(recurra.convert(nn.GRU(1, 1)))


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.cell, self.lazy = (
            nn.BatchNorm1d(3),
            recurra.nn.GRUCell(3, 3),
            nn.LazyLinear(2),
        )
        self.register_buffer("state", torch.zeros(2, 3))
        self.steps = 0

    def advance(self, x):
        self.state, self.steps = self.cell(self.norm(x), self.state).detach(), self.steps + 1
        return torch.dropout(self.state, 0.5, True) + self.norm(x)

    def forward(self, x):
        return self.lazy(self.advance(x))


def test_explain_takes_a_method_and_leaves_no_trace():
    model, x = Streaming(), torch.randn(2, 3)
    assert "cpu kernel" in report(model, x)["cell"] and model.lazy.in_features == 3
    pending = model(x).sum()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert "cpu kernel" in report(model.advance, x)["cell"]
    with pytest.raises(RuntimeError, match="running_mean"):
        recurra.explain(model, x[:, :2])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.steps == 1 and torch.equal(torch.get_rng_state(), random_state)
    pending.backward()
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module or a method of one"):
        recurra.explain(print)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_explain_puts_back_absent_and_scripted_buffers():
    model, x = Streaming(), torch.randn(2, 3)
    model.state, model.norm = None, torch.jit.script(model.norm)
    recurra.explain(model.advance, x)
    assert model.state is None and not model.norm.running_mean.any()


def test_explain_sees_into_torchs_scan():
    from torch._higher_order_ops.scan import scan

    class Scanning(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = recurra.nn.GRUCell(3, 3)

        def forward(self, inputs):
            def step(h, x):
                return (h := self.cell(x, h)), h.clone()

            return scan(step, torch.zeros(2, 3), inputs)[1]

    torch._dynamo.reset()
    assert "cpu kernel" in recurra.explain(Scanning(), torch.randn(4, 2, 3))


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_complex_numbers_use_the_reference():
    stock, ours, arguments = pair(SMALL[2], dtype=torch.complex128)
    found = (outcome(m, arguments, lambda result: result[0].abs().sum()) for m in (ours, stock))
    assert_same(*found)
    assert "reference: no kernel for torch.complex128" in recurra.explain(ours, *arguments)


@pytest.mark.parametrize("grad", [False, True])
def test_a_tensor_subclass_uses_the_reference(grad):
    class Tagged(torch.Tensor):
        pass

    gru, x = recurra.nn.GRU(3, 4), torch.randn(2, 3)
    with torch.set_grad_enabled(grad):
        assert type(gru(x.as_subclass(Tagged))[0]) is Tagged
        assert "Tagged is a tensor subclass" in recurra.explain(gru, x.as_subclass(Tagged))


@pytest.mark.parametrize("grad", [False, True])
def test_a_forced_backend_raises_rather_than_falls_back(grad, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    x = torch.randn(2, 3)
    for name, kind, reason in [
        ("cpu", torch.complex64, "no kernel for torch.complex64"),
        ("cpu", "meta", "no kernel for tensors on meta"),
        ("triton", "cpu", "Triton"),
        ("cuda", "cpu", "CUDA C.. kernels"),
    ]:
        gru = recurra.nn.GRU(3, 4, **{"device" if isinstance(kind, str) else "dtype": kind})
        error = pytest.raises(RuntimeError, match=f'backend\\("{name}"\\).*{reason}')
        with recurra.backend(name), torch.set_grad_enabled(grad), error:
            gru(x.to(kind))


def test_backend_nests_and_belongs_to_its_thread():
    gru, x = recurra.nn.GRU(3, 4), torch.randn(2, 3)
    elsewhere = []
    with recurra.backend("reference"):
        with recurra.backend("cpu"):
            assert "cpu kernel" in recurra.explain(gru, x)
        assert "reference: chosen with recurra.backend" in recurra.explain(gru, x)
        thread = threading.Thread(target=lambda: elsewhere.append(recurra.explain(gru, x)))
        thread.start()
        thread.join()
    assert "cpu kernel" in elsewhere[0] and "cpu kernel" in recurra.explain(gru, x)
    with pytest.raises(ValueError, match="name must be one of"), recurra.backend("gpu"):
        pass


def test_without_the_extension_the_reference_runs_and_warns_once():
    code = """if True:
        import sys, torch
        sys.modules["recurra._core._cpu"] = None
        import recurra
        stock, x = torch.nn.LSTM(3, 4), torch.randn(5, 3)
        expected = stock(x)
        for grad in (False, True, False):
            with torch.set_grad_enabled(grad):
                torch.testing.assert_close(recurra.convert(stock)(x), expected)
        print(recurra.explain(stock, x))
    """
    run = python("-W", "always::RuntimeWarning", "-c", code)
    assert run.stderr.count("RuntimeWarning: recurra runs on its slow reference") == 1
    assert "install a C++ compiler" in run.stdout

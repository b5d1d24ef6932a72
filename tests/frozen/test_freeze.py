"""What `freeze` copies, chooses and refuses."""

import copy
import re
import types

import pytest
import torch
from support import assert_identical
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import BaseTorchDispatchMode
from zoo import Model, NormedCell, each_model, inputs

import recurra
from recurra._tools.oracle.results import leaves

X = torch.linspace(-2, 2, 5 * 3 * 6).view(5, 3, 6).sin()
each_kind = pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: nn.LSTM(6, 4), X),
        (lambda: recurra.nn.GRUCell(6, 4), X[0]),
        (lambda: recurra.nn.Recurrent(nn.GRUCell(6, 4)), X),
    ],
    ids=["layer", "cell", "recurrent"],
)


def precisions(model, *arguments):
    lines = re.findall(r"^  (\S.*?) +\d+ x \d+ +(\w+)$", recurra.explain(model, *arguments), re.M)
    return dict(lines)


def error(found, expected):
    pairs = zip(leaves(found), leaves(expected), strict=True)
    return max((a - b).norm() / b.norm() for a, b in pairs)


class Listener(nn.Module):
    """As with a power spectrum, one feature is far louder than the rest, and has small weights."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.GRU(6, 32), nn.LSTM(32, 32), nn.GRU(6, 4, 2)
        self.first.weight_ih_l0.data[:, 0] /= 300
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = torch.cat([300 * x[..., :1], x[..., 1:]], -1)
        return types.SimpleNamespace(output=self.second(self.first(x)[0])[0], name="text")


def test_the_original_is_untouched_and_shares_nothing():
    model = Listener()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    frozen = recurra.freeze(model, "int8", (X,))
    assert model.training and type(model.first) is nn.GRU and not frozen.training
    assert all(p.requires_grad for p in model.parameters()) and not frozen.calls
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    expected = frozen(X).output
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_identical(frozen(X).output, expected)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.states, self.last = nn.GRU(6, 4), {}, torch.zeros(5, 3, 4)

    def forward(self, x):
        output, self.states["h"] = self.layer(x, self.states.get("h"))
        return self.last.add_(output.detach()).clone()


def test_the_sample_leaves_no_state_behind():
    model = Streaming()
    frozen = recurra.freeze(model, "int8", (X,))
    assert set(precisions(frozen.layer, X).values()) == {"int8"}
    assert not frozen.states and not frozen.last.any()
    assert max(error(frozen(X), model(X)) for _ in range(2)) < 0.02


def test_the_tolerance_holds_for_matrices_that_other_code_reads():
    model, arguments = Model("decoder", dtype=torch.float32), inputs(dtype=torch.float32)
    frozen = recurra.freeze(model, "int8", arguments, 1e-4)
    assert 1e-7 < error(frozen(*arguments), model(*arguments)) <= 1e-4


def test_a_sample_that_reaches_nothing_is_named():
    model = nn.Linear(6, 1)
    model.unused = nn.GRU(1, 1)
    with pytest.warns(UserWarning, match="sample reaches no frozen module"):
        recurra.freeze(model, "int8", (X,))


def test_without_a_sample_the_first_input_product_stays_float32():
    found = precisions(recurra.freeze(nn.LSTM(6, 4, 2, bidirectional=True), "int8"), X)
    wide = {name for name, precision in found.items() if precision != "int8"}
    assert len(found) == 8 and wide == {"weight_ih_l0", "weight_ih_l0_reverse"}
    found = precisions(recurra.freeze(recurra.nn.Recurrent(nn.GRUCell(6, 4)), "int16"), X)
    assert found == {"cell.weight_ih": "float32", "cell.weight_hh": "int16"}


def test_a_sample_widens_only_what_it_must():
    model = Listener()
    assert error(recurra.freeze(model, "int8", (X,), 9)(X).output, model(X).output) > 0.05
    frozen = recurra.freeze(model, "int8", (X,))
    assert error(frozen(X).output, model(X).output) <= 0.05
    assert precisions(frozen.first, X) == {"weight_ih_l0": "int16", "weight_hh_l0": "int8"}
    assert set(precisions(frozen.second, X.new_ones(1, 32)).values()) == {"int8"}
    assert list(precisions(frozen.unused, X).values()) == ["float32", "int8", "int8", "int8"]


@each_kind
@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("tolerance", [1e-2, 1e-3, 1e-5, 0])
def test_a_tolerance_is_met_or_gives_float32(make, x, precision, tolerance):
    model = make()
    frozen = recurra.freeze(model, precision, (x,), tolerance)
    assert error(frozen(x), model(x)) <= max(tolerance, 1e-6)
    assert tolerance or set(precisions(frozen, x).values()) == {"float32"}


@pytest.mark.parametrize("depth", [47, 64])
def test_a_sample_fits_the_rounding_to_correlated_inputs(depth):
    """The weights' share of the error falls on inputs that are like the sample, but not in it."""
    cell, mix = nn.RNNCell(depth, 50, False, "relu"), torch.randn(4, depth)
    sample, other = torch.randn(2, 500, 4) @ mix
    errors = []
    for x in (sample, torch.zeros_like(sample), torch.randn_like(sample)):
        weight = recurra.freeze(cell, "int8", (x,), 1).weight_ih
        errors.append(error(other @ weight.T, other @ cell.weight_ih.detach().T))
    assert errors[0] < 0.5 * min(errors[1:]) and max(errors) < 0.01


def test_tokens_count_by_the_share_that_differ():
    class Greedy(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0].argmax(-1)

    model, x = Greedy(6, 200), torch.randn(200, 4, 6)
    assert (recurra.freeze(model, "int8", (x,), 1)(x) != model(x)).any()
    assert torch.equal(recurra.freeze(model, "int8", (x,), 1e-4)(x), model(x))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (("int4",), ValueError, "precision must be .*'int4'"),
        ((torch.int8,), ValueError, "precision must be"),
        (("int8", X), TypeError, "sample must be a tuple"),
        (("int8", (X[..., :2],)), ValueError, "rejects sample, with RuntimeError"),
        (("int8", ()), ValueError, "rejects sample, with TypeError"),
        (("int8", (X * torch.nan,)), ValueError, "on sample, .* NaN"),
        (("int8", (X[:, :0],)), ValueError, "on sample, .* no output"),
        (("int8", (X,), -1), ValueError, "tolerance must be at least 0"),
        (("int8", (X,), torch.nan), ValueError, "tolerance must be at least 0"),
        (("int8", (X,), "small"), TypeError, "tolerance must be a number"),
        (("int8", None, 0.1), ValueError, "tolerance needs a sample"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        recurra.freeze(nn.GRU(6, 4), *arguments)


@each_kind
@pytest.mark.parametrize("sample", [False, True])
def test_bad_models(make, x, sample):
    model, sample = nn.Sequential(make()), (x,) if sample else None
    with pytest.raises(TypeError, match="model must be"):
        recurra.freeze(model.state_dict())
    with pytest.raises(TypeError, match=r"0\..*weight_ih.* has dtype torch.float64"):
        recurra.freeze(copy.deepcopy(model).double(), "int8", sample and (x.double(),))
    for value in (torch.inf, torch.nan):
        next(model.parameters()).data[0, 0] = value
        with pytest.raises(ValueError, match=r"0\..*weight_ih.* is not finite"):
            recurra.freeze(model, "int8", sample)


@each_kind
def test_integers_are_for_the_cpu(make, x):
    frozen = recurra.freeze(make(), "int8")
    expected = frozen(x)
    for move in (lambda: frozen.to("meta"), lambda: recurra.freeze(make().to("meta"), "int16")):
        with pytest.raises(ValueError, match="is for the CPU"):
            move()
    with pytest.raises(TypeError, match="takes float32"):
        frozen.half()
    assert_identical(frozen.float().cpu()(x), expected)


@each_kind
@pytest.mark.parametrize("wants_gradient", [False, True])
def test_a_backward_pass_is_refused(make, x, wants_gradient):
    frozen, head = recurra.freeze(make()).train(), nn.Linear(4, 1)
    output = leaves(frozen(x.clone().requires_grad_(wants_gradient)))[0]
    with pytest.raises(RuntimeError, match=r"frozen by recurra.freeze .* no backward pass"):
        head(output).sum().backward()


@each_kind
def test_it_is_refused_under_transforms_and_modes_too(make, x):
    model = make()
    frozen = recurra.freeze(model)

    def total(x, own=frozen):
        return leaves(own(x))[0].sum() + x.sum()

    with pytest.raises(RuntimeError, match="no backward pass"):
        torch.func.grad(total)(x)
    for mode in (BaseTorchDispatchMode(), torch.autocast("cpu")):
        with mode, pytest.raises(RuntimeError, match="no backward pass"):
            total(x.clone().requires_grad_()).backward()
    batch = torch.stack([x, -x])
    expected = torch.stack([total(own, model) for own in batch])
    torch.testing.assert_close(torch.vmap(total)(batch), expected)


@each_kind
def test_results_want_no_gradient_if_the_originals_did_not(make, x):
    frozen = copy.deepcopy(recurra.freeze(make().requires_grad_(False)))
    assert not any(result.requires_grad for result in leaves(frozen(x)))
    with pytest.raises(RuntimeError, match="no backward pass"):
        leaves(frozen(x.clone().requires_grad_()))[0].sum().backward()


def test_a_streams_history_does_not_grow():
    cell, h = recurra.freeze(nn.GRUCell(6, 4)), None
    for x in X:
        h = cell(x, h)
    assert [type(node).__name__ for node, _ in h.grad_fn.next_functions] == ["AccumulateGrad"]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize(
    "arguments",
    [(X[..., :5],), (X.double(),), (X[None],), (X, X[:1]), (X, X[:1, :2, :4]), (X[:0],), ([1],)],
)
def test_a_bad_call_raises_what_the_converted_module_does(arguments, precision, grad):
    layer = recurra.nn.GRU(6, 4)
    with pytest.raises((TypeError, ValueError, RuntimeError)) as expected:
        layer(*arguments)
    with torch.set_grad_enabled(grad), pytest.raises(expected.type) as found:
        recurra.freeze(layer, precision)(*arguments)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("base", [nn.LSTM, recurra.nn.LSTM])
def test_a_subclass_keeps_its_forward(base):
    class Residual(base):
        def forward(self, x, gain=2):
            self.flatten_parameters()
            return x + gain * super().forward(x)[0]

    model = Residual(6, 6)
    frozen = recurra.freeze(model, "int8", (X,))
    assert isinstance(frozen, Residual) and "cpu kernel" in recurra.explain(frozen, X)
    assert 1e-5 < error(frozen(X, gain=3), model(X, gain=3)) < 0.05


def test_a_forward_may_read_the_matrices_but_not_edit_them():
    class ByHand(nn.RNNCell):
        def forward(self, x):
            return x @ self.weight_ih.T + self.bias_ih

    model = ByHand(6, 4)
    frozen = recurra.freeze(model)
    with torch.no_grad():
        torch.testing.assert_close(frozen(X), model(X))
        with pytest.raises(RuntimeError, match="Inplace update"):
            frozen.weight_ih.zero_()
        frozen.weight_ih = torch.zeros(4, 6)
        torch.testing.assert_close(frozen(X), model.bias_ih.expand(5, 3, 4))
    with pytest.raises(ValueError, match=r"weight_ih must be .* \[4, 6\]"):
        frozen.weight_ih = torch.zeros(4)


@pytest.mark.parametrize(
    "wrap",
    [lambda m, name: prune.l1_unstructured(m, name, 0.5), parametrizations.weight_norm],
    ids=["pruned", "parametrized"],
)
def test_computed_weights_are_frozen_as_they_are(wrap):
    model = wrap(nn.GRU(6, 4), "weight_hh_l0")
    frozen = recurra.freeze(model)
    assert len(precisions(frozen, X)) == 2
    torch.testing.assert_close(frozen(X), model(X))


def test_hooks_and_shared_modules_are_kept():
    cell = nn.RNNCell(6, 6)
    cell.register_forward_hook(lambda module, arguments, h: -h)
    model = nn.Sequential(cell, cell)
    frozen = recurra.freeze(model)
    assert frozen[0] is frozen[1]
    with torch.no_grad():
        torch.testing.assert_close(frozen(X[0]), model(X[0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_be_frozen_is_named():
    with pytest.warns(UserWarning, match="found no recurrent module in Linear"):
        recurra.freeze(nn.Linear(1, 1))
    with pytest.warns(UserWarning, match=r"skipped 0 \(TorchScript"):
        recurra.freeze(nn.Sequential(torch.jit.script(nn.GRU(6, 4))))
    frozen = recurra.freeze(nn.GRU(6, 4))
    with pytest.raises(ValueError, match="it is frozen"):
        recurra.revert(frozen)
    with pytest.raises(RuntimeError, match="script the original"):
        torch.jit.script(frozen)


@each_kind
def test_convert_enable_and_freeze_leave_a_frozen_module_as_it_is(make, x):
    frozen = recurra.freeze(make(), "int8")
    with torch.no_grad():
        expected = frozen(x)
        with recurra.enable():
            assert_identical(frozen(x), expected)
        assert_identical(recurra.convert(frozen)(x), expected)
        assert error(recurra.freeze(frozen, "int8")(x), expected) < 1e-2


def test_a_frozen_cells_products_follow_its_parameters():
    model, state = recurra.nn.Recurrent(NormedCell()), (X[0, :, :4], X[1, :, :4])
    frozen = recurra.freeze(model, "int16")
    with torch.no_grad():
        for _ in range(2):
            assert 0 < error(frozen(X, state, X[0, :, :1]), model(X, state, X[0, :, :1])) < 1e-3
            for own in (model, frozen):
                own.cell.mix.weight.neg_()


@each_kind
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes_change_nothing(make, x, mode):
    model = make()
    expected = recurra.freeze(model, "int8", (x,))(x)
    with mode():
        frozen = recurra.freeze(model, "int8", (x,))
        assert_identical(frozen(x), expected)
    assert_identical(frozen(x), expected)


@each_model(["LSTM", "GRUCell", "options", "recurrent"])
@pytest.mark.filterwarnings("ignore")
def test_compile_runs_the_packed_weights_and_export_their_values(name):
    model, arguments = Model(name, dtype=torch.float32), inputs(dtype=torch.float32)
    frozen = recurra.freeze(model, "int16", arguments)
    with torch.no_grad():
        expected = frozen(*arguments)
        assert_identical(torch.compile(frozen, backend="eager")(*arguments), expected)
        assert error(torch.export.export(frozen, arguments).module()(*arguments), expected) < 1e-3


def test_fx_keeps_a_frozen_module_whole():
    frozen = recurra.freeze(nn.Sequential(nn.Tanh(), nn.GRU(6, 4)), "int8")
    assert_identical(torch.fx.symbolic_trace(frozen)(X), frozen(X))

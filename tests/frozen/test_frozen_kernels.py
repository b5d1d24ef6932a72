"""Frozen modules give what their originals do in float64, on every instruction set."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_identical
from torch.nn.utils.rnn import pack_padded_sequence
from zoo import Model, each_model, inputs

import recurra
from recurra._core import extension
from recurra._tools.oracle import frozen_cases
from recurra._tools.oracle.frozen_cases import ALLOWED
from recurra._tools.oracle.results import leaves, map_tensors

each_precision = pytest.mark.parametrize("precision", ALLOWED)
RECURRENT = [
    *("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell", "lengths", "gru-lengths"),
    *("options", "gru-norm", "cell-options", "recurrent", "recurrent-gru"),
]


def narrowed(model, precision, *arguments):
    """Every matrix is in that precision."""
    return recurra.freeze(model, precision, arguments, torch.inf)


def exact(model, *arguments):
    wide = map_tensors(lambda t: t.double() if t.is_floating_point() else t, arguments)
    with recurra.backend("reference"):
        return copy.deepcopy(model).double().eval()(*wide)


def error(found, expected):
    found, expected = (torch.cat([t.flatten() for t in leaves(own)]) for own in (found, expected))
    assert found.dtype == torch.float32
    return (found - expected).norm() / expected.norm()


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@each_precision
@pytest.mark.parametrize("case", frozen_cases.CASES, ids=repr)
def test_cases(frozen_kernel, case, precision):
    verdict = case.judge(precision)
    assert verdict.passed, verdict
    assert precision == "float32" or verdict.share > 0.01  # so the weights were rounded


@each_precision
@each_model(RECURRENT)
def test_every_option(frozen_kernel, name, precision):
    model, arguments = Model(name, dtype=torch.float32), inputs(dtype=torch.float32)
    frozen = narrowed(model, precision, *arguments)
    found = error(frozen(*arguments), exact(model, *arguments))
    assert ALLOWED[precision] / 1000 < found < ALLOWED[precision]


@each_precision
@each_model(["decoder", "decoder-step", "functional"])
def test_a_module_that_reads_the_matrices_gets_their_values(name, precision):
    model, arguments = Model(name, dtype=torch.float32), inputs(dtype=torch.float32)
    if name == "functional":
        model.calls = [lambda m, x, _: recurra.functional.rnn(x, None, m.all_weights[0])]
    found = narrowed(model, precision, *arguments)(*arguments)
    assert error(found, exact(model, *arguments)) < ALLOWED[precision]


@st.composite
def layers(draw):
    kind = draw(st.sampled_from(["LSTM", "GRU", "RNN"]))
    sizes = draw(st.integers(1, 70)), draw(st.integers(2, 70)), draw(st.integers(1, 3))
    options = {name: draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    if kind == "LSTM" and draw(st.booleans()):
        options["proj_size"] = draw(st.integers(1, sizes[1] - 1))
    lengths = draw(st.lists(st.integers(1, 9), min_size=1, max_size=14))
    return kind, sizes, options, lengths, draw(st.sampled_from(["padded", "packed", "unbatched"]))


@each_precision
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=25)
@given(layers(), st.integers(1, 4))
def test_any_layer(frozen_kernel, precision, layer, threads):
    kind, sizes, options, lengths, form = layer
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    stock = getattr(torch.nn, kind)(*sizes, **options)
    x = torch.randn(max(lengths), len(lengths), sizes[0])
    if form == "packed":
        x = pack_padded_sequence(x, torch.tensor(lengths), enforce_sorted=False)
    elif form == "unbatched":
        x = x[:, 0]
    state = stock(x)[1]
    found = narrowed(stock, precision, x, state)(x, state)
    assert error(found, exact(stock, x, state)) < ALLOWED[precision]


@each_precision
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("options", [{}, {"proj_size": 70}, {"layer_norm": "per_gate"}], ids=str)
def test_threads_share_a_wide_layer(frozen_kernel, options, threads, precision):
    torch.set_num_threads(threads)
    layer, x = recurra.nn.LSTM(90, 210, bidirectional=True, **options), torch.randn(12, 3, 90)
    assert error(narrowed(layer, precision, x)(x), exact(layer, x)) < ALLOWED[precision]


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("depth", [2, 63, 4097, 65536])
def test_integer_sums_do_not_overflow_or_saturate(frozen_kernel, precision, depth):
    """Equal numbers make the largest sums. Each is then off by at most half a step."""
    cell = torch.nn.RNNCell(depth, 2, False, "relu")
    cell.weight_ih[0], cell.weight_ih[1] = 1, -1
    x = torch.ones(2, depth) * torch.tensor([[3.0], [-3.0]])
    step = 1 / 63 if precision == "int8" else depth**0.5 / 46000
    found = narrowed(cell, precision, x)(x)
    torch.testing.assert_close(found, 3 * depth * torch.eye(2), rtol=step + 1e-4, atol=0)


def test_rows_too_long_for_integer_sums_stay_float32():
    cell, x = torch.nn.RNNCell(65537, 1), torch.randn(65537)
    kinds = {name: t.dtype for name, t in narrowed(cell, "int8", x).state_dict().items()}
    assert (kinds["weight_ih"], kinds["weight_hh_quantized"]) == (torch.float32, torch.int8)


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_integer_products_are_the_same_on_every_instruction_set(precision):
    """These numbers round alike everywhere, and without biases a ReLU adds no rounding."""
    cell, x = torch.nn.RNNCell(131, 77, False, "relu"), torch.randint(-9, 9, (11, 131)).float()
    x[:, 0] = 256  # it sets each row's scale
    frozen, results = narrowed(cell, precision, x), []
    for name in extension.instruction_sets(frozen=True):
        with extension.instruction_set(name), recurra.backend("cpu"):
            results.append(frozen(x))
    assert results[0].any()
    for result in results:
        assert_identical(result, results[0])


@each_precision
@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_each_row_has_its_own_scale(frozen_kernel, precision, scale):
    cell, x = torch.nn.RNNCell(40, 30, False, "relu"), torch.randn(5, 40)
    x[1], x[2], x[3, 0], x[4, 7] = x[1] * scale, 0, torch.nan, torch.inf
    found, expected = narrowed(cell, precision, x[:1])(x), exact(cell, x)
    assert max(error(found[i], expected[i]) for i in (0, 1)) < ALLOWED[precision]
    assert not found[2].any() and found[3].isnan().all() and not found[4].isfinite().all()


@each_precision
def test_a_stream_in_pieces_is_the_whole_sequence(frozen_kernel, precision):
    layer, x = torch.nn.LSTM(20, 48, 2), torch.randn(12, 3, 20)
    frozen, state, outputs = narrowed(layer, precision, x), None, []
    for piece in x.split([1, 1, 7, 3]):
        output, state = frozen(piece, state)
        outputs.append(output)
    assert error((torch.cat(outputs), state), exact(layer, x)) < ALLOWED[precision]
    torch.testing.assert_close(torch.cat(outputs), frozen(x)[0])


def test_the_memory_of_the_weights():
    layer, x = torch.nn.LSTM(256, 256, 2), torch.randn(2, 256)
    whole = sum(weight.nbytes for weight in layer.parameters() if weight.dim() == 2)
    for precision, share in (("float32", 1), ("int16", 2), ("int8", 4)):
        frozen = narrowed(layer, precision, x)
        assert sum(matrix.nbytes for matrix in frozen._frozen_contents().values()) == whole / share
        assert all(parameter.dim() == 1 for parameter in frozen.parameters())


@each_model(["LSTM", "GRUCell", "options", "recurrent"])
def test_float32_on_a_gpu(gpu, name):
    model, arguments = Model(name, dtype=torch.float32), inputs(dtype=torch.float32)
    expected, moved = exact(model, *arguments), [t.to(gpu.device) for t in arguments]
    for frozen in (recurra.freeze(model).to(gpu.device), recurra.freeze(model.to(gpu.device))):
        found = [t.cpu() for t in frozen(*moved)]
        assert error(found, expected) < ALLOWED["float32"]
    with pytest.raises(ValueError, match='"int8" is for the CPU'):
        recurra.freeze(model, "int8")

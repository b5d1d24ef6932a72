"""Lengths, resets, clips, norms, zoneout and recurrent dropout. test_accuracy.py has more."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_accurate,
    assert_identical,
    assert_same,
    each_case,
    loss,
    outcome,
    pair,
    relaid,
)
from torch.autograd import gradcheck
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

import recurra
from recurra import functional as F
from recurra._core import routing
from recurra._tools.oracle.compare import Oracle
from recurra._tools.oracle.option_cases import CASES, OptionCase
from recurra._tools.oracle.results import leaves
from recurra.nn import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell


@st.composite
def combinations(draw, widths, most):
    def maybe(*values):
        return draw(st.sampled_from(values))

    module = maybe("LSTM", "LSTM", "LSTM", "GRU", "RNN", "LSTMCell", "GRUCell")
    hidden, count = draw(widths), st.integers(1, most)
    options = {
        "batch": draw(count | st.none()),
        "bias": maybe(True, False),
        "state": maybe(True, False),
        "resets": maybe(0.3, 0.0, 1.0),
        "zoneout": maybe(0.3, 0.0, 0.0, 1.0),
        "training": maybe(True, False),
        "seed": draw(st.integers(0, 999)),
    }
    options["layer_norm"] = maybe(None, None, "per_gate", "joint")
    if "LSTM" in module:
        options |= {"cell_clip": maybe(None, 0.3), "output_tanh": maybe(True, False)}
    if "Cell" not in module:
        options |= {"steps": draw(count), "num_layers": maybe(1, 2)}
        options |= {"bidirectional": maybe(True, False), "batch_first": maybe(False, True)}
        options["recurrent_dropout"] = maybe(0.25, 0.0, 0.0, 1.0)
        ragged = maybe("padded_to", "lengths", None)
        if ragged:
            lengths = st.integers(int(ragged == "lengths"), options["steps"])
            options[ragged] = tuple(draw(st.lists(lengths, min_size=1, max_size=most)))
    if module == "LSTM" and hidden > 1 and maybe(False, True):
        options |= {"proj_size": draw(st.integers(1, hidden - 1)), "proj_clip": maybe(0.1, None)}
    return OptionCase(module, draw(widths), hidden, **options)


def test_any_combination_matches_a_float64_loop(target):
    slow = target.interpreted

    @settings(max_examples=25 if slow else 60)
    @given(combinations(st.integers(3, 20 if slow else 70), 3 if slow else 5), st.integers(0, 2))
    def check(case, index):
        stock, ours, arguments = pair(case, target.device)
        name = ""
        if target.backend == "triton":
            plain = not (case.is_cell or case.proj_size or case.layer_norm)
            legal = [
                "stepwise",
                *["resident"] * (case.hidden_size <= (32 if case.module == "RNN" else 16)),
                *["cooperative"] * (case.hidden_size > 8),
            ]
            name = legal[index % len(legal)] if plain else ""
        with routing.strategy(name) if name else recurra.backend(target.backend):
            found, expected = outcome(ours, arguments), outcome(stock, arguments)
            # A norm of few numbers magnifies their rounding, so the error is that of the largest.
            for own, true in zip(found, expected, strict=True):
                assert (own - true).abs().max() <= 1e-11 * max(true.abs().max(), 1)
            with torch.no_grad():
                assert_same(ours(*arguments), found[: len(leaves(stock(*arguments)))])

    check()


@each_case(CASES)
def test_gradcheck(cpu_kernel, case):
    _, ours, (x, state) = pair(case)
    if case.lengths is None:
        assert gradcheck(
            lambda x, *_: tuple(leaves(ours(x, state))), (x, *ours.parameters()), fast_mode=True
        )
    else:
        assert gradcheck(
            lambda *_: tuple(leaves(ours(x, state))), (x.data, *ours.parameters()), fast_mode=True
        )


@pytest.mark.parametrize(("module", "norm"), [("LSTM", None), ("LSTM", "joint"), ("GRU", "joint")])
def test_nan_in_padding_reaches_nothing(target, module, norm):
    case = OptionCase(module, padded_to=(1, 0, 3), bidirectional=True, layer_norm=norm, resets=0.3)
    _, ours, (x, state) = pair(case, target.device)
    padding = (torch.arange(3)[:, None] >= torch.tensor(case.padded_to)).to(x.device)[..., None]

    def run(filling):
        own = x.detach().masked_fill(padding, filling).requires_grad_()
        output, *last = leaves(ours(own, state))
        incoming = [
            output.detach().cos().masked_fill(padding, filling),
            *(s.detach() for s in last),
        ]
        wanted = [own, *leaves(state), *ours.parameters()]
        return output, last, *torch.autograd.grad([output, *last], wanted, incoming)

    found = run(torch.nan)
    assert_identical(found, run(0.0))
    assert not found[0].masked_select(padding).any() and not found[2].masked_select(padding).any()
    assert_identical([s[:, 1] for s in found[1]], [s[:, 1] for s in leaves(state)])


def test_a_reset_forgets_even_nan(target):
    lstm = LSTM(2, 3, bidirectional=True).to(target.device, torch.float64)
    x, reset = torch.randn(4, 2).to(lstm.weight_ih_l0), torch.arange(4, device=target.device) == 2
    for spoiled, clean in [(0, slice(2, 4)), (3, slice(0, 2))]:
        own = x.clone()
        own[spoiled] = torch.nan
        assert_same(lstm(own, reset=reset)[0][clean], lstm(x[clean])[0])


def test_no_token_at_all(target):
    case = OptionCase("LSTM", padded_to=(0, 0), num_layers=2, layer_norm="joint")
    _, ours, (x, state) = pair(case, target.device)
    output, h, c, dx, dh, dc, *d_weights = outcome(
        ours, (x, state), lambda r: sum(t.sum() for t in leaves(r))
    )
    assert_identical((h, c, dh, dc), (*state, *map(torch.ones_like, state)))
    assert not any(t.any() for t in (output, dx, *d_weights))


def test_any_layout_and_integer_type_of_lengths_and_reset(kernel):
    gru = GRU(2, 3, bidirectional=True, batch_first=True).to(kernel.device, torch.float64)
    x = torch.randn(3, 2, 2).to(gru.weight_ih_l0)
    lengths, reset = torch.tensor([2, 0, 1], device=x.device), x[..., 0] > 0
    expected = gru(x, lengths=lengths, reset=reset)
    for own, flags in zip(
        [lengths.int(), list(relaid(lengths))[1], [2, 0, 1]], [*relaid(reset), reset], strict=True
    ):
        assert_identical(gru(x, lengths=own, reset=flags), expected)
        with torch.no_grad():
            assert_same(gru(x, lengths=own, reset=flags), expected)
    assert_same(gru(x[2], lengths=lengths[2], reset=reset[2])[0], expected[0][2])


@pytest.mark.parametrize("norm", ["per_gate", "joint"])
def test_a_norm_of_one_unit_or_of_huge_values_stays_finite(target, norm):
    assert_accurate(Oracle.of(OptionCase("LSTM", 2, 1, layer_norm=norm), torch.float32), target)
    _, ours, (x, state) = pair(OptionCase("LSTM", layer_norm=norm), target.device, torch.float32)
    found = outcome(ours, ((x.detach() * 1e30).requires_grad_(), state))
    assert all(tensor.isfinite().all() for tensor in found)


def test_masks_follow_the_seed_and_survive_checkpointing(kernel):
    lstm = LSTM(2, 3, 2, dropout=0.3, zoneout=0.3, recurrent_dropout=0.3).to(kernel.device)
    x, found = torch.randn(2, 2, 2, device=kernel.device, requires_grad=True), []
    for seed, call in [
        (1, lstm),
        (1, lambda x: checkpoint(lstm, x, use_reentrant=False)),
        (2, lstm),
    ]:
        torch.manual_seed(seed)
        found.append(torch.autograd.grad(loss(call(x)), [x, *lstm.parameters()]))
    assert_identical(found[0], found[1])
    assert not torch.equal(found[0][0], found[2][0])


def test_the_masks_have_their_probabilities():
    h, x = torch.ones(1, 100, 100), torch.zeros(2, 100, 1)
    rnn = RNN(1, 100, nonlinearity="relu", bias=False, recurrent_dropout=0.2)
    torch.nn.init.eye_(rnn.weight_hh_l0)
    first, second = rnn(x, h)[0]
    assert first.unique().tolist() == [0, 1.25] and torch.equal(second, 1.25 * first)
    assert (first == 0).float().mean() == pytest.approx(0.2, abs=0.02)
    rnn.recurrent_dropout, rnn.zoneout = 0.0, 0.3
    rnn.weight_hh_l0.data.zero_()
    assert rnn(x, h)[0].mean((1, 2)).tolist() == pytest.approx([0.3, 0.09], abs=0.02)
    torch.testing.assert_close(rnn.eval()(x, h)[1], 0.09 * h)


def test_the_functions_are_the_modules():
    own = {"layer_norm": "joint", "layer_norm_eps": 0.1, "cell_clip": 0.5, "output_tanh": False}
    x, random = torch.randn(3, 2, 4), {"zoneout": 0.2, "recurrent_dropout": 0.3}
    call = {"reset": x[..., 0] > 0, "lengths": [3, 1]}
    runs = []
    for kind, function, options in [
        (LSTM, F.lstm, own | random),
        (GRU, F.gru, random),
        (RNN, F.rnn, random),
    ]:
        options = options | {"num_layers": 2, "bidirectional": True}
        module = kind(4, 5, **options)
        runs.append((module, x, call, function, [list(module.parameters())], options))
    for kind, function, options in [
        (LSTMCell, F.lstm_cell, own),
        (GRUCell, F.gru_cell, {}),
        (RNNCell, F.rnn_cell, {}),
    ]:
        module = kind(4, 5, zoneout=0.2, **options)
        weights = list(module.parameters())
        options = options | {"zoneout": 0.2} | ({"norm_weights": weights[4:]} if options else {})
        runs.append((module, x[0], {"reset": x[0, :, 0] > 0}, function, weights[:4], options))
    for module, input, named, function, weights, options in runs:
        for training in (True, False):
            torch.manual_seed(0)
            expected = module.train(training)(input, **named)
            torch.manual_seed(0)
            assert_identical(
                function(input, None, *weights, training=training, **named, **options), expected
            )


def test_only_a_norm_changes_the_state_dict():
    def made(package, **options):
        torch.manual_seed(0)
        return package.LSTM(3, 4, bidirectional=True, proj_size=2, **options)

    stock = made(torch.nn).state_dict()
    torch.testing.assert_close(made(recurra.nn, zoneout=0.1, proj_clip=3).state_dict(), stock)
    assert vars(made(recurra.nn)).keys() == vars(made(torch.nn)).keys()
    normed = made(recurra.nn, layer_norm="joint")
    for _ in range(2):
        added = {k: v.tolist() for k, v in normed.state_dict().items() if k not in stock}
        each = {
            "norm_weight": [1] * 16,
            "norm_bias": [0] * 16,
            "cell_norm_weight": [1] * 4,
            "cell_norm_bias": [0] * 4,
        }
        assert added == {k + end: v for end in ("_l0", "_l0_reverse") for k, v in each.items()}
        normed.reset_parameters()
    assert repr(normed) == "LSTM(3, 4, proj_size=2, bidirectional=True, layer_norm='joint')"
    x = torch.randn(2, 3)
    for twin in (copy.deepcopy(normed), pickle.loads(pickle.dumps(normed))):
        assert_identical(twin(x), normed(x))
    assert LSTMCell(3, 4, layer_norm="per_gate", device="meta").norm_bias.is_meta


def test_revert_refuses_by_name_and_changes_nothing():
    model = torch.nn.ModuleDict({"plain": GRU(2, 2), "special": LSTMCell(2, 2, cell_clip=3)})
    with pytest.raises(ValueError, match=r"special: torch\.nn\.LSTMCell has no cell_clip=3"):
        recurra.revert(model)
    assert type(model["plain"]) is GRU
    model["special"].cell_clip = None
    assert type(recurra.revert(model)["special"]) is torch.nn.LSTMCell
    assert type(recurra.convert(model)["special"]) is LSTMCell


def test_convert_leaves_a_module_whose_attribute_would_pass_for_an_option():
    cell = torch.nn.GRUCell(2, 2)
    cell.layer_norm = torch.nn.LayerNorm(2)
    assert "its attribute layer_norm" in recurra.explain(recurra.convert(cell), torch.ones(2))


X, FLAGS = torch.zeros(3, 2, 4), torch.zeros(3, 2, dtype=torch.bool)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("x", "name", "value", "error"),
    [
        *[(X, "reset", v, RuntimeError) for v in (FLAGS.t(), FLAGS[0], FLAGS[..., None])],
        *[(X, "reset", v, RuntimeError) for v in (FLAGS.float(), FLAGS.byte(), FLAGS.to("meta"))],
        (X, "reset", FLAGS.tolist(), TypeError),
        (X[:, 0], "reset", FLAGS, RuntimeError),
        *[(X, "lengths", torch.tensor(v), RuntimeError) for v in ([3], [[3, 3]], [3.0, 1.0], 3)],
        (X, "lengths", FLAGS[0], RuntimeError),
        *[(X, "lengths", v, ValueError) for v in (torch.tensor([4, 1]), torch.tensor([1, -1]))],
        *[(X, "lengths", v, TypeError) for v in ("31", 3, [1.5, 1])],
        (pack_sequence([X[:, 0]]), "lengths", torch.tensor([3]), ValueError),
        (pack_sequence([X[:, 0]]), "reset", FLAGS, RuntimeError),
    ],
)
def test_a_bad_call(x, name, value, error, grad):
    with torch.set_grad_enabled(grad), pytest.raises(error, match=name):
        LSTM(4, 5)(x, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, v) for name in ("cell_clip", "proj_clip") for v in (-1, torch.nan, "3", True)],
        *[(n, v) for n in ("zoneout", "recurrent_dropout") for v in (-0.1, 1.1, torch.nan, None)],
        *[("layer_norm", v) for v in ("both", True, ["joint"])],
        *[("layer_norm_eps", v) for v in (0, -1, None)],
        ("output_tanh", 0),
    ],
)
def test_a_bad_option(name, value):
    lstm, raises = LSTM(4, 5, proj_size=2), (ValueError, TypeError)
    with pytest.raises(raises, match=name):
        LSTM(4, 5, proj_size=2, **{name: value})
    with pytest.raises(raises, match=name):
        F.lstm(X, None, list(lstm.parameters()), **{name: value})
    setattr(lstm, name, value)
    with pytest.raises(raises, match=name):
        lstm(X)


def test_an_option_that_does_not_apply():
    with pytest.raises(ValueError, match="proj_clip needs a projection"):
        LSTM(4, 5, proj_clip=3)
    for kind, name in [(GRU, "cell_clip"), (RNN, "output_tanh"), (GRUCell, "recurrent_dropout")]:
        with pytest.raises(TypeError, match=name):
            kind(4, 5, **{name: 0.5})
    for module, name, value in [
        (GRU(4, 5), "cell_clip", 1),
        (LSTM(4, 5), "layer_norm", "joint"),
        (GRUCell(4, 5), "recurrent_dropout", 0.5),
    ]:
        setattr(module, name, value)
        with pytest.raises(ValueError, match=name):
            module(X[0])
    with pytest.raises(RuntimeError, match="norm_weights must hold 2"):
        F.lstm_cell(X[0], None, *LSTMCell(4, 5).parameters(), layer_norm="per_gate")


@pytest.mark.parametrize(("kind", "gates"), [("gru", 3), ("rnn", 1)])
def test_the_norm_of_a_gru_or_rnn_as_a_layer_a_cell_and_a_function(kind, gates):
    options = {"layer_norm": "joint", "layer_norm_eps": 0.1}
    layer = getattr(recurra.nn, kind.upper())(4, 5, dtype=torch.float64, **options)
    cell = getattr(recurra.nn, f"{kind.upper()}Cell")(4, 5, dtype=torch.float64, **options)
    norms = {name: w.tolist() for name, w in layer.state_dict().items() if "norm" in name}
    assert norms == {"norm_weight_l0": [1] * 5 * gates, "norm_bias_l0": [0] * 5 * gates}
    cell.load_state_dict({name[:-3]: w for name, w in layer.state_dict().items()})
    x, weights = torch.randn(3, 2, 4, dtype=torch.float64), list(layer.parameters())
    with recurra.backend("cpu"):
        output, _ = layer(x)
        assert_same(recurra.nn.Recurrent(cell)(x)[0], output)
        assert_same(getattr(F, kind)(x, None, weights, **options)[0], output)
    assert_same(cell(x[0]), output[0])
    step = getattr(F, f"{kind}_cell")
    assert_same(step(x[0], None, *weights[:4], norm_weights=weights[4:], **options), output[0])
    assert len(recurra.explain(layer, x).splitlines()) == 3
    with pytest.raises(RuntimeError, match="norm_weights must hold 2"):
        step(x[0], None, *weights[:4], **options)

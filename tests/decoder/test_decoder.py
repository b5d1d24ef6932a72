"""AttentionDecoder. test_accuracy.py compares its table of cases with the eager loop."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_identical, assert_same, each_case, outcome, pair, relaid
from torch.nn.utils import parametrizations, prune

import recurra
from recurra._tools.oracle.decoder_cases import CASES, DecoderCase
from recurra._tools.oracle.results import leaves
from recurra.nn import (
    AdditiveAttention,
    AttentionDecoder,
    DecoderState,
    LocationSensitiveAttention,
    LuongAttention,
)

ATTENTIONS = {
    "additive": lambda: AdditiveAttention(7, 6, 8, 2),
    "general": lambda: LuongAttention(7, 6, "general"),
    "monotonic": lambda: LuongAttention(7, 6, "concat", "monotonic", 1),
    "predictive": lambda: LuongAttention(7, 6, "general", "predictive", 2),
    "location": lambda: LocationSensitiveAttention(7, 6, 4, 2, 3),
}
each_attention = pytest.mark.parametrize("attention", ATTENTIONS)
each_style = pytest.mark.parametrize("style", ["bahdanau", "luong"])


def make(attention="additive", style="bahdanau", cell="lstm", layers=2, **options):
    return AttentionDecoder(5, 7, ATTENTIONS[attention](), cell, style, layers, **options).double()


def arguments(device="cpu", batch=2, steps=3):
    shapes = [(batch, steps, 5), (batch, 4, 6)]
    return [torch.randn(s, dtype=torch.float64).to(device).requires_grad_() for s in shapes]


def tensors(result):
    outputs, state, weights = result
    return outputs, state[:4], weights


def gradients(decoder, run, given):
    found = leaves(tensors(run(*given)))
    loss = sum((part * part.detach().cos()).sum() for part in found)
    return *found, *torch.autograd.grad(loss, [*given, *decoder.parameters()])


def stepping(decoder, inputs, memory):
    state, outputs, weights = None, [], []
    for x in inputs.unbind(1):
        output, state, own = decoder.step(x, memory, state=state)
        outputs.append(output)
        weights.append(own)
    return torch.stack(outputs, 1), state, torch.stack(weights, -2)


def test_any_decoder_matches_the_eager_loop(kernel):
    sizes = st.integers(1, 3)

    @settings(max_examples=3 if kernel.interpreted else 25)
    @given(
        st.builds(
            DecoderCase,
            st.sampled_from(["bahdanau", "luong"]),
            st.sampled_from(["additive", "general", "concat"]),
            st.sampled_from(["lstm", "gru"]),
            num_layers=sizes,
            hidden_size=st.integers(1, 35),
            key_dim=st.integers(1, 35),
            steps=sizes,
            keys=st.integers(1, 19),
            batch=sizes,
            ragged=st.booleans(),
        )
    )
    def check(case):
        stock, ours, given = pair(case, kernel.device)
        assert_same(outcome(ours, given), outcome(stock, given))

    check()


@each_style
@each_attention
def test_steps_give_what_the_sequence_does(cpu_kernel, attention, style):
    decoder, given, mask = make(attention, style), arguments(), torch.tensor([[1, 0, 1, 1]] * 2) > 0

    def prepared(memory):
        return decoder.prepare(memory, [4, 0], mask=mask)

    whole = gradients(decoder, lambda x, memory: decoder(x, prepared(memory)), given)
    assert_same(whole, gradients(decoder, lambda x, m: stepping(decoder, x, prepared(m)), given))
    first, state, _ = decoder(given[0][:, :1], prepared(given[1]))
    rest, _, _ = decoder(given[0][:, 1:], prepared(given[1]), state=state)
    assert_same(torch.cat([first, rest], 1), whole[0])


@each_style
def test_every_option_of_the_loop(kernel, style):
    decoder = make("additive", style, layer_norm="joint", cell_clip=0.7, dropout=0.4)
    given, mask = arguments(kernel.device, steps=2), torch.tensor([[0, 1, 1, 0], [1] * 4]) > 0

    def run(x, memory):
        torch.manual_seed(1)
        return decoder(x, decoder.prepare(memory, [4, 0], mask=mask.to(kernel.device)))

    found = gradients(decoder.to(kernel.device), run, given)
    with recurra.backend("reference"):
        assert_same(found, gradients(decoder, run, given))
        assert not torch.allclose(found[0], gradients(decoder.eval(), run, given)[0])


@each_style
@each_attention
def test_beams_share_one_memory(attention, style):
    decoder, (_, memory), x = make(attention, style), arguments(), arguments(batch=6)[0]
    prepared = decoder.prepare(memory, [4, 2])
    repeated = prepared.select(torch.tensor([0, 0, 0, 1, 1, 1]))
    shared = stepping(decoder, x, prepared)
    assert_same(tensors(shared), tensors(stepping(decoder, x, repeated)))
    order = torch.tensor([2, 2, 0, 5, 3, 3])
    found = decoder.step(x[:, 0], prepared, state=shared[1].select(order))
    expected = decoder(torch.cat([x[order], x[:, :1]], 1), repeated)
    assert_same(found[0], expected[0][:, -1])


@each_case(CASES[:2])
def test_gradcheck(compiled_kernel, case):
    _, ours, given = pair(case, compiled_kernel.device)
    assert torch.autograd.gradcheck(lambda *t: leaves(ours(*t)), given, fast_mode=True)


@each_style
def test_one_result_or_one_gradient_at_a_time(compiled_kernel, style):
    stock, ours, given = pair(DecoderCase(style, num_layers=2), compiled_kernel.device)
    for i in range(4):
        found = (outcome(m, given, lambda result, i=i: result[i].sum()) for m in (ours, stock))
        assert_same(*found)
    everything = [*given, *ours.parameters()]
    for tensor, expected in zip(everything, outcome(stock, given)[4:], strict=True):
        for other in everything:
            other.requires_grad_(other is tensor)
        assert_same(outcome(ours, given)[-1], expected)


def test_any_layout_backward_twice_and_edits_of_the_results(kernel):
    _, ours, given = pair(DecoderCase("luong", "dot", key_dim=7, steps=2), kernel.device)
    expected = outcome(ours, given)
    for layouts in zip(*map(relaid, given), strict=True):
        assert_same(outcome(ours, layouts), expected)
    results = ours(*given)
    loss = sum(part.sum() for part in results)
    first = torch.autograd.grad(loss, given, retain_graph=True)
    for part in results:
        part.detach().zero_()
    assert_identical(torch.autograd.grad(loss, given), first)


@each_style
def test_nan_stays_in_its_row_and_out_of_padding(kernel, style):
    decoder, (x, memory) = make("additive", style, layers=1), arguments(kernel.device, steps=2)
    decoder.to(kernel.device)
    clean = gradients(decoder, lambda *t: decoder(*t, [2, 4]), [x, memory])
    memory.data[0, 2:] = torch.nan
    assert_identical(gradients(decoder, lambda *t: decoder(*t, [2, 4]), [x, memory]), clean)
    x.data[1, 0] = torch.nan
    with torch.no_grad():
        outputs = decoder(x, memory, [2, 4])[0]
    assert_same(outputs[0], clean[0][0])
    assert outputs[1].isnan().all()


@each_style
def test_an_empty_batch_and_an_empty_memory(style):
    decoder = make("additive", style)
    found = gradients(decoder, decoder, arguments(batch=0))
    assert found[0].shape == (0, 3, 7) and not found[-1].any()
    x, memory = arguments()
    assert_same(decoder(x, memory[:, :0])[0], decoder(x, memory, [0, 0])[0])


def test_a_state_may_be_h_or_a_pair():
    decoder, given, h = make(style="luong"), arguments(), torch.randn(2, 2, 7).double()
    expected = decoder(*given, state=DecoderState(h, 0 * h, 0 * h[0]))[0]
    for state in (h, (h, 0 * h), DecoderState(h)):
        assert_identical(decoder(*given, None, state)[0], expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda d: prune.l1_unstructured(d.cells[0], "weight_hh", 0.5),
        lambda d: parametrizations.weight_norm(d.attention.query_proj),
        lambda d: d.attention.register_forward_hook(lambda _, __, r: (2 * r[0], r[1])),
        lambda d: setattr(d.cells[1], "cell_clip", 0.01),
        lambda d: recurra.revert(d),
    ],
    ids=["pruned", "parametrized", "hooked", "unequal", "reverted"],
)
def test_a_changed_part_is_called(change):
    decoder, (x, memory) = make(), arguments()
    assert recurra.explain(decoder, x, memory).splitlines()[2:][-1].split()[1:3] == [
        "AttentionDecoder",
        "cpu",
    ]
    change(decoder)
    assert "a step at a time" in recurra.explain(decoder, x, memory)
    assert_same(tensors(decoder(x, memory)), tensors(stepping(decoder, x, memory)))


def test_copies():
    decoder, given = make(style="luong", layer_norm="per_gate"), arguments()
    for other in (copy.deepcopy(decoder), pickle.loads(pickle.dumps(decoder))):
        assert_identical(tensors(other(*given)), tensors(decoder(*given)))


@pytest.mark.parametrize(
    "wrong",
    [
        {"input_size": 0},
        {"attention": torch.nn.Linear(7, 7)},
        {"attention": AdditiveAttention(6, 6, 6)},
        {"cell": "rnn"},
        {"style": "vaswani"},
        {"num_layers": 1.5},
        {"dropout": 2},
        {"cell_clip": -1},
        {"layer_norm": "joint", "cell": "gru"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(wrong):
    usual = {"input_size": 5, "hidden_size": 7, "attention": ATTENTIONS["general"]()}
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        AttentionDecoder(**usual | wrong)


def test_a_bad_argument_is_named():
    decoder, (x, memory), h = make(cell="gru"), arguments(), torch.zeros(2, 2, 7).double()
    prepared, other = decoder.prepare(memory), make("general").prepare(memory)
    for name, wrong in [
        ("inputs", (x[0], memory)),
        ("inputs", (x[:, :0], memory)),
        ("inputs", (x[..., 1:], memory)),
        ("inputs", (x.float(), memory)),
        ("memory", (x, memory[:1])),
        ("memory", (x, memory[..., 1:])),
        ("memory", (x, memory.float())),
        ("memory", (x, None)),
        ("memory", (x, other)),
        ("memory_lengths", (x, memory, [5, 1])),
        ("memory_lengths", (x, prepared, [1, 1])),
        ("state=", (x, prepared, DecoderState(h))),
        ("state.h", (x, memory, None, h[:1])),
        ("state.h", (x, memory, None, h.float())),
        ("state.c", (x, memory, None, (h, h))),
        ("state", (x, memory, None, "zeros")),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=name):
            decoder(*wrong)
    with pytest.raises(RuntimeError, match="input has 3 rows"):
        decoder.step(x[0], prepared)
    decoder.cells[1].weight_hh = torch.nn.Parameter(h[0])
    with pytest.raises(RuntimeError, match=r"cells.1.weight_hh must have shape"):
        decoder(x, memory)

"""Every binary that a call launches is one that the autotuner has checked, and it compiles few."""

from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import BaseTorchDispatchMode

import recurra
from recurra._tools.oracle.results import leaves
from recurra.functional import additive_attention, dot_attention, layer_mix

pytest.importorskip("triton")

from recurra._core.autotune import measuring, store

pytestmark = pytest.mark.gpu


class Binaries:
    """Those that ran in a check, and those that ran for the caller."""

    def __init__(self, card):
        self.card, self.checked, self.used, self.classes = card, set(), set(), 0

    def take(self):
        found = {(each.name, each.kernel.hash) for each in self.card.launches}
        self.card.launches.clear()
        return found

    def assert_all_checked(self):
        self.used |= self.take()
        assert self.used and self.used <= self.checked
        return sorted(name for name, _ in self.used)


@pytest.fixture
def binaries(card, monkeypatch, tmp_path):
    """No kernel is executed, each passes its check, and recurra's are the fastest."""
    seen, measure = Binaries(card), measuring.measure

    def watched(*arguments):
        seen.used |= seen.take()
        seen.classes += 1
        return measure(*arguments)

    monkeypatch.setattr(card, "executes", False)
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "_known", {})
    monkeypatch.setattr(measuring, "measure", watched)
    monkeypatch.setattr(measuring, "_fault", lambda *_: seen.checked.update(seen.take()) or "")
    monkeypatch.setattr(measuring, "seconds", lambda _, route, *rest: route.backend != "triton")
    monkeypatch.setattr(measuring.Trial, "timed_lengths", lambda self: [2])
    return seen


def random(*shape, grad=False):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=grad)


def off_by_one(tensor):
    """The same numbers at an odd address."""
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def backward_from_each(call):
    for index in range(len(leaves(call()))):
        leaves(call())[index].sum().backward()


@pytest.mark.parametrize(
    ("width", "options", "names"),
    [
        (16, {}, ["backward_sequence", "forward_sequence"]),
        (160, {}, ["backward_sequence", "forward_sequence"]),
        (16, {"proj_size": 8}, ["backward_step"] * 2 + ["forward_step"] * 4),
    ],
    ids=["resident", "cooperative", "stepwise"],
)
def test_a_layer(binaries, width, options, names):
    """Only stepwise has binaries of its own for inference."""
    model, compiled = (
        recurra.nn.LSTM(8, width, 2, **options).cuda().bfloat16(),
        binaries.card.compiled,
    )
    before = len(compiled)
    for steps, batch in [(3, 4), (16, 3), (2, 1), (1, 16)]:
        x = random(steps, batch, 8, grad=True)
        state = [random(2, batch, n, grad=True) for n in (options.get("proj_size", width), width)]
        for arguments in [(x,), (x.detach(), state), (off_by_one(x), [*map(off_by_one, state)])]:
            backward_from_each(lambda arguments=arguments: model(*arguments))
            with torch.no_grad():
                model(*arguments)
    assert binaries.assert_all_checked() == names
    assert binaries.checked == binaries.used and len(compiled) - before <= len(names)
    assert all(each.thread.startswith("recurra-compile") for each in compiled[before:])


def test_packed_batches(binaries):
    model = recurra.nn.GRU(8, 16).cuda().bfloat16()
    for lengths in [(3, 2, 1), (1, 1, 1, 1), (16, 16, 2, 1)]:
        packed = pack_padded_sequence(random(16, len(lengths), 8), lengths)
        model(packed)[0].data.sum().backward()
    assert len(binaries.assert_all_checked()) == 2 and binaries.classes == 1


def test_attention_at_any_length(binaries):
    weight = random(16, grad=True)
    for keys in (1, 16, 33, 200):
        memory = random(2, keys, 16, grad=True)
        mask = torch.ones(2, 1, keys, dtype=torch.bool, device="cuda")
        inputs = (random(2, 1, 16, grad=True), memory, memory, weight)
        backward_from_each(partial(additive_attention, *inputs, mask=mask, need_weights=True))
    assert binaries.assert_all_checked() == ["attend", "gradients", "join_splits", "row_sums"]
    assert binaries.classes == 1


def test_attention_in_any_layout(binaries):
    query, key, bias = random(2, 1, 16), random(2, 32, 16), random(2, 1, 32)
    for other in (key.float(), off_by_one(key.float()), key.float().mT.contiguous().mT):
        dot_attention(query.float(), other, key.float())
    for other in (bias.float(), bias[..., :1]):
        dot_attention(query, key, key, bias=other)
    assert binaries.assert_all_checked() == ["attend"] * 5


@pytest.mark.parametrize("through_the_op", [False, True])
def test_attention_with_some_gradients(binaries, through_the_op):
    query, key = random(2, 1, 16, grad=True), random(2, 5, 16)
    with BaseTorchDispatchMode() if through_the_op else torch.enable_grad():
        dot_attention(query, key, key)[0].sum().backward()
    assert binaries.assert_all_checked() == ["attend", "gradients", "row_sums"]


def test_a_decoder(binaries):
    attention = recurra.nn.AdditiveAttention(16, 16, 16)
    decoder = recurra.nn.AttentionDecoder(16, 16, attention).cuda().bfloat16()
    for steps, batch, keys in [(2, 4, 5), (16, 3, 16), (3, 4, 200), (1, 3, 1)]:
        x, memory = random(batch, steps, 16), off_by_one(random(batch, keys, 16))
        backward_from_each(lambda x=x, memory=memory: decoder(x, memory))
    assert {"product", "add_up", "join_splits"} <= set(binaries.assert_all_checked())
    assert binaries.classes == 2


def test_a_mix_of_any_number_of_layers(binaries):
    for sources in (1, 16, 100):
        layers = [random(3, 16, grad=i % 2 == 0) for i in range(sources)]
        backward_from_each(partial(layer_mix, layers, random(sources, 3, grad=sources > 1)))
    assert binaries.assert_all_checked() == ["mix", "mix_backward", "write_table"]


def test_a_mix_in_any_layout(binaries):
    x, weights = random(4, 32), random(2)
    for layers in [(x, x), (x, off_by_one(x)), (x[:, :16],) * 2, (random(5),) * 2, (x, x.float())]:
        layer_mix(layers, weights)
    assert binaries.assert_all_checked() == ["mix"] * 4 + ["write_table"]

"""MultiheadAttention against torch's."""

import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_identical, assert_same, outcome

import recurra

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:.*nested tensors")


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def twins(*arguments, **options):
    stock = torch.nn.MultiheadAttention(*arguments, **options).double()
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return stock, recurra.convert(copy.deepcopy(stock))


class Calling(torch.nn.Module):
    """Passes on tensors by their `roles`, with more arguments."""

    def __init__(self, module, roles, **named):
        super().__init__()
        self.module, self.roles, self.named = module, roles, named

    def forward(self, *tensors):
        return self.module(*(tensors[role] for role in self.roles), **self.named)


def test_any_options(target):
    @settings(max_examples=8 if target.interpreted else 120)
    @given(st.data())
    def check(data):
        def choose(*options):
            return data.draw(st.sampled_from(options))

        torch.manual_seed(data.draw(st.integers(0, 99)))
        flags = ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
        options = {name: choose(False, True) for name in flags}
        roles, heads, batch = (
            choose((0, 0, 0), (0, 1, 1), (0, 1, 2)),
            choose(1, 2),
            choose(2, 1, None),
        )
        widths = (6, *choose((6, 6), (3, 5))) if 2 in roles else (6, 6, 6)
        stock, ours = twins(6, heads, kdim=widths[1], vdim=widths[2], **options)
        queries = choose(4, 1)
        keys = 5 if 1 in roles else queries

        def sequence(length, width):
            x = random(length, batch or 1, width).to(target.device)
            x = x[:, 0] if batch is None else x.transpose(0, int(options["batch_first"]))
            return x.requires_grad_()

        def mask(*shape):
            hidden = torch.rand(shape) < 0.3
            hidden[..., 0] = False  # torch needs a key for each query
            added = random(*shape).masked_fill(hidden, -torch.inf)
            return choose(hidden, added).to(target.device)

        tensors = list(map(sequence, (queries, keys, keys), widths))[: max(roles) + 1]
        named = {name: choose(True, False) for name in ("need_weights", "average_attn_weights")}
        if choose(False, True):
            named["key_padding_mask"] = mask(*([batch] if batch else []), keys)
        if form := choose(None, "shared", "own", "causal"):
            named["attn_mask"] = mask(*[(batch or 1) * heads] * (form == "own"), queries, keys)
        if form == "causal":
            future = torch.ones(queries, keys, device=target.device).triu(1).bool()
            named |= {"attn_mask": future, "is_causal": True}
        calls = [Calling(module.to(target.device), roles, **named) for module in (ours, stock)]
        assert_same(*(outcome(call, tensors) for call in calls))

    check()


@pytest.mark.parametrize("need_weights", [True, False])
def test_padding_never_gives_nan(need_weights):
    _, ours = twins(6, 2, batch_first=True)
    hidden = torch.tensor([[0, 0, 1, 0, 1], [1, 1, 1, 1, 1]]).bool()
    call = Calling(ours, (0, 1, 1), key_padding_mask=hidden, need_weights=need_weights)
    query, memory = random(2, 3, 6).requires_grad_(), random(2, 5, 6).requires_grad_()
    clean = outcome(call, (query, memory))
    assert_identical(clean[0][1], ours.out_proj.bias.expand(3, 6))
    spoiled = memory.detach().masked_fill(hidden[..., None], torch.nan).requires_grad_()
    assert_identical(outcome(call, (query, spoiled)), clean)


def test_nan_in_a_masked_value_beside_self_attention():
    _, ours = twins(6, 2)
    call = Calling(ours, (0, 0, 1), key_padding_mask=torch.tensor([[False, False, True]]))
    x, value = random(3, 1, 6), random(3, 1, 6)
    value[2] = torch.nan
    assert all(tensor.isfinite().all() for tensor in outcome(call, (x, value)))


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True}, {"batch_first": True, "bias": False}]
)
@pytest.mark.parametrize("training", [True, False])
def test_the_output_lies_in_memory_as_torchs_does(options, training):
    modules, x = [module.train(training) for module in twins(6, 2, **options)], random(3, 4, 6)
    for grad, key in itertools.product((True, False), (x, x + 1)):
        with torch.set_grad_enabled(grad):
            assert len({module(x, key, key)[0].stride() for module in modules}) == 1


def test_a_learned_mask_gets_its_gradient(kernel):
    x, bias = random(4, 2, 6).to(kernel.device), random(4, 4).to(kernel.device).requires_grad_()
    results = (module.to(kernel.device)(x, x, x, attn_mask=bias)[0] for module in twins(6, 2))
    assert_same(*(torch.autograd.grad(result.sin().sum(), bias) for result in results))


def test_dropout_acts_only_in_training():
    (stock, ours), x = twins(6, 2, dropout=0.5), random(9, 2, 6)
    assert not ours(x, x, x, average_attn_weights=False)[1].all()
    assert_same(ours.eval()(x, x, x), stock.eval()(x, x, x))


@pytest.mark.parametrize("training", [True, False])
def test_a_converted_transformer(training):
    stock = torch.nn.Transformer(8, 2, 2, 1, 16, 0.0, batch_first=True).double().train(training)
    ours, source, goal = recurra.convert(copy.deepcopy(stock)), random(2, 5, 8), random(2, 4, 8)
    hidden = torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": hidden, "memory_key_padding_mask": hidden}
    masks["tgt_mask"] = stock.generate_square_subsequent_mask(4, dtype=torch.float64)
    with torch.set_grad_enabled(training):
        assert_same(ours(source, goal, **masks), stock(source, goal, **masks))
        report = recurra.explain(ours, source, goal, **masks)
    assert report.count("cpu kernel") == (4 if training else 2)
    assert ours.state_dict().keys() == stock.state_dict().keys()
    assert type(recurra.revert(ours).decoder.layers[0].self_attn) is torch.nn.MultiheadAttention


def test_explain_says_when_torch_runs_it():
    x = random(40, 2, 6)
    report = recurra.explain(twins(6, 2)[1], x[:20], x, x, need_weights=False)
    assert "scaled_dot_product_attention" in report


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(5, 6), (5, 5, 6), (40, 40, 6)])
def test_self_attention_without_gradients(cpu_kernel, batch_first, shape):
    stock, ours = (module.eval() for module in twins(6, 2, batch_first=batch_first))
    x, length = random(*shape), shape[0]
    future = torch.ones(length, length).triu(1).bool()
    for named in (
        {},
        {"need_weights": False, "attn_mask": future, "is_causal": True},
        {"attn_mask": random(length, length), "average_attn_weights": False},
        {"key_padding_mask": future[length // 2].expand(shape[:-1])},
    ):
        expected = stock(x, x, x, **named)
        with torch.no_grad():
            assert_same(ours(x, x, x, **named), expected)


def test_a_call_that_passed_does_not_vouch_for_another_module():
    x = random(4, 2, 6)
    twins(6, 2)[1](x, x, x)
    with pytest.raises(AssertionError, match="embedding dimension of 8"):
        twins(8, 2)[1](x, x, x)


def test_long_bfloat16_goes_to_torch_where_the_processor_has_it(monkeypatch):
    monkeypatch.setattr("recurra.nn._multihead.HAS_BFLOAT16", True)
    (stock, ours), x = (m.bfloat16() for m in twins(6, 2)), random(64, 1, 6).bfloat16()
    assert_identical(ours(x, x, x), stock(x, x, x))
    assert "stock torch: it uses the processor's bfloat16" in recurra.explain(ours, x, x, x)
    assert "cpu kernel" in recurra.explain(ours, x, x, x, torch.zeros(1, 64).bool())
    assert "cpu kernel" in recurra.explain(ours, x, x[:8], x[:8])


def test_nested_tensors_go_to_torch():
    stock, ours = (module.eval() for module in twins(6, 2, batch_first=True))
    x = torch.nested.nested_tensor([random(3, 6), random(2, 6)])
    with torch.no_grad():
        assert_same(*(module(x, x, x)[0].unbind() for module in (ours, stock)))
        assert "stock torch: nested tensors" in recurra.explain(ours, x, x, x)
        with recurra.backend("cpu"), pytest.raises(RuntimeError, match="nested"):
            ours(x, x, x)


@pytest.mark.filterwarnings("ignore")
def test_pickle_trace_export_and_compile():
    stock, ours = (Calling(module, (0, 0, 0)) for module in twins(6, 2))
    x, longer = random(4, 2, 6), random(9, 2, 6)
    torch._dynamo.reset()
    dynamic = (({0: torch.export.Dim("T")},),)
    for module in (
        pickle.loads(pickle.dumps(ours)),
        torch.jit.trace(ours, (x,)),
        torch.export.export(ours, (x,), dynamic_shapes=dynamic).module(),
    ):
        assert_same(module(longer), stock(longer))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_same(outcome(compiled, [longer]), outcome(stock, [longer]))


X = random(4, 2, 6)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"query": X[None]}, "query"),
        ({"query": X[..., :5]}, "query"),
        ({"key": X[0]}, "key"),
        ({"key": X[:3]}, "key shape"),
        ({"key": X[..., :5], "value": X[..., :5]}, "key must be 6 wide"),
        ({"key": X[:, :1], "value": X[:, :1]}, "query .* and key"),
        ({"key_padding_mask": torch.ones(4, 2).bool()}, "key_padding_mask"),
        ({"key_padding_mask": torch.ones(2, 4).long()}, "key_padding_mask"),
        ({"attn_mask": torch.ones(4, 3).bool()}, "attn_mask"),
        ({"attn_mask": torch.ones(2, 4, 4).bool()}, "attn_mask"),
        ({"is_causal": True}, "attn_mask"),
    ],
)
def test_errors_are_of_torchs_types(change, name):
    stock, ours = twins(6, 2)
    arguments = {"query": X, "key": X, "value": X} | change
    with pytest.raises(Exception) as theirs:
        stock(**arguments)
    with pytest.raises(theirs.type, match=name):
        ours(**arguments)

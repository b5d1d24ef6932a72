"""The attention functions. Their tables of cases run in test_accuracy.py."""

import math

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
    oracle,
    outcome,
    pair,
    relaid,
)
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import recurra
from recurra._attention import sdpa
from recurra._core import routing
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.results import leaves, map_tensors
from recurra.functional import additive_attention, dot_attention

each_score = pytest.mark.parametrize("score", ["additive", "dot"])
one_and_many = pytest.mark.parametrize("queries", [1, 3])
EVERYTHING = {"mask": "bk", "bias": "qk", "window": 2, "centers": True, "dropout_p": 0.2}
SMALL = [
    AttentionCase(score, queries, 5, 3, 2, batch=1, heads=2, lengths=(4,), **EVERYTHING)
    for score in ("additive", "dot")
    for queries in (1, 3)
]


def tensors_for(score, queries=3, keys=6, width=4, batch=2, device="cpu"):
    case = AttentionCase(score, queries, keys, width, batch=batch)
    return [t.to(device) for t in leaves(case.arguments(torch.float64))]


def attention(*tensors, **options):
    return (additive_attention if len(tensors) == 4 else dot_attention)(*tensors, **options)


def with_gradients(tensors, loss=loss, **options):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    result = attention(*tensors, need_weights=True, **options)
    return *result, *torch.autograd.grad(loss(result), tensors)


@st.composite
def cases(draw, lengths, widths):
    batch, keys = draw(st.integers(1, 3)), draw(lengths)
    axes = st.none() | st.sampled_from(["k", "bk", "q", "qk", "hqk", "bhqk"])
    window = draw(st.none() | st.integers(0, 12))
    heads, group = draw(st.sampled_from([(None, 1), (None, 1), (1, 1), (2, 1), (2, 2), (4, 2)]))
    return AttentionCase(
        draw(st.sampled_from(["additive", "dot"])),
        *(draw(st.just(1) | lengths), keys, draw(widths), draw(widths), batch),
        heads=heads,
        group=group,
        offsets=draw(st.none() | st.tuples(*[st.integers(-4, keys)] * batch)),
        mask=draw(axes),
        bias=draw(axes),
        lengths=draw(st.none() | st.tuples(*[st.integers(0, keys)] * batch)),
        causal=draw(st.booleans()),
        window=window,
        centers=bool(window) and draw(st.booleans()),
        offset=draw(st.sampled_from([0, 0, 3])),
        dropout_p=draw(st.sampled_from([0.0, 0.3])),
        need_weights=draw(st.booleans()),
        spread=draw(st.sampled_from([1.0, 1.0, 0.1, 4.0])),
        seed=draw(st.integers(0, 99)),
    )


def test_any_options(target):
    small = target.interpreted

    @settings(max_examples=12 if small else 150)
    @given(cases(st.integers(1, 20 if small else 140), st.integers(1, 20 if small else 70)))
    def check(case):
        stock, ours, arguments = pair(case, target.device)
        assert_same(outcome(ours, arguments), outcome(stock, arguments))

    check()


@each_case(
    [
        AttentionCase("dot", 1, 140, 3, 260, batch=1, lengths=(135,)),
        AttentionCase("additive", 2, 260, 3, 33, batch=1, mask="k", need_weights=False),
        AttentionCase("dot", 35, 40, 17, 35, batch=1, causal=True, need_weights=False),
    ]
)
def test_split_keys_and_wide_values(kernel, case):
    assert_accurate(oracle(case, torch.float32), kernel)


@each_case(SMALL)
def test_gradcheck(kernel, case):
    _, ours, (*main, bias, centers) = pair(case, kernel.device)
    bias = bias.detach().nan_to_num(neginf=0).requires_grad_()
    fast = kernel.interpreted
    assert torch.autograd.gradcheck(ours, (*main, bias, centers), fast_mode=fast)


def test_the_formulas_by_hand(target):
    def tensor(*rows):
        return torch.tensor([rows], dtype=torch.float64, device=target.device)

    query, key, value = tensor([1, 2]), tensor([0, 1], [1, -1], [2, 0]), tensor([1], [10], [100])
    weight = tensor(2, -1)[0]
    scores = [2 * math.tanh(1 + a) - math.tanh(2 + b) for a, b in key[0].tolist()]
    expected = tensor(scores).softmax(-1)
    found = additive_attention(query, key, value, weight, need_weights=True)
    assert_same(found, (expected @ value, expected))
    # Keys 1 and 2 lie within 1 of 1.25. Their products are -1 and 2, and sigma is 1/2.
    share = 1 / (1 + math.exp(3))
    expected = tensor([0, share * math.exp(-2 / 16), (1 - share) * math.exp(-2 * 9 / 16)])
    local = {"window": 1, "centers": tensor(1.25), "need_weights": True}
    assert_same(dot_attention(query, key, value, scale=1, **local), (expected @ value, expected))


@one_and_many
@pytest.mark.parametrize("size", [20.0, 42.0, 50.0, 1e4])
def test_large_pre_activations_that_cancel(target, queries, size):
    query, key, *rest = (t.float() for t in tensors_for("additive", queries, device=target.device))
    query, key = (query / 4).round(decimals=0), (key * 8).round() / 32  # the sums below are exact
    expected = with_gradients([query.double(), key.double(), *(t.double() for t in rest)])
    found = with_gradients([query + size, key - size, *rest])
    torch.testing.assert_close([t.double() for t in found], list(expected), rtol=0, atol=2e-6)


@each_score
@one_and_many
def test_huge_values_stay_finite(target, score, queries):
    query, *rest = (t.float() for t in tensors_for(score, queries, device=target.device))
    assert all(t.isfinite().all() for t in with_gradients([query * 1e30, *rest]))


@each_score
@one_and_many
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e200])
def test_nothing_that_is_not_attended_to_reaches_anything(target, score, queries, poison):
    tensors = tensors_for(score, queries, keys=7, device=target.device)
    inner = torch.tensor([1, 1, 0, 1, 0, 1, 1], device=target.device).bool()
    centers = torch.tensor([0.5, 5.5, 0.7], device=target.device)[:queries].expand(2, -1)
    options = [
        {"key_lengths": [3, 0]},
        {"mask": inner},
        {"bias": inner.double().log()},
        {"mask": inner[:queries, None].flip(0), "causal": True},
        {"window": 1, "centers": centers},
    ]
    for option in options[:: 2 if target.interpreted and poison == poison else 1]:
        clean = with_gradients(tensors, **option)
        query, key, value, *weight = (tensor.clone() for tensor in tensors)
        unused, idle = clean[1].sum(1) == 0, clean[1].sum(2) == 0
        assert unused.any() and not clean[0][idle].any()
        key[unused], value[unused], query[idle] = poison, poison, poison
        assert_identical(with_gradients([query, key, value, *weight], **option), clean)
        assert not clean[3][unused].any() and not clean[4][unused].any()


@each_score
@one_and_many
def test_a_nan_shows_in_its_own_sequence_alone(target, score, queries):
    tensors = tensors_for(score, queries, device=target.device)
    centers = torch.full((2, queries), 2.0, dtype=torch.float64, device=target.device)
    clean = with_gradients(tensors, window=9, centers=centers)
    for index in range(4):
        spoiled = [tensor.clone() for tensor in (centers, *tensors)]
        spoiled[index][0, 0] = torch.nan
        found = with_gradients(spoiled[1:], window=9, centers=spoiled[0])
        assert found[0][0, 0].isnan().all()
        assert_identical([t[1] for t in found[:5]], [t[1] for t in clean[:5]])


@each_score
@one_and_many
def test_the_entropy_of_masked_weights_has_a_gradient(target, score, queries):
    """The gradient that comes in is infinite wherever a weight is zero."""
    tensors = tensors_for(score, queries, device=target.device)
    mask = torch.tensor([1, 0, 1, 1, 0, 1], device=target.device).bool()
    found = with_gradients(
        tensors, lambda r: torch.special.entr(r[1]).sum() + r[0].sum(), mask=mask
    )
    assert all(tensor.isfinite().all() for tensor in found) and found[2].any()


@each_case(SMALL)
def test_any_strides(kernel, case):
    _, ours, arguments = pair(case, kernel.device)
    expected, mask = outcome(ours, arguments), ours.mask
    for way in range(3):
        ours.mask = [*relaid(mask), mask][way]
        laid = map_tensors(lambda t, way=way: list(relaid(t))[way], arguments)
        assert_same(outcome(ours, laid), expected)
        with torch.no_grad():
            assert_same(ours(*laid), expected[:2])


@each_score
@one_and_many
def test_expanded_keys_and_gradients(kernel, score, queries):
    query, key, value, *weight = tensors_for(score, queries, device=kernel.device)
    tensors = [query, key[:1].expand_as(key), value[:1].expand_as(value), *weight]
    found = with_gradients(tensors, lambda r: r[0].sum() + r[1].mean())
    with recurra.backend("reference"):
        assert_same(found, with_gradients(tensors, lambda r: r[0].sum() + r[1].mean()))


def test_heads_cut_from_a_projection_join_without_a_copy(kernel):
    x = torch.randn(2, 5, 3, 4, device=kernel.device).transpose(1, 2)
    assert dot_attention(x, x, x)[0].transpose(1, 2).is_contiguous()
    assert dot_attention(x.contiguous(), x, x)[0].is_contiguous()


@each_score
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}])
def test_empty_tensors(target, score, sizes):
    tensors = tensors_for(score, device=target.device, **sizes)
    for options in ({}, {"causal": True, "dropout_p": 0.5}):
        context, weights, *grads = with_gradients(tensors, **options)
        assert context.shape == (*tensors[0].shape[:2], 3)
        assert weights.shape == (*tensors[0].shape[:2], tensors[1].shape[1])
        assert not any(tensor.any() for tensor in (context, *grads))


@each_case(SMALL)
def test_each_gradient_alone_from_each_result_alone(kernel, case):
    stock, ours, arguments = pair(case, kernel.device)
    for result in (0, 1):
        expected = outcome(stock, arguments, lambda r, i=result: loss(r[i]))[2:]
        for wanted, grad in list(zip(leaves(arguments), expected, strict=True))[
            result :: 1 + result
        ]:
            frozen = map_tensors(lambda t, own=wanted: t if t is own else t.detach(), arguments)
            assert_same(outcome(ours, frozen, lambda r, i=result: loss(r[i]))[2], grad)


@each_case(SMALL[1::2])
def test_backward_twice_and_after_editing_the_results(kernel, case):
    _, ours, arguments = pair(case, kernel.device)
    expected = outcome(ours, arguments, lambda r: (2 * r[0]).sum() + (3 * r[1]).sum())[2:]
    context, weights = ours(*arguments)
    total = context.mul_(2).sum() + weights.mul_(3).sum()
    for _ in range(2):
        assert_identical(torch.autograd.grad(total, leaves(arguments), retain_graph=True), expected)


@each_score
def test_dropout(target, score):
    tensors = tensors_for(score, 16, 40, device=target.device)
    full = attention(*tensors, need_weights=True)[1]
    torch.manual_seed(1)
    context, weights = attention(*tensors, dropout_p=0.25, need_weights=True)
    kept = weights != 0
    assert_same((context, weights), (weights @ tensors[2], full * kept / 0.75))
    assert abs(kept.double().mean() - 0.75) < 0.04
    assert len({tuple(row) for row in kept.flatten(0, 1).tolist()}) == 32
    assert not torch.equal(attention(*tensors, dropout_p=0.25)[0], context)
    torch.manual_seed(1)
    with recurra.backend("reference"):
        assert_same(attention(*tensors, dropout_p=0.25)[0], context)
    assert not any(t.any() for t in with_gradients(tensors, dropout_p=1))


def test_dropout_has_no_pattern(cpu_kernel):
    x = torch.zeros(4, 512, 1)
    signs = dot_attention(x, x, x, dropout_p=0.5, need_weights=True)[1].sign() * 2 - 1
    for rows in (signs.flatten(0, 1), signs.mT.flatten(0, 1)):
        assert (rows @ rows.T / 512 - torch.eye(2048)).abs().max() < 6 / 512**0.5


@each_score
def test_checkpointing_repeats_the_dropout(kernel, score):
    tensors = [t.requires_grad_() for t in tensors_for(score, device=kernel.device)]
    found = []
    for run in (attention, lambda *t, **o: checkpoint(attention, *t, use_reentrant=False, **o)):
        torch.manual_seed(1)
        found.append(torch.autograd.grad(loss(run(*tensors, dropout_p=0.5)), tensors))
    assert_identical(*found)


def saved_numbers(tensors, **options):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
        attention(*(tensor.requires_grad_() for tensor in tensors), **options)
    return sum(sizes)


@each_score
def test_what_is_saved_is_linear_in_the_length(cpu_kernel, score):
    for options in ({}, {"window": 3}):
        short, long = (saved_numbers(tensors_for(score, n, n), **options) for n in (50, 500))
        assert long <= 10 * short


@each_score
def test_a_window_on_a_very_long_sequence(cpu_kernel, score):
    """Were the keys outside it masked rather than skipped, this would not finish."""
    tensors = [t.requires_grad_() for t in tensors_for(score, 400_000, 400_000, 2, batch=1)]
    context = attention(*tensors, window=2)[0]
    ends = [t[:, -9:] for t in tensors[:3]] + tensors[3:]
    expected = attention(*ends, window=2)[0]
    assert_same(context[:, -5:], expected[:, -5:])
    assert_same(*(torch.autograd.grad(loss(c[:, -5:]), tensors) for c in (context, expected)))


@each_score
@one_and_many
def test_offsets_past_two_to_the_31(kernel, score, queries):
    """The second sequence lies at the far end of a buffer whose other pages are never touched."""
    tensors = [t.half() for t in tensors_for(score, queries, device=kernel.device)]
    torch.use_deterministic_algorithms(False)  # it would fill them
    buffer = torch.empty(2**31 + 1024, dtype=torch.float16, device=kernel.device)
    far = [
        buffer.as_strided(t.shape, (2**31, *t.stride()[1:]), 100 * i).copy_(t)
        for i, t in enumerate(tensors[:3])
    ]
    assert_identical(with_gradients([*far, *tensors[3:]]), with_gradients(tensors))


@each_score
def test_a_batch_above_65535(compiled_kernel, score):
    stock, ours, arguments = pair(AttentionCase(score, 2, 2, 1, 1, 66_000), compiled_kernel.device)
    assert_same(outcome(ours, arguments), outcome(stock, arguments))


@each_score
def test_autocast(kernel, score):
    tensors = [t.float() for t in tensors_for(score, device=kernel.device)]
    bias = torch.randn(3, 6, device=kernel.device)
    with torch.autocast(kernel.device, torch.bfloat16):
        found = with_gradients(tensors, bias=bias)
    assert found[0].dtype == torch.bfloat16 and found[-1].dtype == torch.float32
    expected = with_gradients([t.bfloat16() for t in tensors], bias=bias)
    assert_identical([t.bfloat16() for t in found], expected)


@each_score
def test_higher_derivatives_and_transforms(score):
    tensors = [t.requires_grad_() for t in tensors_for(score, 2, 16, 3, batch=1)]
    for options in ({}, {"key_lengths": [2]}):  # with the dot score, the first goes to torch

        def context(*tensors, options=options):
            return attention(*tensors, **options)[0]

        assert torch.autograd.gradgradcheck(context, tensors)
        assert torch.autograd.gradcheck(context, tensors, check_forward_ad=True)
        stacked = torch.stack([tensors[0], 2 * tensors[0]])
        mapped = torch.vmap(lambda query: context(query, *tensors[1:]))(stacked)
        assert_same(mapped[1], context(stacked[1], *tensors[1:]))


def test_dense_attention_goes_to_torch_only_where_that_is_faster():
    def backend_of(length, queries=None, **options):
        x, routes = torch.randn(1, 2, length, 8), []
        with routing.observe(lambda _, route: routes.append(route.backend)):
            found = dot_attention(x[:, :, :queries], x, x, **options)[0]
        torch.testing.assert_close(found, scaled_dot_product_attention(x[:, :, :queries], x, x))
        return routes[0]

    assert [backend_of(length) for length in (8, 20, 64, 2049)] == ["cpu", "cpu", "cpu", "sdpa"]
    assert backend_of(40, 20) == "sdpa"
    assert backend_of(40, 20, need_weights=True) == backend_of(40, 20, key_lengths=[40]) == "cpu"
    with recurra.backend("cpu"):
        assert backend_of(40, 20) == "cpu"


@pytest.mark.parametrize("heads", [None, 2])
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"mask": "bq"}, {"mask": "bqk", "bias": "k", "causal": True}]
)
def test_torch_is_held_to_the_same_promises(heads, options):
    """With masks, only a GPU's calls go this way."""
    case = AttentionCase("dot", 3, 6, 4, 4, batch=3, heads=heads, need_weights=False, **options)
    stock, _, arguments = pair(case)
    expected = outcome(stock, arguments)
    settings, inputs = case.as_call(torch.float64)
    inputs.key[expected[3].abs().sum(-1) == 0] = torch.nan
    wanted = [t.requires_grad_() for t in leaves(inputs[:6])]
    context = sdpa.attend(settings, inputs)
    assert_same([context, *torch.autograd.grad(loss(context), wanted)], expected)


def test_a_huge_bias_on_a_whole_row_does_not_spoil_torchs_gradient():
    options, inputs = AttentionCase("dot", 4, 16, 3, need_weights=False).as_call(torch.float32)
    inputs = inputs._replace(bias=torch.full((16,), -1e9))
    (grad,) = torch.autograd.grad(
        sdpa.attend(options, inputs._replace(value=inputs.value.requires_grad_())).sum(),
        inputs.value,
    )
    torch.testing.assert_close(grad.sum(1), torch.full((2, 3), 4.0))


def test_what_torchs_kernels_are_not_given():
    x = torch.randn(2, 20, 8)
    for scale in (0, -1, 1e-50):
        assert dot_attention(x, x, x, scale=scale, causal=True)[0].isfinite().all()
    for keys in range(1, 21):
        assert dot_attention(x * torch.nan, x[:, :keys], x[:, :keys])[0].isnan().all()
    options, inputs = AttentionCase("dot", bias="k").as_call(torch.bfloat16)
    assert sdpa.is_safe_on_a_gpu(options, inputs)
    assert not sdpa.is_safe_on_a_gpu(options._replace(causal=True), inputs)
    for change in (
        {"bias": inputs.bias.float()},
        {"bias": inputs.bias.clone().requires_grad_()},
        {"query": inputs.query[:1].expand(65536, -1, -1)},
    ):
        assert not sdpa.is_safe_on_a_gpu(options, inputs._replace(**change))


Q, K, V, W = torch.ones(2, 3, 4), torch.ones(2, 5, 4), torch.ones(2, 5, 6), torch.ones(4)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": None}, TypeError, "query must be a Tensor"),
        ({"query": Q[0]}, ValueError, "query must be"),
        ({"query": Q.long()}, RuntimeError, "query must have a floating"),
        ({"key": K[:1]}, RuntimeError, r"query \[2, ., 4\] and key \[1, 5, 4\]"),
        ({"key": K[None]}, RuntimeError, r"query \[2, ., 4\] and key \[1, 2, 5, 4\]"),
        ({"key": V}, RuntimeError, r"query .* and key \[2, 5, 6\] must have the same width"),
        ({"key": K.double()}, RuntimeError, "key has dtype torch.float64, but query"),
        ({"key": K.to_sparse()}, RuntimeError, "key must be a dense"),
        ({"value": V[:, :4]}, RuntimeError, r"key \[2, 5, 4\] and value \[2, 4, 6\]"),
        ({"value": V.to("meta")}, RuntimeError, "value is on device meta"),
        ({"weight": None}, TypeError, "weight must be a Tensor"),
        ({"weight": W[:3]}, RuntimeError, r"weight \[3\] and query"),
        ({"weight": W[0]}, RuntimeError, r"weight \[\] and query"),
        ({"weight": W.expand(2, 4)}, RuntimeError, r"weight \[2, 4\] and query"),
        ({"mask": torch.ones(5)}, RuntimeError, "mask must have dtype torch.bool.*bias"),
        ({"mask": torch.ones(2, 5).bool()}, RuntimeError, r"mask \[2, 5\] does not broadcast"),
        ({"mask": [True] * 5}, TypeError, "mask must be a Tensor"),
        ({"bias": torch.ones(1, 1, 1, 5)}, RuntimeError, "bias .* does not broadcast"),
        ({"bias": torch.ones(5).bool()}, RuntimeError, "bias must have dtype"),
        ({"key_lengths": torch.tensor([5, 6])}, ValueError, "key_lengths .* 0 and 5, got 6"),
        ({"key_lengths": torch.tensor([-1, 2])}, ValueError, "key_lengths .* got -1"),
        ({"key_lengths": torch.tensor([1])}, RuntimeError, r"key_lengths must have shape \[2\]"),
        ({"key_lengths": torch.ones(2)}, RuntimeError, "key_lengths must have an integer"),
        ({"key_lengths": [1.5, 2]}, TypeError, "key_lengths"),
        ({"causal": 1}, TypeError, "causal"),
        ({"window": -1}, ValueError, "window"),
        ({"window": 1.5}, TypeError, "window"),
        ({"centers": Q[..., 0]}, ValueError, "centers needs a window"),
        ({"centers": Q[..., 0], "window": 0}, ValueError, "centers needs a window"),
        ({"centers": K[..., 0], "window": 1}, RuntimeError, r"centers \[2, 5\] and query"),
        ({"centers": Q[..., 0].long(), "window": 1}, RuntimeError, "centers must have a floating"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p"),
        ({"dropout_p": math.nan}, ValueError, "dropout_p"),
        ({"need_weights": "yes"}, TypeError, "need_weights"),
        ({"query_offset": 1.0}, TypeError, "query_offset"),
        ({"query_offset": None}, TypeError, "query_offset"),
        ({"query_offset": True}, TypeError, "query_offset"),
        ({"query_offset": 2**41}, ValueError, "query_offset"),
        ({"query_offset": [1, 2**70]}, ValueError, "query_offset"),
        ({"query_offset": torch.tensor([0, -(2**63)])}, ValueError, "query_offset"),
        ({"query_offset": [1]}, RuntimeError, r"query_offset must have shape \[2\]"),
        ({"query_offset": torch.ones(2)}, RuntimeError, "query_offset must have an integer"),
    ],
)
def test_bad_arguments(queries, change, error, message):
    arguments = {"query": Q[:, :queries].clone(), "key": K, "value": V, "weight": W} | change
    with pytest.raises(error, match=message):
        additive_attention(**arguments)


def test_a_bad_scale_and_a_freed_storage():
    for scale, error in [("1", TypeError), (math.inf, ValueError), (math.nan, ValueError)]:
        with pytest.raises(error, match="scale"):
            dot_attention(Q, K, V, scale=scale)
    value = V.clone()
    value.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of value"):
        dot_attention(Q, K, value)

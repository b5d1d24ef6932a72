"""The CPU kernel for many short heads, and the gradient of a bias that queries share."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_identical, assert_same, each_case, loss, outcome, pair, relaid

import recurra
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra.functional import dot_attention

SHORT = AttentionCase("dot", 3, 6, 5, 2, batch=3, heads=3)


def with_gradients(tensors, loss=loss, **options):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    result = dot_attention(*tensors, need_weights=True, **options)
    return *result, *torch.autograd.grad(loss(result), tensors)


def test_any_options(cpu_kernel):
    axes = st.none() | st.sampled_from(["k", "bk", "q", "hk", "qk", "hqk", "bhqk"])

    @settings(max_examples=120)
    @given(st.data())
    def check(data):
        batch, keys = data.draw(st.integers(8, 11)), data.draw(st.integers(1, 32))
        case = AttentionCase(
            *("dot", data.draw(st.integers(2, 32)), keys),
            *(data.draw(st.integers(1, 64)) for _ in ("width", "value_width")),
            batch=batch,
            heads=data.draw(st.none() | st.integers(1, 3)),
            mask=data.draw(axes),
            bias=data.draw(axes),
            lengths=data.draw(st.none() | st.tuples(*[st.integers(0, keys)] * batch)),
            causal=data.draw(st.booleans()),
            offset=data.draw(st.sampled_from([0, 3])),
            need_weights=data.draw(st.booleans()),
            seed=data.draw(st.integers(0, 99)),
        )
        stock, ours, arguments = pair(case)
        assert_same(outcome(ours, arguments), outcome(stock, arguments))

    check()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nothing_that_is_not_attended_to_reaches_anything(cpu_kernel, poison):
    query, key, value = SHORT.arguments(torch.float64)[:3]
    mask = torch.ones(3, 1, 3, 6, dtype=torch.bool)
    mask[0, :, :, 2] = mask[1, :, 1] = False
    options = {"mask": mask, "key_lengths": [6, 4, 0]}
    clean = with_gradients((query, key, value), **options)
    query[1, :, 1] = query[2] = poison
    for tensor in (key, value):
        tensor[0, :, 2] = tensor[1, :, 4:] = tensor[2] = poison
    assert_identical(with_gradients((query, key, value), **options), clean)


def test_a_nan_shows_in_its_own_head_alone(cpu_kernel):
    tensors = SHORT.arguments(torch.float64)[:3]
    tensors[1][2, 2, 0, 0] = torch.nan  # the last head, which spare lanes repeat
    for result in with_gradients(tensors):
        assert result.isnan().flatten(2).any(2).flatten().tolist() == [False] * 8 + [True]


def test_any_strides(cpu_kernel):
    tensors = SHORT.arguments(torch.float64)[:3]

    def total(result):  # its gradients are expanded
        return result[0].sum() + result[1][..., 0].sum()

    with recurra.backend("reference"):
        expected = with_gradients(tensors, total)
    for others in zip(*map(relaid, tensors), strict=True):
        assert_same(with_gradients(others, total), expected)


@each_case(
    [
        AttentionCase(
            score, 37, 35, 3, 2, batch=1, heads=2, window=4, bias=axes, need_weights=False
        )
        for score, axes in (("dot", "k"), ("additive", "hk"), ("dot", "hq"))
    ]
)
def test_the_gradient_of_a_broadcast_bias(kernel, case):
    stock, ours, arguments = pair(case, kernel.device)
    assert_same(outcome(ours, arguments), outcome(stock, arguments))
    alone = [
        None if t is None else t.detach().requires_grad_(i == 4) for i, t in enumerate(arguments)
    ]
    assert_same(outcome(ours, alone), outcome(stock, alone))


@pytest.mark.parametrize("axis", ["keys", "queries"])
def test_a_learned_bias_keeps_a_window_linear_in_memory(kernel, axis):
    length = 70 if kernel.interpreted else 1000
    x = torch.randn(1, 2, length, 4, device=kernel.device, requires_grad=True)
    bias = x.new_zeros((length,) if axis == "keys" else (length, 1), requires_grad=True)
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        dot_attention(x, x, x, window=2, bias=bias)[0].sum().backward()
    sizes = [max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.events()]
    scores = 2 * length * length * x.itemsize
    assert x.nbytes <= max(sizes) <= scores / 4

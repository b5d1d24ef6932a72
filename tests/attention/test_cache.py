"""Decoding from a cache: `query_offset`, and query heads that share their keys and values."""

import pytest
import torch
from support import assert_identical, assert_same, loss
from torch.nn.functional import scaled_dot_product_attention

from recurra.functional import additive_attention, dot_attention

each_score = pytest.mark.parametrize("score", ["additive", "dot"])


def tensors_for(score, device="cpu", length=6):
    """Four query heads, and two of keys."""
    shapes = [(2, 4, length, 3), (2, 2, length, 3), (2, 2, length, 5), (4, 3)]
    shapes = shapes if score == "additive" else shapes[:3]
    return [torch.randn(shape, dtype=torch.float64).to(device).requires_grad_() for shape in shapes]


def attention(*tensors, **options):
    return (additive_attention if len(tensors) == 4 else dot_attention)(*tensors, **options)[0]


def with_gradients(context, tensors):
    return context, *torch.autograd.grad(loss(context), tensors)


@pytest.mark.parametrize("queries", [1, 4])
def test_grouped_heads_are_torchs(target, queries):
    tensors = query, key, value = tensors_for("dot", target.device)
    given = (query[:, :, :queries], key, value)
    expected = scaled_dot_product_attention(*given, enable_gqa=True)
    assert_same(with_gradients(attention(*given), tensors), with_gradients(expected, tensors))


@each_score
def test_chunks_from_a_cache_give_the_whole_sequence(target, score):
    tensors = query, key, value, *weight = tensors_for(score, target.device)
    options = {"causal": True, "window": 2}
    chunks = [
        attention(query[:, :, start:end], key, value, *weight, query_offset=start, **options)
        for start, end in [(0, 3), (3, 4), (4, 6)]
    ]
    whole = attention(*tensors, **options)
    assert_same(with_gradients(torch.cat(chunks, 2), tensors), with_gradients(whole, tensors))


@each_score
@pytest.mark.parametrize("queries", [1, 2])
def test_each_sequence_has_its_own_position_in_a_cache_that_is_not_full(target, score, queries):
    query, key, value, *weight = (t.detach() for t in tensors_for(score, target.device))
    query, filled = query[:, :, :queries], [3, 5]
    places = torch.arange(6, device=target.device)
    offsets = torch.tensor(filled, device=target.device) - queries
    mask = places <= offsets.view(2, 1, 1, 1) + places[:queries, None]
    expected = attention(query, key, value, *weight, mask=mask)
    for sequence, length in enumerate(filled):
        key[sequence, :, length:] = value[sequence, :, length:] = torch.nan
    for given in (offsets, offsets.int(), offsets.tolist()):
        assert_same(
            attention(query, key, value, *weight, causal=True, query_offset=given), expected
        )


@pytest.mark.parametrize("offset", [-2, torch.tensor(-2)], ids=["int", "tensor"])
def test_a_query_before_the_first_key_gives_zeros(target, offset):
    query, key, value = tensors_for("dot", target.device)
    found = attention(query, key, value, causal=True, query_offset=offset)
    assert not found[:, :, :2].any()
    assert_same(found[:, :, 2:], attention(query[:, :, 2:], key, value, causal=True))


@each_score
def test_a_key_that_no_head_of_its_group_sees_reaches_nothing(target, score):
    tensors = tensors_for(score, target.device)
    mask = torch.ones(4, 1, 6, dtype=torch.bool, device=target.device)
    mask[:2, :, 2] = mask[3, :, 4] = False
    clean = with_gradients(attention(*tensors, mask=mask), tensors)
    for tensor in tensors[1:3]:
        tensor.data[:, 0, 2] = torch.nan
    assert_identical(with_gradients(attention(*tensors, mask=mask), tensors), clean)


@pytest.mark.parametrize("heads", [0, 3, 8])
def test_key_heads_must_divide_the_querys(heads):
    key = torch.ones(2, heads, 5, 3)
    with pytest.raises(RuntimeError, match=r"query \[2, 4, 1, 3\] and key .* divisor"):
        dot_attention(torch.ones(2, 4, 1, 3), key, key)


def test_a_compiled_step_serves_every_position():
    tensors = query, key, value = tensors_for("dot")

    def step(query, offset):
        return attention(query, key, value, causal=True, query_offset=offset)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for index, offset in enumerate([2, 3, torch.tensor([4, 1]), torch.tensor([0, 5])]):
        with torch._dynamo.config.patch(error_on_recompile=index % 2 == 1):
            found = compiled(query[:, :, :1].clone(), offset)
        expected = step(query[:, :, :1], offset)
        assert_same(with_gradients(found, tensors), with_gradients(expected, tensors))


def test_the_backward_op_takes_the_first_releases_arguments():
    query, key, value = (t.detach()[:, :2] for t in tensors_for("dot"))
    given = (query, key, value, *[None] * 6, 0.5, False, -1, 0, 0.0, False, False)
    context, _, reserve = torch.ops.recurra.attention(True, *given)
    found = torch.ops.recurra.attention_backward(
        reserve, [context, None], [True] + [False] * 8, *given
    )
    expected = scaled_dot_product_attention(query.requires_grad_(), key, value, scale=0.5)
    assert_same(found, torch.autograd.grad(expected, query, context))

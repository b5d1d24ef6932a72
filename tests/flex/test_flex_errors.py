"""Bad input to `flex_attention`, and to its op."""

import copy
import inspect

import pytest
import torch
from flexing import B, H, K, Q, all_partial, blocks, causal, learned, ours, tensors
from support import assert_same
from torch.nn.attention.flex_attention import AuxRequest

import recurra
from recurra._core.extension import cpu
from recurra._tools.oracle.flex_cases import dense_attention
from recurra.functional import flex_attention

backends = pytest.mark.parametrize("name", ["cpu", "reference"])
TABLE = torch.randn(H, 9, dtype=torch.float64)
OUTSIDE = [
    lambda s, b, h, i, j: s + TABLE[h + 1, 0],
    lambda s, b, h, i, j: s + TABLE[h, i],
    lambda s, b, h, i, j: s + TABLE[h, -j],
    lambda s, b, h, i, j: s + TABLE[h, i - j],
    lambda s, b, h, i, j: s + TABLE[0, (i * j == 36 * 36) * 9],
    lambda s, b, h, i, j: s + TABLE[h, i * j * 2**50],
    lambda s, b, h, i, j: s + TABLE[h, i // 8 + j // 7],
    lambda s, b, h, i, j: s + TABLE[h, i // 32 * 9 + j // 64],
    lambda s, b, h, i, j: s + TABLE[h, (s * 1e300).long()],
]


def line_of(function):
    return rf"test_flex_errors.py:{inspect.getsourcelines(function)[1]}\b"


@backends
@pytest.mark.parametrize("score_mod", OUTSIDE)
def test_an_index_outside_a_captured_tensor_names_the_line(score_mod, name):
    with recurra.backend(name), pytest.raises(IndexError, match=line_of(score_mod)):
        ours(tensors(), blocks(causal), score_mod)


@backends
def test_so_do_a_masks_and_a_division_by_zero(name):
    functions = [
        lambda b, h, i, j: TABLE[h, i + j] > 0,
        lambda b, h, i, j: i * j // (i - j) > 0,
    ]
    for function, error in zip(functions, (IndexError, ZeroDivisionError), strict=True):
        with recurra.backend(name), pytest.raises(error, match=line_of(function)):
            ours(tensors(), all_partial(function))


@backends
def test_a_pair_that_is_masked_or_only_pads_a_tile_raises_nothing(name):
    given, exact = tensors(), learned(Q, K)

    def near(b, h, i, j):
        return (j < i) & (i - j < 9)

    def score_mod(s, b, h, i, j, distance=lambda d: d):
        d = distance(i - j)
        return (
            s
            + TABLE[h, d]
            + TABLE[b, (d * (i + j)) // (i + j).clamp(min=1)]
            + exact[i, j] * (8 // d)
        )

    with recurra.backend(name):
        found = ours(given, blocks(near), score_mod)
    clamped = dense_attention(*given, near, lambda *own: score_mod(*own, lambda d: d.clamp(1, 8)))
    assert_same(found, clamped)


def changed(**fields):
    block_mask = copy.copy(blocks(causal))
    for name, change in fields.items():
        setattr(block_mask, name, change(getattr(block_mask, name)))
    return block_mask


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: blocks(causal, Q + 1), "made for 38 queries and 45 keys, but query has 37"),
        (lambda: blocks(causal, Q, K - 1), "made for 37 queries and 44 keys"),
        (lambda: blocks(causal, heads=2), "not made for 2 sequences, 3 heads"),
        (lambda: changed(kv_indices=lambda t: t + 1), "kv_indices must lie between 0 and 2, got 3"),
        (lambda: changed(full_kv_indices=lambda t: t - 1), "full_kv_indices must lie .* got -1"),
        (lambda: changed(kv_num_blocks=lambda t: t + 3), "kv_num_blocks must lie between 0 and 3"),
        (lambda: changed(kv_num_blocks=lambda t: -t), "kv_num_blocks must lie .* got -"),
        (lambda: changed(kv_indices=lambda t: t.float()), "kv_indices must have dtype"),
        (lambda: changed(BLOCK_SIZE=lambda _: (8, 16)), "5 rows of blocks"),
        (lambda: changed(BLOCK_SIZE=lambda _: (16, 0)), "BLOCK_SIZE must be at least 1"),
    ],
)
def test_a_block_mask_that_does_not_fit(make, message):
    with pytest.raises(ValueError, match=message):
        ours(tensors(), make())


X = torch.ones(B, H, 5, 4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": None}, TypeError, "query must be a Tensor"),
        ({"key": X[0]}, ValueError, "key must be .batch, heads"),
        ({"key": X[:, :1], "value": X[:, :1]}, ValueError, "enable_gqa=True"),
        ({"key": X[:, :2], "value": X[:, :2], "enable_gqa": True}, ValueError, "divisor"),
        ({"key": X[:1], "value": X[:1]}, ValueError, "same batch"),
        ({"value": X.double()}, ValueError, "value has dtype"),
        ({"score_mod": 3}, TypeError, "score_mod must be a function"),
        ({"score_mod": lambda s, b, h, i, j: 1.0}, ValueError, "Tensor"),
        ({"score_mod": lambda b, h, i, j: i}, TypeError, "positional argument"),
        ({"score_mod": lambda s, b, h, i, j: s if i > j else -s}, RuntimeError, "control flow"),
        ({"block_mask": X}, TypeError, "block_mask must be a BlockMask"),
        (
            {"block_mask": all_partial(lambda b, h, i, j: i - j, 5, 5)},
            ValueError,
            "must return a bool",
        ),
        ({"scale": "1"}, TypeError, "scale"),
        ({"dropout_p": 2}, ValueError, "dropout_p"),
        ({"return_lse": True, "return_aux": AuxRequest()}, ValueError, "return_aux"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        flex_attention(**{"query": X, "key": X, "value": X} | change)


@pytest.mark.parametrize(
    ("score", "sources"),
    [
        ('[[["add",[0,0],null]],0,[]]', []),
        ('[[["score",[],null]],1,[]]', []),
        ('[[["score",[],null]],0,[[0,0]]]', []),
        ('[[["source",[],1]],0,[]]', [X[:1, :1, 0, :1]]),
        ('[[["source",[],0]],0,[]]', [X[:1, :1, 0]]),
        ('[[["score",[],null],["iadd",[0,0],null]],1,[]]', []),
        ('[[["score",[],null],["sum",[0],null]],1,[]]', []),
        ('[[["integer",[],7],["gather",[0],0]],1,[]]', [X[:1, :1, 0, :1]]),
    ],
)
def test_the_op_refuses_a_damaged_program(score, sources):
    text = f"flex/1:[[{'[0,false]' * len(sources)}],null,{score},[]]"
    with pytest.raises((ValueError, RuntimeError), match=r"damaged|bytecode|sources"):
        torch.ops.recurra.flex_attention(False, X, X, X, *[None] * 5, sources, text, 1, 1, 1.0, 0.0)


def test_the_kernel_itself_declines_a_block_outside_the_keys():
    nothing, one = ([], 0, 0, [], []), torch.ones(1, 1, 1, dtype=torch.int64)
    code, options = cpu.FlexCode([], nothing, nothing), (1.0, False, -1, 0, 0.0, False)
    results = (X.clone(), X[..., 0].clone(), X[..., 0].clone())
    for block, expected in [(0, -1), (1, None), (-1, None)]:
        lists = (8, 8, one, one[None] * block, None, None)
        assert (
            cpu.flex_forward(code, options, (X, X, X, *[None] * 7), lists, (), results, None)
            == expected
        )

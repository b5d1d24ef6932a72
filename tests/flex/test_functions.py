"""What `mask_mod` and `score_mod` may do, against the dense formula in float64."""

import random

import numpy as np
import pytest
import torch
from flexing import (
    B,
    H,
    K,
    Q,
    all_partial,
    assert_dense,
    blocks,
    causal,
    learned,
    ours,
    tensors,
    with_gradients,
)
from support import assert_identical, assert_same
from torch.nn.attention.flex_attention import AuxRequest, and_masks, noop_mask, or_masks

import recurra
from recurra._flex import call, lower
from recurra._tools.oracle.flex_cases import dense_attention

backends = pytest.mark.parametrize("name", ["cpu", "reference"])
PLACES = torch.randperm(K, generator=torch.Generator().manual_seed(0))
FLAGS = PLACES % 3 == 0

# Of an integer that differs for each pair, so that the kernel computes it.
ON_INTEGERS = [
    *("x + y", "x - y", "3 - x", "x * y", "-x", "abs(x)", "x.sign()", "x**3", "x.square()", "~x"),
    *(
        "x // 7",
        "x // -7",
        "x % 5",
        "x % -5",
        "900 // (x.abs() + 1)",
        "x.fmod(4)",
        "x % (y.abs() + 1)",
    ),
    *("x.div(4, rounding_mode='trunc')", "torch.div(x, -4, rounding_mode='floor')", "x / 4"),
    *("x & y", "x | y", "x ^ 5", "x << 2", "x >> 1", "torch.add(x, y, alpha=3)", "x.relu()"),
    *("x.clamp(-5, 9)", "x.clamp(min=y)", "x.clamp_max(3)", "torch.minimum(x, y)", "x.max(y)"),
    *("x < y", "x <= 3", "x > y", "x >= 2.5", "x == y", "x != 0", "x.bool()", "(x > 0) + (y > 0)"),
    *("torch.where(x > y, x, 7)", "x.masked_fill(y > 0, -3)", "(x > 0) * y", "(x > 0).int() - 1"),
    *("(x * 40).to(torch.int8)", "x.to(torch.uint8) + 200", "x.int() * 2**27 >> 26"),
    *("(x * 2**40 + y) % 1009", "(x.double() / 3).long()", "torch.logical_xor(x, y)"),
    *("PLACES[x % K]", "PLACES[x.clamp(-K, K - 1)]", "FLAGS[x % K]", "~FLAGS[x % K] ^ (y > 0)"),
]
ON_SCORES = [
    *("s.tanh() * 30", "F.softplus(s)", "F.gelu(s)", "F.silu(s)", "F.logsigmoid(s)", "F.elu(s)"),
    *("s.relu().square()", "s.clamp(-1, 1)", "(s * s + 1).rsqrt()", "2**s", "1 / (s.abs() + 1)"),
    *("s * s.detach()", "torch.maximum(s, -s / 2)", "s.sin() + s.erf()", "s.floor() + s", "+s"),
    *("torch.where(s > 0, s, -torch.inf)", "s.masked_fill(i == j, torch.finfo(s.dtype).min)"),
    *("s + torch.zeros_like(s)", "s * s.new_tensor(0.5)", "s + torch.tensor(2.0)", "s.to(s.dtype)"),
    *("s * np.float64(0.5) + np.int64(2) * i", "(i - j).to(s.dtype)", "s + b * j - h * i % 3"),
    *("s + (i - j).abs().double().log1p() + torch.lgamma(j.double() + 1) / 50", "s + i - j"),
    *("s * np.float32(0.5)", "s + (i if torch.is_tensor(i) else 0) * j % 3"),
    "s.clamp(-1, 1) + (i * j).clamp(3, 9)",
]


def function_of(parameters, expression):
    return eval(f"lambda {parameters}: {expression}", globals() | {"F": torch.nn.functional})


@backends
@pytest.mark.parametrize("expression", ON_INTEGERS)
def test_each_integer_operation(expression, name):
    function = function_of("x, y", expression)

    def score_mod(s, b, h, i, j):
        return s + function(i * j % 41 - 20, PLACES[i] - 2 * j + h).double().sin()

    with recurra.backend(name):
        assert_dense(None, score_mod)


@backends
@pytest.mark.parametrize("expression", ON_SCORES)
def test_each_operation_on_scores(expression, name):
    with recurra.backend(name):
        assert_dense(None, function_of("s, b, h, i, j", expression))


CAPTURING = {
    "scalar": (lambda t: lambda s, b, h, i, j: s * t.exp(), ()),
    "head": (lambda t: lambda s, b, h, i, j: s + t[h].sigmoid() * (j - i), (H,)),
    "query": (lambda t: lambda s, b, h, i, j: s * t[b, i], (B, Q)),
    "key": (lambda t: lambda s, b, h, i, j: s + t[h][j], (H, K)),
    "distance": (lambda t: lambda s, b, h, i, j: s + t[i - j], (Q + K,)),
    "pair": (lambda t: lambda s, b, h, i, j: s + t[i, j], (Q, K)),
    "every": (lambda t: lambda s, b, h, i, j: s * t[b, h, i, j], (B, H, Q, K)),
    "buckets": (lambda t: lambda s, b, h, i, j: s + t[-1, (i + j) % 5], (2, 5)),
    "twice": (lambda t: lambda s, b, h, i, j: s + t[i] * t[j] + t.flip(0)[i * j % K], (K,)),
    "by-score": (lambda t: lambda s, b, h, i, j: s + t[(s > 0).long()], (2,)),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", CAPTURING)
def test_gradients_of_captured_tensors(cpu_kernel, kind, threads):
    torch.set_num_threads(threads)
    make, shape = CAPTURING[kind]
    table, given = learned(*shape), tensors(width=70)
    score_mod = make(table)
    if kind == "key":  # a whole axis of indices cannot be applied twice
        expected = dense_attention(*given, causal, lambda s, b, h, i, j: s + table[h, j])
    else:
        expected = dense_attention(*given, causal, score_mod)
    found = [
        with_gradients(ours(given, blocks(causal), score_mod), [*given, table]) for _ in range(2)
    ]
    assert_same(found[0], with_gradients(expected, [*given, table]))
    assert_identical(*found)


def test_an_embedding_and_combined_masks(cpu_kernel):
    embedding = torch.nn.Embedding(9, H).double()
    mask_mod = or_masks(
        and_masks(causal, noop_mask, lambda b, h, i, j: FLAGS[j]), lambda b, h, i, j: i == 3
    )
    given, wanted = tensors(), [embedding.weight]
    found = ours(given, blocks(mask_mod), lambda s, b, h, i, j: s + embedding((i - j) % 9)[h])
    expected = dense_attention(
        *given, mask_mod, lambda s, b, h, i, j: s + wanted[0][(i - j) % 9, h]
    )
    assert_same(with_gradients(found, wanted), with_gradients(expected, wanted))


EDGES = torch.tensor([-7, 0, 0, 3, 11, 30, 31])
GRID = torch.randn(K, K, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(2))
EMBEDDING = torch.nn.Embedding.from_pretrained(GRID[0])
# What is fused, and the same for whole tensors of indices if that differs.
COMPOSITES = {
    "torch.bucketize(i - j, EDGES)": None,
    "torch.bucketize(i * j % 40, EDGES, right=True, out_int32=True)": None,
    "torch.bucketize(s, EDGES / 9) + torch.bucketize(i, EDGES[:0])": None,
    "torch.searchsorted(EDGES[:4], j, side='right') * torch.searchsorted(EDGES, i)": None,
    "torch.as_tensor(i) + torch.as_tensor(i * j, dtype=torch.float64)": None,
    "GRID[i, j][..., 1] + GRID[..., i % 2][j, ..., i]": "GRID[i, j, 1] + GRID[j, i, i % 2]",
    "GRID[:, j][i][0] + GRID[i, :, b][j]": "GRID[i, j, 0] + GRID[i, j, b]",
    "EMBEDDING(j)[b]": "GRID[0, j, b]",
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("expression", COMPOSITES)
def test_searches_and_other_ways_to_index(expression, compiled):
    score_mod, meant = (
        function_of("s, b, h, i, j", f"s + ({own}).double().sin()")
        for own in (expression, COMPOSITES[expression] or expression)
    )
    given = tensors()
    torch.compiler.reset()
    whole = "as_tensor" not in expression or torch.__version__ >= "2.13"
    run = torch.compile(ours, backend="eager", fullgraph=whole) if compiled else ours
    with recurra.backend("cpu"):
        assert_same(run(given, None, score_mod), dense_attention(*given, None, meant))


def test_an_embeddings_padding_gets_no_gradient_under_compile():
    embedding, given = torch.nn.Embedding(K, 1, padding_idx=3).double(), tensors()
    torch.compiler.reset()
    call._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="slow reference"):
        found = torch.compile(ours, backend="eager")(
            given, None, lambda s, b, h, i, j: s + embedding(j)[0]
        )
    grad = with_gradients(found, [embedding.weight])[-1]
    assert grad.flatten().ne(0).tolist() == [row != 3 for row in range(K)]


# Their integers are a query's part plus a key's part in some tiles, or in all.
PLACES_OF_PAIRS = [
    "t[h, i, j]",
    "t[0, j, i]",
    "t[h, i, 99 - j]",
    "t[b, -1 - i, j - 50]",
    "t[h, i, (i - j).clamp(-20, 45)]",
    "t[h, i // 10 - j // 10 + 9, i % 10 - j % 10 + 9]",
    "t[h, i // 50 - j // 50, i % 50 - j % 50]",
    "t[0, 0, (i + j) % 100] + t[0, 1, (i + j) // 64]",
    "t[h, torch.minimum(i, j), torch.maximum(i // 2, j - 3)]",
    "t[0, (i * 2**24 + j) * 2**6 % 97, (i * 2**62 + j * 2**62) % 7]",
    "t[0, 0, (i // 32 < j // 32) + 2 * (i // 32 <= j // 16) + 4 * (i // 32 == j // 32)]",
    "t[h, 0, ORDER[i, j]] + t[h, 1, (i * 0 + 2) * (j - i // 2) // 3]",
]
ORDER = torch.randint(100, (100, 100), generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("expression", PLACES_OF_PAIRS)
def test_tables_that_each_pair_indexes(cpu_kernel, expression, masked):
    table = learned(H, 100, 100)
    score_mod = function_of("t", f"lambda s, b, h, i, j: s + {expression}")(table)
    mask_mod = (lambda b, h, i, j: (j // 11 != 2) & (j + 2 * i > 40)) if masked else None
    assert_dense(mask_mod, score_mod, [table], tensors(70, 100))

    given = [own.detach().float().requires_grad_() for own in tensors(70, 100)]
    found = with_gradients(ours(given, blocks(mask_mod, 70, 100), score_mod), [table])
    expected = dense_attention(*[own.double() for own in given], mask_mod, score_mod)
    torch.testing.assert_close(found[-1], with_gradients(expected, [table])[-1], rtol=0, atol=1e-4)


def test_an_operator_in_place_reaches_every_name_of_the_value(cpu_kernel):
    def score_mod(s, b, h, i, j):
        distance = alias = i - j
        distance *= 2
        return s + alias.double().sin()

    expected = dense_attention(
        *(given := tensors()), None, lambda s, b, h, i, j: s + (2 * (i - j)).double().sin()
    )
    assert_same(ours(given, None, score_mod), expected)


def test_unpacked_coordinates_and_an_expanded_tensor(cpu_kernel):
    places, gain = torch.randn(K, 2, dtype=torch.float64), torch.randn(K, dtype=torch.float64)
    huge, given = gain.expand(2**40, K), tensors()

    def score_mod(s, b, h, i, j):
        (x, y), (u, v) = places[i], places[j]
        return s * huge[i * j, j] - (x - u) ** 2.0 - (y - v) ** 2

    distances = torch.cdist(places, places).square()
    expected = dense_attention(*given, None, lambda s, b, h, i, j: s * gain[j] - distances[i, j])
    assert_same(ours(given, None, score_mod), expected)


@backends
def test_a_16_bit_tables_gradient_is_summed_in_more_bits(name):
    table = torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)
    query = torch.zeros(1, 1, 2000, 4, dtype=torch.bfloat16)
    with recurra.backend(name):
        _, found = recurra.functional.flex_attention(
            *(query, query[:, :, :1], query[:, :, :1]),
            lambda s, b, h, i, j: s + table[i * 0],
            return_aux=AuxRequest(lse=True),
        )
    assert torch.autograd.grad(found.lse.sum(), table)[0] == 2000


def test_a_block_mask_from_inference_mode_serves_training(cpu_kernel):
    with torch.inference_mode():
        block_mask = blocks(causal)
    given = tensors()
    assert_same(
        with_gradients(ours(given, block_mask), given),
        with_gradients(dense_attention(*given, causal), given),
    )


def random_functions(seed):
    """Gives the source of a mask and of a score."""
    draw = random.Random(seed)

    def integer(depth):
        if depth == 0:
            return draw.choice(["i", "j", "(i - j)", "(j - i)", "i", "j", "h", "b"])
        forms = ["({} + {})", "({} - {})", "({} * {})", "torch.minimum({}, {})", "({} + 3)"]
        forms += ["(5 - {})", "({} // 4)", "({} % 6)", "{}.abs()", "PLACES[{} % K]"]
        form = draw.choice([*forms, "{}.clamp(-7, 9)", "(-{})"])
        return form.format(integer(depth - 1), integer(draw.randrange(depth)))

    def flag(depth):
        if depth == 0:
            sign = draw.choice(["<", "<=", ">", ">=", "!=", "<", "=="])
            return f"({integer(draw.randrange(3))} {sign} {integer(draw.randrange(3))})"
        form = draw.choice(["({} & {})", "({} | {})", "({} | {})", "({} ^ {})", "(~{})"])
        return form.format(flag(depth - 1), flag(draw.randrange(depth)))

    def number(depth):
        if depth == 0:
            return draw.choice(
                ["s", "s", f"table[h, {integer(2)} % 11]", f"{integer(1)}.double().cos()"]
            )
        forms = ["({} + {})", "({} * {})", "({} - {} / 3)", "{}.tanh()", "torch.maximum({}, {})"]
        form = draw.choice([*forms, f"torch.where({flag(0)}, {{}}, {{}})"])
        return form.format(number(depth - 1), number(draw.randrange(depth)))

    return flag(draw.randrange(3)), f"s + {number(draw.randrange(4))}"


@pytest.mark.parametrize("seed", range(30))
def test_random_functions_and_masks(cpu_kernel, seed):
    draw, (mask, score), table = random.Random(seed), random_functions(seed), learned(4, 11)
    queries, keys = (draw.choice([1, 5, 31, 33, 70, 129]) for _ in range(2))
    given = tensors(queries, keys, 4, draw.choice([1, 2, 4]), draw.choice([1, 5, 16]))
    score_mod = function_of("table", f"lambda s, b, h, i, j: {score}")(table)
    size = draw.choice([5, 16, 48, 128, (8, 64)])
    assert_dense(function_of("b, h, i, j", mask), score_mod, [table], given, size)


def test_t5s_buckets_are_torchs_to_the_last_bit(cpu_kernel):
    """Each power of two lies on the edge of a bucket."""
    table = learned(32)

    def score_mod(s, b, h, i, j):
        return s + table[(torch.log((i - j).abs().clamp(min=1) / 1.0) / np.log(16) * 8).long()]

    assert_dense(None, score_mod, [table], tensors(70, 70))


def test_a_slope_that_is_infinite_under_the_mask_reaches_nothing(cpu_kernel):
    given, gain = tensors(), learned(H)
    wanted = [*given, gain]
    for name in ("cpu", "reference"):
        with recurra.backend(name):
            found = ours(
                given, blocks(causal), lambda s, b, h, i, j: s * (gain[h] ** 2 * (i - j + 1)).sqrt()
            )
        expected = dense_attention(
            *given,
            causal,
            lambda s, b, h, i, j: s * gain[h].abs() * (i - j + 1).clamp(min=1).double().sqrt(),
        )
        assert_same(with_gradients(found, wanted), with_gradients(expected, wanted))


def test_what_a_function_captures_is_read_at_every_call(cpu_kernel):
    settings, given = {"window": 3, "gain": 0.5}, tensors()
    edges = torch.zeros(K, dtype=torch.int64)

    def mask_mod(b, h, i, j):
        return (i - j).abs() + edges[j] <= settings["window"]

    def score_mod(s, b, h, i, j):
        return s * settings["gain"]

    block_mask = all_partial(mask_mod)
    for change in ({}, {"window": 9}, {"gain": 2.0}, {"gain": 2}, {"gain": -0.0}, {"window": 2.5}):
        settings |= change
        edges.data += FLAGS
        assert_same(
            ours(given, block_mask, score_mod), dense_attention(*given, mask_mod, score_mod)
        )


def test_a_new_closure_and_other_integers_and_lengths_need_no_new_program(cpu_kernel):
    def run(window, length):
        table = torch.randn(length, dtype=torch.float64)
        block_mask = all_partial(lambda b, h, i, j: i - j < window, length, length)
        ours(tensors(length, length), block_mask, lambda s, b, h, i, j: s + table[j] * 0.5)

    run(3, 20)
    lowered = lower._cached.cache_info().misses
    run(3, 20), run(7, 20), run(101, 33)
    assert lowered == lower._cached.cache_info().misses


class Surrogate(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.floor()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


VECTORS = torch.randn(K, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
UNFUSABLE = {
    "s + (VECTORS[i] * VECTORS[j]).sum(-1)": "more than one number|cannot be traced",
    "Surrogate.apply(s)": "autograd.Function",
    "torch.atan(s)": "aten.atan .*has no fused form",
    "s + ((i * j + 1).double().log() * 2).floor()": "could jump",
    "s + (i * j).half().double()": "rounds to torch.float16",
    "s * (2 if isinstance(s, torch.Tensor) else 3)": "ask for a value's type",
}


@pytest.mark.parametrize("expression", UNFUSABLE)
def test_what_cannot_be_fused_gets_the_reference_and_one_warning(expression):
    score_mod = function_of("s, b, h, i, j", expression)
    call._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match=UNFUSABLE[expression]) as caught:
        for _ in range(2):
            assert_dense(causal, score_mod)
    assert len(caught) == 1
    with recurra.backend("cpu"), pytest.raises(RuntimeError, match="cannot run this call"):
        ours(tensors(), None, score_mod)


def test_a_mask_on_float64_times_is_not_rounded():
    times = 1e9 + torch.arange(K, dtype=torch.float64)
    given = tensors(dtype=torch.float32)

    def mask_mod(b, h, i, j):
        return times[j] <= times[i]

    with pytest.warns(RuntimeWarning, match="needs float64"):
        found = ours(given, blocks(mask_mod))
    torch.testing.assert_close(found, dense_attention(*given, causal))

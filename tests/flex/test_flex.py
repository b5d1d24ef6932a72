"""`flex_attention`: its results, its options, and the rest of PyTorch."""

import pytest
import torch
from flexing import H, K, Q, blocks, causal, learned, ours, tensors, with_gradients
from support import (
    assert_accurate,
    assert_identical,
    assert_same,
    each_case,
    each_dtype,
    oracle,
    python,
    relaid,
)
from torch.nn.attention.flex_attention import AuxRequest, BlockMask
from torch.nn.attention.flex_attention import flex_attention as torchs
from torch.utils.checkpoint import checkpoint

import recurra
from recurra._tools.oracle.flex_cases import (
    CASES,
    VARIANTS,
    block_mask_of,
    dense_attention,
)
from recurra.functional import dot_attention, flex_attention


def biased(table):
    return lambda s, b, h, i, j: s.tanh() + table[h, (i - j).clamp(-3, 3)]


@each_dtype
@each_case(CASES)
def test_variants(cpu_kernel, case, dtype):
    assert_accurate(oracle(case, dtype), cpu_kernel)


@each_case(CASES)
def test_variants_on_the_reference_and_on_many_threads(case):
    assert oracle(case, torch.float64).judge("reference").passed
    torch.set_num_threads(7)
    assert oracle(case, torch.float32).judge("cpu").passed


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_results_and_shared_keys_are_torchs(cpu_kernel):
    query, key, value = (t.detach() for t in tensors(heads=4, key_heads=2))
    block_mask, table = blocks(lambda b, h, i, j: j < i - b, heads=4), learned(4, 7).detach()
    given = (query, key[:1], value[:1], biased(table), block_mask, 0.3, True)
    assert_same(flex_attention(*given), torchs(*given))


def test_the_auxiliary_results(cpu_kernel):
    given = query, key, _ = tensors()
    scores = (query @ key.mT / 2).where(torch.ones(Q, K).tril(-1).bool(), -torch.inf)
    block_mask = blocks(lambda b, h, i, j: j < i)
    context, found = flex_attention(*given, None, block_mask, return_aux=AuxRequest(True, True))
    assert_same(found, (scores.logsumexp(-1), scores.amax(-1)))
    assert not context[:, :, 0].any() and not found.max_scores.requires_grad
    assert flex_attention(*given, return_aux=AuxRequest())[1] == (None, None)


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_the_lists_decide_where_the_mask_applies(name):
    """Not at all in a full block; and a block that is not listed is excluded."""
    counts, partial = torch.ones(2, dtype=torch.int32), torch.tensor([[0, 9], [1, -9]]).int()
    lists = (counts, partial, counts, torch.tensor([[2, 0], [0, 0]]).int())
    block_mask = BlockMask((Q, K), *lists, None, None, None, None, (20, 16), causal)

    def meant(b, h, i, j):
        return ((j // 16 == i // 20) & (j <= i)) | (j // 16 == 2 - i // 20 * 2)

    given = tensors()
    with recurra.backend(name):
        found = with_gradients(ours(given, block_mask), given)
    assert_same(found, with_gradients(dense_attention(*given, meant), given))


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("by_score", [False, True])
def test_nothing_that_is_not_seen_reaches_anything(name, poison, by_score):
    given, table = tensors(width=8), learned(H, 7)

    def seen(b, h, i, j):
        return (j % 7 != 2) & (i != 5) & (j <= i + 3)

    def score_mod(s, *indices):
        s = biased(table)(s, *indices)
        return torch.where(seen(*indices), s, -torch.inf) if by_score else s

    def run():
        with recurra.backend(name):
            return with_gradients(
                ours(given, None if by_score else blocks(seen), score_mod), [*given, table]
            )

    clean = run()
    given[0].data[:, :, 5] = poison
    for tensor in given[1:]:
        tensor.data[:, :, 2::7] = tensor.data[:, :, Q + 3 :] = poison
    assert_identical(run(), clean)
    assert not clean[0][:, :, 5].any() and clean[1][:, :, 5].isneginf().all()


def test_a_nan_that_is_seen_shows(cpu_kernel):
    given = tensors()
    given[1].data[0, 1, 9] = torch.nan
    for result in ours(given, blocks(causal)):
        assert result[0, 1, 9:].isnan().all() and result[1].isfinite().all()


def test_dropout_is_that_of_dot_attention(cpu_kernel):
    given, found = tensors(70, 130), []
    for function in (
        lambda: flex_attention(*given, None, blocks(causal, 70, 130), dropout_p=0.3),
        lambda: dot_attention(*given, causal=True, dropout_p=0.3)[0],
        lambda: checkpoint(
            flex_attention,
            *given,
            None,
            blocks(causal, 70, 130),
            dropout_p=0.3,
            use_reentrant=False,
        ),
    ):
        torch.manual_seed(1)
        context = function()
        found.append((context, *torch.autograd.grad(context.sin().sum(), given)))
    assert_same(found[0], found[1])
    assert_identical(found[0], found[2])
    assert not flex_attention(*given, dropout_p=1.0).any()


def test_any_strides_and_each_gradient_alone(cpu_kernel):
    table, block_mask = learned(H, 7), blocks(causal)
    given = [*tensors(width=16), table]
    expected = with_gradients(ours(given[:3], block_mask, biased(table)), given)
    for index, tensor in enumerate(given):
        for other in relaid(tensor.detach()):
            own = [
                other.requires_grad_() if i == index else t.detach() for i, t in enumerate(given)
            ]
            found = with_gradients(ours(own[:3], block_mask, biased(own[3])), [other])
            assert_same(found, (*expected[:2], expected[2 + index]))


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_empty_tensors(queries, keys):
    given = tensors(queries, keys)
    context, log_sums, *grads = with_gradients(ours(given, None, biased(learned(H, 7))), given)
    assert context.shape == given[0].shape and log_sums.isneginf().all()
    assert not any(t.any() for t in (context, *grads))


def test_a_second_derivative():
    table, block_mask = learned(1, 7), blocks(causal, 3, 4, 2, 1)

    def function(query, key, value, table):
        return ours((query, key, value), block_mask, biased(table))

    assert torch.autograd.gradgradcheck(
        function, (*tensors(3, 4, 1, width=2), table), fast_mode=True
    )


def test_autocast(cpu_kernel):
    given, table = tensors(dtype=torch.float32), torch.randn(H, 7, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        found = ours(given, blocks(causal), biased(table))
    expected = ours([t.bfloat16() for t in given], blocks(causal), biased(table))
    assert_identical(
        with_gradients(found, [*given, table]), with_gradients(expected, [*given, table])
    )
    assert [t.dtype for t in found] == [torch.bfloat16, torch.float32]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.shift = torch.nn.Parameter(learned(H, 7)), 2

    def forward(self, query, key, value, block_mask):
        def score_mod(s, b, h, i, j):
            return (
                biased(self.table)(s.to(s.dtype), b, h, i + self.shift, j)
                * self.table[0, i * j % 7]
            )

        return ours((query, key, value), block_mask, score_mod)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph_follows_numbers_and_lengths(compiler):
    torch.compiler.reset()
    layer = Layer()
    compiled = torch.compile(layer, backend=compiler, fullgraph=True)
    for shift, length in [(2, 20), (-1, 20), (3, 33)][: 1 if compiler == "inductor" else 3]:
        given, layer.shift = tensors(length, length), shift
        arguments, wanted = (*given, blocks(causal, length, length)), [*given, layer.table]
        with torch.profiler.profile() as profile:
            found = with_gradients(compiled(*arguments), wanted)
        assert "recurra::flex_attention_backward" in {event.name for event in profile.events()}
        assert_same(found, with_gradients(layer(*arguments), wanted))


@pytest.mark.filterwarnings("ignore:recurra runs flex_attention on its slow")
def test_what_cannot_be_fused_runs_between_compiled_graphs():
    given, vectors = tensors(), learned(K, 2)

    def score_mod(s, b, h, i, j):
        return s + (vectors[i] * vectors[j]).sum(-1)

    compiled = torch.compile(lambda: ours(given, None, score_mod), backend="aot_eager")
    assert_same(compiled(), dense_attention(*given, None, score_mod))


def test_export_and_explain():
    layer, given = Layer(), (*tensors(), None)
    program = torch.export.export(layer, given)
    assert "recurra.flex_attention" in str(program.graph)
    assert_same(program.module()(*given), layer(*given))
    assert "cpu kernel" in recurra.explain(layer, *given)


def test_opcheck():
    calls = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.extend([args] * (func.namespace == "recurra"))
            return func(*args, **kwargs or {})

    block_mask = blocks(causal)
    with Spy():
        Layer()(*tensors(), block_mask)
    arguments = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), calls[0]
    )
    torch.library.opcheck(
        torch.ops.recurra.flex_attention.default,
        arguments,
        test_utils=("test_schema", "test_faketensor"),
    )


def test_what_is_saved_is_linear_in_the_length(cpu_kernel):
    def saved(length):
        variant = VARIANTS["capped_alibi"](length, 1, torch.empty(0), 4)
        block_mask, sizes = block_mask_of(variant, 1, length, "cpu"), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ):
            ours(tensors(length, length, 1), block_mask, variant.score_mod)
        return sum(sizes)

    assert saved(3000) < 10.5 * saved(300)


def test_a_new_variant_needs_no_compiler_and_no_dynamo():
    code = """if True:
        import sys, torch, recurra
        x = torch.randn(1, 1, 5, 4, requires_grad=True)
        y = recurra.functional.flex_attention(x, x, x, lambda s, b, h, i, j: s * (i * j))
        y.sum().backward()
        print("torch._dynamo" in sys.modules, bool(x.grad.any()))
    """
    assert python("-W", "error", "-c", code, PATH="", CXX="").stdout.split() == ["False", "True"]


@pytest.mark.gpu
@pytest.mark.parametrize("dropout_p", [0.0, 1e-9])
def test_on_a_card_it_is_torchs_or_with_dropout_the_reference(dropout_p):
    given = tensors(200, 200, width=32, dtype=torch.float32, device="cuda")
    table = torch.randn(H, 7, device="cuda", requires_grad=True)
    block_mask = blocks(causal, 200, 200, 128, device="cuda")

    class Model(torch.nn.Module):
        def forward(self):
            return ours(given, block_mask, biased(table), dropout_p=dropout_p)

    expected = with_gradients(dense_attention(*given, causal, biased(table)), [*given, table])
    torch.testing.assert_close(
        with_gradients(Model()(), [*given, table]), expected, rtol=1e-3, atol=1e-3
    )
    assert ("reference" if dropout_p else "compiled FlexAttention") in recurra.explain(Model())

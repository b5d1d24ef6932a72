"""The layer mix and its modules. The tables of cases run in test_accuracy.py."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_identical, assert_same, each_case, loss, outcome, pair, relaid

import recurra
from recurra._tools.oracle.mix_cases import MixCase
from recurra._tools.oracle.results import leaves, map_tensors
from recurra.functional import layer_mix
from recurra.nn import ScalarMix, TransparentAttention

SMALL = [MixCase(norm=norm, masked=True) for norm in ("none", "batch", "token")]
each_norm = pytest.mark.parametrize("norm", [False, True, "token"])
REAL = torch.tensor([[1, 1, 1], [1, 0, 0]]).bool()


def random_layers(count=3, device="cpu", shape=(2, 3, 5)):
    made = (torch.randn(shape, dtype=torch.float64) * (1 + i) + i for i in range(count))
    return tuple(layer.to(device).requires_grad_() for layer in made)


def trained(module, device="cpu"):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module.to(device, torch.float64)


def test_any_options(target):
    most = 4 if target.interpreted else 20

    @settings(max_examples=10 if target.interpreted else 60)
    @given(
        st.builds(
            MixCase,
            sources=st.integers(1, most),
            outputs=st.integers(1, most),
            shape=st.tuples(st.lists(st.integers(1, 3), max_size=3), st.integers(3, 70)).map(
                lambda parts: (*parts[0], parts[1])
            ),
            norm=st.sampled_from(["none", "batch", "token"]),
            masked=st.booleans(),
            seed=st.integers(0, 99),
        )
    )
    def check(case):
        stock, ours, arguments = pair(case, target.device)
        assert_same(outcome(ours, arguments), outcome(stock, arguments))

    check()


@each_case(SMALL)
def test_gradcheck(kernel, case):
    _, ours, arguments = pair(case, kernel.device)
    assert torch.autograd.gradcheck(ours, arguments, fast_mode=kernel.interpreted)


def test_weights_are_used_as_given(target):
    layers = [torch.tensor(row, device=target.device) for row in ([1.0, 2.0], [10.0, 20.0])]
    weights = torch.tensor([[1.0, -2.0], [3.0, 0.5]], device=target.device)
    found = layer_mix(layers, weights)
    assert type(found) is tuple and [t.tolist() for t in found] == [[31, 62], [3, 6]]
    assert layer_mix(torch.stack(layers), weights[:, 0]).tolist() == [31, 62]
    assert layer_mix((x[0] for x in layers), weights[:, 1]).tolist() == 3
    assert layer_mix(layers, weights[:, :0]) == ()


def test_complex_layers_run_on_the_reference():
    layers = [torch.tensor([1j]), torch.tensor([2.0])]
    assert layer_mix(layers, torch.tensor([3.0, 1.0])).item() == 2 + 3j
    assert layer_mix(layers, torch.tensor([1j, 1.0])).item() == 1
    with pytest.raises(RuntimeError, match="do_layer_norm"):
        ScalarMix(2, True)(layers)


def test_128_layers_to_32(interpreter):
    stock, ours, arguments = pair(MixCase(sources=128, outputs=32, shape=(3,)))
    assert_same(outcome(ours, arguments), outcome(stock, arguments))


def test_programs_that_take_several_blocks(interpreter):
    stock, ours, arguments = pair(MixCase(sources=2, outputs=1, shape=(67_001,)))
    assert_same(outcome(ours, arguments), outcome(stock, arguments))


@each_case(SMALL)
def test_any_strides(kernel, case):
    _, ours, arguments = pair(case, kernel.device)
    expected = outcome(ours, arguments)
    ours.mask = next(relaid(ours.mask))
    laid = [list(relaid(tensor))[i % 3] for i, tensor in enumerate(arguments)]
    assert_same(outcome(ours, laid), expected)


@each_case(SMALL)
def test_expanded_and_repeated_layers_and_expanded_gradients(kernel, case):
    stock, ours, (weights, first, second, _) = pair(case, kernel.device)
    arguments = (weights, first, second[:1].expand_as(first), first)
    found = (outcome(m, arguments, lambda r: r[0].sum() + loss(r[1].mT)) for m in (ours, stock))
    assert_same(*found)


@each_case(SMALL)
def test_outputs_without_a_gradient_and_frozen_tensors(kernel, case):
    stock, ours, arguments = pair(case, kernel.device)
    expected = outcome(stock, arguments, lambda r: loss(r[1]))[2:]
    for wanted, grad in zip(arguments, expected, strict=True):
        frozen = map_tensors(lambda t, own=wanted: t if t is own else t.detach(), arguments)
        assert_same(outcome(ours, frozen, lambda r: loss(r[1]))[2], grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_embedding_among_16_bit_layers(target, dtype):
    exact = [layer.detach().to(dtype).double() for layer in random_layers(4, target.device)]
    layers = [x.to(dtype if i else torch.float32).requires_grad_() for i, x in enumerate(exact)]
    weights = torch.randn(4, device=target.device, requires_grad=True)
    with torch.autocast(target.device, dtype):
        result = layer_mix(layers, weights)
    grads = torch.autograd.grad(result, [weights, *layers], exact[0].float())
    expected = torch.tensordot(weights.double(), torch.stack(exact), 1)
    torch.testing.assert_close(result, expected.float())
    torch.testing.assert_close(grads[0], (torch.stack(exact) * exact[0]).sum((1, 2, 3)).float())
    torch.testing.assert_close(grads[2], (weights[1] * exact[0]).to(dtype))
    assert layer_mix(layers[1:], weights[1:]).dtype == dtype
    assert layer_mix([exact[0], layers[1]], weights[:2]).dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradient_of_the_weights_sums_millions_of_terms(compiled_kernel, dtype):
    """All are positive, so a running sum in float32 would drift, and one in 16 bits stall."""
    *layers, grad = torch.rand(3, 4_000_037, device=compiled_kernel.device).to(dtype)
    weights = torch.ones(2, device=compiled_kernel.device, requires_grad=True)
    truth = torch.stack([layer.double() @ grad.double() for layer in layers])
    torch.set_num_threads(3)
    first, again = (torch.autograd.grad(layer_mix(layers, weights), weights, grad)[0] for _ in "12")
    assert torch.equal(first, again)
    torch.testing.assert_close(first.double(), truth, rtol=3e-7, atol=0)


@each_norm
def test_nan_in_padding_reaches_nothing(target, norm):
    module, real = trained(ScalarMix(3, norm), target.device), REAL.to(target.device)
    layers = random_layers(3, target.device)

    def run(filler):
        padded = tuple(x.detach().masked_fill(~real[..., None], filler) for x in layers)
        wanted = [*(x.requires_grad_() for x in padded), *module.parameters()]
        result = module(padded, real.long())
        return result, *torch.autograd.grad(loss(result[real]), wanted)

    clean = run(0)
    for filler in (torch.nan, -torch.inf):
        assert_identical(run(filler), clean)
    assert_identical(run(1e9)[1:], clean[1:])


@pytest.mark.parametrize("norm", [False, "token"])
def test_a_nan_stays_in_its_token(target, norm):
    layers = [layer.detach() for layer in random_layers(3, target.device)]
    layers[1][0, 1, 2] = torch.nan
    result = trained(ScalarMix(3, norm), target.device)(layers)
    assert result.isnan().any(-1).nonzero().tolist() == [[0, 1]]


@pytest.mark.parametrize("norm", [True, "token"])
def test_huge_and_constant_layers(target, norm):
    module, (x,) = ScalarMix(1, norm).to(target.device), random_layers(1, target.device)
    x = x.detach().float()
    torch.testing.assert_close(module([x * 1e30]), module([x * 1e3]))
    assert not module([torch.full_like(x, 0.1)]).any()
    assert module([x], torch.zeros_like(REAL).to(target.device)).isfinite().all()


@each_norm
def test_an_empty_batch(target, norm):
    module = trained(TransparentAttention(3, 2, do_layer_norm=norm), target.device)
    first, _, *grads = outcome(module, [random_layers(3, target.device, (0, 3, 5))])
    assert first.shape == (0, 3, 5) and not any(grad.any() for grad in grads)


def test_nothing_but_the_outputs_is_allocated():
    layers, module = [torch.randn(8, 16, 64) for _ in range(9)], ScalarMix(9, True)
    with torch.profiler.profile(profile_memory=True) as profile, recurra.backend("cpu"):
        module(layers).backward(layers[0])
    taken = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert layers[0].nbytes <= taken < 1.1 * layers[0].nbytes


def test_a_layer_past_two_to_the_31(kernel):
    layers = [x.detach().half() for x in random_layers(2, kernel.device)]
    torch.use_deterministic_algorithms(False)  # it would fill the buffer
    buffer = torch.empty(2**31 + 16, dtype=torch.float16, device=kernel.device)
    far = buffer.as_strided((2, 3, 5), (2**31, 5, 1)).copy_(layers[0])
    weights = torch.randn(2, device=kernel.device)
    assert_identical(layer_mix([far, layers[1]], weights), layer_mix(layers, weights))


@each_case(SMALL)
def test_backward_twice_and_higher_derivatives(case):
    _, ours, arguments = pair(case)
    total = sum(result.mul_(2).sum() for result in ours(*arguments))
    assert_identical(*(torch.autograd.grad(total, arguments, retain_graph=True) for _ in "12"))
    assert torch.autograd.gradgradcheck(ours, arguments, fast_mode=True)
    assert torch.autograd.gradcheck(ours, arguments, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("norm", [False, True])
def test_a_checkpoint_of_allennlp(target, norm):
    logits, gamma = torch.tensor([0.5, -1.0, 2.0]).double(), 1.5
    state = {f"scalar_parameters.{k}": logits[k : k + 1] for k in range(3)}
    module = ScalarMix(3, norm).to(target.device, torch.float64)
    module.load_state_dict(state | {"gamma": torch.tensor([gamma])})
    layers, real, expected = random_layers(3, target.device), REAL.to(target.device), 0
    for share, x in zip(logits.softmax(0).tolist(), layers, strict=True):
        if norm:
            x = (x - x[real].mean()) / (x[real].var(correction=0) + 1e-13).sqrt()
        expected = expected + gamma * share * x
    assert_same(module(layers, real), expected)


def test_how_scalar_mix_starts():
    layers = random_layers(2)
    assert_same(ScalarMix(2).double()(layers), (layers[0] + layers[1]) / 2)
    fixed = ScalarMix(2, initial_scalar_parameters=[-100, 0], trainable=False)
    assert not any(parameter.requires_grad for parameter in fixed.parameters())
    assert_same(fixed(layers), layers[1])


def test_transparent_attention(target):
    module, layers = TransparentAttention(3, 4, 0.5), random_layers(3, target.device)
    assert torch.equal(module.layer_weights(), torch.full((3, 4), 1 / 3))
    assert list(module.state_dict()) == ["weight"]
    module = trained(module, target.device)
    for training in (True, False):
        torch.manual_seed(3)
        found = module.train(training)(layers)
        torch.manual_seed(3)
        shares = torch.nn.functional.dropout(module.weight, 0.5, training).softmax(0)
        expected = torch.tensordot(shares.T, torch.stack(layers), 1).unbind()
        assert_same(found, expected)
        assert_same(*(torch.autograd.grad(loss(r), module.weight) for r in (found, expected)))


@pytest.mark.parametrize("module", [ScalarMix(3, "token"), TransparentAttention(3, 2, 0.0)])
def test_copies_explain_compile_and_export(module):
    module, arguments = trained(module), [random_layers()]
    saved = pickle.dumps(module)
    assert b"recurra.nn._" not in saved
    torch._dynamo.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for twin in (copy.deepcopy(module), pickle.loads(saved), compiled):
        assert_identical(outcome(twin, arguments), outcome(module, arguments))
    exported = torch.export.export(module, tuple(arguments)).module()
    assert_identical(leaves(exported(*arguments)), leaves(module(*arguments)))
    assert "cpu kernel" in recurra.explain(module, *arguments)


X, W = torch.ones(2, 3, 5), torch.ones(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layer_mix([], W[:0]), ValueError, r"layers is empty.*layers\[0\]"),
        (lambda: layer_mix(None, W), TypeError, "output_hidden_states"),
        (lambda: layer_mix(3, W), TypeError, "layers must be a sequence"),
        (lambda: layer_mix([X, None, X], W), TypeError, r"layers\[1\] must be a Tensor"),
        (lambda: layer_mix([X, X, X[:1]], W), RuntimeError, r"layers\[2\] has shape \[1, 3, 5\]"),
        (lambda: layer_mix([X, X.to("meta"), X], W), RuntimeError, r"layers\[1\] is on device"),
        (lambda: layer_mix([X, X.long(), X], W), RuntimeError, r"layers\[1\] must have"),
        (lambda: layer_mix([X] * 2, W), RuntimeError, r"weights has shape \[3\].*layers\[2\] is"),
        (lambda: layer_mix([X] * 4, W), RuntimeError, r"layers\[3\] has no weight"),
        (lambda: layer_mix([X] * 3, [1, 1, 1]), TypeError, "weights must be a Tensor"),
        (lambda: layer_mix([X] * 2, X), ValueError, "weights must be"),
        (lambda: layer_mix([X] * 3, W.long()), RuntimeError, "weights must have a floating"),
        (lambda: layer_mix([X] * 3, W.to("meta")), RuntimeError, "weights is on device"),
        (lambda: ScalarMix(0), ValueError, "mixture_size"),
        (lambda: ScalarMix(2, "batch"), ValueError, "do_layer_norm"),
        (lambda: ScalarMix(2, False, [1.0]), ValueError, "initial_scalar_parameters"),
        (lambda: ScalarMix(2, False, 1.0), TypeError, "initial_scalar_parameters"),
        (lambda: ScalarMix(2)([X] * 3), RuntimeError, r"mixture_size is 2: tensors\[2\]"),
        (lambda: ScalarMix(1)([X], REAL.T), RuntimeError, r"mask must have shape \[2, 3\]"),
        (lambda: ScalarMix(1)([X], REAL.float()), RuntimeError, "mask must have a bool"),
        (lambda: ScalarMix(1, True)([W[0]]), ValueError, "at least one dimension"),
        (lambda: TransparentAttention(2, 0), ValueError, "num_outputs"),
        (lambda: TransparentAttention(2, 1, 1.5), ValueError, "dropout"),
        (lambda: TransparentAttention(2, 1)([X]), RuntimeError, r"num_sources is 2: layers\[1\]"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()

"""The modules for a decoder, against their papers' equations."""

import copy
import pickle

import pytest
import torch
from support import assert_identical, assert_same, loss, outcome

import recurra
from recurra.nn import AdditiveAttention, LocationSensitiveAttention, LuongAttention

LENGTHS = torch.tensor([7, 4])
REAL = torch.arange(7) < LENGTHS[:, None]
MODULES = {
    "bahdanau": lambda: AdditiveAttention(5, 6, 8),
    "heads": lambda: AdditiveAttention(5, 6, 8, num_heads=2),
    "dot": lambda: LuongAttention(6, 6),
    "general": lambda: LuongAttention(5, 6, "general", "monotonic", window=2),
    "concat": lambda: LuongAttention(5, 6, "concat", "predictive", window=2),
}
each_module = pytest.mark.parametrize("name", MODULES)


def made(name, device="cpu"):
    module = MODULES[name]().to(device, torch.float64)
    shapes = ((2, 3, module.query_dim), (2, 7, 6))
    return module, *(
        torch.randn(s, dtype=torch.float64).to(device).requires_grad_() for s in shapes
    )


def equations(module, query, memory):
    heads, real = module.num_heads, REAL.to(query.device)[:, None, None]
    keys = module.key_proj(memory) if hasattr(module, "key_proj") else memory
    if module.weight is None:
        scores = (query @ keys.mT)[:, None]
    else:
        terms = torch.tanh(module.query_proj(query)[:, :, None] + keys[:, None]) * module.weight
        scores = terms.unflatten(-1, (heads, -1)).sum(-1).permute(0, 3, 1, 2)
    local, gaussian = getattr(module, "local", None), 1
    if local:
        center = torch.arange(3, device=query.device)[:, None]
        if local == "predictive":
            share = module.center_out(module.center_proj(query).tanh()).sigmoid()
            center = (LENGTHS.to(query.device)[:, None, None] * share)[:, None]
        distance = torch.arange(7, device=query.device) - center
        real = real & (distance.abs() <= module.window)
        if local == "predictive":
            gaussian = torch.exp(-(distance**2) / (2 * (module.window / 2) ** 2))
    weights = scores.masked_fill(~real, -torch.inf).softmax(-1) * gaussian
    context = torch.einsum("bhqk,bkhd->bqhd", weights, memory.unflatten(-1, (heads, -1)))
    return context.flatten(2), weights.squeeze(1)


def gradients(result, module, *inputs):
    return *result, *torch.autograd.grad(loss(result), [*inputs, *module.parameters()])


@each_module
def test_the_equations(target, name):
    module, query, memory = made(name, target.device)
    expected = gradients(equations(module, query, memory), module, query, memory)
    assert_same(gradients(module(query, memory, LENGTHS), module, query, memory), expected)


@each_module
def test_every_way_to_give_padding_keeps_nan_out(name):
    module, query, memory = made(name)
    expected = gradients(module(query, memory, LENGTHS), module, query, memory)
    memory = memory.detach().masked_fill(~REAL[..., None], torch.nan).requires_grad_()
    for call in (
        lambda: module(query, memory, [7, 4]),
        lambda: module(query, memory, mask=REAL),
        lambda: module(query, memory, mask=REAL[:, None].expand(2, 3, 7)),
        lambda: module(query, module.prepare(memory, LENGTHS.int())),
        lambda: module(query, module.prepare(memory, mask=REAL), mask=torch.ones_like(REAL)),
    ):
        assert_same(gradients(call(), module, query, memory), expected)
        with torch.no_grad():
            assert_same(call(), expected[:2])


@each_module
def test_steps_on_a_prepared_memory(target, name):
    module, query, memory = made(name, target.device)
    expected = gradients(module(query, memory, LENGTHS), module, query, memory)
    prepared = module.prepare(memory, LENGTHS)
    at = [{"position": t} if isinstance(module, LuongAttention) else {} for t in range(3)]
    contexts, weights = zip(
        *(module(query[:, t], prepared, **at[t]) for t in range(3)), strict=True
    )
    found = torch.stack(contexts, 1), torch.stack(weights, -2)
    assert_same(gradients(found, module, query, memory), expected)
    beams = torch.tensor([1, 1, 0], device=target.device)
    with torch.no_grad():
        context, none = module(query[beams], prepared.select(beams), need_weights=False)
    assert none is None
    assert_same(context, expected[0][beams])


def test_location_sensitive_attention(target):
    module = LocationSensitiveAttention(5, 6, 8, 3, 5).to(target.device, torch.float64)
    _, query, memory = made("bahdanau", target.device)
    prepared, history, found, expected = module.prepare(memory, LENGTHS), None, [], []
    previous = cumulative = memory.new_zeros(2, 7)
    for t in range(3):
        context, weights, history = module(query[:, t], prepared, history=history)
        found += [context, weights]
        features = module.location_conv(torch.stack([previous, cumulative], 1)).mT
        inside = module.query_proj(query[:, t, None]) + module.key_proj(memory)
        scores = torch.tanh(inside + module.location_proj(features)) @ module.weight
        previous = scores.masked_fill(~REAL.to(target.device), -torch.inf).softmax(-1)
        cumulative = cumulative + previous
        expected += [(previous[..., None] * memory).sum(1), previous]
    assert_same(*(gradients(result, module, query, memory) for result in (found, expected)))


def test_the_cumulative_weights_keep_growing_in_16_bits():
    module, history = LocationSensitiveAttention(5, 6, 8).bfloat16(), None
    query, memory = torch.randn(1, 5).bfloat16(), torch.randn(1, 2, 6).bfloat16()
    with torch.no_grad():
        for _ in range(600):
            *_, history = module(query, memory, history=history)
    assert history[0, 1].sum().item() == pytest.approx(600, rel=0.005)


def test_predicted_centres_under_a_growing_mask():
    module, query, memory = made("concat")
    mask = torch.ones(2, 3, 7).tril(2).bool()
    steps = [module(query[:, t], memory, mask=mask[:, t])[0] for t in range(3)]
    assert_same(module(query, memory, mask=mask)[0], torch.stack(steps, 1))


def test_dropout_acts_only_in_training():
    module, query, memory = (
        AdditiveAttention(5, 6, 8, dropout=0.5),
        torch.randn(9, 5),
        torch.randn(9, 7, 6),
    )
    assert not module(query, memory)[1].all() and module.eval()(query, memory)[1].all()


@each_module
def test_copies_explain_and_the_meta_device(name):
    module, *arguments = made(name)
    saved = pickle.dumps(module)
    assert b"recurra.nn._" not in saved
    for twin in (copy.deepcopy(module), pickle.loads(saved)):
        assert_identical(outcome(twin, arguments), outcome(module, arguments))
    assert "cpu kernel" in recurra.explain(module, *arguments)
    assert module.to("meta")(*(t.to("meta") for t in arguments), LENGTHS)[0].shape == (2, 3, 6)


def test_state_dicts_keep_their_keys():
    keys = {name: set(make().state_dict()) for name, make in MODULES.items()}
    projections = {"weight", "query_proj.weight", "key_proj.weight"}
    assert keys["bahdanau"] == keys["heads"] == projections | {"key_proj.bias"}
    assert keys["dot"] == set() and keys["general"] == {"key_proj.weight"}
    assert keys["concat"] == projections | {"center_proj.weight", "center_out.weight"}
    location = {"location_conv.weight", "location_proj.weight"}
    assert set(LocationSensitiveAttention(1, 1).state_dict()) == projections | location


@each_module
def test_compile_and_autocast(name):
    module, query, memory = made(name)
    torch._dynamo.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    found, expected = (m(query, memory, LENGTHS) for m in (compiled, module))
    assert_same(*(gradients(result, module, query, memory) for result in (found, expected)))
    with torch.autocast("cpu"):
        context = module.float()(query.float(), memory.float(), LENGTHS)[0]
    assert context.dtype == torch.bfloat16
    torch.testing.assert_close(context.double(), expected[0], rtol=0, atol=0.1)


QUERY, MEMORY = torch.ones(2, 5), torch.ones(2, 7, 6)
BAHDANAU, LOCATION = AdditiveAttention(5, 6, 8), LocationSensitiveAttention(5, 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: AdditiveAttention(5, 6, 0), ValueError, "attn_dim"),
        (lambda: AdditiveAttention(5, 6, 8, 4), ValueError, "key_dim = 6 must be divisible"),
        (lambda: AdditiveAttention(5, 6, 8, dropout=2), ValueError, "dropout"),
        (lambda: LuongAttention(5, 6), ValueError, "query_dim = key_dim"),
        (lambda: LuongAttention(5, 5, "cosine"), ValueError, "score"),
        (lambda: LuongAttention(5, 5, local="near"), ValueError, "local"),
        (lambda: LuongAttention(5, 5, local="predictive", window=0), ValueError, "window"),
        (lambda: LocationSensitiveAttention(5, 6, kernel_size=4), ValueError, "kernel_size"),
        (lambda: BAHDANAU(QUERY[0], MEMORY), ValueError, "query must be"),
        (lambda: BAHDANAU(MEMORY, MEMORY), RuntimeError, "query_dim = 5"),
        (lambda: BAHDANAU(QUERY, MEMORY[..., :5]), RuntimeError, "key_dim = 6"),
        (lambda: BAHDANAU(QUERY[:1], MEMORY), RuntimeError, "query .* and memory"),
        (lambda: BAHDANAU(QUERY, MEMORY, [8, 1]), ValueError, "lengths must lie"),
        (lambda: BAHDANAU(QUERY, MEMORY, mask=REAL.T), RuntimeError, "mask must have shape"),
        (lambda: BAHDANAU(QUERY, MEMORY, mask=REAL.int()), RuntimeError, "mask must have dtype"),
        (lambda: BAHDANAU(QUERY, BAHDANAU.prepare(MEMORY), LENGTHS), ValueError, "lengths must be"),
        (lambda: MODULES["general"]()(QUERY, MEMORY), ValueError, "position is needed"),
        (lambda: MODULES["general"]()(QUERY, MEMORY, position=-1), ValueError, "position"),
        (lambda: LOCATION(QUERY[:, None], MEMORY), ValueError, "query must be"),
        (lambda: LOCATION(QUERY, MEMORY, history=QUERY), RuntimeError, "history"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()

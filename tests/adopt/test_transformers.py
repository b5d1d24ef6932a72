"""`attn_implementation="recurra"` against "eager", on small random models."""

import copy

import pytest
import torch
from support import python

from recurra._core import routing

hf = pytest.importorskip("transformers")
adapter = pytest.importorskip("recurra.transformers")

COMMON = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 4}
BART = {"d_model": 16, "decoder_start_token_id": 2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
ENCODERS = {
    "bert": SIZES,
    "albert": SIZES | {"embedding_size": 8},
    "electra": SIZES | {"embedding_size": 8},
    "distilbert": {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2},
    "modernbert": SIZES | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}
DECODERS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "gemma": GROUPED,
    "gemma2": GROUPED
    | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
    "mistral": GROUPED | {"sliding_window": 5},
}
PAIRS = {
    "bart": BART,
    "mbart": BART,
    "t5": {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 16,
        "num_layers": 2,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
}
EVERY = ENCODERS | DECODERS | PAIRS
LENGTH, PADDING = 19, 6


def models(name, **more):
    """Large weights make the softmax uneven, so that a wrong mask or bias shows."""
    kind = "MaskedLM" if name in ENCODERS else "CausalLM" if name in DECODERS else "Seq2SeqLM"
    build, found = getattr(hf, f"AutoModelFor{kind}").from_config, []
    for implementation in ("eager", "recurra"):
        config = hf.AutoConfig.for_model(name, **COMMON, **copy.deepcopy(EVERY[name]), **more)
        found.append(build(config, attn_implementation=implementation).eval())
    for parameter in found[0].parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    found[1].load_state_dict(found[0].state_dict())
    return found


def batch(side):
    tokens, mask = torch.randint(3, 50, (2, LENGTH)), torch.ones(2, LENGTH, dtype=torch.int64)
    if side:
        mask[1, slice(PADDING) if side == "left" else slice(-PADDING, None)] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}


@pytest.fixture(params=["short", "long"])
def is_long(request, monkeypatch):
    """Long inputs take other paths, and so do these once they count as long."""
    if request.param == "long":
        monkeypatch.setattr(adapter, "_FEWEST_QUERIES", 2)
    return request.param == "long"


def results(model, given):
    more = {"decoder_input_ids": given["input_ids"]} if model.config.is_encoder_decoder else {}
    logits = model(**given, **more).logits[given.get("attention_mask", given["input_ids"]) > 0]
    parameters = list(model.parameters())
    return logits, torch.autograd.grad(logits.sin().mean(), parameters, materialize_grads=True)


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("name", EVERY)
def test_logits_and_gradients(name, side, is_long):
    (eager, ours), given, routes = models(name), batch(side), []
    with routing.observe(lambda _, route: routes.append(route.backend)):
        assert_near(results(ours, given), results(eager, given))
    sparse = name in ("modernbert", "mistral") or (side and name in DECODERS)
    assert ("cpu" in routes) == bool(name in ("gemma2", "t5") or (is_long and sparse))
    assert routes and "reference" not in routes


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS | PAIRS)
def test_generation_from_a_cache(name, cache, is_long):
    given = batch("left")
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    expected, found = (m.generate(**given, **options).logits for m in models(name))
    assert_near(found, expected)


def test_a_second_chunk_and_packed_documents(is_long):
    tokens, found = batch(None)["input_ids"], []
    positions = torch.cat([torch.arange(7), torch.arange(LENGTH - 7)])[None]
    for model in models("mistral"):
        cache = model(tokens[:, :8]).past_key_values
        chunk = model(tokens[:, 8:], past_key_values=cache).logits
        found.append((chunk, model(tokens, position_ids=positions, use_cache=False).logits))
    assert_near(*found)


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_dropout_runs_on_the_kernel(name):
    """With so little of it, the results are those of evaluation."""
    (eager, ours), given, routes = models(name), batch("right"), []
    for module in ours.modules():
        if type(module).__name__.endswith("Attention"):
            module.training = True
            for own in (
                child for child in module.children() if isinstance(child, torch.nn.Dropout)
            ):
                own.p = 1e-9
            if isinstance(getattr(module, "dropout", None), float):
                module.dropout = 1e-9
    with routing.observe(lambda _, route: routes.append(route.backend)):
        assert_near(results(ours, given), results(eager, given))
    assert set(routes) == {"cpu"}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("splinter", SIZES), ("pegasus_x", BART | {"block_size": 4}), ("doge", GROUPED)],
)
@pytest.mark.parametrize("side", [None, "right"])
def test_models_that_would_misread_a_skipped_mask_or_a_block_mask(name, sizes, side, is_long):
    given, found = batch(side), []
    given |= {"decoder_input_ids": given["input_ids"]} if name == "pegasus_x" else {}
    for implementation in ("eager", "recurra"):
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(name, **COMMON, **sizes, initializer_range=0.3)
        model = hf.AutoModel.from_config(config, attn_implementation=implementation).eval()
        found.append(model(**given).last_hidden_state[given["attention_mask"] > 0])
    assert_near(*found)


def test_a_compiled_model(is_long):
    (eager, ours), given = models("gemma2"), batch("left")
    assert_near(
        results(torch.compile(ours, backend="aot_eager", fullgraph=True), given),
        results(eager, given),
    )


def test_a_sink_is_one_more_score():
    query, key, value = torch.randn(3, 1, 2, 5, 4, dtype=torch.float64)
    sinks = torch.randn(2, dtype=torch.float64)
    scores = (query @ key.mT / 2).masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf)
    weights = torch.cat([scores, sinks.view(1, 2, 1, 1).expand(1, 2, 5, 1)], -1).softmax(-1)
    found = hf.AttentionInterface()["recurra"](
        torch.nn.Module(), query, key, value, None, s_aux=sinks
    )
    torch.testing.assert_close(found[0].transpose(1, 2), weights[..., :-1] @ value)


def test_a_model_with_attention_of_its_own_is_refused():
    config = hf.AutoConfig.for_model("bloom", hidden_size=8, n_layer=1, n_head=1, **COMMON)
    with pytest.raises(ValueError, match="recurra"):
        hf.AutoModel.from_config(config, attn_implementation="recurra")(**batch(None))


def test_without_transformers_the_import_says_what_to_install():
    code = "import sys; sys.modules['transformers'] = None; import recurra, recurra.transformers"
    assert "pip install 'recurra[transformers]'" in python("-c", code, status=1).stderr

"""`attn_implementation="recurra"` against "eager", with real weights."""

import pytest
import torch
import transformers

import recurra
import recurra.transformers

TEXT = "The river rose overnight, and by morning the lower fields were under water. "


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-bert/bert-base-uncased", "MaskedLM"),
        ("openai-community/gpt2", "CausalLM"),
        ("google-t5/t5-small", "Seq2SeqLM"),
    ],
)
def test_logits_gradients_and_generation(name, kind, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    given = tokenizer([TEXT * 18, TEXT * 3], padding=True, return_tensors="pt")
    more = {"decoder_input_ids": given["input_ids"]} if kind == "Seq2SeqLM" else {}
    found = []
    for implementation in ("eager", "recurra"):
        load = getattr(transformers, f"AutoModelFor{kind}").from_pretrained
        model = load(name, attn_implementation=implementation)
        real = given["attention_mask"] > 0
        logits = model(**given, **more).logits[real]
        torch.nn.functional.cross_entropy(logits, given["input_ids"][real].roll(-1)).backward()
        gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        generates = kind != "MaskedLM" and side == "left"
        tokens = model.generate(**given, max_new_tokens=8).tolist() if generates else None
        found.append((logits.detach().log_softmax(-1), gradient, tokens))
    (*expected, tokens), (*ours, own_tokens) = found
    for own, theirs in zip(ours, expected, strict=True):
        assert (own - theirs).norm() <= 1e-3 * theirs.norm()
    assert own_tokens == tokens
    if kind != "MaskedLM":
        assert "cpu kernel" in recurra.explain(model, **given, **more)

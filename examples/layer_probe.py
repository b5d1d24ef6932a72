"""Learns which layers of a frozen pretrained encoder serve two tasks, and plots their weights.

    pip install transformers matplotlib
    python examples/layer_probe.py [--model NAME] [--plot FILE]

The text is Python's own manual, and the labels are made from it: whether a token is long, which its
embedding can tell, and whether it was swapped for a random one, which takes its context.
"""

from __future__ import annotations

import argparse
import re
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange
from transformers import AutoModel, AutoTokenizer

from recurra.nn import ScalarMix

SENTENCES, HELD_OUT, BATCH, STEPS = 640, 128, 32, 400


def encode(name: str) -> tuple[tuple[Tensor, ...], Tensor, dict[str, Tensor]]:
    """The encoder's hidden states, the mask of real tokens, and each task's labels."""
    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,-]{40,160}\.", text)))
    chosen = [sentences[i] for i in torch.randperm(len(sentences))[:SENTENCES].tolist()]
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = tokenizer(chosen, padding=True, truncation=True, max_length=24, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    words = ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
    swapped = words & (torch.rand(ids.shape) < 0.2)
    ids[swapped] = ids[words][torch.randint(int(words.sum()), (int(swapped.sum()),))]
    long = [[len(token) > 4 for token in tokenizer.convert_ids_to_tokens(row)] for row in ids]
    with torch.no_grad():
        output = AutoModel.from_pretrained(name)(ids, mask, output_hidden_states=True)
    return output.hidden_states, words, {"long token": torch.tensor(long), "swapped token": swapped}


def probe(layers: tuple[Tensor, ...], words: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """The learned weights of the layers, and the accuracy on sentences that were held out."""
    mix, head = ScalarMix(len(layers), do_layer_norm="token"), nn.Linear(layers[0].shape[-1], 1)
    optimiser = torch.optim.Adam(head.parameters(), lr=2e-3)
    optimiser.add_param_group({"params": mix.parameters(), "lr": 0.03})

    def logits(rows: slice) -> Tensor:
        mixed = mix([layer[rows] for layer in layers])
        return head(mixed).squeeze(-1)[words[rows]]  # type: ignore[no-any-return]

    for _ in trange(STEPS, leave=False, disable=None):
        first = int(torch.randint(HELD_OUT, len(labels) - BATCH + 1, ()))
        rows = slice(first, first + BATCH)
        truth = labels[rows][words[rows]].float()
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits(rows), truth).backward()
        optimiser.step()
    with torch.no_grad():
        right = (logits(slice(HELD_OUT)) > 0) == labels[:HELD_OUT][words[:HELD_OUT]]
        return mix.layer_weights(), float(right.float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="or a folder")
    parser.add_argument("--plot", default="layer-weights.png")
    options = parser.parse_args()
    torch.manual_seed(0)
    layers, words, tasks = encode(options.model)

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="layer (0 is the embedding)", ylabel="weight")
    for task, labels in tasks.items():
        weights, accuracy = probe(layers, words, labels)
        share = float(labels[:HELD_OUT][words[:HELD_OUT]].float().mean())
        print(f"{task}: {accuracy:.1%} right, where guessing gets {max(share, 1 - share):.1%}")
        print("  layer weights:", *(f"{weight:.2f}" for weight in weights.tolist()))
        axes.plot(weights.tolist(), marker="o", label=task)
    axes.set_title(options.model, fontsize=10)
    axes.legend(frameon=False)
    figure.savefig(options.plot, dpi=100)
    print("Wrote", options.plot)


if __name__ == "__main__":
    main()

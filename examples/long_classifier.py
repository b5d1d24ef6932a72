"""Trains a small Longformer-style classifier: on `flex_attention`, and with the dense mask.

Both start from the same weights and see the same batches, so their losses should be the same. The
task is to tell, from its bytes, whether an excerpt is Python's language reference or its code.
"""

from __future__ import annotations

import argparse
import copy
import inspect
import time
from collections.abc import Callable, Sequence
from functools import partial
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from recurra.functional import flex_attention

BATCH, WIDTH, HEADS, LAYERS, WINDOW = 4, 128, 4, 2, 32
SUMMARY = 256  # the token that comes first, and gives the class
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def longformer(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return ((i - j).abs() <= WINDOW) | (i == 0) | (j == 0)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.join = nn.Linear(WIDTH, WIDTH)
        inner = (nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), *inner)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.join(attend(query, key, value).transpose(1, 2).flatten(2))
        return torch.add(x, self.feed(x))


class Classifier(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SUMMARY + 1, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(length, WIDTH))
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2))

    def forward(self, tokens: Tensor, attend: Attend) -> Tensor:
        x = self.embedding(tokens) + self.positions
        for layer in self.layers:
            x = layer(x, attend)
        logits: Tensor = self.head(x[:, 0])
        return logits


def batch_of(texts: Sequence[bytes], length: int) -> tuple[Tensor, Tensor]:
    classes, rows = torch.arange(BATCH) % len(texts), []
    for text in (texts[own] for own in classes):
        start = int(torch.randint(len(text) - length, ()))
        rows.append([SUMMARY, *text[start : start + length - 1]])
    return torch.tensor(rows), classes


def main(arguments: Sequence[str] | None = None) -> Tensor:
    """Gives (updates, dense or sparse, loss or seconds)."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=40, help="(default: %(default)s)")
    parser.add_argument("--length", type=int, default=2048, help="(default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.updates < 1 or not 2 <= options.length <= 16384:
        parser.error("--updates must be positive, and --length between 2 and 16384")
    texts = ["".join(topics.values()).encode(), inspect.getsource(argparse).encode()]
    sizes = (longformer, None, None, options.length, options.length, "cpu")
    attends: list[Attend] = [
        partial(scaled_dot_product_attention, attn_mask=create_mask(*sizes)),
        partial(flex_attention, block_mask=create_block_mask(*sizes)),
    ]
    torch.manual_seed(0)
    models = [first := Classifier(options.length), copy.deepcopy(first)]
    optimisers = [torch.optim.Adam(model.parameters(), 3e-4) for model in models]

    history = torch.zeros(options.updates, 2, 2)
    print("update  dense loss  sparse loss")
    for update, row in enumerate(history, 1):
        tokens, classes = batch_of(texts, options.length)
        for own, model, optimiser, attend in zip(row, models, optimisers, attends, strict=True):
            start = time.perf_counter()
            optimiser.zero_grad()
            (loss := cross_entropy(model(tokens, attend), classes)).backward()
            optimiser.step()
            own[0], own[1] = loss.item(), time.perf_counter() - start
        if update % 5 == 0:
            print(f"{update:6}  {row[0, 0]:10.5f}  {row[1, 0]:11.5f}")
    dense, sparse = history[..., 1].median(0).values.tolist()
    print(f"The losses differ by at most {history[..., 0].diff().abs().max():.1e}.")
    print(f"An update takes {sparse:.2f} s, against {dense:.2f} s: {dense / sparse:.1f}x.")
    return history


if __name__ == "__main__":
    main()

"""A small ELMo: trains a bidirectional language model, and mixes its frozen layers for a tagger.

The language is generated. Its nouns and verbs share their stems and endings, so only the context
tells them apart. The language model reads many sentences, and the tagger few.
"""

from __future__ import annotations

import argparse
import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange

import recurra

TAGS = ["edge", "determiner", "adjective", "subject", "verb", "object", "preposition", "place"]
STEMS = [a + b + c for a in "bdkmst" for b in "aiu" for c in "lnr"]
WORDS = ["#", "ze", "zo", "op", "ex", *(stem + end for stem in STEMS for end in ("", "s", "y"))]
# (words, letters), with 0 after a word's end.
SPELLINGS = torch.tensor([[ord(letter) for letter in word.ljust(5, "\0")] for word in WORDS])
IGNORED = -100


def sentence(chance: random.Random) -> list[tuple[str, str]]:
    """Words and tags. A determiner agrees in number with its noun, and a verb with its subject."""

    def phrase(role: str, plural: bool) -> list[tuple[str, str]]:
        adjectives = [(chance.choice(STEMS) + "y", "adjective") for _ in range(chance.randrange(3))]
        noun = (chance.choice(STEMS) + "s" * plural, role)
        return [
            *[("zo" if plural else "ze", "determiner")] * chance.randrange(2),
            *adjectives,
            noun,
        ]

    def places() -> list[tuple[str, str]]:
        if chance.random() > 0.4:
            return []
        preposition = (chance.choice(["op", "ex"]), "preposition")
        return [preposition, *phrase("place", chance.random() < 0.5), *places()]

    plural = chance.random() < 0.5
    words = [
        *phrase("subject", plural),
        *places(),
        (chance.choice(STEMS) + "s" * (not plural), "verb"),
    ]
    words += [*phrase("object", chance.random() < 0.5), *places()]
    return [("#", "edge"), *words, ("#", "edge")]


def corpus(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Words and tags, (B, T), with IGNORED for padding."""
    chance = random.Random(seed)
    sentences = [sentence(chance) for _ in range(count)]
    words, tags = (
        pad_sequence(
            [torch.tensor([names.index(p[i]) for p in s]) for s in sentences], True, IGNORED
        )
        for i, names in enumerate((WORDS, TAGS))
    )
    return words, tags


def backwards(x: Tensor, lengths: Tensor) -> Tensor:
    """Each sentence reversed, with its padding still at the end."""
    places = (lengths[:, None] - 1 - torch.arange(x.shape[1])) % x.shape[1]
    return x[torch.arange(len(x))[:, None], places]


class Elmo(nn.Module):
    """Each direction is a stack by itself, so that neither sees the word that it predicts."""

    def __init__(self, width: int = 32, cells: int = 128) -> None:
        super().__init__()
        self.letters = nn.Embedding(128, 16)
        self.filters = nn.ModuleList(nn.Conv1d(16, 32, size) for size in (1, 2, 3))
        self.projection, self.softmax = nn.Linear(3 * 32, width), nn.Linear(width, len(WORDS))
        options: dict[str, Any] = {"proj_size": width, "cell_clip": 3.0, "proj_clip": 3.0}
        self.lstms = nn.ModuleList(
            recurra.nn.LSTM(width, cells, batch_first=True, **options) for _ in range(4)
        )

    def forward(self, words: Tensor) -> list[Tensor]:
        """Three layers, each (B, T, 2 * width): the characters', and the two LSTMs'."""
        letters, lengths = self.letters(SPELLINGS).mT, (words != IGNORED).sum(1)
        features = torch.cat([own(letters).amax(-1).relu() for own in self.filters], -1)
        tokens = self.projection(features)[words.clamp(min=0)]
        directions = []
        for index, turn in enumerate((lambda x, _: x, backwards)):
            lower, upper = self.lstms[2 * index], self.lstms[2 * index + 1]
            first = lower(turn(tokens, lengths), lengths=lengths)[0]
            second = first + upper(first, lengths=lengths)[0]
            directions.append([tokens, turn(first, lengths), turn(second, lengths)])
        return [torch.cat(pair, -1) for pair in zip(*directions, strict=True)]

    def loss(self, words: Tensor) -> Tensor:
        ahead, behind = (self.softmax(half).mT for half in self(words)[-1].chunk(2, -1))
        earlier = words[:, :-1].masked_fill(words[:, 1:] == IGNORED, IGNORED)
        return (
            cross_entropy(ahead[..., :-1], words[:, 1:]) + cross_entropy(behind[..., 1:], earlier)
        ) / 2


def pretrain(steps: int) -> Elmo:
    elmo = Elmo()
    optimiser, losses = torch.optim.Adam(elmo.parameters(), 5e-3), []
    for step in trange(steps, leave=False, disable=None):
        optimiser.zero_grad()
        losses.append(elmo.loss(corpus(32, 100 + step)[0]))
        losses[-1].backward()
        optimiser.step()
    print(f"perplexity: {losses[0].exp():.1f} at first, {losses[-1].exp():.1f} after {steps} steps")
    return elmo.eval().requires_grad_(False)


def tag(elmo: Elmo, chosen: list[int]) -> tuple[float, list[float]]:
    """A linear tagger on a mix of some layers. Gives its accuracy on new sentences, and the mix."""
    mix, linear = recurra.nn.ScalarMix(len(chosen), do_layer_norm=True), nn.Linear(64, len(TAGS))
    optimiser = torch.optim.Adam([*mix.parameters(), *linear.parameters()], 3e-2)
    (words, tags), (new_words, new_tags) = corpus(100, 0), corpus(500, 1)
    layers, new_layers = ([own[i] for i in chosen] for own in (elmo(words), elmo(new_words)))
    for _ in range(300):
        optimiser.zero_grad()
        cross_entropy(linear(mix(layers, words != IGNORED)).mT, tags).backward()
        optimiser.step()
    real = new_words != IGNORED
    guesses = linear(mix(new_layers, real)).argmax(-1)
    return float((guesses == new_tags)[real].float().mean()), mix.layer_weights().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help="of the language model's training")
    if (steps := parser.parse_args().steps) < 1:
        parser.error("--steps must be at least 1")
    torch.manual_seed(0)
    elmo = pretrain(steps)
    for name, chosen in (("characters", [0]), ("LSTM 1", [1]), ("LSTM 2", [2]), ("mix", [0, 1, 2])):
        accuracy, weights = tag(elmo, chosen)
        print(f"{name:11} {accuracy:.1%} of tags right")
    print("the mix's weights:", *(f"{weight:.2f}" for weight in weights))


if __name__ == "__main__":
    main()

"""Parallel text, vocabularies and batches."""

from __future__ import annotations

import random
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

PAD, UNKNOWN, START, END = range(4)
Sentence = list[str]
Pair = tuple[Sentence, Sentence]


class InputError(Exception):
    """Something that the user can put right."""


def read_sentences(path: Path, encoding: str) -> list[Sentence]:
    """One for each line, split at spaces."""
    try:
        text = path.read_text(encoding)
        if "\0" in text:  # UTF-16 can pass for UTF-8
            raise UnicodeError("it holds NUL characters")
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text ({error}); pass --encoding") from None
    except LookupError as error:
        raise InputError(f"--encoding: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    text = unicodedata.normalize("NFC", text.replace("\ufeff", ""))
    return [line.split() for line in text.removesuffix("\n").split("\n")]


def read_pairs(source: Path, target: Path, encoding: str = "utf-8") -> list[Pair]:
    """Leaves out each pair with a blank side."""
    sources, targets = read_sentences(source, encoding), read_sentences(target, encoding)
    if any(sources[len(targets) :]) or any(targets[len(sources) :]):
        raise InputError(f"{source} has {len(sources)} lines, but {target} has {len(targets)}")
    pairs = [(a, b) for a, b in zip(sources, targets, strict=False) if a and b]
    if not pairs:
        raise InputError(f"{source} and {target} hold no pair of sentences")
    return pairs


def generated_pairs(count: int, seed: int) -> list[Pair]:
    """Digits, to be spelt out from the last to the first."""
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    chance = random.Random(seed)
    numbers = (chance.choices(range(10), k=chance.randint(4, 12)) for _ in range(count))
    return [([str(d) for d in digits], [names[d] for d in digits[::-1]]) for digits in numbers]


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.numbers = {word: i for i, word in enumerate(self.words) if i > END}

    @classmethod
    def of(cls, sentences: Iterable[Sentence], most: int) -> Vocabulary:
        """Words that were seen once stay unknown, so that the model learns about those."""
        counts = Counter(word for sentence in sentences for word in sentence)
        known = [word for word, count in counts.most_common(most) if count > 1]
        return cls(["<pad>", "<unk>", "<s>", "</s>", *known])

    def encode(self, sentences: Iterable[Sentence]) -> Tensor:
        """(B, T), each row ending in END and then padding."""
        rows = [[*(self.numbers.get(word, UNKNOWN) for word in own), END] for own in sentences]
        return pad_sequence([torch.tensor(row) for row in rows], True, PAD)

    def decode(self, numbers: Sequence[int]) -> Sentence:
        return [self.words[number] for number in numbers if number not in (PAD, END)]


class Batch(NamedTuple):
    source: Tensor
    target: Tensor

    @property
    def teacher(self) -> Tensor:
        """What the decoder reads: the target, a step late."""
        return torch.nn.functional.pad(self.target[:, :-1], (1, 0), value=START)


class Languages(NamedTuple):
    source: Vocabulary
    target: Vocabulary

    def batch(self, pairs: Sequence[Pair], device: torch.device | str) -> Batch:
        sides = (own.encode(pair[i] for pair in pairs).to(device) for i, own in enumerate(self))
        return Batch(*sides)


def shuffled_batches(pairs: Sequence[Pair], size: int, seed: int) -> list[list[Pair]]:
    """Targets in a batch have about the same length, so that little of it is padding."""
    chance = random.Random(seed)
    ranked = sorted(pairs, key=lambda pair: len(pair[1]) + 2 * chance.random())
    batches = [ranked[i : i + size] for i in range(0, len(ranked), size)]
    chance.shuffle(batches)
    return batches

"""Beam search. With one beam it is greedy."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .data import END, PAD, START, UNKNOWN, Languages, Sentence
from .models import Translator


def beam_search(model: Translator, source: Tensor, beams: int) -> Tensor:
    """(B, T) tokens: for each sentence, the beam with the best mean log-probability."""
    batch, limits = len(source), 2 * (source != PAD).sum(1).repeat_interleave(beams) + 5
    memory, state = model.encode(source, beams)
    parents = torch.arange(batch * beams, device=source.device)
    first, tokens = parents[::beams, None], torch.full_like(parents, START)[:, None]
    scores = torch.where(parents % beams == 0, 0.0, -torch.inf)  # the beams begin as one
    ended = torch.zeros_like(parents, dtype=torch.bool)
    while not ended.all():
        features, state = model.step(tokens[:, -1], memory, state, parents)
        more = model.logits(features).log_softmax(-1)
        more[:, [PAD, UNKNOWN, START]] = -torch.inf
        more[ended] = -torch.inf
        more[ended, PAD] = 0
        scores, chosen = (scores[:, None] + more).view(batch, -1).topk(beams)
        scores, parents = scores.flatten(), (first + chosen // more.shape[1]).flatten()
        tokens = torch.cat([tokens[parents], chosen.view(-1, 1) % more.shape[1]], 1)
        ended = ended[parents] | (tokens[:, -1] == END) | (tokens.shape[1] > limits)
    means = scores / (tokens[:, 1:] != PAD).sum(1)
    return tokens[first[:, 0] + means.view(batch, beams).argmax(1), 1:]


@torch.no_grad()
def translate(
    model: Translator, languages: Languages, sentences: Sequence[Sentence], beams: int
) -> list[Sentence]:
    model.eval()
    order = sorted(range(len(sentences)), key=lambda i: len(sentences[i]))
    found: dict[int, Sentence] = {}
    for start in range(0, len(order), 50):
        some = order[start : start + 50]
        source = languages.source.encode(sentences[i] for i in some).to(model.bias.device)
        rows = beam_search(model, source, beams).tolist()
        found.update(zip(some, map(languages.target.decode, rows), strict=True))
    return [found[i] for i in range(len(sentences))]

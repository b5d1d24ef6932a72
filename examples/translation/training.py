"""Updates, validation and checkpoints."""

from __future__ import annotations

import pickle
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from sacrebleu import corpus_bleu
from tqdm import tqdm

from .data import PAD, Batch, InputError, Languages, Pair, Sentence
from .models import Translator


class Trainer:
    """Adam, at a rate that rises for `warmup` of the `steps` and then falls to zero."""

    def __init__(self, model: Translator, rate: float, warmup: int, steps: int) -> None:
        self.model, self.rate, self.warmup, self.steps, self.done = model, rate, warmup, steps, 0
        self.optimiser = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), fused=True)

    def update(self, batch: Batch) -> tuple[float, float]:
        """Gives the loss, and the norm of the first encoder layer's gradient over the last's."""
        model = self.model.train()
        self.done += 1
        share = min(self.done / self.warmup, 2 * (1 - (self.done - 1) / self.steps), 1)
        self.optimiser.param_groups[0]["lr"] = self.rate * share
        loss, norms = model(batch, smoothing=0.1), {}
        for i in (1, -1):
            model.layers[i].register_hook(lambda grad, i=i: norms.update({i: grad.norm()}))
        self.optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        self.optimiser.step()
        return loss.item(), float(norms[1] / norms[-1])

    def epoch(self, batches: Sequence[Sequence[Pair]], languages: Languages) -> dict[str, float]:
        began, tokens, losses, ratios = time.perf_counter(), 0, [], []
        progress = tqdm(batches[: self.steps - self.done], leave=False, disable=None)
        for pairs in progress:
            batch = languages.batch(pairs, self.model.bias.device)
            loss, ratio = self.update(batch)
            tokens += int((batch.target != PAD).sum())
            losses.append(loss)
            ratios.append(ratio)
            progress.set_postfix(loss=f"{fmean(losses[-20:]):.2f}", refresh=False)
        speed = tokens / (time.perf_counter() - began)
        return {"loss": fmean(losses), "tokens/s": speed, "gradient ratio": median(ratios[-100:])}


@torch.no_grad()
def mean_loss(model: Translator, languages: Languages, pairs: Sequence[Pair]) -> float:
    model.eval()
    total, count = 0.0, 0
    for start in range(0, len(pairs), 100):
        batch = languages.batch(pairs[start : start + 100], model.bias.device)
        tokens = int((batch.target != PAD).sum())
        total, count = total + tokens * model(batch).item(), count + tokens
    return total / count


def bleu(translations: Sequence[Sentence], pairs: Sequence[Pair]) -> float:
    """On the text as it is split."""
    references = [" ".join(target) for _, target in pairs]
    found = [" ".join(words) for words in translations]
    return corpus_bleu(found, [references], tokenize="none", force=True).score


def save(path: Path, contents: dict[str, Any]) -> None:
    """An interruption leaves the last checkpoint whole."""
    torch.save(contents, draft := path.with_suffix(".partial"))
    draft.replace(path)


def load(path: Path) -> dict[str, Any]:
    try:
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format"] != 1:
            raise RuntimeError("it is from a later version")
    except (OSError, EOFError, RuntimeError, LookupError, TypeError, pickle.PickleError) as error:
        raise InputError(f"cannot resume from {path}: {error}") from None
    return saved

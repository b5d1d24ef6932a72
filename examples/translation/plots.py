"""Pictures of where a model attends."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from .data import Languages, Pair
from .models import Translator


def _draw(path: Path, weights: Tensor, rows: Sequence[str], columns: Sequence[str]) -> None:
    figure = Figure((3 + 0.3 * len(columns), 2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(weights.cpu(), cmap="Blues", vmin=0), label="weight", shrink=0.8)
    axes.set_xticks(range(len(columns)), columns, rotation=90, parse_math=False)
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    figure.savefig(path)
    print(f"wrote {path}")


@torch.no_grad()
def plot(model: Translator, languages: Languages, pair: Pair, folder: Path) -> None:
    batch = languages.batch([pair], model.bias.device)
    _, alignment = model.decode(batch.teacher, *model.encode(batch.source))
    _draw(folder / "alignment.png", alignment[0], [*pair[1], "</s>"], [*pair[0], "</s>"])
    if model.mix:
        rows = [f"decoder attention {i + 1}" for i in range(model.mix.num_outputs)]
        columns = ["embedding", *(f"layer {i}" for i in range(1, model.mix.num_sources))]
        _draw(folder / "layer-weights.png", model.mix.layer_weights().t(), rows, columns)

"""Trains a character-level language model with a cell of its own: fused, and as a Python loop.

Both start from the same weights and see the same batches, so their losses should be the same. The
text is the Python language reference that comes with Python, or a file of yours.
"""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import recurra

STEPS, BATCH, EMBEDDED, WIDTH = 128, 16, 32, 128


class NormedMGU(nn.Module):
    """A minimal gated unit (Zhou et al., 2016) with a layer norm. It knows nothing of recurra."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.gate, self.new = nn.Linear(inputs + width, width), nn.Linear(inputs + width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        gate = self.gate(torch.cat([x, h], -1)).sigmoid()
        h = h.lerp(self.norm(self.new(torch.cat([x, gate * h], -1))).tanh(), gate)
        return h, h


class Loop(nn.Module):
    """What `recurra.nn.Recurrent` replaces."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for x in inputs:
            output, state = self.cell(x, state)
            outputs.append(output)
        return torch.stack(outputs), state


class Model(nn.Module):
    def __init__(self, letters: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(letters, EMBEDDED), nn.Linear(WIDTH, letters)
        self.layer: Any = Loop(NormedMGU(EMBEDDED, WIDTH))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each next character, in nats."""
        outputs, _ = self.layer(self.embedding(text[:-1]), torch.zeros(text.shape[1], WIDTH))
        return cross_entropy(self.head(outputs).flatten(0, 1), text[1:].flatten())


def training(model: Model, text: Tensor) -> Iterator[tuple[float, float]]:
    """Each update's loss and seconds."""
    optimiser, chance = torch.optim.Adam(model.parameters(), 3e-3), torch.Generator().manual_seed(0)
    while True:
        starts = torch.randint(len(text) - STEPS, (BATCH,), generator=chance)
        began = time.perf_counter()
        optimiser.zero_grad()
        (loss := model(text[starts + torch.arange(STEPS + 1)[:, None]])).backward()
        optimiser.step()
        yield loss.item(), time.perf_counter() - began


def read(path: Path | None) -> str:
    text = path.read_text("utf-8-sig") if path else "".join(topics.values())
    if "\0" in text:  # UTF-16 can pass for UTF-8
        raise UnicodeError("it holds NUL characters")
    if len(text) <= STEPS:
        raise ValueError(f"it must have more than {STEPS} characters")
    return text


def main(arguments: Sequence[str] | None = None) -> Tensor:
    """Gives (update, loop or fused, loss or seconds)."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file")
    parser.add_argument("--updates", type=int, default=300, help="(default: 300)")
    options = parser.parse_args(arguments)
    if options.updates < 1:
        parser.error("--updates must be at least 1")
    try:
        letters, text = torch.tensor(list(map(ord, read(options.text)))).unique(return_inverse=True)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {options.text} as UTF-8 text: {error}")

    torch.manual_seed(0)
    looped = Model(len(letters))
    fused = copy.deepcopy(looped)
    fused.layer = recurra.nn.Recurrent(fused.layer.cell)  # the one line that changes

    print("update  loop's loss  fused loss")
    runs, log = [training(model, text) for model in (looped, fused)], []
    for update in range(1, options.updates + 1):
        log.append([next(run) for run in runs])
        if update == 1 or update % 50 == 0:
            print(f"{update:6}  {log[-1][0][0]:11.4f}  {log[-1][1][0]:10.4f}")
    found = torch.tensor(log, dtype=torch.float64)
    slow, fast = (1e3 * found[..., 1].median(0).values).tolist()
    print(f"The losses differ by at most {found[..., 0].diff().abs().max():.1e}.")
    print(f"An update takes {slow:.1f} ms as a loop, and {fast:.1f} ms fused: {slow / fast:.1f}x.")
    return found


if __name__ == "__main__":
    main()

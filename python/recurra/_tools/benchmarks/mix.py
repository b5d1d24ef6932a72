"""The rows of the layer mix, with a plain copy as the measure of what memory allows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from recurra._tools.benchmarks.contenders import (
    COMPILED,
    COPY,
    RECURRA,
    TORCH,
    Contender,
    Row,
    Workload,
    compiled,
)
from recurra.functional import layer_mix


@dataclasses.dataclass(frozen=True)
class MixRow(Row):
    family = "mix"

    name: str
    like: str
    sources: int
    outputs: int
    batch: int
    steps: int
    width: int
    train: bool = False
    frozen: bool = False  # only the weights want a gradient
    gpu_only: bool = False

    def describe(self) -> str:
        return f"mix {self.sources}>{self.outputs} of {self.width}" + ", frozen" * self.frozen

    def stretched(self, factor: int) -> Row:
        return dataclasses.replace(self, steps=self.steps * factor)

    def tiny(self) -> Row:
        return dataclasses.replace(self, batch=1, steps=2, width=4)

    def workload(self, device: torch.device, dtype: torch.dtype) -> Workload:
        return _Workload(self, device, dtype)

    def tensors_moved(self) -> int:
        """The fewest that must be read or written."""
        forward = self.sources + self.outputs
        return forward + self.train * (forward + self.sources * (not self.frozen))


def _stacked(layers: Sequence[Tensor], weights: Tensor) -> tuple[Tensor, ...]:
    return torch.einsum("lbtd,lm->mbtd", torch.stack(list(layers)), weights).unbind()


def _summed(layers: Sequence[Tensor], weights: Tensor) -> tuple[Tensor, ...]:
    """What Inductor fuses best: it would keep the stack of `_stacked`."""
    terms = [[weights[i, j] * x for i, x in enumerate(layers)] for j in range(weights.shape[1])]
    return tuple(sum(own[1:], own[0]) for own in terms)


class _Workload(Workload):
    row: MixRow

    def set_up(self) -> None:
        row, shape = self.row, (self.row.batch, self.row.steps, self.row.width)
        trained = row.train and not row.frozen
        self.layers = [self.random(*shape).requires_grad_(trained) for _ in range(row.sources)]
        self.weights = self.random(row.sources, row.outputs).softmax(0).requires_grad_(row.train)
        self.incoming = [self.random(*shape) for _ in range(row.outputs * row.train)]

    def names(self) -> list[str]:
        return [RECURRA, TORCH, COMPILED, COPY]

    def contender(self, name: str) -> Contender:
        if name == COPY:
            count = self.layers[0].numel() * self.row.tensors_moved() // 2
            source, target = (self.layers[0].new_ones(count) for _ in range(2))
            return Contender(lambda: target.copy_(source))
        function = (
            compiled(_summed) if name == COMPILED else _stacked if name == TORCH else layer_mix
        )
        wanted = [t for t in (self.weights, *self.layers) if t.requires_grad]
        return self.passes(lambda: function(self.layers, self.weights), wanted, self.incoming)


ROWS = (
    MixRow("transparent", "Bapna et al.", 21, 6, 32, 64, 512),
    MixRow("transparent", "Bapna et al.", 21, 6, 32, 64, 512, True),
    MixRow("small-mix", "", 17, 4, 24, 80, 640),
    MixRow("scalar-mix", "SUPERB", 13, 1, 8, 500, 768),
    MixRow("scalar-mix", "SUPERB", 13, 1, 8, 500, 768, True, frozen=True),
)

"""The layer mix on a GPU: the Triton kernels, which the autotuner sets against plain torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from recurra._core.autotune import picking
from recurra._core.autotune.measuring import Numbers, Trial
from recurra._core.dtypes import Tensors, compute_dtype
from recurra._core.routing import Route
from recurra.kernels.common.launch import compile_side_by_side
from recurra.kernels.mix import launchers as kernels

forward, backward = kernels.forward, kernels.backward

# Without a norm the last axis has no meaning, and may be a length.
_ANY_WIDTH = 256


@dataclass(frozen=True)
class MixTrial(Trial):
    """Its dtype is the coarsest of the layers', which sets the check's tolerance."""

    SHORT, LONG, dry_run = 8, (256, 8192), compile_side_by_side  # tokens

    norm: str
    sources: int
    variant: kernels.Variant
    width: int
    masked: bool
    frozen: bool  # only the weights want a gradient

    def candidates(self, device: torch.device) -> list[str]:
        return ["triton", "reference"]

    def numbers_per_length(self) -> int:
        tensors: int = self.sources + self.variant.outputs
        return self.width * tensors // 8 + 1

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        dtypes, layout, outputs = self.variant
        weights = numbers.uniform(self.sources, outputs).to(compute_dtype(self.dtype))
        mask = torch.arange(length, device=numbers.device) % 4 < 3 if self.masked else None
        trained, gap = self.train and not self.frozen, layout == kernels.STRIDED
        layers = [
            numbers.uniform(length, self.width + gap).to(dtype)[:, : self.width]
            for dtype in islice(cycle(dtypes), self.sources)
        ]
        layers = [layer.requires_grad_(trained) for layer in layers]
        return (weights.requires_grad_(self.train), mask, *layers), length

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        return self.call(self.norm, self.sources, self.variant.outputs).run(route, tensors)  # type: ignore[no-any-return]


def autotune(route: Route, op: Any, tensors: Tensors, needs: Sequence[bool]) -> Route:
    (weights, mask, *layers), norm, train = tensors, op.norm, any(needs)
    variant = kernels.variant_of(layers, weights.shape[1])
    any_width = _ANY_WIDTH + (variant.layout == kernels.CONTIGUOUS)
    width = any_width if norm == "none" else layers[0].shape[-1]
    described = (norm, len(layers), variant, width, mask is not None, train and not any(needs[2:]))
    trial = MixTrial(type(op), variant.dtypes[0], False, train, *described)
    device = weights.device
    return picking.pick(route, trial, trial.candidates(device), device, layers[0].numel() // width)

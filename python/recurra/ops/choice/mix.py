"""The candidates for the layer mix: the Triton kernel, and plain torch."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import cycle, islice

import torch

from recurra._spec import compute_dtype
from recurra.kernels import mix as kernels
from recurra.ops import differentiable
from recurra.ops.choice import picking
from recurra.ops.choice.measuring import Numbers, Trial
from recurra.ops.differentiable import Tensors
from recurra.ops.mix import Mix
from recurra.ops.routing import Route

# Without a norm the last axis has no meaning, and may be a length.
_ANY_WIDTH = 256


@dataclass(frozen=True)
class Layers(Trial):
    """Its dtype is the coarsest of the layers', which sets the check's tolerance."""

    SHORT, LONG = 8, (256, 8192)  # tokens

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
        call = Mix(self.norm, self.sources, self.variant.outputs)
        return differentiable.run(route, call, tensors)


def choose(route: Route, norm: str, tensors: Tensors, train: bool) -> Route:
    weights, mask, *layers = tensors
    variant = kernels.variant_of(layers, weights.shape[1])
    any_width = _ANY_WIDTH + (variant.layout == kernels.CONTIGUOUS)
    width = any_width if norm == "none" else layers[0].shape[-1]
    frozen = weights.requires_grad and not any(layer.requires_grad for layer in layers)
    described = (norm, len(layers), variant, width, mask is not None, train and frozen)
    trial = Layers(variant.dtypes[0], False, train, *described)
    device = weights.device
    return picking.pick(route, trial, trial.candidates(device), device, layers[0].numel() // width)

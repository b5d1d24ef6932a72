"""The candidates for the layer mix: the Triton kernel, and plain torch."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from recurra._spec import compute_dtype
from recurra._spec.mix import result_dtype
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
    SHORT, LONG = 8, (256, 8192)  # tokens

    norm: str
    sources: int
    outputs: int
    width: int
    masked: bool
    frozen: bool  # only the weights want a gradient

    def candidates(self, device: torch.device) -> list[str]:
        return ["triton", "reference"]

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        weights = numbers.uniform(self.sources, self.outputs).to(compute_dtype(self.dtype))
        mask = torch.arange(length, device=numbers.device) % 4 < 3 if self.masked else None
        trained = self.train and not self.frozen
        layers = [
            numbers.uniform(length, self.width).requires_grad_(trained) for _ in range(self.sources)
        ]
        return (weights.requires_grad_(self.train), mask, *layers), length

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        return differentiable.run(route, Mix(self.norm, self.sources, self.outputs), tensors)


def choose(route: Route, norm: str, tensors: Tensors, train: bool) -> Route:
    weights, mask, *layers = tensors
    width = layers[0].shape[-1] if norm != "none" else _ANY_WIDTH
    frozen = weights.requires_grad and not any(layer.requires_grad for layer in layers)
    described = (norm, len(layers), weights.shape[1], width, mask is not None, train and frozen)
    trial = Layers(result_dtype(layers), False, train, *described)
    tokens = layers[0].numel() // width
    return picking.pick(
        route, trial, trial.candidates(weights.device), weights.device, tokens, tokens
    )

"""A decoder's loop on a GPU: the Triton kernels, which the autotuner sets against plain torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from recurra._core.autotune import picking
from recurra._core.autotune.measuring import Numbers, Trial
from recurra._core.dtypes import Tensors, compute_dtype
from recurra._core.routing import Route
from recurra._decoder.config import ATTENTION, Decoding, Inputs
from recurra._recurrence.config import CellOptions, uses_tf32
from recurra._recurrence.gpu import typical
from recurra.kernels.attention.launchers import keys_to_split
from recurra.kernels.common.cards import bucket
from recurra.kernels.common.launch import compile_side_by_side
from recurra.kernels.decoder import launchers as kernels

forward, backward = kernels.forward, kernels.backward
prepared, working_dtype = kernels.prepared, kernels.working_dtype

_KEYS = 40
# Stand for T, B and K in a shape.
_T, _B, _K = 0, -1, -2
_AXES = {
    "gates": {0: _T, 1: _B},
    "keys": {0: _B, 2: _K},
    "values": {0: _B, 2: _K},
    "h0": {1: _B},
    "c0": {1: _B},
    "feed0": {0: _B},
    "lengths": {0: _B},
    "mask": {0: _B, 1: _K},
    "dropout_mask": {1: _T, 2: _B},
}
# Their gradients come from one more pass of attention, whose binaries depend on which are wanted.
_MEMORY = ("keys", "values", "score_weight")


@dataclass(frozen=True)
class DecoderTrial(Trial):
    SHORT, LONG, dry_run = 3, (16, 16), compile_side_by_side

    kind: int
    options: CellOptions
    batch: int
    single: bool  # there is one step
    shapes: tuple[tuple[int, ...] | None, ...]  # of the tensors
    frozen: tuple[str, ...]  # of the memory

    def candidates(self, device: torch.device) -> list[str]:
        return ["triton", "reference"]

    def checked_samples(self, numbers: Numbers) -> list[Tensors]:
        samples, fewest = super().checked_samples(numbers), self.batch // 2 + 1
        call = Decoding(self.kind, self.options, samples[0])
        inputs = call.attention(call.inputs.h0.new_empty(1, self.batch, call.query_size))
        if keys := keys_to_split(ATTENTION, inputs, fewest * call.heads):
            samples.append(self._tensors(numbers, 2, fewest, keys))
        return samples

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        return self._tensors(numbers, length, self.batch, _KEYS), 1 if self.single else length

    def _tensors(self, numbers: Numbers, steps: int, batch: int, keys: int) -> Tensors:
        sizes, tensors = {_T: 1 if self.single else steps, _B: batch, _K: keys}, []
        names = [*Inputs._fields, *["weight"] * len(self.shapes)]
        for name, given in zip(names, self.shapes, strict=False):
            shape = [sizes.get(size, size) for size in given or ()]
            if given is None:
                tensor = None
            elif name == "lengths":
                tensor = torch.linspace(keys, keys / 2, batch, device=numbers.device).long()
            elif name.endswith("mask"):
                tensor = numbers.flags(*shape, share=0.8)
                tensor = tensor if name == "mask" else tensor.to(compute_dtype(self.dtype))
            else:
                small = name == "keys" or (name.endswith("weight") and len(shape) == 2)
                high = shape[-1] ** -0.5 if small else 1.0
                tensor = numbers.uniform(*shape, low=-high, high=high)
                tensor.requires_grad_(self.train and name not in self.frozen)
            tensors.append(tensor)
        return tensors

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        op = self.call(self.kind, self.options, len(tensors) - len(Inputs._fields))
        return op.run(route, tensors)  # type: ignore[no-any-return]


def autotune(route: Route, op: Any, tensors: Tensors, needs: Sequence[bool]) -> Route:
    call = Decoding(op.kind, op.options, tensors)
    shapes: list[tuple[int, ...] | None] = []
    for name, tensor in zip(Inputs._fields, call.inputs, strict=True):
        axes, sizes = _AXES.get(name, {}), () if tensor is None else enumerate(tensor.shape)
        shapes.append(tuple([axes.get(axis, size) for axis, size in sizes]) or None)
    shapes += [tuple(weight.shape) for weights in call.weights for weight in weights]
    dtype, device, train = call.inputs.gates.dtype, call.inputs.gates.device, any(needs)
    frozen = tuple([name for name in _MEMORY if not needs[Inputs._fields.index(name)]])
    sizes_of_class = (bucket(call.batch), call.steps == 1, tuple(shapes))
    described = (call.kind, typical(call.options), *sizes_of_class, frozen)
    trial = DecoderTrial(type(op), dtype, uses_tf32(call.config(0), dtype), train, *described)
    return picking.pick(route, trial, trial.candidates(device), device, call.steps)

"""The candidates for a decoder's loop: the Triton kernels, and plain torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from recurra._spec import compute_dtype
from recurra._spec.decoder import ATTENTION, Decoding, Inputs
from recurra._spec.precision import uses_tf32
from recurra._spec.recurrence import Options
from recurra.kernels.attention import keys_to_split
from recurra.kernels.plans import bucket
from recurra.ops import differentiable
from recurra.ops.choice import picking
from recurra.ops.choice.measuring import Numbers, Trial
from recurra.ops.choice.recurrence import typical
from recurra.ops.decoder import Loop
from recurra.ops.differentiable import Tensors
from recurra.ops.routing import Route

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
class Steps(Trial):
    SHORT, LONG = 3, (16, 16)

    kind: int
    options: Options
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
        call = Loop(self.kind, self.options, len(tensors) - len(Inputs._fields))
        return differentiable.run(route, call, tensors)


def choose(route: Route, call: Decoding, needs: Sequence[bool]) -> Route:
    shapes: list[tuple[int, ...] | None] = []
    for name, tensor in zip(Inputs._fields, call.inputs, strict=True):
        axes, sizes = _AXES.get(name, {}), () if tensor is None else enumerate(tensor.shape)
        shapes.append(tuple([axes.get(axis, size) for axis, size in sizes]) or None)
    shapes += [tuple(weight.shape) for weights in call.weights for weight in weights]
    dtype, device, train = call.inputs.gates.dtype, call.inputs.gates.device, any(needs)
    frozen = tuple([name for name in _MEMORY if not needs[Inputs._fields.index(name)]])
    sizes_of_class = (bucket(call.batch), call.steps == 1, tuple(shapes))
    described = (call.kind, typical(call.options), *sizes_of_class, frozen)
    trial = Steps(dtype, uses_tf32(call.spec(0), dtype), train, *described)
    return picking.pick(route, trial, trial.candidates(device), device, call.steps)

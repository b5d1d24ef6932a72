"""The candidates for a decoder's loop: the Triton kernels, and plain torch."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from recurra._spec import compute_dtype
from recurra._spec.decoder import Decoding, Inputs
from recurra._spec.precision import uses_tf32
from recurra._spec.recurrence import Options
from recurra.kernels.plans import bucket
from recurra.ops import differentiable
from recurra.ops.choice import picking
from recurra.ops.choice.measuring import Numbers, Trial
from recurra.ops.choice.recurrence import typical
from recurra.ops.decoder import Loop
from recurra.ops.differentiable import Tensors
from recurra.ops.routing import Route

_KEYS = 40


@dataclass(frozen=True)
class Steps(Trial):
    SHORT, LONG = 3, (8, 16)

    kind: int
    options: Options
    batch: int
    shapes: tuple[
        tuple[int, ...] | None, ...
    ]  # of the tensors, with 0 for T, -1 for B and -2 for K

    def candidates(self, device: torch.device) -> list[str]:
        return ["triton", "reference"]

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        sizes, tensors = {0: length, -1: self.batch, -2: _KEYS}, []
        names = [*Inputs._fields, *["weight"] * len(self.shapes)]
        for name, given in zip(names, self.shapes, strict=False):
            shape = [sizes.get(size, size) for size in given or ()]
            if given is None:
                tensor = None
            elif name == "lengths":
                tensor = torch.linspace(_KEYS, _KEYS / 2, self.batch, device=numbers.device).long()
            elif name.endswith("mask"):
                tensor = numbers.flags(*shape, share=0.8)
                tensor = tensor if name == "mask" else tensor.to(compute_dtype(self.dtype))
            else:
                small = name == "keys" or (name.endswith("weight") and len(shape) == 2)
                high = shape[-1] ** -0.5 if small else 1.0
                tensor = numbers.uniform(*shape, low=-high, high=high).requires_grad_(self.train)
            tensors.append(tensor)
        return tensors, length

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        call = Loop(self.kind, self.options, len(tensors) - len(Inputs._fields))
        return differentiable.run(route, call, tensors)


def choose(route: Route, call: Decoding, train: bool) -> Route:
    # Where each input has T, B and K.
    axes = {"gates": (0, 1, None), "keys": (None, 0, 2), "values": (None, 0, 2)}
    axes |= {"h0": (None, 1, None), "c0": (None, 1, None), "feed0": (None, 0, None)}
    axes |= {"lengths": (None, 0, None), "mask": (None, 0, 1), "dropout_mask": (1, 2, None)}
    shapes: list[tuple[int, ...] | None] = []
    for name, tensor in zip(Inputs._fields, call.inputs, strict=True):
        own = axes.get(name, ())
        sizes = () if tensor is None else enumerate(tensor.shape)
        shapes.append(tuple([-own.index(i) if i in own else size for i, size in sizes]) or None)
    shapes += [tuple(weight.shape) for weights in call.weights for weight in weights]
    dtype, device = call.inputs.gates.dtype, call.inputs.gates.device
    described = (call.kind, typical(call.options), bucket(call.batch), tuple(shapes))
    trial = Steps(dtype, uses_tf32(call.spec(0), dtype), train, *described)
    return picking.pick(route, trial, trial.candidates(device), device, call.steps, call.steps)

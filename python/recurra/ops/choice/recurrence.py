"""The candidates for recurrent layers: each GPU strategy that fits, and stock torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recurra._spec import compute_dtype
from recurra._spec.precision import uses_tf32
from recurra._spec.recurrence import PLAIN, RNN_RELU, Extras, Options, Spec
from recurra.kernels import recurrence as kernels
from recurra.kernels.plans import bucket
from recurra.native import cuda
from recurra.ops import layer, routing, stack
from recurra.ops.choice import picking
from recurra.ops.choice.measuring import Numbers, Trial
from recurra.ops.differentiable import Tensors
from recurra.ops.routing import Route

# A number that rounding puts on the other side of a clip would pass for a fault.
_FAR = 1e4


@dataclass(frozen=True)
class Stack(Trial):
    has_strategies = True
    SHORT, LONG = 4, (32, 512)

    spec: Spec
    batch: int
    extras: tuple[bool, ...]  # which are given
    layerwise: bool  # dropout stands between the layers
    cudnn: bool

    def candidates(self, device: torch.device) -> list[str]:
        ours: list[str] = kernels.legal_strategies(self.spec, self.batch, self.dtype, device)
        if not cuda.why_not(self.spec, self.batch, self.dtype, device, any(self.extras[3:])):
            ours = [cuda.strategy_of(self.spec), *ours]
        if self.spec.options != PLAIN or any(self.extras[1:]):
            return ours
        return [*ours[:-1], "stock", ours[-1]]  # a launch for each step cannot beat cuDNN

    def stand_ins(self, device: torch.device) -> set[str]:
        return set(kernels.outclassed(self.spec, self.batch, self.dtype, device))

    def numbers_per_length(self) -> int:
        spec = self.spec
        return self.batch * max(spec.layers * spec.directions * spec.hidden_size, spec.input_size)

    def checked_samples(self, numbers: Numbers) -> list[Tensors]:
        """The second has no first state, for which the same binaries are given null pointers."""
        (whole,) = super().checked_samples(numbers)
        return [whole, (whole[0], None, None, *whole[3:])]

    def _weights(self, numbers: Numbers) -> list[Tensor]:
        """In one block, as a module on a GPU has them for cuDNN."""
        spec, weights = self.spec, []
        for name, shape in spec.weight_shapes():
            high = shape[-1] ** -0.5 if len(shape) == 2 else 1.0
            low = 0.5 if "norm_weight" in name else -high
            if spec.kind == RNN_RELU:  # every unit stays well clear of the kink
                low, high = 0, high**2
            weights.append(numbers.uniform(*shape, low=low, high=high))
        if not spec.single_step and spec.options == PLAIN:
            sizes = (spec.input_size, spec.hidden_size, spec.layers, spec.bias, False, 0.0)
            module = torch.nn.RNNBase(
                spec.cell.mode,
                *sizes,
                spec.bidirectional,
                spec.proj_size,
                device="meta",
                dtype=self.dtype,
            ).to_empty(device=numbers.device)
            weights = [
                own.detach().copy_(w) for own, w in zip(module.parameters(), weights, strict=True)
            ]
        return weights

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        spec, batch, device = self.spec, self.batch, numbers.device
        packed, has_lengths, has_reset, has_dropout, has_zoneout = self.extras
        leading = (batch,) if spec.single_step else (length, batch)
        lengths = torch.linspace(length, length / 2, batch, device="cpu").ceil().long()
        sizes = (torch.arange(length, device="cpu")[:, None] < lengths).sum(1)
        outer, *rest = (int(lengths.sum()),) if packed else leading
        h_shape = spec.state_shape(batch, spec.state_size)
        low = 0 if spec.kind == RNN_RELU else -1
        tensors: list[Any] = [
            numbers.uniform(outer, *rest, spec.input_size, low=low),
            numbers.uniform(*h_shape, low=low),
            numbers.uniform(*spec.state_shape(batch, spec.hidden_size))
            if spec.cell.has_c
            else None,
            *self._weights(numbers),
        ]
        extras = Extras(
            sizes if packed else None,
            lengths.flip(0).to(device) if has_lengths else None,
            numbers.flags(*leading, share=0.2) if has_reset else None,
            numbers.flags(*h_shape, share=0.8).to(compute_dtype(self.dtype))
            if has_dropout
            else None,
            numbers.flags(spec.layers * outer, *rest, spec.zoned_size, share=0.2)
            if has_zoneout
            else None,
        )
        tensors = [t if t is None else t.requires_grad_(self.train) for t in tensors]
        return (*tensors, *extras), 1 if spec.single_step else length

    def differentiated(self, tensors: Tensors, results: Tensors) -> Tensors:
        """Without a first state, h_n alone: the other gradients are then null pointers too."""
        return results if tensors[1] is not None else results[1:2]

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        x, h0, c0, weights, extras = parts = layer.grouped(tensors)
        # As ops/steps.py will run it: one native call for all the layers.
        direct = route.strategy == "cell" and not (self.train or self.layerwise)
        if direct and (result := cuda.try_step(self.spec, x, h0, c0, weights, extras.reset)):
            return result
        return stack.run(route, self.spec, *parts, 0.0 if self.layerwise else None)


@dataclass(frozen=True)
class OneStep(Stack):
    """Layers with an input of length 1, where the cell kernel takes them."""

    def candidates(self, device: torch.device) -> list[str]:
        return ["cell", *super().candidates(device)]

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        return super().sample(numbers, 1, checked)


def typical(options: Options) -> Options:
    """None of their numbers bears on the time."""
    cell_clip, proj_clip = (clip if clip is None else _FAR for clip in options[:2])
    options = options._replace(eps=1e-2, zoneout=0.25 if options.zoneout else 0.0)
    return options._replace(cell_clip=cell_clip, proj_clip=proj_clip)


def choose(
    route: Route,
    spec: Spec,
    input: Tensor,
    extras: Extras,
    train: bool,
    may_hand_over: bool = False,
    layerwise: bool = False,
) -> Route:
    """Takes a time-major batch. An op cannot hand over to stock torch, which leaves no reserve."""
    if spec.options != PLAIN:
        spec = spec._replace(options=typical(spec.options))
    batch, device = bucket(spec.batch_size(input, extras.batch_sizes)), input.device
    given = tuple([extra is not None for extra in extras])
    one_step = (
        not spec.single_step
        and cuda.is_one_step(spec, input, extras)
        and cuda.has_cell(spec, batch, input.dtype, device, any(given[3:]))
    )
    if route.backend == "cuda" and not one_step:
        packed = extras.batch_sizes is not None and picking.is_capturing(device)
        reason = cuda.why_not(spec, batch, input.dtype, device, any(given[3:]))
        if reason or packed:
            raise routing.refusal(
                "cuda", reason or "a graph cannot capture a packed batch's lengths"
            )
    tf32, cudnn = uses_tf32(spec, input.dtype), torch.backends.cudnn.enabled
    trial = (OneStep if one_step else Stack)(
        input.dtype, tf32, train, spec, batch, given, layerwise, cudnn
    )
    allowed = [name for name in trial.candidates(device) if may_hand_over or name != "stock"]
    steps = (
        1 if spec.single_step else len(input if extras.batch_sizes is None else extras.batch_sizes)
    )
    if extras.batch_sizes is not None and picking.is_capturing(device):
        allowed = ["stepwise"]  # the others would copy the lengths to the card
    return picking.pick(route, trial, allowed, device, steps)

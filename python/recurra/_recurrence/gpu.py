"""Recurrent layers on a GPU: the Triton and CUDA C++ kernels, and the autotuner's candidates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recurra._core import cuda_extension, routing
from recurra._core.autotune import picking
from recurra._core.autotune.measuring import Numbers, Trial
from recurra._core.dtypes import Tensors, compute_dtype
from recurra._core.routing import Route
from recurra._recurrence import cuda
from recurra._recurrence.config import (
    PLAIN,
    RNN_RELU,
    CellOptions,
    Masks,
    RNNConfig,
    grouped,
    uses_tensor_cores,
    uses_tf32,
)
from recurra.kernels.common.cards import bucket
from recurra.kernels.common.launch import compile_side_by_side
from recurra.kernels.recurrence import launchers as kernels

plan_forward = kernels.plan_forward

# A number that rounding puts on the other side of a clip would pass for a fault.
_FAR = 1e4


def _kernels(strategy: str) -> Any:
    return cuda if strategy in cuda_extension.STRATEGIES else kernels


def forward(strategy: str, *arguments: Any) -> Any:
    return _kernels(strategy).forward(strategy, *arguments)


def backward(strategy: str, config: RNNConfig, input: Tensor, *arguments: Any) -> Any:
    """All strategies share their reserve. TF32 may have been switched off between the passes."""
    if strategy in cuda.ON_TENSOR_CORES and not uses_tensor_cores(config, input.dtype):
        strategy = "stepwise"
    return _kernels(strategy).backward(strategy, config, input, *arguments)


@dataclass(frozen=True)
class RNNTrial(Trial):
    has_strategies = True
    SHORT, LONG, dry_run = 4, (32, 512), compile_side_by_side

    config: RNNConfig
    batch: int
    masks: tuple[bool, ...]  # which are given
    layerwise: bool  # dropout stands between the layers
    cudnn: bool

    def candidates(self, device: torch.device) -> list[str]:
        layers = (self.config, self.batch, self.dtype, device)
        ours = cuda.legal_strategies(*layers, any(self.masks[3:]))
        ours += kernels.legal_strategies(*layers)
        if self.config.options != PLAIN or any(self.masks[1:]):
            return ours
        return [*ours[:-1], "stock", ours[-1]]  # a launch for each step cannot beat cuDNN

    def stand_ins(self, device: torch.device) -> set[str]:
        return set(kernels.outclassed(self.config, self.batch, self.dtype, device))

    def numbers_per_length(self) -> int:
        config = self.config
        return self.batch * max(
            config.layers * config.directions * config.hidden_size, config.input_size
        )

    def checked_samples(self, numbers: Numbers) -> list[Tensors]:
        """The second has no first state, for which the same binaries are given null pointers."""
        (whole,) = super().checked_samples(numbers)
        return [whole, (whole[0], None, None, *whole[3:])]

    def _weights(self, numbers: Numbers) -> list[Tensor]:
        """In one block, as a module on a GPU has them for cuDNN."""
        config, weights = self.config, []
        for name, shape in config.weight_shapes():
            high = shape[-1] ** -0.5 if len(shape) == 2 else 1.0
            low = 0.5 if "norm_weight" in name else -high
            if config.kind == RNN_RELU:  # every unit stays well clear of the kink
                low, high = 0, high**2
            weights.append(numbers.uniform(*shape, low=low, high=high))
        if not config.single_step and config.options == PLAIN:
            sizes = (config.input_size, config.hidden_size, config.layers, config.bias, False, 0.0)
            module = torch.nn.RNNBase(
                config.cell.mode,
                *sizes,
                config.bidirectional,
                config.proj_size,
                device="meta",
                dtype=self.dtype,
            ).to_empty(device=numbers.device)
            weights = [
                own.detach().copy_(w) for own, w in zip(module.parameters(), weights, strict=True)
            ]
        return weights

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        config, batch, device = self.config, self.batch, numbers.device
        packed, has_lengths, has_reset, has_dropout, has_zoneout = self.masks
        leading = (batch,) if config.single_step else (length, batch)
        lengths = torch.linspace(length, length / 2, batch, device="cpu").ceil().long()
        sizes = (torch.arange(length, device="cpu")[:, None] < lengths).sum(1)
        outer, *rest = (int(lengths.sum()),) if packed else leading
        h_shape = config.state_shape(batch, config.state_size)
        low = 0 if config.kind == RNN_RELU else -1
        tensors: list[Any] = [
            numbers.uniform(outer, *rest, config.input_size, low=low),
            numbers.uniform(*h_shape, low=low),
            numbers.uniform(*config.state_shape(batch, config.hidden_size))
            if config.cell.has_c
            else None,
            *self._weights(numbers),
        ]
        masks = Masks(
            sizes if packed else None,
            lengths.flip(0).to(device) if has_lengths else None,
            numbers.flags(*leading, share=0.2) if has_reset else None,
            numbers.flags(*h_shape, share=0.8).to(compute_dtype(self.dtype))
            if has_dropout
            else None,
            numbers.flags(config.layers * outer, *rest, config.zoned_size, share=0.2)
            if has_zoneout
            else None,
        )
        tensors = [t if t is None else t.requires_grad_(self.train) for t in tensors]
        return (*tensors, *masks), 1 if config.single_step else length

    def differentiated(self, tensors: Tensors, results: Tensors) -> Tensors:
        """Without a first state, h_n alone: the other gradients are then null pointers too."""
        return results if tensors[1] is not None else results[1:2]

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        return self.call(route, self.config, tensors, 0.0 if self.layerwise else None)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class OneStepTrial(RNNTrial):
    """Layers with an input of length 1, where the cell kernel takes them."""

    def candidates(self, device: torch.device) -> list[str]:
        return ["cell", *super().candidates(device)]

    def sample(self, numbers: Numbers, length: int, checked: bool) -> tuple[Tensors, int]:
        return super().sample(numbers, 1, checked)


def typical(options: CellOptions) -> CellOptions:
    """None of their numbers bears on the time."""
    cell_clip, proj_clip = (clip if clip is None else _FAR for clip in options[:2])
    options = options._replace(eps=1e-2, zoneout=0.25 if options.zoneout else 0.0)
    return options._replace(cell_clip=cell_clip, proj_clip=proj_clip)


def autotune(
    route: Route,
    op: Any,
    tensors: Tensors,
    needs: Sequence[bool],
    run_stack: Any = None,
    layerwise: bool = False,
) -> Route:
    """With `run_stack`, stock torch is a candidate. It leaves no reserve, which an op needs."""

    def run_op(route: Route, config: RNNConfig, tensors: Tensors, dropout: None) -> Any:
        return kind(config).run(route, tensors)

    (input, _, _, _, masks), kind, config, train = grouped(tensors), type(op), op.config, any(needs)
    if config.options != PLAIN:
        config = config._replace(options=typical(config.options))
    batch, device = bucket(config.batch_size(input, masks.batch_sizes)), input.device
    given = tuple([mask is not None for mask in masks])
    one_step = (
        not config.single_step
        and cuda.is_one_step(config, input, masks)
        and cuda.has_cell(config, batch, input.dtype, device, any(given[3:]))
    )
    if route.backend == "cuda" and not one_step:
        packed = masks.batch_sizes is not None and picking.is_capturing(device)
        reason = cuda.why_not(config, batch, input.dtype, device, any(given[3:]))
        if reason or packed:
            raise routing.refusal(
                "cuda", reason or "a graph cannot capture a packed batch's lengths"
            )
    tf32, cudnn = uses_tf32(config, input.dtype), torch.backends.cudnn.enabled
    trial = (OneStepTrial if one_step else RNNTrial)(
        run_stack or run_op, input.dtype, tf32, train, config, batch, given, layerwise, cudnn
    )
    allowed = [name for name in trial.candidates(device) if run_stack or name != "stock"]
    steps = (
        1 if config.single_step else len(input if masks.batch_sizes is None else masks.batch_sizes)
    )
    if masks.batch_sizes is not None and picking.is_capturing(device):
        allowed = ["stepwise"]  # the others would copy the lengths to the card
    return picking.pick(route, trial, allowed, device, steps)

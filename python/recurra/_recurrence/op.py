"""One recurrent layer as an op: its tensors are (input, h0, c0, *weights, *masks)."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from recurra._core import autograd, library, memory, modes
from recurra._core.dtypes import Tensors, compute_dtype
from recurra._core.op import Op
from recurra._core.profiling import named
from recurra._core.routing import Route
from recurra._recurrence import cpu, deferred, onnx, options, reference, validate
from recurra._recurrence.config import (
    KINDS,
    NO_MASKS,
    PLAIN,
    CellOptions,
    Masks,
    RNNConfig,
    grouped,
)

_MASKS = len(NO_MASKS)
# The arguments of a plain cell from `bidirectional` on.
_PLAIN_CELL = (False, None, None, None, None, *PLAIN)
_ON_CPU = Route("cpu")


class LayerOp(Op):
    """Takes the forms that `RNNConfig` describes."""

    NAME, HAS_CUDA = "recurrent_layer", True
    CPU_CHECKS_BACKWARD = True
    config: RNNConfig

    def __init__(self, config: RNNConfig) -> None:
        self.config = config

    def names(self) -> Sequence[str]:
        weights = (name for name, _ in self.config.weight_shapes())
        return ["input", "hx", "hx", *weights, *Masks._fields]

    def is_empty(self, tensors: Tensors) -> bool:
        return bool(tensors[0].numel() == 0 or self.config.hidden_size == 0)

    def reference(self, tensors: Tensors) -> Tensors:
        unrolls = not self.config.single_step and modes.is_onnx_export()
        return (onnx.run if unrolls else reference.forward)(self.config, *grouped(tensors))

    def can_unroll(self, tensors: Tensors) -> bool:
        is_packed = tensors[-_MASKS] is not None
        return self.config.single_step or (not is_packed and isinstance(tensors[0].shape[0], int))

    def _reserve(self, tensors: Tensors, masks: Masks) -> Tensor:
        """The kernels leave gaps in some, and all that a registered op returns must be defined."""
        reserve = self.new_reserve(tensors)
        has_gaps = self.config.options.norm or masks.lengths is not None
        return reserve.zero_() if self.save and has_gaps else reserve

    def try_forward(self, tensors: Tensors, save: bool) -> Any:
        input, _, _, _, masks = parts = grouped(tensors)
        if masks.batch_sizes is not None or masks.dropout_mask is not None:
            return None
        if save and not cpu.is_batch(self.config, input):
            return None
        reserve = self._reserve(tensors, masks) if save else None
        if self.in_op:
            results = cpu.try_forward(self.config, *parts, reserve)
        else:
            results = named(self.NAME, input, cpu.try_forward, self.config, *parts, reserve)
        return results and (results, reserve)

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        input, h0, c0, weights, masks = parts = grouped(tensors)
        reserve = self._reserve(tensors, masks) if save else None
        if route.plan:
            return route.plan.forward(input, h0, c0, weights, reserve), reserve
        return self.backend(route).forward(route.strategy, self.config, *parts, reserve), reserve

    @cached_property
    def _may_defer(self) -> bool:
        return deferred.suits(self.config)

    def record(self, route: Route, tensors: Tensors, done: Any = None) -> Tensors:
        may_defer = route.backend == "cpu" and self._may_defer
        found = may_defer and deferred.try_record(route, self, tensors, done)
        return found or autograd.record(route, self, tensors, done)

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        input, _, _, weights, masks = grouped(tensors)
        found = self.backend(route).backward(
            route.strategy, self.config, input, weights, masks, reserve, incoming, needs[:-_MASKS]
        )
        return *found, *[None] * _MASKS

    def try_backward(
        self, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors | None:
        masks: Any = tuple(tensors[-_MASKS:])
        given = (tensors[0], tensors[3:-_MASKS], masks, reserve, incoming, needs[:-_MASKS])
        found = cpu.backward("", self.config, *given, False)
        return found and (*found, *NO_MASKS)

    def with_launches(self, route: Route, tensors: Tensors) -> Route:
        """With the launch plan of a single layer without masks, if its kernel has one."""
        input, h0, c0, weights, masks = grouped(tensors)
        if route.backend != "triton" or self.config.layers > 1 or any(m is not None for m in masks):
            return route
        plan_forward = self.backend(route).plan_forward
        return route._replace(
            plan=plan_forward(route.strategy, self.config, input, h0, c0, *weights)
        )

    def plan(self, route: Route, tensors: Tensors) -> Route | None:
        return super().plan(route, tensors) and self.with_launches(route, tensors)

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        config, (input, h0, c0, weights, masks) = self.config, grouped(tensors)
        layer = (config.cell.mode, bool(config.bias), bool(config.bidirectional))
        return input, h0, c0, weights, masks[0], *layer, *masks[1:], *config.options

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Op, Tensors]:
        """A 2-D input without batch_sizes is a single step."""
        input, h0, c0, weights, batch_sizes, cell, bias, bidirectional = arguments[:8]
        masks, own = Masks(batch_sizes, *arguments[8:12]), CellOptions(*arguments[12:])
        if cell not in KINDS:
            raise ValueError(f"cell must be one of {', '.join(KINDS)}; got {cell!r}")
        if (batch_sizes is None) != (cls is LayerOp):
            raise ValueError("batch_sizes belongs to recurra::packed_layer, and to no other op")
        step = input.dim() == 2 and batch_sizes is None
        if input.dim() < 2 or (step and bidirectional):
            raise ValueError(f"input of this layer cannot have {input.dim()} dimensions")
        kind, count = KINDS[cell], 1 + bidirectional
        sizes = validate.infer_sizes(kind, weights, bias, count, step, own.norm)
        config = RNNConfig(kind, *sizes, 1, bias, bidirectional, False, step, own)
        if own != PLAIN:
            options.check_options(kind, config.proj_size, own)
        if c0 is not None and not config.cell.has_c:
            raise ValueError(f"c0 must be None for {cell}")
        if step and config.proj_size:
            raise ValueError("weights of a single step cannot include a projection")
        return cls(config), (input, h0, c0, *weights, *masks)

    def validate(self, arguments: Tensors) -> None:
        input, h0, c0, weights, masks = grouped(arguments)
        validate.check_call(self.config, input, h0, c0, weights, masks.batch_sizes)
        options.check_op(self.config, input, masks)

    def present(self) -> Sequence[bool]:
        return not self.config.single_step, True, self.config.cell.has_c

    def new_results(self, tensors: Tensors) -> Tensors:
        config, (input, h0, _, _, (batch_sizes, *_)) = self.config, grouped(tensors)
        batch: Any
        if batch_sizes is None or modes.has_values(batch_sizes):
            batch = config.batch_size(input, batch_sizes)
        else:
            batch = torch.library.get_ctx().new_dynamic_size() if h0 is None else h0.shape[1]
        shapes = (
            (*input.shape[:-1], config.directions * config.state_size),
            config.state_shape(batch, config.state_size),
            config.state_shape(batch, config.hidden_size),
        )
        pairs = zip(shapes, self.present(), strict=True)
        return [input.new_empty(shape) if present else None for shape, present in pairs]

    def new_reserve(self, tensors: Tensors) -> Tensor:
        input: Tensor = tensors[0]
        return memory.new_empty(input, self.config.reserve_shape(input), compute_dtype(input.dtype))


class PackedLayerOp(LayerOp):
    """An op of its own, because a CUDA graph would freeze the values of batch_sizes."""

    NAME = "packed_layer"


@cache
def _absent(dtype: torch.dtype) -> list[Tensor]:
    """An op's results may not alias each other."""
    with torch.inference_mode(False):
        return [torch.empty(0, dtype=dtype, device="cpu") for _ in range(3)]


def _step_config(layer: Tensors) -> RNNConfig | None:
    """That of a plain cell, whose step takes less time than `parse` does."""
    try:
        input, _, c0, weights, batch_sizes, cell, bias = layer[:7]
        if batch_sizes is not None or (c0 is not None and cell != "LSTM"):
            return None
        if layer[7:] != _PLAIN_CELL or type(input) is not Tensor or input.dim() != 2:
            return None
        return _plain_cell(cell, input.shape[1], weights[1].shape[1], bias)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None


@lru_cache(typed=True)
def _plain_cell(cell: str, input_size: int, hidden_size: int, bias: bool) -> RNNConfig:
    return RNNConfig(KINDS[cell], input_size, hidden_size, bias=bias, single_step=True)


def _try_step(arguments: Tensors) -> Any:
    if not (config := _step_config(arguments[1:])):
        return None
    (save, input, h0, c0, weights), reserve = arguments[:5], None
    if torch.is_grad_enabled() and modes.needs_gradient((input, h0, c0, *weights)):
        results = not save and LayerOp(config).fast_path((input, h0, c0, *weights, *NO_MASKS))
    else:
        if save and cpu.is_batch(config, input):
            reserve = autograd.signed(LayerOp(config).new_reserve((input,)), _ON_CPU)
        results = cpu.try_forward(config, input, h0, c0, list(weights), None, reserve)
    if not results:
        return None
    (no_output, no_c, no_reserve), (_, h, c) = _absent(input.dtype), results
    return no_output, h, no_c if c is None else c, no_reserve if reserve is None else reserve


def _try_step_backward(arguments: Tensors) -> Any:
    if torch.is_grad_enabled() or not (config := _step_config(arguments[3:])):
        return None
    reserve, incoming, needs, input, h0, c0, weights = arguments[:7]
    with suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        lacking = (needs[1] and h0 is None) or (needs[2] and c0 is None) or any(needs[-_MASKS:])
        if autograd.writer_of(reserve) is _ON_CPU and not lacking:
            given = (input, weights, NO_MASKS, reserve, incoming, needs[:-_MASKS])
            return [grad for grad in cpu.backward("", config, *given) if grad is not None]
    return None


_SCHEMA = (
    "Tensor input, Tensor? h0, Tensor? c0, Tensor[] weights, Tensor? batch_sizes, "
    "str cell, bool bias, bool bidirectional, "
    "Tensor? lengths, Tensor? reset, Tensor? dropout_mask, Tensor? zoneout_mask, "
    "float? cell_clip, float? proj_clip, int norm, float eps, bool output_tanh, float zoneout",
    "(Tensor, Tensor, Tensor, Tensor)",
)
library.register(LayerOp, *_SCHEMA, fast_paths=(_try_step, _try_step_backward))
library.register(PackedLayerOp, *_SCHEMA, tags=(torch.Tag.cudagraph_unsafe,))

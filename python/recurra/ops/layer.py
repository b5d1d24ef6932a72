"""One recurrent layer as a call: its tensors are (input, h0, c0, *weights, *extras)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._spec import compute_dtype
from recurra._spec.recurrence import KINDS, NO_EXTRAS, Description, Extras, Options, Result, Spec
from recurra.native.recurrence import try_forward
from recurra.ops import cell_options, choice, differentiable, library, onnx, routing, validation
from recurra.ops.differentiable import Call, Tensors
from recurra.ops.profiling import named
from recurra.ops.routing import Route
from recurra.reference import recurrence as reference

_EXTRAS = len(NO_EXTRAS)


def run(
    route: Route,
    spec: Spec,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    extras: Extras,
) -> Result:
    """Takes validated arguments in one of the forms that `Spec` describes."""
    call = _Layer(spec) if extras.batch_sizes is None else _PackedLayer(spec)
    output, h, c = differentiable.run(route, call, (input, h0, c0, *weights, *extras))
    return output, h, c


def plan(route: Route, spec: Spec, input: Tensor, *others: Tensor | None) -> Call | None:
    """For later calls with the signature of (input, h0, c0, *weights) and no extras, if their
    kernel has a launch plan."""
    if route.backend != "triton" or spec.layers > 1:
        return None
    launchers = differentiable.launchers("triton", _Layer.FAMILY)
    launches = launchers.plan_forward(route.strategy, spec, input, *others)
    return _PlannedLayer(spec, input, launches) if launches else None


def try_training(
    description: Description, input: Any, h0: Any, c0: Any, weights: list[Any]
) -> Tensors | None:
    """The lean path for a plain batch that wants gradients; None if the CPU kernel declines it."""
    if type(input) is not Tensor or not input.is_cpu or input.is_nested:
        return None
    spec = Spec(*description)
    if input.dim() != 3 - spec.single_step or input.layout != torch.strided:
        return None
    if spec.layers > 1 or spec.batch_first:
        return None
    call, tensors = _Layer(spec), (input, h0, c0, *weights, *NO_EXTRAS)
    reserve = call.new_reserve(tensors)
    results = named(call.OP, input, try_forward, spec, input, h0, c0, weights, None, reserve)
    route = Route("cpu", "", routing.is_forced())
    return results and differentiable.recorded(route, call, tensors, (results, reserve))


def grouped(tensors: Tensors) -> tuple[Tensor, Any, Any, list[Tensor], Extras]:
    weights, extras = list(tensors[3:-_EXTRAS]), Extras(*tensors[-_EXTRAS:])
    return tensors[0], tensors[1], tensors[2], weights, extras


class _Layer(Call):
    OP, FAMILY, HAS_CUDA = "recurrent_layer", "recurrence", True

    def __init__(self, spec: Spec, is_op: bool = False) -> None:
        self.spec, self.is_op = spec, is_op

    def names(self) -> Sequence[str]:
        weights = (name for name, _ in self.spec.weight_shapes())
        return ["input", "hx", "hx", *weights, *Extras._fields]

    def is_empty(self, tensors: Tensors) -> bool:
        return bool(tensors[0].numel() == 0 or self.spec.hidden_size == 0)

    def reference(self, tensors: Tensors) -> Tensors:
        unrolls = not self.spec.single_step and routing.is_onnx_export()
        return (onnx.run if unrolls else reference.forward)(self.spec, *grouped(tensors))

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        parts, reserve = grouped(tensors), self.new_reserve(tensors) if save else None
        # The kernels leave gaps in such a reserve, and all that an op returns must be defined.
        if (
            reserve is not None
            and self.is_op
            and (self.spec.options.norm or parts[4].lengths is not None)
        ):
            reserve.zero_()
        return self.launchers(route).forward(route.strategy, self.spec, *parts, reserve), reserve

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        input, _, _, weights, extras = grouped(tensors)
        found = self.launchers(route).backward(
            route.strategy, self.spec, input, weights, extras, reserve, incoming, needs[:-_EXTRAS]
        )
        return *found, *[None] * _EXTRAS

    def refine(self, route: Route, tensors: Tensors, train: bool) -> Route:
        input, _, _, _, extras = grouped(tensors)
        chosen: Route = choice.trials("recurrence").choose(route, self.spec, input, extras, train)
        return chosen

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        spec, (input, h0, c0, weights, extras) = self.spec, grouped(tensors)
        layer = (spec.cell.mode, bool(spec.bias), bool(spec.bidirectional))
        return input, h0, c0, weights, extras[0], *layer, *extras[1:], *spec.options

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Call, Tensors]:
        """A 2-D input without batch_sizes is a single step."""
        input, h0, c0, weights, batch_sizes, cell, bias, bidirectional = arguments[:8]
        extras, options = Extras(batch_sizes, *arguments[8:12]), Options(*arguments[12:])
        if cell not in KINDS:
            raise ValueError(f"cell must be one of {', '.join(KINDS)}; got {cell!r}")
        if (batch_sizes is None) != (cls is _Layer):
            raise ValueError("batch_sizes belongs to recurra::packed_layer, and to no other op")
        step = input.dim() == 2 and batch_sizes is None
        if input.dim() < 2 or (step and bidirectional):
            raise ValueError(f"input of this layer cannot have {input.dim()} dimensions")
        kind, count = KINDS[cell], 1 + bidirectional
        sizes = validation.infer_sizes(kind, weights, bias, count, step, options.norm)
        spec = Spec(kind, *sizes, 1, bias, bidirectional, False, step, options)
        if c0 is not None and not spec.cell.has_c:
            raise ValueError(f"c0 must be None for {cell}")
        if step and spec.proj_size:
            raise ValueError("weights of a single step cannot include a projection")
        return cls(spec, True), (input, h0, c0, *weights, *extras)

    def validate(self, tensors: Tensors) -> None:
        input, h0, c0, weights, extras = grouped(tensors)
        validation.check_call(self.spec, input, h0, c0, weights, extras.batch_sizes)
        cell_options.check_op(self.spec, input, extras)

    def present(self) -> Sequence[bool]:
        return not self.spec.single_step, True, self.spec.cell.has_c

    def new_results(self, tensors: Tensors) -> Tensors:
        spec, (input, h0, _, _, (batch_sizes, *_)) = self.spec, grouped(tensors)
        batch: Any
        if batch_sizes is None or routing.has_values(batch_sizes):
            batch = spec.batch_size(input, batch_sizes)
        else:
            batch = torch.library.get_ctx().new_dynamic_size() if h0 is None else h0.shape[1]
        shapes = (
            (*input.shape[:-1], spec.directions * spec.state_size),
            spec.state_shape(batch, spec.state_size),
            spec.state_shape(batch, spec.hidden_size),
        )
        pairs = zip(shapes, self.present(), strict=True)
        return [input.new_empty(shape) if present else None for shape, present in pairs]

    def new_reserve(self, tensors: Tensors) -> Tensor:
        input: Tensor = tensors[0]
        return input.new_empty(self.spec.reserve_shape(input), dtype=compute_dtype(input.dtype))


class _PlannedLayer(_Layer):
    """It holds no tensor of a call, so all calls with its signature share it."""

    def __init__(self, spec: Spec, input: Tensor, launches: Any) -> None:
        super().__init__(spec)
        self.launches = launches
        self.reserve, self.wide = spec.reserve_shape(input), compute_dtype(input.dtype)

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        input, h0, c0 = tensors[:3]
        reserve = input.new_empty(*self.reserve, dtype=self.wide) if save else None
        return self.launches.forward(input, h0, c0, tensors[3:-_EXTRAS], reserve), reserve


class _PackedLayer(_Layer):
    """An op of its own, because a CUDA graph would freeze the values of batch_sizes."""

    OP = "packed_layer"


_SCHEMA = (
    "Tensor input, Tensor? h0, Tensor? c0, Tensor[] weights, Tensor? batch_sizes, "
    "str cell, bool bias, bool bidirectional, "
    "Tensor? lengths, Tensor? reset, Tensor? dropout_mask, Tensor? zoneout_mask, "
    "float? cell_clip, float? proj_clip, int norm, float eps, bool output_tanh, float zoneout",
    "(Tensor, Tensor, Tensor, Tensor)",
)
library.register(_Layer, *_SCHEMA)
library.register(_PackedLayer, *_SCHEMA, tags=(torch.Tag.cudagraph_unsafe,))

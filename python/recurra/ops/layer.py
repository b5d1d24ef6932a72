"""One recurrent layer as a call: its tensors are (input, h0, c0, *weights, batch_sizes)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._spec import compute_dtype
from recurra._spec.recurrence import KINDS, Result, Spec
from recurra.ops import differentiable, library, routing, validation
from recurra.ops.differentiable import Call, Tensors
from recurra.ops.routing import Route
from recurra.reference import recurrence as reference


def run(
    route: Route,
    spec: Spec,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    batch_sizes: Tensor | None,
) -> Result:
    """Takes validated arguments in one of the forms that `Spec` describes."""
    output, h, c = differentiable.run(route, _Layer(spec), (input, h0, c0, *weights, batch_sizes))
    return output, h, c


def _grouped(tensors: Tensors) -> tuple[Tensor, Any, Any, list[Tensor], Any]:
    return tensors[0], tensors[1], tensors[2], list(tensors[3:-1]), tensors[-1]


class _Layer(Call):
    OP, FAMILY = "recurrent_layer", "recurrence"

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def names(self) -> Sequence[str]:
        weights = (name for name, _ in self.spec.weight_shapes())
        return ["input", "hx", "hx", *weights, "batch_sizes"]

    def is_empty(self, tensors: Tensors) -> bool:
        return bool(tensors[0].numel() == 0 or self.spec.hidden_size == 0)

    def reference(self, tensors: Tensors) -> Tensors:
        return reference.forward(self.spec, *_grouped(tensors))

    def forward(self, launchers: Any, tensors: Tensors, save: bool) -> Any:
        return launchers.forward(self.spec, *_grouped(tensors), save)

    def backward(
        self, launchers: Any, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        input, _, _, weights, batch_sizes = _grouped(tensors)
        rest = (reserve, incoming, needs[:-1])
        return *launchers.backward(self.spec, input, weights, batch_sizes, *rest), None

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        spec = self.spec
        return *_grouped(tensors), spec.cell.mode, bool(spec.bias), bool(spec.bidirectional)

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Call, Tensors]:
        """A 2-D input without batch_sizes is a single step."""
        input, h0, c0, weights, batch_sizes, cell, bias, bidirectional = arguments
        if cell not in KINDS:
            raise ValueError(f"cell must be one of {', '.join(KINDS)}; got {cell!r}")
        step = input.dim() == 2 and batch_sizes is None
        if input.dim() < 2 or (step and bidirectional):
            raise ValueError(f"input of this layer cannot have {input.dim()} dimensions")
        sizes = validation.infer_sizes(KINDS[cell], weights, bias, 1 + bidirectional, step)
        spec = Spec(KINDS[cell], *sizes, 1, bias, bidirectional, False, step)
        if c0 is not None and not spec.cell.has_c:
            raise ValueError(f"c0 must be None for {cell}")
        if step and spec.proj_size:
            raise ValueError("weights of a single step cannot include a projection")
        return cls(spec), (input, h0, c0, *weights, batch_sizes)

    def validate(self, tensors: Tensors) -> None:
        validation.check_call(self.spec, *_grouped(tensors))

    def present(self) -> Sequence[bool]:
        return not self.spec.single_step, True, self.spec.cell.has_c

    def new_results(self, tensors: Tensors) -> Tensors:
        spec, (input, h0, _, _, batch_sizes) = self.spec, _grouped(tensors)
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


library.register(
    _Layer,
    "Tensor input, Tensor? h0, Tensor? c0, Tensor[] weights, Tensor? batch_sizes, "
    "str cell, bool bias, bool bidirectional",
    "(Tensor, Tensor, Tensor, Tensor)",
    # The values of batch_sizes become launch arguments, which a CUDA graph would freeze.
    tags=(torch.Tag.cudagraph_unsafe,),
)

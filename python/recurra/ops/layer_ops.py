"""The recurrent layer's ops in torch.library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._spec import KINDS, Result, Spec, compute_dtype
from recurra.ops import routing, validation
from recurra.ops.layer import gradients, is_for_reference, launchers
from recurra.ops.routing import Route
from recurra.reference import recurrence as reference

# Exported programs name these ops and pass their arguments by position: only add arguments at the
# end, with defaults. A 2-D input without batch_sizes is a single step. Results that a call lacks
# (a step's output, a GRU's c_n, the reserve without `save`) are empty tensors.
_ARGUMENTS = (
    "Tensor input, Tensor? h0, Tensor? c0, Tensor[] weights, Tensor? batch_sizes, "
    "str cell, bool bias, bool bidirectional"
)
_FORWARD, _BACKWARD = "recurra::recurrent_layer", "recurra::recurrent_layer_backward"
# The values of batch_sizes become launch arguments, which a CUDA graph would freeze.
_TAGS = (torch.Tag.cudagraph_unsafe,)
torch.library.define(
    _FORWARD, f"({_ARGUMENTS}, bool save) -> (Tensor, Tensor, Tensor, Tensor)", tags=_TAGS
)
torch.library.define(
    _BACKWARD,
    f"({_ARGUMENTS}, Tensor reserve, Tensor? grad_output, Tensor? grad_hn, Tensor? grad_cn, "
    "bool[] needs) -> Tensor[]",
    tags=_TAGS,
)


def _spec_of(arguments: Sequence[Any]) -> Spec:
    input, _, c0, weights, batch_sizes, cell, bias, bidirectional = arguments[:8]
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
    return spec


def _validated(arguments: Sequence[Any]) -> tuple[Spec, Route]:
    spec = _spec_of(arguments)
    validation.check_call(spec, *arguments[:5])
    validation.check_storage(spec, (*arguments[:3], *arguments[3]))
    return spec, routing.choose((), arguments[0])


def _result_shapes(spec: Spec, input: Tensor, batch: int) -> list[tuple[int, ...]]:
    return [
        (0,) if spec.single_step else (*input.shape[:-1], spec.directions * spec.state_size),
        spec.state_shape(batch, spec.state_size),
        spec.state_shape(batch, spec.hidden_size) if spec.cell.has_c else (0,),
    ]


def _new_reserve(spec: Spec, input: Tensor, save: bool) -> Tensor:
    shape = spec.reserve_shape(input) if save else (0,)
    return input.new_empty(shape, dtype=compute_dtype(input.dtype))


def _filled(input: Tensor, result: Result) -> list[Tensor]:
    return [input.new_empty(0) if part is None else part for part in result]


def _on_reference(route: Route, spec: Spec, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """The reference has no reserve, and no backward pass may read this one."""
    input, save = arguments[0], arguments[8]
    result = reference.forward(spec, *arguments[:5])
    if save and route.forced and input.numel() and not result[1].requires_grad:
        raise routing.refusal("reference", "a graph compiled for training holds the kernels' ops")
    return *_filled(input, result), _new_reserve(spec, input, save).fill_(torch.nan)


def _forward_op(*arguments: Any) -> tuple[Tensor, ...]:
    spec, route = _validated(arguments)
    input, save = arguments[0], arguments[8]
    if is_for_reference(route, spec, input):
        return _on_reference(route, spec, arguments)
    result, reserve = launchers(route).forward(spec, *arguments[:5], save)
    return *_filled(input, result), reserve if save else _new_reserve(spec, input, False)


def _forward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    spec = _spec_of(arguments)
    input, h0, _, _, batch_sizes = arguments[:5]
    if batch_sizes is None:
        batch = input.shape[-2]
    else:
        batch = torch.library.get_ctx().new_dynamic_size() if h0 is None else h0.shape[1]
    results = (input.new_empty(shape) for shape in _result_shapes(spec, input, batch))
    return *results, _new_reserve(spec, input, arguments[8])


def _backward_op(*arguments: Any) -> list[Tensor]:
    spec, route = _validated(arguments)
    input, h0, c0, weights, batch_sizes = arguments[:5]
    reserve, *incoming, needs = arguments[8:]
    tensors = [input, h0, c0, *weights]
    if len(needs) != len(tensors) or (needs[1] and h0 is None) or (needs[2] and c0 is None):
        raise ValueError("needs must have a flag for each of (input, h0, c0, *weights) given")
    expected = (spec.reserve_shape(input), compute_dtype(input.dtype), input.device)
    if (reserve.shape, reserve.dtype, reserve.device) != expected:
        raise RuntimeError("reserve is not the one that the forward op returned")
    shapes = _result_shapes(spec, input, spec.batch_size(input, batch_sizes))
    for name, grad, shape in zip(("output", "hn", "cn"), incoming, shapes, strict=True):
        if grad is not None:
            validation.check_like(f"grad_{name}", grad, input)
            if grad.shape != shape:
                raise RuntimeError(f"grad_{name} must have shape {list(shape)}")
    if input.numel() == 0:
        return [grad.zero_() for grad in _backward_fake(*arguments)]
    if route.backend == "reference":
        raise RuntimeError(f"{_BACKWARD} needs a kernel backend: {route.reason}")
    found = launchers(route).backward(spec, input, weights, batch_sizes, reserve, incoming, needs)
    return [grad for grad in found if grad is not None]


def _backward_fake(*arguments: Any) -> list[Tensor]:
    input, h0, c0, weights = arguments[:4]
    pairs = zip((input, h0, c0, *weights), arguments[-1], strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, needed in pairs if needed]


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Route, Spec, Sequence[Any]], *tensors: Any) -> Any:
        ctx.route, ctx.spec, arguments = call
        with torch._C._AutoDispatchBelowAutograd():
            results = torch.ops.recurra.recurrent_layer(*arguments)
        ctx.save_for_backward(results[3] if arguments[8] else None, arguments[4], *tensors)
        ctx.mark_non_differentiable(results[3])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        incoming = [None if ctx.spec.single_step else grads[0], grads[1]]
        incoming.append(grads[2] if ctx.spec.cell.has_c else None)
        return None, *gradients(ctx, incoming, ctx.needs_input_grad[1:])


def _forward_with_autograd(*arguments: Any) -> Any:
    """Written out because `register_autograd` would drop forward-mode tangents silently."""
    tensors = (*arguments[:3], *arguments[3])
    spec, route = _spec_of(arguments), routing.choose(tensors, arguments[0])
    if is_for_reference(route, spec, arguments[0]):
        validation.check_call(spec, *arguments[:5])
        return _on_reference(route, spec, arguments)
    if routing.needs_gradient(tensors):
        return _Derivative.apply((route, spec, arguments), *tensors)
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.recurra.recurrent_layer(*arguments)


torch.library.impl(_FORWARD, "default", _forward_op)
torch.library.impl(_FORWARD, "Autograd", _forward_with_autograd)
torch.library.impl(_BACKWARD, "default", _backward_op)
torch.library.register_fake(_FORWARD, _forward_fake)
torch.library.register_fake(_BACKWARD, _backward_fake)

"""The recurrent layer's ops in torch.library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._spec import KINDS, Spec, compute_dtype
from recurra.ops import routing, validation
from recurra.ops.layer import gradients, launchers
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
torch.library.define(_FORWARD, f"({_ARGUMENTS}, bool save) -> (Tensor, Tensor, Tensor, Tensor)")
torch.library.define(
    _BACKWARD,
    f"({_ARGUMENTS}, Tensor reserve, Tensor? grad_output, Tensor? grad_hn, Tensor? grad_cn, "
    "bool[] needs) -> Tensor[]",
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
    route = routing.choose((), arguments[0])
    return spec, route if arguments[0].numel() else Route("reference", "the batch is empty")


def _result_shapes(spec: Spec, input: Tensor, batch: int) -> list[tuple[int, ...]]:
    return [
        (0,) if spec.single_step else (*input.shape[:-1], spec.directions * spec.state_size),
        spec.state_shape(batch, spec.state_size),
        spec.state_shape(batch, spec.hidden_size) if spec.cell.has_c else (0,),
    ]


def _new_reserve(spec: Spec, input: Tensor, save: bool) -> Tensor:
    shape = spec.reserve_shape(input) if save else (0,)
    return input.new_empty(shape, dtype=compute_dtype(input.dtype))


def _forward_op(*arguments: Any) -> tuple[Tensor, ...]:
    spec, route = _validated(arguments)
    input, save = arguments[0], arguments[8]
    if route.backend == "reference":
        result, reserve = reference.forward(spec, *arguments[:5]), None
    else:
        result, reserve = launchers(route).forward(spec, *arguments[:5], save)
    if reserve is None:
        # NaN, so that it cannot pass for a kernel's.
        reserve = _new_reserve(spec, input, save).fill_(torch.nan)
    return *(input.new_empty(0) if part is None else part for part in result), reserve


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


def _set_up_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    input, h0, c0, weights, batch_sizes = inputs[:5]
    ctx.spec, ctx.route = _spec_of(inputs), routing.choose((), input)
    saved = inputs[8] and ctx.route.backend != "reference" and input.numel() != 0
    ctx.save_for_backward(output[3] if saved else None, batch_sizes, input, h0, c0, *weights)
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)


def _differentiate_op(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
    spec, flags = ctx.spec, ctx.needs_input_grad
    incoming = [None if spec.single_step else grads[0], grads[1]]
    incoming.append(grads[2] if spec.cell.has_c else None)
    found = gradients(ctx, incoming, [*flags[:3], *flags[3]])
    return *found[:3], found[3:], None, None, None, None, None


torch.library.impl(_FORWARD, "default", _forward_op)
torch.library.impl(_BACKWARD, "default", _backward_op)
torch.library.register_fake(_FORWARD, _forward_fake)
torch.library.register_fake(_BACKWARD, _backward_fake)
torch.library.register_autograd(_FORWARD, _differentiate_op, setup_context=_set_up_op)

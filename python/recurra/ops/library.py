"""Registers a family's forward and backward ops with torch.library.

    recurra::OP(bool save, ...) -> (*results, reserve)
    recurra::OP_backward(Tensor reserve, Tensor?[] incoming, bool[] needs, ...) -> Tensor[]

Exported programs name these ops and pass their arguments by position: only add arguments at the
end, with defaults. A result that a call lacks, and the reserve without `save`, is an empty tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recurra.ops import routing
from recurra.ops.apart import run_apart
from recurra.ops.differentiable import (
    Call,
    Tensors,
    check_storage,
    gradients,
    only_present,
    reference_gradients,
)
from recurra.ops.routing import Route


def register(kind: type[Call], arguments: str, results: str, tags: Sequence[Any] = ()) -> None:
    forward, backward = f"recurra::{kind.OP}", f"recurra::{kind.OP}_backward"
    torch.library.define(forward, f"(bool save, {arguments}) -> {results}", tags=tags)
    torch.library.define(
        backward,
        f"(Tensor reserve, Tensor?[] incoming, bool[] needs, {arguments}) -> Tensor[]",
        tags=tags,
    )
    torch.library.impl(forward, "default", partial(_forward, kind))
    torch.library.impl(forward, "Autograd", partial(_forward_with_autograd, kind))
    torch.library.impl(backward, "default", partial(_backward, kind))
    torch.library.register_fake(forward, partial(_forward_fake, kind))
    torch.library.register_fake(backward, partial(_backward_fake, kind))


def _validated(
    kind: type[Call], arguments: Sequence[Any], train: bool
) -> tuple[Call, Tensors, Route]:
    call, tensors = kind.parse(*arguments)
    call.validate(tensors)
    check_storage(call, tensors)
    route = routing.choose((), tensors[0], call.HAS_CUDA)
    if route.backend in routing.ON_GPU and not call.is_empty(tensors):
        route = call.refine(route._replace(keeps_reserve=train), tensors, train)
    return call, tensors, route


def _filled(like: Tensor, parts: Tensors) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if part is None else part for part in parts)


def _on_reference(route: Route, call: Call, tensors: Tensors, save: bool) -> tuple[Tensor, ...]:
    """The reference has no reserve, and no backward pass may read this one."""
    results = call.reference(tensors)
    recorded = any(part is not None and part.requires_grad for part in results)
    if save and route.forced and not recorded and not call.is_empty(tensors):
        raise routing.refusal("reference", "a graph compiled for training holds the kernels' ops")
    if not recorded and not routing.why_unreadable(results):
        results = [
            part if part is None or part.stride() == laid.stride() else laid.copy_(part)
            for part, laid in zip(results, call.new_results(tensors), strict=True)
        ]
    reserve = call.new_reserve(tensors).fill_(torch.nan) if save else None
    return _filled(tensors[0], [*results, reserve])


def _forward(kind: type[Call], save: bool, *arguments: Any) -> tuple[Tensor, ...]:
    call, tensors, route = _validated(kind, arguments, save)
    if route.backend == "reference" or call.is_empty(tensors):
        return _on_reference(route, call, tensors, save)
    results, reserve = call.forward(route, tensors, save)
    return _filled(tensors[0], [*results, reserve])


def _forward_fake(kind: type[Call], save: bool, *arguments: Any) -> tuple[Tensor, ...]:
    call, tensors = kind.parse(*arguments)
    reserve = call.new_reserve(tensors) if save else None
    return _filled(tensors[0], [*call.new_results(tensors), reserve])


def _matches(tensor: Tensor, like: Tensor | None) -> bool:
    described = (tensor.shape, tensor.dtype, tensor.device)
    return like is not None and described == (like.shape, like.dtype, like.device)


def _backward(
    kind: type[Call], reserve: Tensor, incoming: Tensors, needs: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    call, tensors, route = _validated(kind, arguments, True)
    can = [tensor is not None and tensor.is_floating_point() for tensor in tensors]
    if len(needs) != len(can) or any(map(bool.__gt__, needs, can)):
        raise ValueError(f"needs must have a flag for each of {', '.join(call.names())} given")
    if not _matches(reserve, call.new_reserve(tensors)):
        raise RuntimeError("reserve is not the one that the forward op returned")
    results = call.new_results(tensors)
    if len(incoming) != len(results):
        raise ValueError(f"incoming must hold {len(results)} gradients, got {len(incoming)}")
    for index, (grad, result) in enumerate(zip(incoming, results, strict=True)):
        if grad is not None and not _matches(grad, result):
            raise RuntimeError(f"incoming[{index}] is not a gradient of that result")
    if call.is_empty(tensors) or all(grad is None for grad in incoming):
        return [g.zero_() for g in _backward_fake(kind, reserve, incoming, needs, *arguments)]
    if route.backend == "triton":  # so far it was taken that every gradient is needed
        route = call.refine_for(route._replace(keeps_reserve=True), tensors, needs)
    if route.backend == "reference":
        return _backward_on_reference(call, tensors, incoming, needs)
    found = call.backward(route, tensors, reserve, incoming, needs)
    return [grad for grad in found if grad is not None]


def _backward_on_reference(
    call: Call, tensors: Tensors, incoming: Tensors, needs: Sequence[bool]
) -> list[Tensor]:
    """An op runs below autograd, so this goes by way of a new thread."""

    def differentiate() -> Tensors:
        leaves = [t.detach().requires_grad_() if needs[i] else t for i, t in enumerate(tensors)]
        with torch.no_grad():
            return reference_gradients(call.reference, leaves, incoming, needs)

    found = run_apart(differentiate, tensors[0].device)
    laid = ((call.new_gradient(i, t), found[i]) for i, t in enumerate(tensors) if needs[i])
    return [empty.zero_() if grad is None else empty.copy_(grad) for empty, grad in laid]


def _backward_fake(
    kind: type[Call], reserve: Tensor, incoming: Tensors, needs: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    call, tensors = kind.parse(*arguments)
    return [call.new_gradient(i, tensor) for i, tensor in enumerate(tensors) if needs[i]]


def _below_autograd(call: Call, tensors: Tensors, save: bool) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return getattr(torch.ops.recurra, call.OP)(save, *call.arguments(tensors))


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Route, Call, bool], *tensors: Any) -> Any:
        ctx.route, ctx.call, save = how
        *results, reserve = _below_autograd(ctx.call, tensors, True)
        ctx.save_for_backward(reserve, *tensors)
        reserve = reserve if save else tensors[0].new_empty(0)
        ctx.mark_non_differentiable(reserve)
        ctx.set_materialize_grads(False)
        return *results, reserve

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *gradients(ctx, only_present(ctx.call, grads))


def _forward_with_autograd(kind: type[Call], save: bool, *arguments: Any) -> Any:
    """Written out because `register_autograd` would drop forward-mode tangents silently."""
    call, tensors = kind.parse(*arguments)
    route = routing.choose(tensors, tensors[0], call.HAS_CUDA)
    if route.backend == "reference" or call.is_empty(tensors):
        call.validate(tensors)
        return _on_reference(route, call, tensors, save)
    if routing.needs_gradient(tensors):
        return _Derivative.apply((route, call, save), *tensors)
    return _below_autograd(call, tensors, save)

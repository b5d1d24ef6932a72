"""The derivative of every kernel, eager or captured. An `op` here is an `Op` of op.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._compat import disable_autocast, has_storage, is_profiling, plain_apply
from recurra._core import modes, routing
from recurra._core.dtypes import Tensors
from recurra._core.profiling import named
from recurra._core.routing import Route

Reference = Callable[[Tensors], Tensors]


def signed(reserve: Tensor, route: Route) -> Tensor:
    """Notes the route that wrote it. The note is on the storage, which a graph's aliases share."""
    if type(reserve) is Tensor and has_storage(reserve):
        reserve.untyped_storage().recurra_route = route  # type: ignore[attr-defined]
    return reserve


def writer_of(reserve: Tensor) -> Route | None:
    """None for a copy, such as one that was offloaded."""
    return getattr(reserve.untyped_storage(), "recurra_route", None)


def record(route: Route, op: Any, tensors: Tensors, done: Any = None) -> Tensors:
    """The results with their derivative. `done` is what `op.forward` gave, if it has run."""
    return _apply((route, op, done), *tensors)  # type: ignore[no-any-return]


def forward(ctx: Any, how: tuple[Route, Any, Any], *tensors: Any) -> Any:
    ctx.route, ctx.op, done = route, op, _ = how
    results, reserve = done or named(op.NAME, tensors[0], op.forward, route, tensors, True)
    ctx.save_for_backward(signed(reserve, route) if op.save is None else reserve, *tensors)
    ctx.set_materialize_grads(False)
    return tuple(results)


def gradients(ctx: Any, saved: Tensors, incoming: Tensors, needs: Sequence[bool]) -> Any:
    """One for each argument of `forward`."""
    route, op, (reserve, *tensors) = ctx.route, ctx.op, saved
    for grad in incoming:
        if grad is not None:
            break
    else:
        return None, *[None] * len(needs)
    if route.backend == "cpu" and not (torch.is_grad_enabled() or is_profiling()):
        lean = op.save is None and modes.is_plain_eager()
        if lean and (found := op.try_backward(tensors, reserve, incoming, needs)):
            return None, *found
    reason = "double backward" if torch.is_grad_enabled() else modes.why_unreadable(incoming)
    if reason and route.forced:
        raise routing.refusal(route.backend, reason)
    if reason:
        return None, *reference_gradients(op.reference, tensors, incoming, needs)
    name = f"{op.NAME}_backward"
    if op.save is None and not modes.is_captured():
        op.check_storage(tensors)
        arguments = (route, tensors, reserve, incoming, needs)
        return None, *named(name, tensors[0], op.backward, *arguments)
    found = getattr(torch.ops.recurra, name)(reserve, incoming, needs, *op.arguments(tensors))
    return None, *_spread(found, needs)


class _Recurra(torch.autograd.Function):
    """Profiles and `grad_fn` show its name."""

    forward = staticmethod(forward)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return gradients(ctx, ctx.saved_tensors, incoming, ctx.needs_input_grad[1:])


_apply = plain_apply(_Recurra)


def _spread(found: Tensors, needs: Sequence[bool]) -> Tensors:
    remaining = iter(found)
    return [next(remaining) if needed else None for needed in needs]


def reference_gradients(
    reference: Reference, tensors: Tensors, incoming: Tensors, needs: Sequence[bool]
) -> Tensors:
    """Runs the call again on the reference, whose gradients can themselves be differentiated."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), disable_autocast():
        # Aliases keep apart the arguments that are one tensor, or were computed from each other.
        tensors = [t.view_as(t) if needed else t for t, needed in zip(tensors, needs, strict=True)]
        outputs, grads = [], []
        for output, grad in zip(reference(tensors), incoming, strict=True):
            if output is not None and output.requires_grad and grad is not None:
                outputs.append(output)
                grads.append(grad)
        if not outputs:
            return [None] * len(needs)
        wanted = [t for t, needed in zip(tensors, needs, strict=True) if needed]
        found = torch.autograd.grad(
            outputs, wanted, grads, create_graph=create_graph, allow_unused=True
        )
    return _spread(found, needs)


def twice_differentiable(reference: Reference, results: Tensors, tensors: Tensors) -> Tensors:
    """For the results of one of torch's fused ops, whose backward pass has no derivative. In a
    double backward pass the reference steps in."""
    if not modes.needs_gradient(results) or modes.is_captured():
        return results
    return _Twice.apply((reference, len(results)), *results, *tensors)  # type: ignore[no-any-return]


class _Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Reference, int], *tensors: Any) -> Any:
        ctx.reference, count = how
        ctx.save_for_backward(*tensors[count:])
        ctx.set_materialize_grads(False)
        return tuple(None if result is None else result.detach() for result in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        needs = ctx.needs_input_grad[1 + len(incoming) :]
        if not torch.is_grad_enabled():
            return None, *incoming, *[None] * len(needs)
        found = reference_gradients(ctx.reference, ctx.saved_tensors, incoming, needs)
        return None, *[None] * len(incoming), *found

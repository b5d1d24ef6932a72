"""One recurrent layer on a backend, and its derivative.

Eager calls reach the launchers through an autograd.Function, which costs a fraction of the
dispatcher's time. Captured calls use the ops of layer_ops.py. Both share `gradients`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._spec import Result, Spec
from recurra.native import recurrence as native
from recurra.ops import routing, validation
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
    if is_for_reference(route, spec, input):
        return reference.forward(spec, input, h0, c0, weights, batch_sizes)
    save = routing.needs_gradient((input, h0, c0, *weights))
    if routing.is_captured():
        output, h, c, _ = torch.ops.recurra.recurrent_layer(
            input, h0, c0, weights, batch_sizes, *_options(spec), save
        )
        return None if spec.single_step else output, h, c if spec.cell.has_c else None
    validation.check_storage(spec, (input, h0, c0, *weights))
    result: Result
    if save:
        result = _Eager.apply((route, spec, batch_sizes), input, h0, c0, *weights)
    else:
        result, _ = launchers(route).forward(spec, input, h0, c0, weights, batch_sizes, False)
    return result


def is_for_reference(route: Route, spec: Spec, input: Tensor) -> bool:
    """Empty tensors leave a kernel nothing to do, even one that was forced."""
    return route.backend == "reference" or input.numel() == 0 or spec.hidden_size == 0


def launchers(route: Route) -> Any:
    if route.backend == "cpu":
        return native
    from recurra.kernels import recurrence  # importing Triton takes a while

    return recurrence


def _options(spec: Spec) -> tuple[str, bool, bool]:
    return spec.cell.mode, bool(spec.bias), bool(spec.bidirectional)


def gradients(
    ctx: Any, incoming: Sequence[Tensor | None], needs: Sequence[bool]
) -> list[Tensor | None]:
    """Of (input, h0, c0, *weights), from those of (output, h_n, c_n)."""
    route, spec = ctx.route, ctx.spec
    reserve, batch_sizes, input, h0, c0, *weights = ctx.saved_tensors
    if all(grad is None for grad in incoming):
        return [None] * len(needs)
    reason = "double backward" if torch.is_grad_enabled() else routing.why_unreadable(incoming)
    if reason and route.forced:
        raise routing.refusal(route.backend, reason)
    if reason or reserve is None:
        return _reference_gradients(spec, [input, h0, c0, *weights], batch_sizes, incoming, needs)
    if not routing.is_captured():
        validation.check_storage(spec, (input, None, None, *weights))
        backward = launchers(route).backward
        return list(backward(spec, input, weights, batch_sizes, reserve, incoming, needs))
    found = iter(
        torch.ops.recurra.recurrent_layer_backward(
            input, h0, c0, weights, batch_sizes, *_options(spec), reserve, *incoming, needs
        )
    )
    return [next(found) if needed else None for needed in needs]


def _reference_gradients(
    spec: Spec,
    tensors: list[Any],
    batch_sizes: Tensor | None,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Runs the layer again on the reference, whose gradients can themselves be differentiated."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Aliases keep apart the arguments that are one tensor, or were computed from each other.
        tensors = [t.view_as(t) if needed else t for t, needed in zip(tensors, needs, strict=True)]
        input, h0, c0, *weights = tensors
        result = reference.forward(spec, input, h0, c0, weights, batch_sizes)
        outputs, grads = [], []
        for output, grad in zip(result, incoming, strict=True):
            if output is not None and output.requires_grad and grad is not None:
                outputs.append(output)
                grads.append(grad)
        wanted = [t for t, needed in zip(tensors, needs, strict=True) if needed]
        found = iter(
            torch.autograd.grad(
                outputs, wanted, grads, create_graph=create_graph, allow_unused=True
            )
        )
    return [next(found) if needed else None for needed in needs]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Route, Spec, Tensor | None], *tensors: Any) -> Any:
        ctx.route, ctx.spec, batch_sizes = call
        input, h0, c0, *weights = tensors
        forward = launchers(ctx.route).forward
        result, reserve = forward(ctx.spec, input, h0, c0, weights, batch_sizes, True)
        ctx.save_for_backward(reserve, batch_sizes, *tensors)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return None, *gradients(ctx, incoming, ctx.needs_input_grad[1:])

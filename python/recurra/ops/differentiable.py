"""Running a call on a backend, with its derivative. Every family of kernels goes through here.

Eager calls reach the launchers through an autograd.Function, which costs a fraction of the
dispatcher's time. Captured calls use the ops that library.py registers. Both share `gradients`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from recurra.ops import routing
from recurra.ops.profiling import named
from recurra.ops.routing import Route

# Arguments, results or gradients; an absent one is None.
Tensors = Sequence[Any]
Reference = Callable[[Tensors], Tensors]


class Call:
    """Everything about a validated call but its tensors. The first tensor is never absent."""

    OP: str  # its name in torch.ops.recurra; that of its derivative ends in "_backward"
    HAS_CUDA = False  # whether it has kernels in CUDA C++
    FAMILY: str  # the name of its launchers' module in each backend

    def names(self) -> Sequence[str]:
        """Of the tensors."""
        raise NotImplementedError

    def is_empty(self, tensors: Tensors) -> bool:
        """Whether a kernel has nothing to do. The reference then runs, whatever was forced."""
        raise NotImplementedError

    def reference(self, tensors: Tensors) -> Tensors:
        raise NotImplementedError

    def forward(self, route: Route, tensors: Tensors, save: bool) -> tuple[Tensors, Any]:
        """The results and, if `save`, the reserve."""
        raise NotImplementedError

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        """The gradient of each tensor that needs one, from those of the results."""
        raise NotImplementedError

    def launchers(self, route: Route) -> Any:
        return launchers(route.backend, self.FAMILY)

    # The rest is for the registered ops.

    def refine(self, route: Route, tensors: Tensors, train: bool) -> Route:
        """From a GPU backend as a whole to the fastest kernel that is right on this card."""
        raise NotImplementedError

    def refine_for(self, route: Route, tensors: Tensors, needs: Sequence[bool]) -> Route:
        """The same, for a family whose binaries depend on which gradients are needed."""
        return route

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        raise NotImplementedError

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Call, Tensors]:
        """The inverse of `arguments`."""
        raise NotImplementedError

    def validate(self, tensors: Tensors) -> None:
        raise NotImplementedError

    def present(self) -> Sequence[bool]:
        """Which of the results this call has."""
        raise NotImplementedError

    def new_results(self, tensors: Tensors) -> Tensors:
        """Empty ones, laid out as the launchers' are. The same goes for the next two."""
        raise NotImplementedError

    def new_reserve(self, tensors: Tensors) -> Tensor:
        raise NotImplementedError

    def new_gradient(self, index: int, tensor: Tensor) -> Tensor:
        return tensor.new_empty(tensor.shape)


@cache
def launchers(backend: str, family: str) -> Any:
    """Loaded on first use, because importing Triton takes a while."""
    if backend == "cuda":
        return importlib.import_module("recurra.native.cuda")
    package = "native" if backend == "cpu" else "kernels"
    return importlib.import_module(f"recurra.{package}.{family}")


def check_storage(call: Call, tensors: Tensors) -> None:
    """Sharding frees a tensor's storage and leaves its shape."""
    for index, tensor in enumerate(tensors):
        if tensor is not None and not tensor.untyped_storage().nbytes() and tensor.numel():
            raise RuntimeError(f"the storage of {call.names()[index]} has been freed")


def run(route: Route, call: Call, tensors: Tensors) -> Tensors:
    save = routing.needs_gradient(tensors)
    if not route.direct:
        if route.backend == "reference" or call.is_empty(tensors):
            return call.reference(tensors)
        if routing.is_captured() or routing.is_tracing():
            # Such a graph runs in either mode, and its op makes a reserve when it meets a gradient.
            save = save and not (routing.is_tracing() or torch.compiler.is_exporting())
            results = getattr(torch.ops.recurra, call.OP)(save, *call.arguments(tensors))
            return only_present(call, results)
        check_storage(call, tensors)
    if save:
        return recorded(route, call, tensors, None)
    return named(call.OP, tensors[0], call.forward, route, tensors, False)[0]


def recorded(route: Route, call: Call, tensors: Tensors, done: Any) -> Tensors:
    """The results with their derivative. `done` is what `call.forward` gave, if it has run."""
    return _apply((route, call, done), *tensors)  # type: ignore[no-any-return]


def only_present(call: Call, parts: Tensors) -> Tensors:
    """From what an op returns, or from its gradients, to the call's own results."""
    return [parts[i] if present else None for i, present in enumerate(call.present())]


def gradients(ctx: Any, incoming: Tensors) -> Tensors:
    """For a Function that saved (reserve, *tensors), and takes one argument before the tensors."""
    route, call, needs = ctx.route, ctx.call, ctx.needs_input_grad[1:]
    reserve, *tensors = ctx.saved_tensors
    if all(grad is None for grad in incoming):
        return [None] * len(needs)
    reason = "double backward" if torch.is_grad_enabled() else routing.why_unreadable(incoming)
    if reason and route.forced:
        raise routing.refusal(route.backend, reason)
    if reason:
        return reference_gradients(call.reference, tensors, incoming, needs)
    if not routing.is_captured():
        check_storage(call, tensors)
        arguments = (route, tensors, reserve, incoming, needs)
        found: Tensors = named(f"{call.OP}_backward", tensors[0], call.backward, *arguments)
        return found
    op = getattr(torch.ops.recurra, f"{call.OP}_backward")
    return _spread(op(reserve, incoming, needs, *call.arguments(tensors)), needs)


def _spread(found: Tensors, needs: Sequence[bool]) -> Tensors:
    remaining = iter(found)
    return [next(remaining) if needed else None for needed in needs]


def reference_gradients(
    reference: Reference, tensors: Tensors, incoming: Tensors, needs: Sequence[bool]
) -> Tensors:
    """Runs the call again on the reference, whose gradients can themselves be differentiated."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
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
    if not routing.needs_gradient(results) or routing.is_captured():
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


class _Recurra(torch.autograd.Function):
    """Profiles and `grad_fn` show its name."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Route, Call, Any], *tensors: Any) -> Any:
        ctx.route, ctx.call, done = route, call, _ = how
        results, reserve = done or named(call.OP, tensors[0], call.forward, route, tensors, True)
        ctx.save_for_backward(reserve, *tensors)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return None, *gradients(ctx, incoming)


# Function.apply first looks for torch.func's wrappers, none of which reaches a kernel.
_apply: Any = super(torch.autograd.Function, _Recurra).apply

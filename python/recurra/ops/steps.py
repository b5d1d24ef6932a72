"""The lean path of a single step on a GPU, where the host's time is all the time.

Once a shape has been validated and its kernel chosen, later calls go straight to that kernel, if it
is one that checks its own arguments: the CUDA cell, or torch's.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from recurra._spec.recurrence import Description, Extras, Result, Spec
from recurra.native import cuda
from recurra.ops import routing, stack
from recurra.ops.profiling import named
from recurra.ops.routing import Route

# By description, the input's shape, dtype and device, and whether it trains.
known: dict[tuple[Any, ...], Route] = {}


def remember(route: Route, spec: Spec, input: Tensor, train: bool) -> None:
    if torch.are_deterministic_algorithms_enabled() or (
        input.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return  # the fixed rule chose it, and has checked nothing
    if route.backend == "stock" or (route.backend == "cuda" and not train):
        known[spec, input.shape, input.dtype, input.get_device(), train] = route


def try_again(
    description: Description, input: Any, h0: Any, c0: Any, weights: list[Any]
) -> Result | None:
    """None for whatever must be validated, or routed again."""
    if (
        not routing.may_go_direct()
        or type(input) is not Tensor
        or input.is_nested
        or routing.is_forced()
    ):
        return None
    tensors, device = (input, h0, c0, *weights), input.get_device()
    route = known.get(
        (description, input.shape, input.dtype, device, routing.needs_gradient(tensors))
    )
    if route is None or torch.are_deterministic_algorithms_enabled():
        return None
    if route.backend == "cuda":
        if input.is_cuda and device != torch._C._cuda_getDevice():
            return None
        return named("recurrent_layer", input, cuda.try_step, description, input, h0, c0, weights)  # type: ignore[no-any-return]
    size, spec = (input.shape[0], description[2]), Spec(*description)
    if any(type(s) is not Tensor or s.shape != size for s in (h0, c0) if s is not None):
        return None  # torch would broadcast some
    try:
        return stack.run(route, spec, input, h0, c0, weights, Extras())
    except (RuntimeError, TypeError):
        return None

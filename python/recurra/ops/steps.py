"""The fast path of one step on a GPU, where the host's time is all the time.

A step is a call of a cell, or of a stack of layers with an input of length 1. Once its shape has
been validated and its kernel chosen, later calls go straight to that kernel, if it is one that
checks its own arguments: the CUDA cell, or torch's.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from recurra._spec import caches
from recurra._spec.recurrence import Description, Extras, Result, Spec
from recurra.native import cuda
from recurra.ops import routing, stack
from recurra.ops.cell_options import Request
from recurra.ops.profiling import named
from recurra.ops.routing import Route

# By description, the input's shape, dtype and device, whether it resets, and whether it trains.
known: dict[tuple[Any, ...], Route] = caches.new_table()


def _as_given(spec: Spec, batch: int) -> list[tuple[Spec, tuple[int, ...]]]:
    """Each call that is this step once it is time-major and batched, with its input's shape."""
    width = spec.input_size
    if spec.single_step:
        return [(spec, (batch, width)), *[(spec, (width,))] * (batch == 1)]
    transposed = spec._replace(batch_first=True)
    unbatched = [(spec, (1, width)), (transposed, (1, width))] * (batch == 1)
    return [(spec, (1, batch, width)), (transposed, (batch, 1, width)), *unbatched]


def remember(route: Route, spec: Spec, input: Tensor, extras: Extras, train: bool) -> None:
    """Takes the route that was chosen for any time-major batch."""
    if route.strategy == "cell" and not train:
        calls = _as_given(spec, input.shape[-2])
    elif route.backend == "stock" and spec.single_step:
        calls = [(spec, input.shape)]
    else:
        return
    if torch.are_deterministic_algorithms_enabled() or (
        input.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return  # the fixed rule chose it, and has checked nothing
    rest = (input.dtype, input.get_device(), extras.reset is not None, train)
    for call in calls:
        caches.remember(known, (*call, *rest), route)


def try_again(
    description: Description,
    input: Any,
    h0: Any,
    c0: Any,
    weights: list[Any],
    dropout: float,
    request: Request | None,
) -> Result | None:
    """None for whatever must be validated, or routed again."""
    if type(input) is not Tensor or input.is_nested or (dropout and description[4] > 1):
        return None
    if not routing.may_go_direct() or routing.is_forced():
        return None
    reset = None
    if request is not None:
        if request.lengths is not None or request.zoneout or request.recurrent_dropout:
            return None
        reset = request.reset
    device, train = input.get_device(), routing.needs_gradient((input, h0, c0, *weights))
    route = known.get((description, input.shape, input.dtype, device, reset is not None, train))
    if route is None or torch.are_deterministic_algorithms_enabled():
        return None
    if route.backend == "cuda":
        if input.is_cuda and device != torch._C._cuda_getDevice():
            return None
        arguments = (description, input, h0, c0, weights, reset)
        return named("recurrent_layer", input, cuda.try_step, *arguments)
    size, spec = (input.shape[0], description[2]), Spec(*description)
    if any(type(s) is not Tensor or s.shape != size for s in (h0, c0) if s is not None):
        return None  # torch would broadcast some
    try:
        return stack.run(route, spec, input, h0, c0, weights, Extras())
    except (RuntimeError, TypeError):
        return None

"""An attention call as the user makes it, brought to what the backends take."""

from __future__ import annotations

from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from recurra._spec.attention import Inputs, Options
from recurra.native.attention import try_forward
from recurra.ops import attention_validation as validation
from recurra.ops import choice, differentiable, fast_path, routing, sdpa
from recurra.ops.attention_call import Attention
from recurra.ops.autocast import autocast_dtype, cast, without_autocast
from recurra.ops.profiling import named
from recurra.ops.routing import Route, may_go_direct, needs_gradient

# Scores are kept for the backward pass while a query's are at most this many times its own size.
# So memory stays linear in the lengths, and beyond that the scores are computed again.
_KEPT_WIDTHS = 4

# (context, weights)
Results = tuple[Tensor, Any]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor | None,
    scale: float | None = 1.0,
    mask: Tensor | None = None,
    key_lengths: Any = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    centers: Tensor | None = None,
    dropout_p: float = 0.0,
    need_weights: bool = False,
    offset: int = 0,
    owner: object = None,
    seed: Tensor | None = None,
) -> Results:
    """Gives (context, weights). `offset` is the first query's position, and `owner` the calling
    module. `seed` takes the place of the one that dropout would draw."""
    validation.check_query(query)
    if scale is None:
        routing.quiet_tracer()
        scale = max(int(query.shape[-1]), 1) ** -0.5
    options = validation.as_options(scale, causal, window, offset, dropout_p, need_weights)
    tensors = (query, key, value, weight, bias, centers, mask, key_lengths, seed)

    # The lean path: one native call, which does its own checking and declines what it cannot take.
    if (
        may_go_direct()
        and try_forward
        and query.is_contiguous()
        and not needs_gradient(tensors)
        and (query.shape[-2] == 1 or not sdpa.could_run(options, tensors))
    ):
        result: Any
        if profiler._is_profiler_enabled:
            result = named("attention", query, try_forward, options, tensors, None, None)
        else:
            result = try_forward(options, tensors, None, None)
        if result is not None:
            return result  # type: ignore[no-any-return]

    if not torch._C._is_any_autocast_enabled():
        return _run(options, tensors, owner)
    dtype = autocast_dtype(query)
    main = [cast(tensor, dtype) for tensor in tensors[:4]]
    if getattr(bias, "dtype", None) != torch.float32:
        bias = cast(bias, dtype)
    with without_autocast(query):
        return _run(options, (*main, bias, *tensors[5:]), owner)


def _run(options: Options, tensors: tuple[Any, ...], owner: object) -> Results:
    if again := fast_path.find(options, tensors):
        return again(tensors)  # type: ignore[no-any-return]
    routing.quiet_tracer()
    inputs = validation.as_inputs(options, Inputs(*tensors))
    route = routing.choose(inputs, inputs.query)
    may_hand_over = not (route.forced or route.reason) and sdpa.can_run(options, inputs)
    if route.backend == "triton" and not routing.is_captured():
        call = Attention(options, keeps_scores(options, inputs, inputs.query.is_cuda))
        if not call.is_empty(inputs):
            needs = routing.each_needs_gradient(inputs)
            route = choice.trials("attention").choose(route, call, inputs, needs, may_hand_over)
            _remember(route, options, inputs, tensors)
    elif may_hand_over and sdpa.is_faster(inputs):
        route = Route("sdpa")
    routing.announce(owner, route)
    return _seeded(route, options, inputs)


def _remember(route: Route, options: Options, inputs: Inputs, given: tuple[Any, ...]) -> None:
    """Unless validation converted a tensor, or looked at its values."""
    lengths = inputs.key_lengths
    if not all(map(is_, inputs, given)) or (lengths is not None and lengths.is_cpu):
        return
    again = partial(_seeded, routing.as_direct(route), options)
    if route.backend == "triton" and not (options.dropout_p or needs_gradient(inputs)):
        plan = differentiable.launchers("triton", "attention").plan_inference(options, inputs)
        again = partial(_infer, plan) if plan else again
    fast_path.remember(options, given, again)


def _infer(plan: Any, tensors: tuple[Any, ...]) -> Results:
    return named("attention", tensors[0], plan.run, tensors)[0]  # type: ignore[no-any-return]


def _seeded(route: Route, options: Options, tensors: tuple[Any, ...]) -> Results:
    *rest, seed = tensors
    if options.dropout_p and seed is None and route.backend != "sdpa":
        seed = torch.randint(2**31, (2,), device=tensors[0].device)
    return run_on(route, options, Inputs(*rest, seed))  # type: ignore[call-arg]


def run_on(route: Route, options: Options, inputs: Inputs) -> Results:
    """Takes validated inputs."""
    if route.backend == "sdpa":
        return sdpa.attend(options, inputs), None
    call = Attention(options, keeps_scores(options, inputs, inputs.query.is_cuda))
    context, weights = differentiable.run(route, call, inputs)
    return context, weights


def keeps_scores(options: Options, inputs: Inputs, on_gpu: bool) -> bool:
    if options.need_weights:
        return True
    if inputs.weight is None and on_gpu:  # tensor cores are quicker than memory
        return False
    limit = _KEPT_WIDTHS * inputs.query.shape[-1]
    narrow = options.window >= 0 and routing.is_known(2 * options.window < limit)
    return narrow or routing.is_known(inputs.key.shape[-2] <= limit)

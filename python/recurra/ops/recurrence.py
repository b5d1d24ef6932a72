"""A recurrent call as the user makes it, brought to the layers that backends take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from recurra._spec.recurrence import (
    CELLS,
    NO_EXTRAS,
    PLAIN,
    Description,
    Extras,
    Options,
    Spec,
)
from recurra.native.recurrence import try_forward
from recurra.ops import choice, differentiable, fast_path, layer, routing, stack, steps, validation
from recurra.ops.autocast import autocast_dtype, cast, without_autocast
from recurra.ops.cell_options import Request, as_extras
from recurra.ops.checks import check_tensor
from recurra.ops.layer import try_training
from recurra.ops.profiling import named
from recurra.ops.routing import Route, may_go_direct, needs_gradient


def recurrent(
    description: Description,
    input: Any,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: list[Any],
    dropout: float = 0.0,
    owner: object = None,
    request: Request | None = None,
) -> tuple[Any, Any, Any]:
    """Gives (output, h_n, c_n). `dropout` acts between layers; `owner` is the calling module."""
    # The lean path: one native call, which does its own checking and declines what it cannot take.
    if (
        may_go_direct()
        and try_forward
        and not (dropout or (request and (request.zoneout or request.recurrent_dropout)))
    ):
        result: Any
        extras = request and (None, request.lengths, request.reset, None, None)
        if is_grad_enabled() and needs_gradient((input, h0, c0, *weights)):
            result = None if request else try_training(description, input, h0, c0, weights)
        elif profiler._is_profiler_enabled:
            arguments = (description, input, h0, c0, weights, extras, None)
            result = named("recurrent_layer", input, try_forward, *arguments)
        else:
            result = try_forward(description, input, h0, c0, weights, extras, None)
        if result is not None:
            return result  # type: ignore[no-any-return]

    if (
        not is_dynamo_compiling()
        and steps.known
        and (result := steps.try_again(description, input, h0, c0, weights, dropout, request))
    ):
        return result

    spec = Spec(*description)
    packed = input if isinstance(input, PackedSequence) and not spec.single_step else None
    if packed is not None:
        if is_dynamo_compiling():  # checking its sizes would break the graph many times
            return _uncompiled(description, input, h0, c0, weights, dropout, owner, request)  # type: ignore[no-any-return]
        input = packed.data
    if torch._C._is_any_autocast_enabled():
        dtype = _autocast_dtype(spec, input, h0 if c0 is None else c0)
        input, h0, c0, *weights = (cast(tensor, dtype) for tensor in (input, h0, c0, *weights))
        with without_autocast(input):
            return _run(spec, input, h0, c0, weights, dropout, owner, packed, request)
    return _run(spec, input, h0, c0, weights, dropout, owner, packed, request)


_uncompiled: Any = torch._disable_dynamo(recurrent)  # type: ignore[attr-defined]


def _autocast_dtype(spec: Spec, input: Any, state: Any) -> torch.dtype | None:
    """None if autocast does not apply."""
    dtype = autocast_dtype(input)
    if dtype is None:
        return None
    # As torch's do. Rounded at each call, a stream's c would stop growing.
    keeps_state = input.is_cpu and spec.single_step and spec.cell.gates > 1
    if keeps_state and getattr(state, "dtype", None) == torch.float32:
        return torch.float32
    return dtype


def _run(
    spec: Spec,
    input: Tensor,
    h: Any,
    c: Any,
    weights: list[Tensor],
    dropout: float,
    owner: object,
    packed: PackedSequence | None,
    request: Request | None,
) -> tuple[Any, Any, Any]:
    batch_sizes = None if packed is None else packed.batch_sizes
    call = (spec, dropout > 0, request is None)
    values = (input, h, c, *weights, *(request[:-1] if request else ()))
    route, planned = (packed is None and fast_path.find(call, values)) or (None, None)
    if route is None:
        validation.check_call(spec, input, h, c, weights, batch_sizes)
    if request is not None:
        extras = as_extras(spec, request, input, batch_sizes)
    else:
        extras = NO_EXTRAS if packed is None else Extras(batch_sizes)

    # To a time-major batch.
    x, unbatched = input, packed is None and input.dim() == (1 if spec.single_step else 2)
    transposed = spec.batch_first and packed is None and not unbatched
    if packed is not None:
        h, c, extras = _sorted(spec, packed, h, c, extras)
    elif unbatched:
        x = x.unsqueeze(-2)
        h, c = (t if t is None else t.unsqueeze(-2) for t in (h, c))
    elif transposed:
        x = x.transpose(0, 1)
    if spec.batch_first:
        spec = spec._replace(batch_first=False)

    if route is None:
        route, is_tuned = _choose(spec, (x, h, c, *weights), extras, dropout, owner)
        if is_tuned and packed is None:  # a packed batch's sizes are values, which must be checked
            later = layer.plan(route, spec, x, h, c, *weights) if request is None else None
            fast_path.remember(call, values, (routing.as_direct(route), later))
    output: Any
    if planned is None:
        output, h, c = stack.run(route, spec, x, h, c, weights, extras, dropout or None)
    else:
        output, h, c = differentiable.run(route, planned, (x, h, c, *weights, *extras))

    if packed is not None:
        return PackedSequence(output, *packed[1:]), *_reorder(packed.unsorted_indices, h, c)
    if unbatched:
        output, h, c = (t if t is None else t.squeeze(-2) for t in (output, h, c))
    return output.transpose(0, 1) if transposed else output, h, c


def _choose(
    spec: Spec, tensors: tuple[Any, ...], extras: Extras, dropout: float, owner: object
) -> tuple[Route, bool]:
    """The route of a time-major batch, and whether the autotuner chose it."""
    # A trace of the reference would be unrolled.
    if routing.is_tracing() and not (spec.single_step or routing.is_onnx_export()):
        return Route("op"), False
    x = tensors[0]
    route = routing.choose((*tensors, *extras[1:]), x, True)
    on_gpu = route.backend in routing.ON_GPU and not routing.is_captured()
    is_tuned = bool(on_gpu and x.numel() and spec.hidden_size)
    if is_tuned:
        train, layerwise = needs_gradient(tensors), dropout > 0 and spec.layers > 1
        route = choice.trials("recurrence").choose(route, spec, x, extras, train, True, layerwise)
        if not (route.forced or layerwise):
            steps.remember(route, spec, x, extras, train)
    routing.announce(owner, route)
    return route, is_tuned


def _sorted(
    spec: Spec, packed: PackedSequence, h: Any, c: Any, extras: Extras
) -> tuple[Any, Any, Extras]:
    """The state and the extras in the order of the packed sequences."""
    batch, order = spec.batch_size(packed.data, packed.batch_sizes), packed.sorted_indices
    validation.check_order("sorted_indices", order, batch, packed.data)
    validation.check_order("unsorted_indices", packed.unsorted_indices, batch, packed.data)
    reset, dropout_mask = _reorder(order, extras.reset, extras.dropout_mask)
    return *_reorder(order, h, c), extras._replace(reset=reset, dropout_mask=dropout_mask)


def _reorder(indices: Tensor | None, h: Tensor | None, c: Tensor | None) -> tuple[Any, Any]:
    if indices is None:
        return h, c
    h, c = (None if state is None else state.index_select(1, indices) for state in (h, c))
    return h, c


def step(
    kind: int,
    input_size: int,
    hidden_size: int,
    input: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    weights: list[Any],
    owner: object = None,
    options: Options = PLAIN,
    request: Request | None = None,
) -> tuple[Any, Any, Any]:
    """`weights` is [weight_ih, weight_hh, bias_ih, bias_hh, *norms]; a bias may be None."""
    bias = True
    if weights[2] is None or weights[3] is None:
        biases = _both_or_neither(CELLS[kind].gates * hidden_size, *weights[2:4])
        weights, bias = [*weights[:2], *biases, *weights[4:]], len(biases) > 0
    description = (kind, input_size, hidden_size, 0, 1, bias, False, False, True, options)
    return recurrent(description, input, h, c, weights, 0.0, owner, request)


def _both_or_neither(size: int, bias_ih: Any, bias_hh: Any) -> list[Tensor]:
    if bias_ih is not None:
        check_tensor("bias_ih", bias_ih)
        return [bias_ih, bias_ih.new_zeros(size)]
    if bias_hh is not None:
        check_tensor("bias_hh", bias_hh)
        return [bias_hh.new_zeros(size), bias_hh]
    return []

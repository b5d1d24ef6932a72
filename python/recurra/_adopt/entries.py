"""The functions that stand in for torch's recurrent ops while the switch is on.

A `kernel` is registered with the dispatcher, which every kind of program reaches. The trip from
there into Python is much of a small step, so torch's eager modules call a `shortcut` first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn.modules import rnn
from torch.overrides import has_torch_function

from recurra._adopt import aten, handoff
from recurra._adopt.handoff import LeftToTorch
from recurra._adopt.tally import MOST_SHAPES, Tally
from recurra._compat import (
    call_composite,
    is_function_mode_enabled,
    is_profiling,
    keys_below_backend_select,
    skip_frames,
    stand_for_op,
)
from recurra._core import dispatch, routing
from recurra._core.dtypes import Tensors
from recurra._core.modes import is_plain_eager
from recurra._core.routing import FAST_SETTINGS, Route, settings
from recurra._recurrence import cpu
from recurra._recurrence.config import GRU, KINDS, LSTM, NO_MASKS, NONLINEARITIES, RNNConfig
from recurra._recurrence.cpu import try_module
from recurra._recurrence.losses import why_torch_wins
from recurra._recurrence.op import LayerOp
from recurra._recurrence.stock import PACKED, STEP, AtenOp

# Where calls are counted; None while the switch is off.
_tally: Tally | None = None


def count_in(tally: Tally | None) -> None:
    global _tally
    _tally = tally


def _key(call: aten.AtenCall, input: Tensor, route: Route) -> tuple[Any, ...]:
    shape = (call.fields, input.shape, input.dtype, input.device, is_grad_enabled())
    return *shape, route.backend, route.strategy, route.reason


def _run(op: AtenOp, call: aten.AtenCall, tensors: Tensors, arguments: Sequence[Any]) -> Any:
    """May raise LeftToTorch."""
    start, tally = perf_counter(), _tally
    results = dispatch.run(
        call, handoff.save_as_torch_would(call.fields, op.form == PACKED, tensors)
    )
    found = aten.as_returned(op, results) if results else call_composite(op.overload, *arguments)
    if tally:
        tally.add(_key(call, tensors[0], call.route), perf_counter() - start)
    return found


def _note(op: AtenOp, arguments: Sequence[Any], tally: Tally) -> Any:
    """For arguments that the native entry can read: their op, or None if torch is faster; and their
    entry in the tally."""
    parsed: Any = aten.parse(op, arguments)
    call, input = parsed[0], arguments[0]
    reason = why_torch_wins(call.fields, input)
    entry = tally.entry(_key(call, input, Route("stock" if reason else "cpu", reason)))
    return None if reason else LayerOp(RNNConfig(*call.fields)), entry


def _with_fast_path(op: AtenOp, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """A small CPU call goes straight to a native entry, because torch's module has already spent
    more time in Python than recurra's does in all."""
    kind, single_step, native = op.kind, op.form == STEP, cpu.try_as_aten
    if op.form == PACKED:
        return otherwise
    # Of (output, h_n, c_n)
    returned: Any = slice(single_step, 3) if kind == LSTM else 1 if single_step else slice(2)
    overload = op.overload

    def run(*arguments: Any, **named: Any) -> Any:
        if (
            is_plain_eager()
            and not (named or is_function_mode_enabled() or is_profiling())
            and settings() in FAST_SETTINGS
            and (tally := _tally)
        ):
            start = perf_counter()
            if found := native(kind, single_step, arguments, is_grad_enabled(), tally.notes):
                note, results, tensors = found
                if results:
                    if tensors:
                        results = note[0].recorded(tensors + NO_MASKS, results)
                    results = results[returned]
                elif type(note) is bytes:
                    if len(tally.notes) < MOST_SHAPES:
                        tally.notes[note] = _note(op, arguments, tally)
                        return run(*arguments)
                elif not settings().forced:
                    results = call_composite(overload, *arguments)
                if results is not None:
                    entry = note[1]
                    entry[0] += 1
                    entry[1] += perf_counter() - start
                    return results
        return otherwise(*arguments, **named)

    return run


@cache
def kernel(op: AtenOp) -> Callable[..., Any]:
    on_torch = partial(call_composite, op.overload)

    def run(*arguments: Any) -> Any:
        if reason := handoff.why_watched():  # its sizes may be symbolic, so they are not read
            routing.leave_to_stock(None, reason)
            if tally := _tally:
                tally.add((op, reason), 0.0)
            return on_torch(*arguments)
        if not (parsed := aten.parse(op, arguments)):
            return on_torch(*arguments)
        try:
            return _run(op, *parsed, arguments)
        except LeftToTorch as left:
            reason, invalid = left.reason, left.invalid
        if not invalid:
            routing.leave_to_stock(None, reason)
        start, found = perf_counter(), on_torch(*arguments)
        if tally := _tally:
            key = _key(parsed[0], arguments[0], Route("stock", reason))
            tally.add(key, perf_counter() - start)
        return found

    function = _with_fast_path(op, run)
    skip_frames(function)
    return function


@cache
def last_kernel(op: AtenOp) -> Callable[..., Any]:
    """Below autograd it meets every device and layout, some with kernels of their own."""
    own, overload = kernel(op), op.overload

    def run(keys: Any, *arguments: Any) -> Any:
        keys, is_dense = keys_below_backend_select(keys)
        return own(*arguments) if is_dense else overload.redispatch(keys, *arguments)

    skip_frames(run)
    return run


@cache
def shortcut(op: AtenOp) -> Callable[..., Any]:
    """For a padded layer or a cell. All that it does not run goes by way of the dispatcher."""
    original = getattr(torch, op.function)

    def run(*arguments: Any, **named: Any) -> Any:
        plain = is_plain_eager() and _tally and not (named or has_torch_function(arguments))
        if plain and (parsed := aten.parse(op, arguments)):
            try:
                return _run(op, *parsed, arguments)
            except LeftToTorch:
                pass
        return original(*arguments, **named)

    function = _with_fast_path(op, run)
    skip_frames(function)
    stand_for_op(function, f"aten::{op.function}")
    return function


@cache
def first_offer(form: str) -> Callable[..., Any]:
    """For `offer_calls`. torch's modules take longer to look up and check their weights than
    recurra's take to reach the kernel."""
    by_class = {rnn.LSTMCell: LSTM, rnn.GRUCell: GRU}

    def step(cell: Any, input: Any, hx: Any) -> Any:
        if (kind := by_class.get(type(cell))) is None:
            kind = NONLINEARITIES.get(cell.nonlinearity, -1)
        return (tally := _tally) and try_module(kind, True, cell, input, hx, tally.notes)

    def layer(own: Any, input: Any, hx: Any) -> Any:
        kind = KINDS.get(own.mode, -1)
        return (tally := _tally) and try_module(kind, False, own, input, hx, tally.notes)

    attempt = step if form == STEP else layer
    skip_frames(attempt)
    return attempt

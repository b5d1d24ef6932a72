"""Weight gradients of a loop of steps on the CPU, as one GEMM instead of one for each step.

A step's gradient is as large as the weights, and making and adding it costs more than the rest of
the step. So the steps that share weights get one more input, a token, whose node lies between them
and the weights. A step's backward pass only writes down its factors. Autograd runs the token's node
after the last step that it needs, and that node gives the weights their sum, just as the engine
would have given it. Hooks, `autograd.grad` and DDP therefore see what they always do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, is_anomaly_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from recurra import _compat
from recurra._compat import backward_pass_id
from recurra._core import autograd, extension, memory
from recurra._core.dtypes import Tensors
from recurra._core.modes import is_plain_eager, needs_gradient
from recurra._core.profiling import named
from recurra._core.routing import FAST_ROUTES, FAST_SETTINGS, Route, settings
from recurra._recurrence.config import NO_MASKS, PLAIN, RNNConfig
from recurra._recurrence.cpu import try_forward

# With more tokens than this in a call, its own GEMM is efficient.
_MOST_TOKENS = 256
# The factors are multiplied out whenever this many tokens have gathered, which bounds their memory.
_CHUNK_TOKENS = 384
# For fewer numbers in the weights, a step's own gradient costs less than the bookkeeping.
_LEAST_NUMBERS = 2048
_MASKS = len(NO_MASKS)
_BACKWARD = "recurrent_layer_backward"
_loops: WeakValueDictionary[Any, _Loop] = WeakValueDictionary()


class _Sum:
    """That of one backward pass. A row of `terms` is laid out as in csrc/recurrence/problem.h."""

    def __init__(self, config: RNNConfig, needs: Sequence[bool], like: Tensor) -> None:
        self.config, self.needs, self.used = config, needs, 0
        gates = config.cell.gates * config.hidden_size
        self.widths = [gates] * (2 - config.cell.sums_gates) + [*config[1:3]]
        self.terms = memory.new_empty(like, (_CHUNK_TOKENS, sum(self.widths)))
        self.totals: list[Any] = [None] * len(needs)

    def __call__(self) -> None:
        """As a callback of the backward pass it lives as long as that, even if that fails."""

    def flush(self) -> None:
        *slopes, x, h = self.terms[: self.used].split(self.widths, 1)
        self.used, totals = 0, self.totals
        for i, (slope, operand) in enumerate([(slopes[0], x), (slopes[-1], h)]):
            if self.needs[i]:
                if not (adds := totals[i] is not None):
                    totals[i] = memory.new_empty(x, (slope.shape[1], operand.shape[1]))
                if not extension.cpu.weight_gradient(slope, operand, totals[i][None], adds):
                    raise RuntimeError(extension.DECLINED)
            if self.config.bias and self.needs[2 + i]:
                own = slope.sum(0)
                totals[2 + i] = own if totals[2 + i] is None else own.add_(totals[2 + i])


_Sums = WeakValueDictionary[int, _Sum]  # by backward pass


class _RecurraWeights(torch.autograd.Function):
    """Gives the token. It saves nothing, so any number of backward passes may use it."""

    @staticmethod
    def forward(ctx: Any, sums: _Sums, *weights: Tensor) -> Tensor:
        ctx.sums, ctx.dtype, ctx.shapes = sums, weights[0].dtype, [w.shape for w in weights]
        ctx.set_materialize_grads(False)
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        """It has a `grad` if a step has used its own edges. Compiled autograd cannot add a None to
        that step's gradients."""
        if is_dynamo_compiling() or (own := ctx.sums.pop(backward_pass_id(), None)) is None:
            return None, *(grad if grad is None else grad.new_zeros(s) for s in ctx.shapes)
        if own.used:
            own.flush()
        totals, own.totals, own.terms = own.totals, None, None
        return None, *(total if total is None else total.to(ctx.dtype) for total in totals)


class _Loop:
    """The steps that share weights. Their nodes keep it alive."""

    def __init__(self, key: Any, op: Any, weights: Tensors) -> None:
        self.key, self.op, self.config = key, op, op.config
        self.sums: _Sums = WeakValueDictionary()
        self.token = _new_token(self.sums, *weights)
        self.node = self.token.grad_fn
        self.edges, self.none = self.node.next_functions, [False] * len(weights)
        # Among a step's edges, the norms' and the token's follow them.
        end = len(weights) - len(list(op.config.weight_shapes())) - 1
        self.place = slice(end - len(weights), end)
        _compat.run_first(self.node)
        _loops[key] = self

    def record(self, route: Route, done: Any, tensors: Tensors, masks: Tensors) -> Tensors:
        results: Tensors = _apply((self, route, done, masks), *tensors, self.token)
        if results[1].grad_fn.next_functions[self.place] == self.edges:
            return results
        # A weight has been frozen, moved or swapped, or a new one has the id of an old one.
        loop = _Loop(self.key, self.op, tensors[3 : 3 + len(self.none)])
        done = tuple(None if result is None else result.detach() for result in results), done[1]
        return _apply((loop, route, done, masks), *tensors, loop.token)  # type: ignore[no-any-return]

    def backward(self, saved: Tensors, incoming: Tensors, needs: Sequence[bool]) -> Any:
        """None if the kernel declines."""
        reserve, terms, first = saved[0], None, 0
        tokens, own = reserve.shape[1], self.sums.get(backward_pass_id())
        if own is None and _compat.will_run(self.node):
            own = _Sum(self.config, self.node.needs_input_grad[1:], reserve)
            self.sums[backward_pass_id()] = own
            _compat.after_backward_pass(own)
        if own is not None:
            if own.used + tokens > _CHUNK_TOKENS:
                own.flush()
            terms, first = own.terms, own.used
        wanted = [*needs[1:4], *self.none, *needs[4 + len(self.none) : -1]]
        given = (self.config, saved[1], [*saved[4:-_MASKS]], saved[-_MASKS:], reserve, [*incoming])
        found = named(
            _BACKWARD, saved[1], extension.cpu.recurrence_backward, *given, wanted, terms, first
        )
        if found and own is not None:
            own.used += tokens
        return found


class _RecurraStep(torch.autograd.Function):
    """Takes (how, input, h0, c0, *weights, token). It keeps its own edges to the weights, for the
    backward passes that cannot use the token."""

    @staticmethod
    def forward(ctx: Any, how: tuple[_Loop, Route, Any, Tensors], *tensors: Any) -> Any:
        ctx.loop, ctx.route, (results, reserve), masks = how
        ctx.save_for_backward(reserve, *tensors[:-1], *masks)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, output: Tensor | None, h: Tensor | None, c: Tensor | None) -> Any:
        saved, needs, incoming = ctx.saved_tensors, ctx.needs_input_grad, (output, h, c)
        on_kernel = is_plain_eager() and not (is_grad_enabled() or output is h is c is None)
        if on_kernel and (found := ctx.loop.backward(saved, incoming, needs)):
            return None, *found, None
        ctx.op, needs = ctx.loop.op, (*needs[1:-1], *[False] * _MASKS)
        found = autograd.gradients(ctx, saved, incoming, needs)
        return *found[:-_MASKS], saved[1].new_zeros(0)


_new_token = _compat.plain_apply(_RecurraWeights)
_apply = _compat.plain_apply(_RecurraStep)


def suits(config: RNNConfig) -> bool:
    numbers = config.cell.gates * config.hidden_size * (config.input_size + config.hidden_size)
    return not (config.bidirectional or config.proj_size) and numbers >= _LEAST_NUMBERS


def try_record(route: Route, op: Any, tensors: Tensors, done: Any) -> Tensors | None:
    """As `autograd.record`, for a few tokens whose state has a history: the sign of a loop."""
    input, h0, config = tensors[0], tensors[1], op.config
    if h0 is None or h0.grad_fn is None or input.numel() > _MOST_TOKENS * config.input_size:
        return None
    batch_sizes, lengths, _, dropout_mask, _ = masks = tensors[-_MASKS:]
    weights = tensors[3 : 3 + config.weights_per_direction]
    if not (batch_sizes is lengths is dropout_mask is None and needs_gradient(weights[:2])):
        return None
    if is_anomaly_enabled():  # it is to name the step that is at fault
        return None
    is_plain_cell = config.single_step and config.options == PLAIN
    key = (config.kind if is_plain_cell else config, *map(id, weights))
    if (loop := _loops.get(key)) is None or loop.config != config:
        loop = _Loop(key, op, weights)
    if done is None:
        with torch.no_grad():
            done = named(op.NAME, input, op.forward, route, tensors, True)
    return loop.record(route, done, tensors[:-_MASKS], masks)


def try_step(kind: int, weights: list[Any], input: Any, h: Any, c: Any) -> Tensors | None:
    """The whole of a plain cell's step, in a loop that has begun. The usual way there would take as
    long again as a small step does."""
    if not is_grad_enabled() or is_anomaly_enabled():
        return None
    weights = weights[:2] if weights[2] is weights[3] is None else weights
    loop, chosen = _loops.get((kind, *map(id, weights))), settings()
    if (
        loop is None
        or chosen not in FAST_SETTINGS
        or _compat.is_profiling()
        or not is_plain_eager()
    ):
        return None
    if type(input) is not Tensor or not input.is_cpu or not weights[1].requires_grad:
        return None
    if input.numel() > _MOST_TOKENS * loop.config.input_size:
        return None
    if not (done := try_forward(loop.config, input, h, c, weights, None, True)):
        return None
    route = FAST_ROUTES[chosen.forced is not None]
    return loop.record(route, done, (input, h, c, *weights), NO_MASKS)

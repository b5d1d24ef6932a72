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
from torch import Tensor

from recurra import _compat
from recurra._core import autograd, extension, memory, modes
from recurra._core.dtypes import Tensors
from recurra._core.routing import Route
from recurra._recurrence.config import NO_MASKS, RNNConfig

# With more tokens than this in a call, its own GEMM is efficient.
_MOST_TOKENS = 256
# The factors are multiplied out whenever this many tokens have gathered, which bounds their memory.
_CHUNK_TOKENS = 384
# For fewer numbers in the weights, a step's own gradient costs less than the bookkeeping.
_LEAST_NUMBERS = 2048
_MASKS = len(NO_MASKS)
_tokens: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()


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


class _RecurraWeights(torch.autograd.Function):
    """Gives the token. It saves nothing, so any number of backward passes may use it."""

    @staticmethod
    def forward(ctx: Any, config: RNNConfig, *weights: Tensor) -> Tensor:
        ctx.config, ctx.dtype = config, weights[0].dtype
        ctx.sums = WeakValueDictionary()  # by backward pass
        ctx.set_materialize_grads(False)
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> Any:
        if (own := ctx.sums.pop(_compat.backward_pass_id(), None)) is None:
            return (None,) * len(ctx.needs_input_grad)
        if own.used:
            own.flush()
        totals, own.totals, own.terms = own.totals, None, None
        return None, *(total if total is None else total.to(ctx.dtype) for total in totals)


class _RecurraStep(torch.autograd.Function):
    """`autograd._Recurra` with a token. It keeps its own edges to the weights, for the backward
    passes that the kernel cannot run."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Route, Any, Any], *tensors: Any) -> Any:
        ctx.token = tensors[-1]
        return autograd.forward(ctx, how, *tensors[:-1])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        needs, saved = ctx.needs_input_grad[1:-1], ctx.saved_tensors
        config, node, first = ctx.op.config, ctx.token.grad_fn, 2 + (saved[3] is not None)
        # A weight that has been to another device or dtype and back is reached by another edge.
        if not (shared := ctx.next_functions[first : first + len(node.edges)] == node.edges):
            _tokens.pop(node.key, None)
        on_kernel = shared and not torch.is_grad_enabled() and modes.is_plain_eager()
        if on_kernel and (found := _step_backward(config, node, saved, incoming, needs)):
            return None, *found, *NO_MASKS, None
        return *autograd.gradients(ctx, saved, incoming, needs), None


def _step_backward(
    config: RNNConfig, node: Any, saved: Tensors, incoming: Tensors, needs: Sequence[bool]
) -> Any:
    """None if the kernel declines."""
    if all(grad is None for grad in incoming):
        return None
    reserve, terms, first = saved[0], None, 0
    own = node.sums.get(_compat.backward_pass_id())
    if own is None and _compat.will_run(node):
        own = _Sum(config, node.needs_input_grad[1:], reserve)
        node.sums[_compat.backward_pass_id()] = own
        _compat.after_backward_pass(own)
    if own is not None:
        if own.used + reserve.shape[1] > _CHUNK_TOKENS:
            own.flush()
        terms, first = own.terms, own.used
    count = config.weights_per_direction
    wanted = [*needs[:3], *[False] * count, *needs[3 + count : -_MASKS]]
    given = (config, saved[1], list(saved[4:-_MASKS]), saved[-_MASKS:], reserve, list(incoming))
    if _compat.is_profiling():
        with _compat.profiler_event("recurra::recurrent_layer_backward", [saved[1]]):
            found = extension.cpu.recurrence_backward(*given, wanted, terms, first)
    else:
        found = extension.cpu.recurrence_backward(*given, wanted, terms, first)
    if found and own is not None:
        own.used += reserve.shape[1]
    return found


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
    batch_sizes, lengths, _, dropout_mask, _ = tensors[-_MASKS:]
    if not (batch_sizes is None and lengths is None and dropout_mask is None):
        return None
    weights = tensors[3 : 3 + config.weights_per_direction]
    key = (config, input.dtype, *[w.requires_grad and (w.grad_fn or id(w)) for w in weights])
    if (token := _tokens.get(key)) is None:
        if not (weights[0].requires_grad or weights[1].requires_grad):
            return None
        token = _tokens[key] = _new_token(config, *weights)
        node = token.grad_fn
        node.key, node.edges = key, node.next_functions
        _compat.run_first(node)
    return _apply((route, op, done), *tensors, token)  # type: ignore[no-any-return]

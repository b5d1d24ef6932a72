"""An attention call as the user makes it: it may draw a seed, or go to torch's own kernel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._attention import cpu, sdpa, validate
from recurra._attention.config import AttentionConfig, Inputs, keeps_scores, new_like, new_reserve
from recurra._attention.op import AttentionOp
from recurra._compat import is_profiling
from recurra._core import dispatch
from recurra._core.autocast import autocast_dtype, cast
from recurra._core.call import Call
from recurra._core.dtypes import Tensors
from recurra._core.modes import PLAIN_TYPES, needs_gradient, quiet_tracer
from recurra._core.profiling import named
from recurra._core.routing import Route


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
    offsets: Any = None,
) -> tuple[Tensor, Any]:
    """Gives (context, weights). `offset` is the first query's position, to which `offsets` adds
    a number for each sequence. `owner` is the calling module. `seed` takes the place of the one
    that dropout would draw."""
    validate.check_query(query)
    if scale is None:
        quiet_tracer()
        scale = max(int(query.shape[-1]), 1) ** -0.5
    config = validate.as_config(scale, causal, window, offset, dropout_p, need_weights)
    tensors = (query, key, value, weight, bias, centers, mask, key_lengths, seed, offsets)
    return dispatch.run(AttentionCall(config), tensors, owner)  # type: ignore[no-any-return]


class AttentionCall(Call):
    """Its tensors are the fields of `Inputs`."""

    PLANS_ON_CPU = True

    def __init__(self, config: AttentionConfig) -> None:
        self.config = config

    def fast_path(self, arguments: Tensors) -> Any:
        config, query = self.config, arguments[0]
        if not query.is_cpu or type(query) not in PLAIN_TYPES:
            return None
        if config.dropout_p and arguments[-2] is None:  # the seed has yet to be drawn
            return None
        if query.shape[-2] != 1 and sdpa.could_run(config, arguments) and sdpa.may_win(arguments):
            return None
        if needs_gradient(arguments):
            return self._train(Inputs(*arguments))
        context = None if query.is_contiguous() else new_like(query, query.shape[-1])
        if is_profiling():
            return named(AttentionOp.NAME, query, cpu.try_forward, config, arguments, context, None)
        return cpu.try_forward(config, arguments, context, None)

    def _train(self, inputs: Inputs) -> Any:
        query, key = inputs[:2]
        if type(key) not in PLAIN_TYPES or key.is_nested or key.dim() != query.dim():
            return None
        op = self.op(inputs)
        reserve = new_reserve(op.config, inputs, op.keep_scores)
        given = (op.config, inputs, new_like(query, query.shape[-1]), reserve)
        results = named(op.NAME, query, cpu.try_forward, *given)
        return results and op.recorded(inputs, (results, reserve))

    def autocast(self, arguments: Tensors) -> Tensors:
        dtype, bias = autocast_dtype(arguments[0]), arguments[4]
        bias = bias if getattr(bias, "dtype", None) == torch.float32 else cast(bias, dtype)
        return *[cast(tensor, dtype) for tensor in arguments[:4]], bias, *arguments[5:]

    def signature(self, arguments: Tensors) -> tuple[Hashable, tuple[Any, ...]]:
        return self.config, tuple(arguments)

    def validate(self, arguments: Tensors) -> None:
        validate.check_inputs(self.config, Inputs(*arguments))

    def prepare(self, arguments: Tensors) -> Inputs:
        return validate.as_inputs(*arguments)

    def is_empty(self, tensors: Any) -> bool:
        return bool(tensors.is_empty)

    def op(self, inputs: Inputs) -> AttentionOp:
        return AttentionOp(self.config, keeps_scores(self.config, inputs, inputs.query.is_cuda))

    def _may_use_sdpa(self, route: Route, inputs: Inputs) -> bool:
        return not (route.forced or route.reason) and sdpa.can_run(self.config, inputs)

    def autotune(self, route: Route, tensors: Any, needs: Sequence[bool]) -> Route:
        op, stock = self.op(tensors), AttentionCall if self._may_use_sdpa(route, tensors) else None
        return op.backend(route).autotune(route, op, tensors, needs, stock)  # type: ignore[no-any-return]

    def untuned(self, route: Route, tensors: Any) -> Route:
        faster = self._may_use_sdpa(route, tensors) and sdpa.is_faster(tensors)
        return Route("sdpa") if faster else route

    def plan(self, route: Route, tensors: Any) -> Route:
        if route.backend != "triton" or self.config.dropout_p or needs_gradient(tensors):
            return route
        return route._replace(plan=AttentionOp.backend(route).plan_inference(self.config, tensors))

    def run(self, route: Route, tensors: Any) -> tuple[Tensor, Any]:
        if route.plan:
            return named(AttentionOp.NAME, tensors[0], route.plan.run, tensors)[0]  # type: ignore[no-any-return]
        if route.backend == "sdpa":
            return sdpa.attend(self.config, tensors), None
        if self.config.dropout_p and tensors.seed is None:
            seed = torch.randint(2**31, (2,), device=tensors.query.device)
            tensors = Inputs(*tensors[:-2], seed, tensors.offsets)  # type: ignore[call-arg]
        context, weights = self.op(tensors).run(route, tensors)
        return context, weights

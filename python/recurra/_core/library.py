"""Registers a family's forward and backward ops with torch.library.

    recurra::OP(bool save, ...) -> (*results, reserve)
    recurra::OP_backward(Tensor reserve, Tensor?[] incoming, bool[] needs, ...) -> Tensor[]

Exported programs name these ops and pass their arguments by position: only add arguments at the
end, with defaults. A result that a call lacks, and the reserve without `save`, is an empty tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recurra._compat import (
    below_autograd,
    is_function_mode_enabled,
    is_lowering_to_core_aten,
    is_profiling,
    wrap_call,
)
from recurra._core import autograd, dispatch, routing
from recurra._core.clean_thread import run_in_clean_thread
from recurra._core.dtypes import Tensors
from recurra._core.modes import is_captured, is_plain_eager, needs_gradient
from recurra._core.op import Op
from recurra._core.routing import FAST_SETTINGS, Route, settings


def register(
    kind: type[Op], arguments: str, results: str, tags: Sequence[Any] = (), fast_paths: Any = ()
) -> None:
    """Each of `fast_paths` takes one op's arguments, unchecked, and gives its results or None."""
    forward, backward = f"recurra::{kind.NAME}", f"recurra::{kind.NAME}_backward"
    torch.library.define(forward, f"(bool save, {arguments}) -> {results}", tags=tags)
    torch.library.define(
        backward,
        f"(Tensor reserve, Tensor?[] incoming, bool[] needs, {arguments}) -> Tensor[]",
        tags=tags,
    )
    for name, fast_path in zip((kind.NAME, f"{kind.NAME}_backward"), fast_paths, strict=False):
        wrap_call(getattr(torch.ops.recurra, name).default, partial(_call, fast_path))
    torch.library.impl(forward, "default", partial(_forward, kind))
    torch.library.impl(forward, "Autograd", partial(_forward_with_autograd, kind))
    torch.library.impl(backward, "default", partial(_backward, kind))
    torch.library.register_fake(forward, partial(_forward_fake, kind))
    torch.library.register_fake(backward, partial(_backward_fake, kind))


def _call(fast_path: Any, dispatcher: Any, /, *arguments: Any, **named: Any) -> Any:
    """Graphs call this. The dispatcher's trip back into Python costs as much as a small step."""
    unwatched = is_plain_eager() and not (named or is_function_mode_enabled() or is_profiling())
    if unwatched and settings() in FAST_SETTINGS and (results := fast_path(arguments)):
        return results
    return dispatcher(*arguments, **named)


def _parse(kind: type[Op], save: bool, arguments: Sequence[Any]) -> tuple[Op, Tensors]:
    op, tensors = kind.parse(*arguments)
    op.in_op, op.save = True, save
    return op, tensors


def _filled(like: Tensor, parts: Tensors) -> tuple[Tensor, ...]:
    return tuple([like.new_empty(0) if part is None else part for part in parts])


def _forward(kind: type[Op], save: bool, *arguments: Any) -> Any:
    op, tensors = _parse(kind, save, arguments)
    return _filled(tensors[0], dispatch.run(op, tensors))


def _forward_with_autograd(kind: type[Op], save: bool, *arguments: Any) -> Any:
    """Written out because `register_autograd` would drop forward-mode tangents silently, and
    because a second trip through the dispatcher costs more than a small step."""
    op, tensors = _parse(kind, save, arguments)
    like, train = tensors[0], needs_gradient(tensors)
    if not (is_captured() or (train and save)):
        if not train:
            return _filled(like, dispatch.run(op, tensors))
        op.save = None  # as an eager call
        return _filled(like, (*dispatch.run(op, tensors), None))

    route = routing.choose(tensors, op.HAS_CUDA)
    if route.backend == "reference" or op.is_empty(tensors):
        op.validate(tensors)
        return _filled(like, op.run(route, tensors))
    if not save and is_lowering_to_core_aten() and op.can_unroll(tensors):
        return _decomposed(op, tensors)
    with below_autograd():
        *results, reserve = getattr(torch.ops.recurra, op.NAME)(save or train, *arguments)
    if train:
        results = list(autograd.record(route, op, tensors, (op.only_present(results), reserve)))
    return _filled(like, (*results, None if train and not save else reserve))


def _decomposed(op: Op, tensors: Tensors) -> Any:
    """The reference's ATen ops, which a runtime without recurra has."""
    # The graph's later views rely on the kernels' layout.
    pairs = zip(op.reference(tensors), op.new_results(tensors), strict=True)
    results = [
        part if part is None else part.contiguous() if laid.is_contiguous() else laid.copy_(part)
        for part, laid in pairs
    ]
    return _filled(tensors[0], [*results, None])


def _forward_fake(kind: type[Op], save: bool, *arguments: Any) -> tuple[Tensor, ...]:
    op, tensors = kind.parse(*arguments)
    reserve = op.new_reserve(tensors) if save else None
    return _filled(tensors[0], [*op.new_results(tensors), reserve])


def _matches(tensor: Tensor, like: Tensor | None) -> bool:
    described = (tensor.shape, tensor.dtype, tensor.device)
    return like is not None and described == (like.shape, like.dtype, like.device)


def _check_backward(op: Op, tensors: Tensors, reserve: Tensor, incoming: Tensors) -> None:
    op.validate(tensors)
    if not _matches(reserve, op.new_reserve(tensors)):
        raise RuntimeError("reserve is not the one that the forward op returned")
    results = op.new_results(tensors)
    if len(incoming) != len(results):
        raise ValueError(f"incoming must hold {len(results)} gradients, got {len(incoming)}")
    for index, (grad, result) in enumerate(zip(incoming, results, strict=True)):
        if grad is not None and not _matches(grad, result):
            raise RuntimeError(f"incoming[{index}] is not a gradient of that result")


def _given(grads: Tensors) -> list[Tensor]:
    return [grad for grad in grads if grad is not None]


def _backward(
    kind: type[Op], reserve: Tensor, incoming: Tensors, needs: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    """Runs on the route that wrote the reserve. If that is unknown, it writes another."""
    op, tensors = _parse(kind, True, arguments)
    op.check_storage(tensors)
    can = [tensor is not None and tensor.is_floating_point() for tensor in tensors]
    if len(needs) + op.ADDED_TENSORS == len(can):
        needs = [*needs, *[False] * op.ADDED_TENSORS]
    if len(needs) != len(can) or any(map(bool.__gt__, needs, can)):
        raise ValueError(f"needs must have a flag for each of {', '.join(op.names())} given")
    route = autograd.writer_of(reserve)
    if route and route.backend == "cpu" and op.CPU_CHECKS_BACKWARD:
        with suppress(RuntimeError):  # the checks then say why
            return _given(op.backward(route, tensors, reserve, incoming, needs))

    _check_backward(op, tensors, reserve, incoming)
    if op.is_empty(tensors) or all(grad is None for grad in incoming):
        return [g.zero_() for g in _backward_fake(kind, reserve, incoming, needs, *arguments)]
    if route is None:
        with torch.no_grad():
            reserve = dispatch.run(op, tensors)[-1]
        route = autograd.writer_of(reserve) or Route("reference")
    if route.backend == "triton" and not route.strategy:  # its binaries depend on `needs`
        route = op.autotune(route, tensors, needs)
    if route.backend == "reference":
        return _backward_on_reference(op, tensors, incoming, needs)
    return _given(op.backward(route, tensors, reserve, incoming, needs))


def _backward_on_reference(
    op: Op, tensors: Tensors, incoming: Tensors, needs: Sequence[bool]
) -> list[Tensor]:
    """An op runs below autograd, so this goes by way of a new thread."""

    def differentiate() -> Tensors:
        leaves = [t.detach().requires_grad_() if needs[i] else t for i, t in enumerate(tensors)]
        with torch.no_grad():
            return autograd.reference_gradients(op.reference, leaves, incoming, needs)

    found = run_in_clean_thread(differentiate, tensors[0].device)
    laid = ((op.new_gradient(i, t), found[i]) for i, t in enumerate(tensors) if needs[i])
    return [empty.zero_() if grad is None else empty.copy_(grad) for empty, grad in laid]


def _backward_fake(
    kind: type[Op], reserve: Tensor, incoming: Tensors, needs: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    op, tensors = kind.parse(*arguments)
    return [
        op.new_gradient(i, tensor) for i, tensor in enumerate(tensors[: len(needs)]) if needs[i]
    ]

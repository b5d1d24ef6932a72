"""Records an `autograd.Function` that a step has just applied, with its own backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra._cell.arrays import Codes, Lines
from recurra._cell.config import Unfusable
from recurra._cell.graph import Value, deferred_nodes
from recurra._cell.guards import is_library
from recurra._cell.outer import nested_leaves
from recurra._cell.recorder import Recorder
from recurra._compat import storage_identity


def new_probe(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """It has a history, as a value in the middle of a loop has."""
    return torch.zeros(shape, dtype=dtype, requires_grad=dtype.is_floating_point).clone()


def any_numbers(shape: Sequence[int], dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Not zeros, which would make a matrix singular. torch's own generator is left alone."""
    found = torch.zeros(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    return found.uniform_(-1, 1, generator=generator) if dtype.is_floating_point else found


def _check_linear(outputs: Sequence[Any], backward: Callable[..., Any]) -> None:
    """A function of weights is applied once, so its backward pass gets the sum of all steps'
    gradients. That is the same only if it is linear."""

    def at(seed: int, scale: float, other: float = 0) -> list[Tensor]:
        incoming = (
            any_numbers(t.shape, t.dtype, seed) * scale + any_numbers(t.shape, t.dtype, 3) * other
            if isinstance(t, Tensor)
            else None
            for t in outputs
        )
        with torch.no_grad():
            return [g.double() for g in nested_leaves(backward(*incoming)) if isinstance(g, Tensor)]

    # Small enough to pass a clip, and large enough to meet one, also in float16.
    eps = max(torch.finfo(t.dtype).eps for t in outputs if getattr(t, "requires_grad", False))
    for a, b, both in zip(at(1, 2**-6), at(3, 2**-6), at(1, 2**6, -(2**6)), strict=True):
        if not (both - (a - b) * 2**12).norm() <= (8 * eps + 1e-5) * 2**12 * (a.norm() + b.norm()):
            raise Unfusable("has a backward pass that is not linear, and no input with the batch")


def record_function(
    recorder: Recorder, function: Any, args: Sequence[Any], found: Any, call: Callable[..., Any]
) -> None:
    """Its forward pass has been recorded, detached. `call` runs a function of the user's."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    outputs = list(found) if isinstance(found, tuple) else [found]
    tracked = [t for t in outputs if isinstance(t, Tensor) and t.grad_fn is not None]
    if not any(map(recorder.is_batched, tensors + tracked)):
        if tracked:
            _check_linear(outputs, tracked[0].grad_fn.apply)  # type: ignore[union-attr]
            recorder.record_outer(function.apply, tuple(args), {}, found)
        return
    if not tracked:
        return
    if not all(map(recorder.is_batched, tracked)):
        raise Unfusable("has a result without the batch")
    graph, taken = recorder.graph, {storage_identity(t) for t in tensors}
    lines = [Lines(recorder.arrays, [recorder.read(t)]) for t in tracked]
    value = graph.cat(own.whole(recorder.read(t)) for own, t in zip(lines, tracked, strict=True))
    serial = len(graph.nodes)
    cotangent, result = (graph.add(op, value.width, (), serial) for op in ("cotangent", "result"))

    def placed(whole: Value) -> list[Codes]:
        starts = np.cumsum([0, *(own.count for own in lines)]).tolist()
        parts = (whole.part(start, own.count) for start, own in zip(starts, lines, strict=False))
        return [own.place(part)[..., 0] for own, part in zip(lines, parts, strict=True)]

    def become(whole: Value) -> None:
        """In place, so that a saved output follows; but an input that was returned stays itself."""
        for tensor, codes in zip(tracked, placed(whole), strict=True):
            (recorder.bind if storage_identity(tensor) in taken else recorder.write)(tensor, codes)

    inputs = {i: recorder.read(t) for i, t in enumerate(args) if getattr(t, "requires_grad", False)}
    if any(t is arg for t in tracked for arg in tensors):
        raise Unfusable("changes an input in place")
    become(result)
    incoming: list[Any] = []
    codes = dict(zip(map(id, tracked), placed(cotangent), strict=True))
    for output in outputs:
        incoming.append(
            new_probe(output.shape, output.dtype) if isinstance(output, Tensor) else None
        )
        if id(output) in codes:
            recorder.bind(incoming[-1], codes[id(output)])
        elif isinstance(output, Tensor) and recorder.is_batched(output):
            zeros = recorder.arrays.pointwise(lambda _: graph.value(0), recorder.read(output))
            recorder.bind(incoming[-1], zeros)
    # `once_differentiable` would build a history that only raises.
    with torch.set_grad_enabled(not is_library(function.backward.__code__.co_filename)):
        noises, grads = recorder.noises, call(tracked[0].grad_fn.apply, *incoming)  # type: ignore[union-attr]
    if recorder.noises > noises:
        raise Unfusable("draws random numbers in its backward pass")
    pairs: list[Value] = []
    for index, grad in enumerate(nested_leaves(grads)):
        if grad is None or index not in inputs:
            continue
        if not recorder.is_batched(grad):
            raise Unfusable("gives a gradient without the batch")
        own = Lines(recorder.arrays, [inputs[index], recorder.read(grad)])
        pairs += own.whole(inputs[index]), own.whole(recorder.read(grad))
    if any(own.ref.node in deferred_nodes(graph.nodes) for own in (value, *pairs[::2])):
        raise Unfusable("is applied inside a backward pass")
    become(graph.add("custom", value.width, [value, cotangent, result, *pairs]))

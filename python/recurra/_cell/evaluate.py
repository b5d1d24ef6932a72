"""A graph's nodes as torch operations, on tensors whose last axis is the row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from recurra._cell.graph import (
    COMPARISONS,
    INPUTS,
    Node,
    Ref,
    Runs,
    ancestors,
    as_columns,
    deferred_nodes,
    value_args,
)

_POINTWISE: dict[str, Callable[..., Tensor]] = {
    "copy": lambda x: x,
    "detach": Tensor.detach,
    "where": lambda test, x, y: torch.where(test != 0, x, y),
    "sigmoid_slope": lambda grad, y: grad * (y * (1 - y)),
    "tanh_slope": lambda grad, y: grad * (1 - y * y),
}


def pointwise(op: str, args: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A truth value becomes a number of that dtype."""
    found: Tensor = (_POINTWISE.get(op) or getattr(torch, op))(*args)
    return found.to(dtype) if op in COMPARISONS else found


def grouped(x: Tensor, groups: int) -> Tensor:
    """As (groups, rows, columns of a group)."""
    return x.reshape(-1, groups, x.shape[-1] // groups).transpose(0, 1)


def _product(x: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor:
    wide, x = x.dtype, x.to(weight.dtype)
    if len(weight) == 1:
        found = torch.nn.functional.linear(x, weight.squeeze(0))
    else:
        found = torch.bmm(grouped(x, len(weight)), weight.mT).transpose(0, 1)
        found = found.reshape(*x.shape[:-1], len(weight) * weight.shape[1])
    return found.to(wide) if addend is None else found.to(wide) + addend


def _taken(x: Tensor, runs: Runs) -> Tensor:
    """Slices need no copy from the host, which a CUDA graph cannot capture."""
    if len(runs) > 16:
        return x[..., torch.tensor(as_columns(runs), device=x.device)]
    parts = []
    for first, count, step in runs:
        low = min(first, first + (count - 1) * step)
        part = x[..., low : low + (count - 1) * abs(step) + 1 : abs(step) or 1]
        parts.append(part.flip(-1) if step < 0 else part.expand(*x.shape[:-1], count))
    return torch.cat(parts, -1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    rows = torch.broadcast_tensors(*(part[..., :1] for part in parts))[0].shape[:-1]
    return torch.cat([part.expand(*rows, -1) for part in parts], -1)


class Evaluator:
    """Works out once which nodes some references need. Leading axes broadcast."""

    def __init__(self, nodes: Sequence[Node], roots: Sequence[Ref]) -> None:
        self.nodes, self.roots, self.deferred = nodes, roots, deferred_nodes(nodes)
        self.order = [i for i in ancestors(nodes, roots) if i not in self.deferred]

    def __call__(
        self, given: Callable[[str, Any], Tensor], weight: Callable[[Any], Tensor], like: Tensor
    ) -> list[Tensor]:
        """`given(op, data)` is an input. Constants take the dtype and device of `like`."""
        values: dict[int, Tensor] = {}
        for index in self.order:
            node = self.nodes[index]
            if node.op in INPUTS:
                values[index] = given(node.op, node.data)
            else:
                values[index] = self.compute(node, values, weight, like)
        return [_part(values, ref) for ref in self.roots]

    def compute(
        self, node: Node, values: dict[int, Tensor], weight: Callable[[Any], Tensor], like: Tensor
    ) -> Tensor:
        op, width, _, data = node
        args = [_part(values, ref) for ref in value_args(node)]
        if op == "const":
            return like.new_full((1, 1), data)
        if op == "product":
            return _product(args[0], weight(data), *args[1:])
        if op == "embedding":
            return (
                torch.embedding(weight(data[0]), args[0].long(), data[1]).flatten(-2).to(like.dtype)
            )
        if op == "cat":
            return _joined(args)
        if op == "take":
            return _taken(args[0], data)
        if op == "sum":
            return args[0].unflatten(-1, (width, -1)).sum(-1)  # type: ignore[no-any-return]
        if op == "custom":
            return self._custom(node, args[0], values, weight)
        found = pointwise(op, args, like.dtype)
        return found if found.shape[-1] == width else found.expand(*found.shape[:-1], width)

    def _custom(self, node: Node, value: Tensor, values: dict[int, Tensor], weight: Any) -> Tensor:
        _, cotangent, result, *pairs = node.args
        order, captured, weights = _rule(tuple(self.nodes), node)
        inputs = [_part(values, ref) for ref in pairs[::2]]
        tensors = [*(values[i] for i in captured), *map(weight, weights)]
        rows = _joined([t[..., :1] for t in (value, *inputs, *tensors[: len(captured)])]).shape[:-1]

        def gradients(grad: Tensor, own: Tensor, *saved: Tensor) -> list[Tensor]:
            known = dict(zip(captured, saved, strict=False)) | {
                cotangent.node: grad,
                result.node: own,
            }
            held = dict(zip(weights, saved[len(captured) :], strict=True))
            for index in order:
                known[index] = self.compute(self.nodes[index], known, held.__getitem__, grad)
            return [_part(known, ref).expand(*rows, -1) for ref in pairs[1::2]]

        inputs = [x.expand(*rows, -1) for x in inputs]
        return _Custom.apply(  # type: ignore[no-any-return]
            gradients, len(inputs), value.detach().expand(*rows, -1), *inputs, *tensors
        )


def _part(values: dict[int, Tensor], ref: Ref) -> Tensor:
    whole = values[ref.node]
    return whole if whole.shape[-1] == ref.width else whole.narrow(-1, ref.start, ref.width)


@lru_cache(maxsize=256)
def _rule(nodes: tuple[Node, ...], custom: Node) -> tuple[list[int], list[int], list[Any]]:
    """The deferred nodes of its gradients, the other nodes that those use, and their weights."""
    deferred, grads = deferred_nodes(nodes), custom.args[4::2]
    needed = {ref.node for ref in grads}
    for index in sorted(deferred, reverse=True):
        needed |= {ref.node for ref in nodes[index].args} if index in needed else set()
    order = [i for i in sorted(needed & deferred) if nodes[i].args]
    weights = [nodes[i].data for i in order if nodes[i].op == "product"]
    return order, sorted(needed - deferred), list(dict.fromkeys(weights))


class _Custom(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(gradients: Any, count: int, value: Tensor, *tensors: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.gradients, count, _, *tensors = inputs
        ctx.save_for_backward(output, *tensors[count:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = ctx.saved_tensors
        return None, None, None, *ctx.gradients(grad, *saved), *[None] * (len(saved) - 1)

"""Launchers of the C++ flex kernels, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from recurra._attention.config import new_gradient
from recurra._cell.derive import Derivative
from recurra._cell.graph import Copy, Graph, Node, Value, gradient_args
from recurra._core.dtypes import Tensors, dense, readable
from recurra._core.extension import DECLINED, cpu
from recurra._flex import program
from recurra._flex.config import FIXED, FlexConfig, split

_INPUTS = ("score", "source", "gather")


def _gradients(graph: Graph, result: Value, wanted: Sequence[bool]) -> list[tuple[int, int]]:
    """Adds their nodes. Gives pairs of a gradient and its input."""
    nodes, active = list(graph.nodes), set()
    for index, node in enumerate(nodes):
        if node.op in _INPUTS:
            active |= {index} if node.op == "score" or wanted[node.data] else set()
        elif node.op != "to_integer" and any(ref.node in active for ref in gradient_args(node)):
            active.add(index)
    primal = {i: Value(graph, result.ref._replace(node=i)) for i in range(len(nodes))}
    derivative, found = Derivative(nodes, Copy(graph, primal), active), []
    derivative.add(result.ref, graph.add("gradient", 1))
    for index in sorted(active, reverse=True):
        if (grad := derivative.total(index)) is None:
            continue
        if nodes[index].op in _INPUTS:
            found.append((grad.ref.node, index))
        else:
            derivative.pass_on(index, grad)
    return found


def _instruction(node: Node) -> tuple[str, list[int], int, float]:
    args = [ref.node for ref in node.args]
    if node.op == "const":
        return "number", [], 0, node.data
    return "copy" if node.op == "detach" else node.op, args, node.data or 0, 0.0


def _bytecode(function: program.Function | None, wanted: Sequence[bool] | None) -> tuple[Any, ...]:
    if function is None:
        return [], 0, 0, [], []
    graph, values = Graph(), list[Value]()
    for op, args, data in function.nodes:
        values.append(graph.add(op, 1, [values[arg] for arg in args], data))
    result, count = values[function.result], len(graph.nodes)
    gradients = [] if wanted is None else _gradients(graph, result, wanted)
    checks = [(values[node].ref.node, fault) for node, fault in function.checks]
    return [_instruction(node) for node in graph.nodes], result.ref.node, count, checks, gradients


@lru_cache(maxsize=256)
def _code(text: str, wanted: tuple[bool, ...] | None) -> Any:
    """With the gradients of the `wanted` sources, or with none at all."""
    own = program.read(text)
    return cpu.FlexCode(own.sources, _bytecode(own.mask, None), _bytecode(own.score, wanted))


def _arguments(config: FlexConfig, tensors: Tensors) -> tuple[Any, ...]:
    inputs, sources = split(tensors)
    options = (config.scale, False, -1, 0, config.dropout_p, False)
    main = (*map(readable, inputs[:3]), *[None] * 5, dense(inputs.seed), None)
    lists: list[Any] = [t if t is None else dense(t.long()) for t in inputs[4:]]
    for first in (0, 2):  # the extension reads no empty tensor
        if lists[first] is not None and not lists[first + 1].numel():
            lists[first + 1] = lists[first].unsqueeze(-1)
    blocks = (config.block_queries, config.block_keys, *lists)
    return options, main, blocks, tuple(map(dense, sources))


def forward(config: FlexConfig, tensors: Tensors, results: Tensors, reserve: Tensor | None) -> None:
    """Fills the results and the reserve."""
    code = _code(config.program, None)
    fault = cpu.flex_forward(code, *_arguments(config, tensors), tuple(results), reserve)
    if fault is None:
        raise RuntimeError(DECLINED)
    if fault >= 0:
        raise program.read(config.program).error(fault)


def backward(
    config: FlexConfig, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Sequence[bool]
) -> Tensors:
    main = [new_gradient(i, t) if needs[i] else None for i, t in enumerate(tensors[:3])]
    of_sources = [
        torch.zeros_like(source, memory_format=torch.contiguous_format) if needed else None
        for source, needed in zip(tensors[FIXED:], needs[FIXED:], strict=True)
    ]
    grads = tuple(None if grad is None else readable(grad) for grad in incoming[:2])
    given = (*_arguments(config, tensors), dense(reserve), grads, (*main, *of_sources))
    if not cpu.flex_backward(_code(config.program, tuple(needs[FIXED:])), *given):
        raise RuntimeError(DECLINED)
    return *main, *[None] * (FIXED - 3), *of_sources

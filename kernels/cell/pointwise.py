"""Triton functions on tiles, from a pointwise definition: itself, and its derivative."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from recurra._cell.derive import Derivative
from recurra._cell.graph import Copy, Graph, Value

from .source import Source, Values

# From its inputs, its results and the values that its derivative needs.
Definition = Callable[..., tuple[Sequence[Value], Sequence[Value]]]


class Functions(NamedTuple):
    """Their arguments and results are tuples of tiles, and C holds a kernel's constants."""

    forward: Any  # (inputs, C) -> (results, saved)
    again: Any  # (saved, C) -> results
    backward: Any  # (saved, the results' gradients, C) -> the inputs' gradients


def _tiles(graph: Graph, name: str, count: int) -> list[Value]:
    return [graph.add("stream", 1, (), f"{name}[{i}]") for i in range(count)]


def _passes(definition: Definition, count: int, kept: Sequence[int]) -> tuple[Any, Any, Any]:
    graph = Graph()
    inputs = _tiles(graph, "inputs", count)
    results, saved = definition(*inputs)
    primal = Copy(Graph())
    given = [*saved, *(inputs[i] for i in kept)]
    held = dict(
        zip((v.ref.node for v in given), _tiles(primal.graph, "saved", len(given)), strict=True)
    )
    for index, node in enumerate(graph.nodes):
        primal.values[index] = held.get(index) or primal.same(node)
    derivative = Derivative(graph.nodes, primal, set(range(len(graph.nodes))))
    for result, grad in zip(results, _tiles(primal.graph, "grads", len(results)), strict=True):
        derivative.add(result.ref, grad)
    grads = {}
    for index in reversed(range(len(graph.nodes))):
        grads[index] = derivative.total(index) or primal.graph.value(0)
        if derivative.total(index):
            derivative.pass_on(index, grads[index])
    return (
        (results, saved),
        ([primal(v.ref) for v in results],),
        ([grads[v.ref.node] for v in inputs],),
    )


def generate(
    name: str, variants: Mapping[str, Definition], count: int, kept: Sequence[int] = ()
) -> Functions:
    """`variants` has a definition of `count` inputs for each condition on C. The inputs that are
    `kept` follow the saved values, where a function takes those."""
    passes = {condition: _passes(own, count, kept) for condition, own in variants.items()}
    found = []
    for place, parameters in enumerate((["inputs"], ["saved"], ["saved", "grads"])):
        source = Source(f"{name}_{Functions._fields[place]}", parameters, constants=["C"])
        source.write("WIDE: tl.constexpr = C.WIDE")
        for condition, own in passes.items():
            with source.block(f"if {condition}"):
                nodes = own[place][0][0].graph.nodes
                values = Values(
                    source,
                    nodes,
                    lambda i, *_, nodes=nodes: nodes[i].op == "stream" and nodes[i].data,
                )
                tuples = [
                    "(" + "".join(f"{values(v.ref)}, " for v in part) + ")" for part in own[place]
                ]
                source.write(f"found = {', '.join(tuples)}")
        source.write("return found")
        found.append(source.jit())
    return Functions(*found)

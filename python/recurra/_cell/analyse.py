"""Splits a traced step into the program of its time loop, and the work that comes before it.

Whatever does not depend on the state is hoisted: plain torch computes it once, for all steps. That
includes the input's share of a `Linear(cat(x, h))`. The last product on such a path, a projection,
stays in the program, so that the backward pass keeps its operand and not its wider result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from recurra._cell.config import Operands, Program, Unfusable, WeightShape, extract
from recurra._cell.graph import Copy, Graph, Node, Ref, Value, ancestors, deferred_nodes

# How often a value changes.
_CONSTANT, _FIXED, _STREAM, _STATE = range(4)
_LEVELS = {
    "fixed": _FIXED,
    "embedding": _FIXED,
    "product": _FIXED,
    "stream": _STREAM,
    "state": _STATE,
}


class WeightPart(NamedTuple):
    """One of the pieces into which a slot's tensor is cut along its depth."""

    slot: int
    depths: tuple[int, ...]
    piece: int


class Analysis(NamedTuple):
    program: Program
    hoisted: tuple[Node, ...]  # with the trace's inputs
    operands: Operands  # the program's: references into `hoisted`, and weight parts


class _Levels:
    def __init__(self, graph: Graph) -> None:
        self.nodes, self.levels = graph.nodes, []  # type: ignore[var-annotated]

    def __call__(self, ref: Ref) -> int:
        for node in self.nodes[len(self.levels) :]:
            own = (self.levels[arg.node] for arg in node.args)
            level = max([_LEVELS.get(node.op, _CONSTANT), *own])
            # A custom gradient need not be linear, so it must be taken for each step.
            self.levels.append(_STATE if node.op == "custom" and level < _STREAM else level)
        return self.levels[ref.node]  # type: ignore[no-any-return]


class _Rewriter(Copy):
    """Cuts each product where its operand's level changes, and makes a later sum its addend."""

    def __init__(self, nodes: Sequence[Node], roots: Sequence[Ref], reset: bool) -> None:
        super().__init__(Graph())
        self.nodes, self.level, self.deferred = nodes, _Levels(self.graph), deferred_nodes(nodes)
        self.shapes: dict[WeightPart, WeightShape] = {}
        used = ancestors(nodes, roots)
        self.uses = Counter(ref.node for ref in (*roots, *(a for i in used for a in nodes[i].args)))
        # For a product that has one use: the product, and what has been added to it so far.
        self.open: dict[int, tuple[Node, Value | None]] = {}
        for index in used:
            node = nodes[index]
            if node.op == "product":
                self.values[index] = self._product(index, node, None)
            elif node.op == "state" and reset:
                cut = self.graph.add("stream", 1, (), ("reset", 0))
                self.values[index] = cut.where(0, self.same(node))
            else:
                self.values[index] = (node.op == "add" and self._sum(index, node)) or self.same(
                    node
                )

    def _sum(self, index: int, node: Node) -> Value | None:
        for own, other in (node.args, node.args[::-1]):
            if own.node not in self.open or index in self.deferred:
                continue
            product, addend = self.open[own.node]
            widths = own.width == other.width == product.width
            level = self.level(self(other).ref)
            if widths and addend is None and level <= min(self.level(self(own).ref), _STREAM):
                return self._product(index, product, self(other))
        return None

    def _product(self, index: int, node: Node, addend: Value | None) -> Value:
        if self.uses[index] == 1:
            self.open[index] = node, addend
        (slot, (groups, columns, _)), parts = node.data, [self(node.args[0])]
        source = self.graph.nodes[parts[0].ref.node]
        whole = source.op == "cat" and source.width == parts[0].width
        if whole and groups == 1 and index not in self.deferred:
            runs = groupby(source.args, lambda ref: self.level(ref) == _STATE)
            parts = [self.graph.cat(Value(self.graph, ref) for ref in run) for _, run in runs]
        depths = tuple(part.width // groups for part in parts)
        for piece, part in sorted(enumerate(parts), key=lambda own: self.level(own[1].ref)):
            self.shapes[key := WeightPart(slot, depths, piece)] = groups, columns, depths[piece]
            addend = self.graph.add("product", node.width, filter(None, (part, addend)), key)
        return addend  # type: ignore[return-value]


class _Inside(Copy):
    """The program's graph. Its inputs are named by references into the graph outside."""

    def __init__(self, outside: _Rewriter, roots: Sequence[Ref]) -> None:
        super().__init__(Graph())
        self.nodes, self.level = outside.graph.nodes, outside.level
        deferred = deferred_nodes(self.nodes)
        for index in ancestors(self.nodes, roots):
            node = self.nodes[index]
            if self.level(Ref(index, 0, 1)) in (_CONSTANT, _STATE) or index in deferred:
                self.values[index] = self.same(node)

    def __call__(self, ref: Ref) -> Value:
        node = self.nodes[ref.node]
        if ref.node not in self.values:
            if node.op == "product" and self.level(node.args[0]) == _STREAM:
                args = [self._input(node.args[0]), *map(self._addend, node.args[1:])]
                self.values[ref.node] = self.graph.add("product", node.width, args, node.data)
            else:
                self.values[ref.node] = self._input(Ref(ref.node, 0, node.width))
        return super().__call__(ref)

    def _addend(self, ref: Ref) -> Value:
        return self._input(ref) if self.level(ref) == _CONSTANT else self(ref)

    def _input(self, ref: Ref) -> Value:
        return self.graph.add(
            "stream" if self.level(ref) == _STREAM else "fixed", ref.width, (), ref
        )


def analyse(
    nodes: Sequence[Node], outputs: Sequence[Ref], updates: Sequence[Ref], reset: bool
) -> Analysis:
    """With `reset`, the stream ("reset", 0) zeroes the states."""
    outside = _Rewriter(nodes, (*outputs, *updates), reset)
    roots = [outside(ref).ref for ref in (*outputs, *updates)]
    inside = _Inside(outside, roots)
    results: Any = list(map(inside, roots))
    split = results[: len(outputs)], dict(enumerate(results[len(outputs) :]))
    program, operands = extract(inside.graph, *split, outside.shapes)
    if any(node.op == "embedding" for node in program.nodes):
        raise Unfusable("aten.embedding has indices that depend on the state")
    if not program.streams:  # the op counts the steps of its first
        program = replace(program, streams=(1,))
        operands = operands._replace(streams=[outside.graph.value(0).ref])
    return Analysis(program, tuple(outside.graph.nodes), operands)

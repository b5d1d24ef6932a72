"""Reverse-mode differentiation of one step. Where a function has a corner, it follows torch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from operator import add
from typing import Any

from recurra._cell.formulas import sign
from recurra._cell.graph import Copy, Graph, Node, Ref, Value, as_columns, deferred_nodes

Rule = Callable[..., Value]


def _share(grad: Value, own: Value, other: Value) -> Value:
    """Of a maximum. A tie gives each side half."""
    return (own < other).where(0, own.apply("eq", other).where(grad * 0.5, grad))


def _of_exponent(grad: Value, y: Value, base: Value, exponent: Value) -> Value:
    return grad * (base.apply("eq", 0) * (exponent >= 0)).where(0, y * base.apply("log"))


# For each argument, its gradient from (the result's gradient, the result, *the arguments).
_RULES: dict[str, tuple[Rule | None, ...]] = {
    "copy": (lambda g, y, x: g,),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: g * sign(x),),
    "floor": (lambda g, y, x: g.graph.value(0),),
    "round": (lambda g, y, x: g.graph.value(0),),
    "sqrt": (lambda g, y, x: g / (y + y),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "erf": (lambda g, y, x: g * (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi)),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: -(g * x.apply("sin")),),
    "sigmoid": (lambda g, y, x: g.apply("sigmoid_slope", y),),
    "tanh": (lambda g, y, x: g.apply("tanh_slope", y),),
    "add": (lambda g, y, a, b: g,) * 2,
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b * y)),
    "pow": (lambda g, y, a, b: b.where(g * (b * a.apply("pow", b - 1)), 0), _of_exponent),
    "maximum": (lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a)),
    "minimum": (lambda g, y, a, b: _share(g, b, a), lambda g, y, a, b: _share(g, a, b)),
    "where": (None, lambda g, y, c, a, b: c.where(g, 0), lambda g, y, c, a, b: c.where(0, g)),
    "sigmoid_slope": (
        lambda g, y, a, b: g.apply("sigmoid_slope", b),
        lambda g, y, a, b: g * a * (1 - b * 2),
    ),
    "tanh_slope": (lambda g, y, a, b: g.apply("tanh_slope", b), lambda g, y, a, b: g * a * b * -2),
}


def _untaken(grad: Value, columns: Sequence[int], width: int) -> Value:
    """Each column gathers the places that took it, padded with zeros to one number of them."""
    places = defaultdict(list)
    for place, column in enumerate(columns):
        places[column].append(place)
    most = max(map(len, places.values()))
    table = [p for c in range(width) for p in (places[c] + [grad.width] * most)[:most]]
    if table == list(range(grad.width)):
        return grad.sum(width)
    padded = grad.graph.cat([grad, grad.graph.value(0)]) if len(table) > grad.width else grad
    return padded.take(table).sum(width)


class Derivative:
    """`primal` has every node that is not deferred, as the backward pass comes by it."""

    def __init__(self, nodes: Sequence[Node], primal: Copy, active: set[int]) -> None:
        """Only the `active` nodes get a gradient."""
        self.nodes, self.primal, self.active = nodes, primal, active
        self.graph: Graph = primal.graph
        self._parts: dict[int, list[tuple[Ref, Value]]] = defaultdict(list)

    def add(self, ref: Ref, grad: Value) -> None:
        if ref.node in self.active:
            self._parts[ref.node].append((ref, grad))

    def total(self, index: int) -> Value | None:
        """The node's gradient, once all that use it have added theirs."""
        if not (parts := self._parts[index]):
            return None
        ends = {end for ref, _ in parts for end in (ref.start, ref.start + ref.width)}
        pieces = []
        for start, end in pairwise(sorted({0, self.nodes[index].width, *ends})):
            terms = [
                grad if grad.width == 1 else grad.part(start - ref.start, end - start)
                for ref, grad in parts
                if ref.start <= start < ref.start + ref.width
            ]
            pieces.append(self.graph.spread(reduce(add, terms) if terms else 0, end - start))
        return self.graph.cat(pieces)

    def pass_on(self, index: int, grad: Value, transposed: Any = None) -> None:
        """`transposed(grad, index)` gives the gradient of a product's operand, or None."""
        op, width, refs, data = node = self.nodes[index]
        if op in _RULES:
            args = [self.primal.values[index], *map(self.primal, refs)]
            for ref, rule in zip(refs, _RULES[op], strict=True):
                if rule and ref.node in self.active:
                    own = rule(grad, *args)
                    self.add(
                        ref, own if ref.width == width else self.graph.spread(own, width).sum()
                    )
        elif op == "cat":
            start = 0
            for ref in refs:
                self.add(ref, grad.part(start, ref.width))
                start += ref.width
        elif op == "take":
            self.add(refs[0], _untaken(grad, as_columns(data), refs[0].width))
        elif op == "sum":
            size = refs[0].width // width
            self.add(
                refs[0],
                grad if width == 1 else grad.take([i // size for i in range(refs[0].width)]),
            )
        elif op == "product":
            if refs[0].node in self.active and (own := transposed(grad, index)):
                self.add(refs[0], own)
            for addend in refs[1:]:
                self.add(addend, grad)
        elif op == "custom":
            self._custom(index, node, grad)

    def _custom(self, index: int, node: Node, grad: Value) -> None:
        _, cotangent, result, *pairs = node.args
        known = {cotangent.node: grad, result.node: self.primal.values[index]}
        copy = Copy(self.graph, self.primal.values | known)
        for own in sorted(deferred_nodes(self.nodes[:index])):
            inner = self.nodes[own]
            if inner.args and all(ref.node in copy.values for ref in inner.args):
                copy.values[own] = copy(inner.args[0]) if inner.op == "detach" else copy.same(inner)
        for ref, own_grad in zip(pairs[::2], pairs[1::2], strict=True):
            self.add(ref, copy(own_grad))

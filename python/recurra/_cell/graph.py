"""The graph of one step of one sequence. Every value is a row of numbers.

| Node | Arguments | Data |
|---|---|---|
| stream, fixed, state | | Which input it is. A stream has a row for each step. |
| const | | The number |
| POINTWISE | Each as wide as the result, or of width 1. A truth value is 0 or 1. | |
| cat | The parts | |
| take | One | Runs of (first column, count, step) |
| sum | One, which is added up in as many equal groups as the result has columns | |
| product | The operand, and perhaps an addend | Which (groups, columns, depth) weight |
| embedding | Indices | The table and its padding index. It never enters a time loop. |
| detach | One | |
| custom | A value; a `cotangent` and a `result`; then inputs, each followed by its gradient | |
| cotangent, result | | A serial number. They stand for a custom node's gradient, and for itself. |

A node that depends on a cotangent or a result is deferred: only a derivative computes it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

UNARY = ("copy", "neg", "abs", "floor", "round", "sqrt", "exp", "expm1", "log", "log1p", "erf")
UNARY += ("sin", "cos", "sigmoid", "tanh")  # type: ignore[assignment]
COMPARISONS = ("lt", "le", "eq", "ne")
# The slopes take a gradient and the activation's result.
BINARY = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "sigmoid_slope", "tanh_slope")
POINTWISE = dict.fromkeys(UNARY, 1) | dict.fromkeys(BINARY + COMPARISONS, 2) | {"where": 3}
INPUTS = ("stream", "fixed", "state")
PLACEHOLDERS = ("cotangent", "result")

Runs = tuple[tuple[int, int, int], ...]


class Ref(NamedTuple):
    """Some columns of a node."""

    node: int
    start: int
    width: int


class Node(NamedTuple):
    op: str
    width: int
    args: tuple[Ref, ...] = ()
    data: Any = None


def gradient_args(node: Node) -> Sequence[Ref]:
    """The arguments that its gradient goes to."""
    if node.op in (*COMPARISONS, "detach"):
        return ()
    return (
        node.args[3::2] if node.op == "custom" else node.args[node.op in ("where", "embedding") :]
    )


def value_args(node: Node) -> Sequence[Ref]:
    """The arguments that its value comes from."""
    return node.args[:1] if node.op == "custom" else node.args


def ancestors(nodes: Sequence[Node], roots: Iterable[Ref], args_of: Any = None) -> list[int]:
    """The roots' nodes and all that they reach through `args_of(node)`, in order."""
    found = {ref.node for ref in roots}
    for index in range(max(found, default=-1), -1, -1):
        if index in found:
            args = args_of(nodes[index]) if args_of else nodes[index].args
            found.update(ref.node for ref in args)
    return sorted(found)


def deferred_nodes(nodes: Sequence[Node]) -> set[int]:
    found = set()
    for index, node in enumerate(nodes):
        if node.op in PLACEHOLDERS or any(ref.node in found for ref in value_args(node)):
            found.add(index)
    return found


def as_runs(columns: Sequence[int]) -> Runs:
    runs: list[list[int]] = []
    for column in columns:
        if runs and runs[-1][1] == 1:
            runs[-1][1:] = 2, column - runs[-1][0]
        elif runs and column == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][1] += 1
        else:
            runs.append([column, 1, 0])
    return tuple((first, count, step) for first, count, step in runs)


def as_columns(runs: Runs) -> list[int]:
    return [first + i * step for first, count, step in runs for i in range(count)]


class Graph:
    """Equal nodes are made once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[tuple[Any, ...], int] = {}

    def add(self, op: str, width: int, args: Iterable[Value] = (), data: Any = None) -> Value:
        node = Node(op, width, tuple(arg.ref for arg in args), data)
        key = (node, repr(data)) if op == "const" else (node,)  # zero has two signs
        index = self._known.setdefault(key, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return Value(self, Ref(index, 0, width))

    def value(self, operand: Operand) -> Value:
        return operand if isinstance(operand, Value) else self.add("const", 1, (), float(operand))

    def apply(self, op: str, *operands: Operand) -> Value:
        args = [self.value(operand) for operand in operands]
        return self.add(op, max(arg.width for arg in args), args)

    def spread(self, operand: Operand, width: int) -> Value:
        value = self.value(operand)
        return value if value.width == width else self.add("copy", width, [value])

    def cat(self, parts: Iterable[Value]) -> Value:
        joined: list[Value] = []
        for part in parts:
            last = joined[-1].ref if joined else None
            if last and (last.node, last.start + last.width) == part.ref[:2]:
                joined[-1] = Value(self, last._replace(width=last.width + part.width))
            else:
                joined.append(part)
        return (
            joined[0] if len(joined) == 1 else self.add("cat", sum(p.width for p in joined), joined)
        )


class Value:
    """A reference, with arithmetic that adds nodes to its graph."""

    def __init__(self, graph: Graph, ref: Ref) -> None:
        self.graph, self.ref, self.width = graph, ref, ref.width

    def part(self, start: int, width: int) -> Value:
        """Within one argument of a `cat`, it is a part of that."""
        node, at = self.graph.nodes[self.ref.node], self.ref.start + start
        for arg in node.args if node.op == "cat" else ():
            if 0 <= at <= arg.width - width:
                return Value(self.graph, arg).part(at, width)
            at -= arg.width
        return Value(self.graph, Ref(self.ref.node, self.ref.start + start, width))

    def apply(self, op: str, *others: Operand) -> Value:
        return self.graph.apply(op, self, *others)

    def sum(self, groups: int = 1) -> Value:
        return self if groups == self.width else self.graph.add("sum", groups, [self])

    def take(self, columns: Sequence[int]) -> Value:
        return self.graph.add("take", len(columns), [self], as_runs(columns))

    def where(self, chosen: Operand, otherwise: Operand) -> Value:
        return self.apply("where", chosen, otherwise)

    # These four let a definition run on values as it does on tensors. A comparison is false for
    # NaN, which the last two therefore keep.

    def sigmoid(self) -> Value:
        return self.apply("sigmoid")

    def tanh(self) -> Value:
        return self.apply("tanh")

    def relu(self) -> Value:
        return (self <= 0).where(0, self)

    def clamp(self, low: Operand, high: Operand) -> Value:
        return (self > high).where(high, (self < low).where(low, self))

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __add__(self, other: Operand) -> Value:
        for own, negated in ((self, other), (other, self)):
            if isinstance(own, Value) and (positive := _negated(negated)):
                return own - positive
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self if other == 1 else self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.graph.apply("div", other, self)

    def __lt__(self, other: Operand) -> Value:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self.graph.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.graph.apply("le", other, self)


Operand: TypeAlias = Value | float


def _negated(operand: Operand) -> Value | None:
    """x, if it is -x."""
    if not isinstance(operand, Value):
        return None
    op, width, args, _ = operand.graph.nodes[operand.ref.node]
    found = op == "neg" and args[0].width == width
    return Value(operand.graph, args[0]).part(*operand.ref[1:]) if found else None


class Copy:
    """Rebuilds nodes in another graph. `values` has what each has become."""

    def __init__(self, graph: Graph, values: dict[int, Value] | None = None) -> None:
        self.graph, self.values = graph, dict(values or {})

    def __call__(self, ref: Ref) -> Value:
        return self.values[ref.node].part(ref.start, ref.width)

    def same(self, node: Node) -> Value:
        return self.graph.add(node.op, node.width, map(self, node.args), node.data)

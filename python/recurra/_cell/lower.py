"""A program's two passes. Each is a time loop, itself a program, with GEMMs before or after it.

The forward pass computes the projections for all steps, and then runs its loop. It saves the old
states and the results of products. The backward loop computes the rest again from those, and writes
the gradient of each product's result; GEMMs then give those of the weights and of the projections'
operands. The gradient of a fixed input is one more state of the backward loop, a running sum.

The loops' inputs are named (kind, number), with these kinds:

    stream, fixed, weight, state   the program's own
    node                           a node's value at every step: a projection, or saved
    incoming                       the gradient of an output
    transposed                     a weight
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

from recurra._cell.config import Operands, Program, extract
from recurra._cell.derive import Derivative
from recurra._cell.graph import (
    Copy,
    Graph,
    Node,
    Ref,
    Value,
    ancestors,
    deferred_nodes,
    gradient_args,
)

_MOST_PASSES = 1024
_KINDS = {"state": "states", "stream": "streams", "fixed": "fixed"}


class Forward(NamedTuple):
    loop: Program  # its outputs are the program's, and then the nodes that it saves
    keys: Operands
    projections: tuple[int, ...]
    stored: tuple[int, ...]  # by the loop
    # Each projection that is only the addend of a stored product, and so could lie in its place.
    hosts: tuple[tuple[int, int], ...]


class Columns(NamedTuple):
    """Of a stream of the backward pass, or of ("output", i) of its loop."""

    key: tuple[str, int]
    start: int
    width: int


class ProductGradient(NamedTuple):
    weight: int
    grad: Columns  # of its result
    operand: Columns | None  # if the weight wants a gradient
    stream: int | None  # if it is a projection whose operand wants one


class Backward(NamedTuple):
    loop: Program
    keys: Operands  # its states are ("state", i) and ("fixed", i)
    streams: dict[int, int]  # for each that the loop gives a gradient, the output that has it
    products: tuple[ProductGradient, ...]


def _projections(nodes: Sequence[Node]) -> list[int]:
    found: list[int] = []
    for index, (op, _, args, _) in enumerate(nodes):
        of_stream = op == "product" and nodes[args[0].node][:2] == ("stream", args[0].width)
        ready = all(a.node in found or nodes[a.node].op in ("stream", "fixed") for a in args[1:])
        if of_stream and ready:
            found.append(index)
    return found


def _shapes(program: Program) -> dict[Any, Any]:
    shapes = {("weight", i): shape for i, shape in enumerate(program.weights)}
    return shapes | {("transposed", i): (g, k, n) for i, (g, n, k) in enumerate(program.weights)}


def _values(program: Program, given: Sequence[int]) -> Copy:
    """The program's values in a new graph, in which the `given` nodes are streams."""
    copy, deferred = Copy(Graph()), deferred_nodes(program.nodes)
    for index, node in enumerate(program.nodes):
        if index in given:
            copy.values[index] = copy.graph.add("stream", node.width, (), ("node", index))
        elif index not in deferred:
            same = node.op in ("detach", "custom")
            copy.values[index] = copy(node.args[0]) if same else copy.same(_named(node))
    return copy


def _named(node: Node) -> Node:
    kind = "weight" if node.op == "product" else node.op
    return node._replace(data=(kind, node.data)) if kind in ("weight", *_KINDS) else node


def _reaching(program: Program, needs: Operands) -> set[int]:
    """The nodes through which a gradient reaches an input that wants one, or a state."""
    found: set[int] = set()
    for index, node in enumerate(program.nodes):
        own = node.op == "state" or (
            node.op in _KINDS and getattr(needs, _KINDS[node.op])[node.data]
        )
        own = own or (node.op == "product" and needs.weights[node.data])
        if own or any(ref.node in found for ref in gradient_args(node)):
            found.add(index)
    return found


def _states_with_gradient(program: Program, incoming: Sequence[bool]) -> list[int]:
    nodes, count = program.nodes, len(program.outputs)
    roots, found = list(compress(program.outputs, incoming)), None
    states = {i for i, given in enumerate(incoming[count:]) if given}
    while found != states:
        found = set(states)
        reached = ancestors(nodes, [*roots, *(program.updates[i] for i in states)], gradient_args)
        states |= {nodes[index].data for index in reached if nodes[index].op == "state"}
    return sorted(states)


@lru_cache(maxsize=_MOST_PASSES)
def forward(program: Program, save: bool) -> Forward:
    projections = _projections(program.nodes)
    stored = [index for index in saved_nodes(program) if index not in projections] if save else []
    values = _values(program, projections)
    outputs = [*map(values, program.outputs), *(values.values[index] for index in stored)]
    updates = {("state", i): values(ref) for i, ref in enumerate(program.updates)}
    nodes = program.nodes
    uses = Counter(
        ref.node
        for ref in (*program.outputs, *program.updates, *(r for n in nodes for r in n.args))
    )
    addends = ((ref, index) for index in stored for ref in nodes[index].args[1:])
    hosts = [
        (ref.node, i)
        for ref, i in addends
        if ref.node in projections and uses[ref.node] == 1 and nodes[ref.node].width == ref.width
    ]
    loop, keys = extract(values.graph, outputs, updates, _shapes(program))
    return Forward(loop, keys, tuple(projections), tuple(stored), tuple(hosts))


@lru_cache(maxsize=_MOST_PASSES)
def backward(program: Program, needs: tuple[bool, ...], incoming: tuple[bool, ...]) -> Backward:
    """`needs` has a flag for each input, and `incoming` for each result. A state that reaches no
    result with a gradient is left out, as autograd would leave it: zero times infinity is NaN."""
    wanted, projections = Operands.split(program, needs), _projections(program.nodes)
    given = [i for i, node in enumerate(program.nodes) if node.op in ("state", "product")]
    deferred = deferred_nodes(program.nodes)
    primal = _values(program, [index for index in given if index not in deferred])
    graph, nodes = primal.graph, tuple(map(_named, program.nodes))
    derivative = Derivative(nodes, primal, _reaching(program, wanted))
    for i, ref in enumerate(program.outputs):
        if incoming[i]:
            derivative.add(ref, graph.add("stream", ref.width, (), ("incoming", i)))
    updates = {}
    for i in _states_with_gradient(program, incoming):
        derivative.add(program.updates[i], graph.add("state", program.states[i], (), ("state", i)))
        updates["state", i] = graph.spread(0, program.states[i])
    outputs: list[Value] = []
    streams: dict[int, int] = {}
    products = []

    def written(value: Value) -> Columns:
        refs = [own.ref for own in outputs]
        if value.ref not in refs or refs.index(value.ref) in streams.values():
            outputs.append(value)
            return Columns(("output", len(outputs) - 1), 0, value.width)
        return Columns(("output", refs.index(value.ref)), 0, value.width)

    def readable(value: Value) -> Columns:
        node = graph.nodes[value.ref.node]
        return Columns(node.data, *value.ref[1:]) if node.op == "stream" else written(value)

    def transposed(grad: Value, index: int) -> Value | None:
        key, width = ("transposed", program.nodes[index].data), nodes[index].args[0].width
        return None if index in projections else graph.add("product", width, [grad], key)

    for index in reversed(range(len(nodes))):
        op, width, args, data = program.nodes[index]
        if (grad := derivative.total(index)) is None:
            continue
        derivative.pass_on(index, grad, transposed)
        if op == "state":
            updates[op, data] = grad
        elif op == "fixed":
            updates[op, data] = graph.add("state", width, (), (op, data)) + grad
        elif op == "stream":
            streams[data] = len(outputs)
            outputs.append(grad)
        elif op == "product":
            operand = readable(primal(args[0])) if wanted.weights[data] else None
            stream = program.nodes[args[0].node].data if index in projections else None
            stream = stream if stream is not None and wanted.streams[stream] else None
            if operand or stream is not None:
                products.append(ProductGradient(data, written(grad), operand, stream))
    if not updates:  # a loop takes its dtype from its first state
        updates["state", 0] = graph.spread(0, program.states[0])
    return Backward(*extract(graph, outputs, updates, _shapes(program)), streams, tuple(products))


@lru_cache(maxsize=_MOST_PASSES)
def saved_nodes(program: Program) -> tuple[int, ...]:
    """All that any backward pass reads. The widths that keep the next one aligned come first."""
    count = sum(len(getattr(program, kind)) for kind in Operands._fields)
    every = backward(program, (True,) * count, (True,) * len(program.outputs + program.updates))
    keys = [*every.keys.streams, *(own.operand.key for own in every.products if own.operand)]
    found = {index for kind, index in keys if kind == "node"}
    return tuple(sorted(found, key=lambda index: (-math.gcd(program.nodes[index].width, 4), index)))


@lru_cache(maxsize=_MOST_PASSES)
def differentiable(program: Program) -> tuple[list[bool], list[bool]]:
    """Which inputs get a gradient from some result, and which results give one."""
    results: tuple[Ref, ...] = (*program.outputs, *program.updates)
    reached = ancestors(program.nodes, results, gradient_args)
    used = {_named(program.nodes[index]).data for index in reached}
    kinds = zip(("state", "stream", "fixed", "weight"), Operands._fields, strict=True)
    inputs = [
        (kind, i) in used for kind, field in kinds for i in range(len(getattr(program, field)))
    ]
    giving = _reaching(program, Operands.split(program, inputs))
    return inputs, [ref.node in giving for ref in results]

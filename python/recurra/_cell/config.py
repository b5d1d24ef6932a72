"""A cell's program, as every backend takes it.

    outputs[t], states = program(streams[t], fixed, states, weights)

A stream or an output is (T, B, width), and a state (B, width). A fixed input is (B, width), or
(1, width) for all sequences. A weight is (groups, columns, depth). All have the compute dtype, but
beside float32 the weights may all have one 16-bit dtype, which a GPU then multiplies in.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from recurra._cell.graph import Graph, Node, Ref, Value, ancestors

# A trace stops here. It bounds the time to find out, and the size of a generated kernel.
MOST_NODES = 1000
MOST_WIDTH = 1 << 20
MOST_RUNS = 1 << 14  # of all the nodes that rearrange columns

WeightShape = tuple[int, int, int]


class Unfusable(Exception):
    """Says what a cell does that no program can. At another batch size it might not."""


class NeverFusable(Unfusable):
    """The same, at any batch size."""


@dataclass(frozen=True, eq=False)
class Program:
    """Its identity keys the caches of what is derived from it."""

    nodes: tuple[Node, ...]
    streams: tuple[int, ...]  # the widths of these and the next two
    fixed: tuple[int, ...]
    states: tuple[int, ...]
    weights: tuple[WeightShape, ...]
    outputs: tuple[Ref, ...]
    updates: tuple[Ref, ...]  # the next states


class Operands(NamedTuple):
    """Something for each input of a program."""

    states: Sequence[Any]
    streams: Sequence[Any]
    fixed: Sequence[Any]
    weights: Sequence[Any]

    @classmethod
    def split(cls, program: Program, flat: Sequence[Any]) -> Operands:
        remaining = iter(flat)
        return cls(*([next(remaining) for _ in getattr(program, kind)] for kind in cls._fields))

    def flat(self) -> list[Any]:
        return [item for group in self for item in group]


class Timeline(NamedTuple):
    """Past its length, a sequence keeps its states and has outputs of zero."""

    steps: int
    batch: int
    reverse: bool
    lengths: Tensor | None


def extract(
    graph: Graph,
    outputs: Sequence[Value],
    updates: Mapping[Any, Value],
    weight_shapes: Mapping[Any, WeightShape],
) -> tuple[Program, Operands]:
    """The program that computes them. The graph names its inputs and weights by any keys; the
    program numbers those that it uses, and their keys come with it. `updates` is by state."""
    keys: dict[str, dict[Any, int]] = {"stream": {}, "fixed": {}, "product": {}}
    keys["state"] = {key: index for index, key in enumerate(updates)}
    widths: dict[str, list[int]] = {"stream": [], "fixed": []}
    places: dict[int, int] = {}
    nodes: list[Node] = []

    def moved(ref: Ref) -> Ref:
        return ref._replace(node=places[ref.node])

    for index in ancestors(graph.nodes, (value.ref for value in (*outputs, *updates.values()))):
        op, width, args, data = graph.nodes[index]
        if op in keys:
            data = keys[op].setdefault(data, len(keys[op]))
        if op in widths:
            widths[op].append(width)
        places[index] = len(nodes)
        nodes.append(Node(op, width, tuple(map(moved, args)), data))
    program = Program(
        tuple(nodes),
        tuple(widths["stream"]),
        tuple(widths["fixed"]),
        tuple(value.width for value in updates.values()),
        tuple(weight_shapes[key] for key in keys["product"]),
        tuple(moved(value.ref) for value in outputs),
        tuple(moved(value.ref) for value in updates.values()),
    )
    return program, Operands(*(list(keys[op]) for op in ("state", "stream", "fixed", "product")))

"""What the kernel computes for each pair of a query and a key, and its text in an exported model.

The text is `flex/1:<JSON>`, with the fields of `Program`. Saved models hold it, so a change in its
meaning needs a new version, and a reader for the old one. csrc/flex/problem.h lists the operations
beside a cell's pointwise ones.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from recurra._cell.graph import Graph, Value

_VERSION = "flex/1:"
# A source's last axis.
NONE, QUERY, KEY, DISTANCE, TABLE = range(5)
ERRORS = {error.__name__: error for error in (IndexError, ZeroDivisionError)}


class Source(NamedTuple):
    """A contiguous (B or 1, heads or 1, length) tensor, of int64 or in the compute dtype."""

    axis: int
    integer: bool
    # Whether a table's place tells these.
    by_sequence: bool = False
    by_head: bool = False
    by_query: bool = False


class Function(NamedTuple):
    nodes: Sequence[tuple[str, Sequence[int], Any]]  # an op, earlier nodes, and a source or number
    result: int
    checks: Sequence[tuple[int, int]]  # where the node is true, that fault is raised


class Program(NamedTuple):
    sources: tuple[Source, ...] = ()
    mask: Function | None = None
    score: Function | None = None
    faults: Sequence[tuple[str, str]] = ()  # one of ERRORS, and its message

    def error(self, fault: int) -> Exception:
        name, message = self.faults[fault]
        return ERRORS[name](message)


def function_of(graph: Graph, result: Value, checks: Sequence[tuple[Value, int]]) -> Function:
    nodes = [(node.op, [ref.node for ref in node.args], node.data) for node in graph.nodes]
    return Function(nodes, result.ref.node, [(value.ref.node, fault) for value, fault in checks])


def write(program: Program) -> str:
    return _VERSION + json.dumps(program, separators=(",", ":"))


def _function(fields: Any, faults: int) -> Function:
    function = Function(*fields)
    earlier = all(0 <= arg < i for i, (_, args, _) in enumerate(function.nodes) for arg in args)
    named = [function.result, *(node for node, _ in function.checks)]
    if not earlier or not all(0 <= node < len(function.nodes) for node in named):
        raise ValueError("it names a node that it lacks")
    if not all(0 <= fault < faults for _, fault in function.checks):
        raise ValueError("it names a fault that it lacks")
    return function


@lru_cache(maxsize=256)
def read(text: str) -> Program:
    if not text.startswith(_VERSION):
        raise ValueError(
            f"program begins with {text[:7]!r}, not {_VERSION!r}: it is damaged, or a later "
            "recurra wrote it"
        )
    try:
        sources, *functions, faults = json.loads(text.removeprefix(_VERSION))
        mask, score = (own and _function(own, len(faults)) for own in functions)
        return Program(tuple(Source(*own) for own in sources), mask, score, faults)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"program is damaged: {error}") from None


PLAIN = write(Program())

"""A program as the string that an exported model carries: `cell/1:<CRC-32>:<JSON>`.

The JSON is a list of the fields of `Program`. Saved models hold these strings, so a change in
their meaning needs a new version, and a reader for the old one.
"""

from __future__ import annotations

import json
import zlib
from dataclasses import astuple
from functools import lru_cache
from typing import Any

from recurra._cell.config import MOST_NODES, MOST_RUNS, MOST_WIDTH, Program
from recurra._cell.graph import INPUTS, PLACEHOLDERS, POINTWISE, Node, Ref, deferred_nodes

_VERSION = "cell/1"


def _checksum(body: str) -> str:
    return f"{zlib.crc32(body.encode(errors='replace')):08x}"


def write(program: Program) -> str:
    body = json.dumps(astuple(program), separators=(",", ":"))
    return f"{_VERSION}:{_checksum(body)}:{body}"


@lru_cache(maxsize=256)
def read(text: str) -> Program:
    version, _, rest = text.partition(":")
    if version != _VERSION:
        raise ValueError(
            f"program begins with {version[:20]!r}, not {_VERSION!r}: it is damaged, or a later "
            "recurra wrote it"
        )
    checksum, _, body = rest.partition(":")
    try:
        _demand(checksum == _checksum(body), "its checksum does not match")
        nodes, streams, fixed, states, weights, outputs, updates = _tuples(json.loads(body))
        nodes = tuple(Node(op, width, _refs(args), data) for op, width, args, data in nodes)
        program = Program(nodes, streams, fixed, states, weights, _refs(outputs), _refs(updates))
        _check(program)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise ValueError(f"program is damaged: {error}") from None
    return program


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _refs(triples: Any) -> tuple[Ref, ...]:
    return tuple(map(Ref._make, triples))


def _demand(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _within(number: Any, low: int, end: int) -> bool:
    return type(number) is int and low <= number < end


def _is_width(number: Any) -> bool:
    return _within(number, 1, MOST_WIDTH + 1)


def _is_ref(program: Program, ref: Ref, before: int) -> bool:
    if not (_within(ref.node, 0, before) and _is_width(ref.width)):
        return False
    return _within(ref.start, 0, program.nodes[ref.node].width - ref.width + 1)


def _is_run(run: Any, width: int) -> bool:
    first, count, step = run
    sound = _within(first, 0, width) and _is_width(count) and _within(step, 1 - width, width)
    return sound and 0 <= first + (count - 1) * step < width


def _is_node(program: Program, node: Node) -> bool:
    op, width, args, data = node
    widths = [ref.width for ref in args]
    if op in POINTWISE:
        return len(args) == POINTWISE[op] and set(widths) <= {1, width} and data is None
    if op in INPUTS:
        declared = (program.streams, program.fixed, program.states)[INPUTS.index(op)]
        return not args and _within(data, 0, len(declared)) and declared[data] == width
    if op == "const":
        return not args and width == 1 and type(data) is float
    if op in PLACEHOLDERS:
        return not args and type(data) is int
    if op == "take":
        runs = all(_is_run(run, widths[0]) for run in data)
        return len(args) == 1 and runs and sum(run[1] for run in data) == width
    if op == "product":
        groups, columns, depth = program.weights[data]
        sizes = widths in ([groups * depth], [groups * depth, width]) and width == groups * columns
        return _within(data, 0, len(program.weights)) and sizes
    if op == "custom":
        marks = tuple(program.nodes[ref.node][:2] for ref in args[1:3])
        own = widths[:3] == [width] * 3 and marks == tuple((name, width) for name in PLACEHOLDERS)
        return own and widths[3::2] == widths[4::2] and data is None
    sound = {
        "cat": len(args) > 1 and sum(widths) == width,
        "sum": len(args) == 1 and widths[0] % width == 0,
        "detach": widths == [width],
    }
    return sound.get(op, False) and data is None


def _check(program: Program) -> None:
    nodes = program.nodes
    # Splitting products, and masks, add to the nodes of a trace.
    _demand(len(nodes) <= 3 * MOST_NODES, "it has too many nodes")
    sizes = (*program.streams, *program.fixed, *program.states)
    sizes += tuple(size for groups, n, k in program.weights for size in (groups, n, k))
    _demand(all(map(_is_width, sizes)), "an input has no possible size")
    for index, node in enumerate(nodes):
        sound = _is_width(node.width) and all(_is_ref(program, ref, index) for ref in node.args)
        _demand(sound and _is_node(program, node), f"node {index} is not valid")
    inputs = [node for node in nodes if node.op in (*INPUTS, *PLACEHOLDERS)]
    _demand(len(set(inputs)) == len(inputs), "it has an input twice")
    _demand(sum(len(n.data) for n in nodes if n.op == "take") <= MOST_RUNS, "it has too many runs")
    results, deferred = (*program.outputs, *program.updates), deferred_nodes(nodes)
    sound = all(_is_ref(program, ref, len(nodes)) and ref.node not in deferred for ref in results)
    _demand(
        sound and all((program.outputs, program.states, program.streams)), "a result is not valid"
    )
    _demand(tuple(ref.width for ref in program.updates) == program.states, "a state changes width")
    for index, node in enumerate(nodes):
        if node.op == "custom":
            plain = (node.args[0], *node.args[3::2])
            nested = any(ref.node in deferred for ref in plain)
            _demand(not nested, f"node {index} depends on a gradient")

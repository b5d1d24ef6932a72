"""A loop as the bytecode of csrc/cell/problem.h: each value gets a place, and each node a line.

A value is computed where it is wanted in the end, if that is an output, a state or a `cat`.
Otherwise it lies in the workspace if another stage reads it, or else in the local buffer, whose
columns are used again so that they stay in the level-1 cache.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from recurra._cell.config import Program, WeightShape
from recurra._cell.graph import POINTWISE, Ref
from recurra._cell.stages import LEAVES, last_stage, stages_of

_CONSTANTS, _LOCAL, _WORKSPACE, _CALLERS = range(4)
_GRAIN = 16  # columns: a cache line of floats


class Place(NamedTuple):
    buffer: int
    column: int
    width: int

    def part(self, start: int, width: int) -> Place:
        return Place(self.buffer, self.column + start, width)


class Line(NamedTuple):
    op: str
    to: Place
    operands: list[Place]
    detail: tuple[int, int] = (0, 0)


class Bytecode(NamedTuple):
    """The caller's buffers are the streams, the fixed inputs, the states and the outputs."""

    widths: list[int]
    streams: int
    states: int
    constants: list[float]
    runs: list[tuple[int, int, int]]
    weights: tuple[WeightShape, ...]
    stages: list[list[Line]]


class _Assembler:
    """While it writes lines, each temporary is a buffer of its own, numbered from -1 down."""

    def __init__(self, loop: Program) -> None:
        self.loop, self.stages, self.last = loop, stages_of(loop), last_stage(loop)
        self.widths = [0, 0, 0, *loop.streams, *loop.fixed, *loop.states]
        self.first_state = len(self.widths) - len(loop.states)
        self.temporaries: list[int] = []
        self.constants: list[float] = []
        self.runs: list[tuple[int, int, int]] = []
        self.homes: dict[int, Place] = {}
        self.lines: list[list[Line]] = [[] for _ in range(self.last + 1)]

    def temporary(self, width: int) -> Place:
        self.temporaries.append(width)
        return Place(-len(self.temporaries), 0, width)

    def place(self, ref: Ref) -> Place:
        return self.homes[ref.node].part(ref.start, ref.width)

    def claim(self, ref: Ref, place: Place) -> None:
        if ref.width == self.loop.nodes[ref.node].width:
            self.homes.setdefault(ref.node, place)

    def copy(self, stage: int, to: Place, source: Place) -> None:
        if to != source:
            self.lines[stage + stage % 2].append(Line("copy", to, [source]))

    def may_overwrite(self, state: int, update: Ref) -> bool:
        """Whether nothing reads the old state once its update is being computed."""
        loop, moment = self.loop, (self.stages[update.node], update.node)
        olds = [i for i, node in enumerate(loop.nodes) if (node.op, node.data) == ("state", state)]
        own = loop.nodes[update.node]
        if any(ref.node in olds for ref in loop.updates):
            return False
        if own.op == "product":  # the others of its stage may run beside it
            moment = moment[0], 0
        elif own.op not in POINTWISE:
            return False
        for index, node in enumerate(loop.nodes):
            for ref in node.args:
                in_step = index == update.node and own.op in POINTWISE and ref.width == own.width
                if ref.node in olds and (self.stages[index], index) >= moment and not in_step:
                    return False
        return True

    def find_homes(self, outputs: list[Place], states: list[Place]) -> None:
        loop = self.loop
        firsts = {
            "stream": _CALLERS,
            "fixed": _CALLERS + len(loop.streams),
            "state": self.first_state,
        }
        for index, node in enumerate(loop.nodes):
            if node.op == "const":
                self.homes[index] = Place(_CONSTANTS, len(self.constants), 1)
                self.constants.append(node.data)
            elif node.op in firsts:
                self.homes[index] = Place(firsts[node.op] + node.data, 0, node.width)
        for ref, place in zip(loop.outputs, outputs, strict=True):
            self.claim(ref, place)
        for state, ref in enumerate(loop.updates):
            if self.may_overwrite(state, ref):
                self.claim(ref, states[state])
        for index, node in reversed(list(enumerate(loop.nodes))):
            if index not in self.homes:
                self.homes[index] = self.temporary(node.width)
            start = 0
            for ref in node.args if node.op == "cat" else ():
                self.claim(ref, self.homes[index].part(start, ref.width))
                start += ref.width

    def write_node(self, index: int) -> None:
        (op, _, refs, data), stage, home = (
            self.loop.nodes[index],
            self.stages[index],
            self.homes[index],
        )
        operands, detail = list(map(self.place, refs)), (0, 0)
        if op == "cat":
            start = 0
            for operand in operands:
                self.copy(stage, home.part(start, operand.width), operand)
                start += operand.width
            return
        if op == "product":
            op, detail = "product_plus" if len(refs) > 1 else op, (data, data + 1)
        elif op == "take":
            detail = len(self.runs), len(self.runs) + len(data)
            self.runs += data
        self.lines[stage].append(Line(op, home, operands, detail))

    def assemble(self) -> Bytecode:
        loop = self.loop
        states = [Place(self.first_state + i, 0, width) for i, width in enumerate(loop.states)]
        outputs = [Place(len(self.widths) + i, 0, ref.width) for i, ref in enumerate(loop.outputs)]
        self.widths += [ref.width for ref in loop.outputs]
        self.find_homes(outputs, states)
        # The inputs come first, so an old state is saved before anything overwrites it.
        for index in sorted(
            range(len(loop.nodes)), key=lambda i: (self.stages[i], loop.nodes[i].op not in LEAVES)
        ):
            if loop.nodes[index].op not in LEAVES:
                self.write_node(index)
            for ref, place in zip(loop.outputs, outputs, strict=True):
                if ref.node == index:
                    self.copy(self.stages[index], place, self.place(ref))
        sources = list(map(self.place, loop.updates))
        for state, ref in enumerate(loop.updates):  # states may swap
            if loop.nodes[ref.node].op == "state" and sources[state] != states[state]:
                self.copy(self.last, held := self.temporary(ref.width), sources[state])
                sources[state] = held
        for place, source in zip(states, sources, strict=True):
            self.copy(self.last, place, source)
        stages = self.allocated()
        self.widths[_CONSTANTS] = len(self.constants)
        inputs = len(loop.streams) + len(loop.fixed)
        return Bytecode(
            self.widths, inputs, len(states), self.constants, self.runs, loop.weights, stages
        )

    def allocated(self) -> list[list[Line]]:
        uses: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for stage, lines in enumerate(self.lines):
            for number, line in enumerate(lines):
                for place in (line.to, *line.operands):
                    uses[place.buffer].append((stage, number))
        starts: dict[int, tuple[int, int]] = {}
        held: list[tuple[int, int, tuple[int, int]]] = []  # local columns, and their last use
        for buffer, (first, *_, final) in ((b, own + own[-1:]) for b, own in uses.items() if b < 0):
            width = -(-self.temporaries[-1 - buffer] // _GRAIN) * _GRAIN
            if first[0] != final[0] or first[0] % 2:
                starts[buffer] = _WORKSPACE, self.widths[_WORKSPACE]
                self.widths[_WORKSPACE] += width
                continue
            held, column = sorted(own for own in held if own[2] >= first), 0
            for start, end, _ in held:
                column = column if column + width <= start else max(column, end)
            held.append((column, column + width, final))
            starts[buffer] = _LOCAL, column
            self.widths[_LOCAL] = max(self.widths[_LOCAL], column + width)

        def real(place: Place) -> Place:
            buffer, column = starts.get(place.buffer, (place.buffer, 0))
            return Place(buffer, column + place.column, place.width)

        return [
            [
                line._replace(to=real(line.to), operands=list(map(real, line.operands)))
                for line in lines
            ]
            for lines in self.lines
            if lines
        ]


def assemble(loop: Program) -> Bytecode:
    return _Assembler(loop).assemble()

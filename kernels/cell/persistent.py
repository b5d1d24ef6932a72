"""The persistent strategies, for a pointwise loop with at most one product: one launch in all.

They are those of recurrence/persistent.py, around generated code. Every value is some blocks of H
columns, or a single column that no state reaches. A program owns the same units of each block, for
a tile of sequences, and keeps their states in registers. Without a product, no program needs
another.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from recurra._cell.config import Program
from recurra._cell.graph import POINTWISE, Ref

from .source import Values, kernel_source

# As many as an LSTM has, which common/plans.py allows for.
_MOST_GATES = 4
# Blocks of state, the sums of a backward pass among them. Each takes up to 8 registers.
_MOST_BLOCKS = 12


class Blocks(NamedTuple):
    width: int
    gates: int  # 0 without a product
    gathers: bool  # whether the product has `gates` blocks in its operand, and not in its result


class Constants(NamedTuple):
    """What common/weight_tiles.py reads."""

    GATES: int
    H: int
    WIDE: Any
    PRECISION: str


def blocks_of(loop: Program) -> Blocks | None:
    """None if these strategies do not cover it."""
    nodes, width = loop.nodes, math.gcd(*loop.states)
    products = [node for node in nodes if node.op == "product"]
    if len(products) > 1 or width == 1 or sum(loop.states) > _MOST_BLOCKS * width:
        return None

    def is_whole(ref: Ref) -> bool:
        return ref.start % width == ref.width % width == 0

    for op, _, args, _ in nodes:
        if op in ("take", "sum") or not all(
            is_whole(ref) or (op in POINTWISE and ref.width == 1 and _is_column(loop, ref))
            for ref in args
        ):
            return None
    if not all(map(is_whole, (*loop.outputs, *loop.updates))):
        return None
    if not products:
        return Blocks(width, 0, False)
    groups, columns, depth = loop.weights[products[0].data]
    fits = (
        groups == 1 and min(columns, depth) == width and max(columns, depth) <= _MOST_GATES * width
    )
    return (
        Blocks(width, max(columns, depth) // width, depth > width)
        if fits and columns % width == 0
        else None
    )


def _is_column(loop: Program, ref: Ref) -> bool:
    """Whether every program can compute it. A node of width 1 has had its arguments checked."""
    node = loop.nodes[ref.node]
    return node.op in ("stream", "fixed") or (node.width == 1 and node.op in ("const", *POINTWISE))


class Persistent:
    def __init__(self, loop: Program, blocks: Blocks, cooperative: bool, gathered: int) -> None:
        self.loop, self.blocks, self.cooperative, self.gathered = (
            loop,
            blocks,
            cooperative,
            gathered,
        )
        self.source = source = kernel_source(
            "cell_sequence",
            loop,
            ("counters", "exchange"),
            ("B", "T", "first", "stride"),
            ("C", "S"),
        )
        self.width = blocks.width
        self.given: dict[tuple[int, int], str] = {}  # the blocks of the product's result
        source.write(
            "group = tl.program_id(0).to(tl.int64) // S.PARTS",
            "units = tl.program_id(0) % S.PARTS * S.UNITS + tl.arange(0, S.UNITS)[None, :]",
            "inside = units < C.H",
            "arrivals = tl.zeros((), tl.int64)",
            "onward = tl.num_programs(0).to(tl.int64) // S.PARTS * S.ROWS",
        )
        if blocks.gates:
            source.write(f"tiles = weight_tiles.hold(weight0, units, {blocks.gathers}, C, S)")
        # A pipelined loop would read the exchange before the barrier.
        settings = "num_stages=1, disable_licm=S.FULL"
        with source.block(f"for top in tl.range(group * S.ROWS, B, onward, {settings})"):
            source.write("rows = top + tl.arange(0, S.ROWS)[:, None].to(tl.int64)")
            source.write(
                "valid = rows < B", "mask = valid & inside", "ends = tl.where(valid, T, 0)"
            )
            with source.block("if lengths is not None"):
                source.write("ends = tl.load(lengths + rows, valid, other=0)")
            source.write(
                *(f"{name} = tl.load({at}, mask, other=0.0)" for name, at in self._states())
            )
            with source.block(f"for index in tl.range(0, T, {settings})"):
                source.write("t = first + index * stride", "live = t < ends")
                source.write("tokens = t.to(tl.int64) * B + rows")
                self._step()
            source.write(*(f"tl.store({at}, {name}, mask)" for name, at in self._states()))
        self.function = source.jit()

    def _states(self) -> list[tuple[str, str]]:
        """Each block's variable, and its place."""
        return [
            (f"held{i}_{column}", f"state{i} + rows * {width} + {column} + units")
            for i, width in enumerate(self.loop.states)
            for column in range(0, width, self.width)
        ]

    def _load(self, index: int, column: int, single: bool) -> str | None:
        op, width, _, data = self.loop.nodes[index]
        if op == "state":
            return f"held{data}_{column}"
        if op not in ("stream", "fixed"):
            return self.given.get((index, column))
        row = "tokens" if op == "stream" else f"rows * spacing{data}"
        at = f"{op}{data} + {row} * {width} + {column}"
        return (
            f"tl.load({at}, valid, other=0.0)"
            if single
            else f"tl.load({at} + units, mask, other=0.0)"
        )

    def _step(self) -> None:
        loop, source = self.loop, self.source
        values = Values(source, loop.nodes, self._load)
        for index, node in enumerate(loop.nodes):
            if node.op == "product":
                results = self._product(values, node.args[0])
                for column, result in zip(range(0, node.width, self.width), results, strict=True):
                    addends = [values(ref, column) for ref in node.args[1:]]
                    self.given[index, column] = source.let(" + ".join([result, *addends]))
        lines = []
        for i, ref in enumerate(loop.outputs):
            for column in range(0, ref.width, self.width):
                at = f"output{i} + tokens * {ref.width} + {column} + units"
                lines.append(f"tl.store({at}, tl.where(live, {values(ref, column)}, 0.0), mask)")
        # Each value has a name of its own by now, so no update reads another's.
        updates = [
            values(ref, column)
            for ref in loop.updates
            for column in range(0, ref.width, self.width)
        ]
        for (name, _), update in zip(self._states(), updates, strict=True):
            lines.append(f"{name} = tl.where(live, {update}, {name})")
        source.write(*lines)

    def _product(self, values: Values, ref: Ref) -> list[str]:
        """The blocks of its result."""
        source, (width, gates, gathers) = self.source, self.blocks
        own = (
            f"tl.where(mask & live, {values(ref, column)}, 0.0)"
            for column in range(0, ref.width, width)
        )
        operands = [source.let(f"weight_tiles.operand({block}, tiles, C)") for block in own]
        if self.cooperative:
            # Nobody writes a half again before all have arrived once more, and so have read it.
            source.write(f"shared = exchange + (index % 2 * B + rows) * {ref.width}")
            source.write(
                *(
                    f"tl.store(shared + {i * width} + units, {x}, mask)"
                    for i, x in enumerate(operands)
                )
            )
            source.write("barrier.arrive(counters + group * barrier.SPACING)")
            self._fetch(values)
            source.write(
                "arrivals += S.PARTS", "barrier.wait(counters + group * barrier.SPACING, arrivals)"
            )
        sums = [source.let("weight_tiles.new_sums(C, S)") for _ in range(1 if gathers else gates)]
        for block, operand in enumerate(operands):
            chunks = f"({operand},)"
            if self.cooperative:
                if block % self.gathered == 0:
                    count = min(self.gathered, len(operands) - block)
                    read = source.let(
                        f"weight_tiles.gather(shared + {block * width}, valid, {count}, True, C, S)"
                    )
                chunks = f"{read}[{block % self.gathered}]"
            for i, total in enumerate(sums):
                source.write(
                    f"{total} = weight_tiles.multiply({chunks}, tiles, {block + i}, {total}, C)"
                )
        totals = source.let(f"weight_tiles.totals(({', '.join(sums)},), S)")
        return [f"{totals}[{i}]" for i in range(len(sums))]

    def _fetch(self, values: Values) -> None:
        """Loads the step's streams, while the other programs arrive."""
        for node in self.loop.nodes:
            for ref in node.args:
                if self.loop.nodes[ref.node].op == "stream":
                    for column in range(0, ref.width, self.width):
                        values(ref, column)

"""The stepwise strategy, for any loop: a launch for each stage of each step.

In a stage of products, a program owns a tile of one product's results. In any other, it owns one
sequence. Only the values that other lanes read are stored, in an output or in the workspace:
products, their operands, and the results of `cat`, `take` and `sum`. All else is computed again
wherever it is needed. A step reads one half of each state, and writes the other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from recurra._cell.config import Program
from recurra._cell.graph import INPUTS, Ref, Runs, as_columns
from recurra._cell.stages import last_stage, stages_of

from ..common.cards import bucket
from .source import Source, Values, kernel_source

_POINTERS, _NUMBERS = ("workspace", "table"), ("B", "t", "half")
# A thread has at most four columns of each value, so that some dozens of values fit its registers.
_MOST_LANES, _WARP_LANES = 1024, 128
# Up to this many, a `take` computes its columns, and needs no table from the host.
_MOST_RUNS = 64


class Tile(NamedTuple):
    rows: int
    units: int
    depth: int


class Stage(NamedTuple):
    function: Any
    tiles: int  # of a tile of rows; 0 if a program owns a sequence
    warps: int


class _Store(NamedTuple):
    """`op` is "take", "sum" or "own" for the work of a stored node, and else "copy"."""

    op: str
    ref: Ref
    address: str
    otherwise: str = "0.0"  # for a sequence that has ended


class Stepwise:
    def __init__(self, loop: Program, tile: Tile) -> None:
        self.loop, self.tile, self.at = loop, tile, stages_of(loop)
        nodes = loop.nodes
        stored = {i for i, node in enumerate(nodes) if node.op in ("product", "cat", "take", "sum")}
        stored |= {
            n.args[0].node
            for n in nodes
            if n.op == "product" and nodes[n.args[0].node].op not in INPUTS
        }
        whole = {
            ref.node: i for i, ref in enumerate(loop.outputs) if ref.width == nodes[ref.node].width
        }
        self.outputs = {whole[index]: index for index in stored if index in whole}
        own = sorted(stored - whole.keys())
        *columns, self.workspace = accumulate(
            (-(-nodes[i].width // 16) * 16 for i in own), initial=0
        )
        self.homes = {
            i: f"workspace + rows * {self.workspace} + {c}"
            for i, c in zip(own, columns, strict=True)
        }
        self.homes |= {
            index: f"output{i} + tokens * {nodes[index].width}" for i, index in self.outputs.items()
        }
        self.table: tuple[int, ...] = ()  # the columns of each `take` that has many runs
        self.stages = [
            self._products(stage) if stage % 2 else self._rows(stores)
            for stage in range(last_stage(loop) + 1)
            if (stores := self._stores(stage)) or stage % 2
        ]

    def _address(self, index: int) -> str | None:
        """Of a node's first column."""
        op, width, _, data = self.loop.nodes[index]
        rows = {"stream": "tokens", "fixed": f"rows * spacing{data}", "state": "(half * B + rows)"}
        return f"{op}{data} + {rows[op]} * {width}" if op in INPUTS else self.homes.get(index)

    def _at_lanes(self, source: Source, lanes: str, mask: str, valid: str = "None") -> Values:
        def load(index: int, column: int, single: bool) -> str | None:
            if (address := self._address(index)) is None:
                return None
            if single:
                return f"tl.load({address} + {column}" + (
                    f", {valid}, other=0.0)" if valid != "None" else ")"
                )
            return f"tl.load({address} + {column} + {lanes}, {mask}, other=0.0)"

        return Values(source, self.loop.nodes, load)

    def _stores(self, stage: int) -> list[list[_Store]]:
        """Those of a stage without products, in phases between which the threads meet."""
        loop, phases = self.loop, defaultdict(list)
        ready: list[int] = []  # the phase from which a node can be read
        for index, (op, width, args, _) in enumerate(loop.nodes):
            phase = max((ready[ref.node] for ref in args), default=0)
            own = index in self.homes and self.at[index] == stage and stage % 2 == 0
            ready.append(phase + 1 if own else 0 if index in self.homes else phase)
            if own and op == "cat":
                for ref, start in zip(
                    args, accumulate((a.width for a in args), initial=0), strict=False
                ):
                    phases[ready[ref.node]].append(
                        _Store("copy", ref, f"{self.homes[index]} + {start}")
                    )
            elif own:
                kind = op if op in ("take", "sum") else "own"
                phases[phase].append(_Store(kind, Ref(index, 0, width), self.homes[index]))
        for i, ref in enumerate(loop.outputs):
            if i not in self.outputs and stage == last_stage(loop):
                phases[ready[ref.node]].append(
                    _Store("copy", ref, f"output{i} + tokens * {ref.width}")
                )
        for i, ref in enumerate(loop.updates if stage == last_stage(loop) else ()):
            old, new = (
                f"state{i} + ({own} * B + rows) * {ref.width}" for own in ("half", "(1 - half)")
            )
            phases[ready[ref.node]].append(_Store("copy", ref, new, old))
        return [phases[phase] for phase in sorted(phases)]

    def _begin(self, name: str, rows: str, constants: Sequence[str] = ()) -> Source:
        source = kernel_source(name, self.loop, _POINTERS, _NUMBERS, constants)
        source.write("program = tl.program_id(0).to(tl.int64)", f"rows = {rows}")
        source.write("tokens = t.to(tl.int64) * B + rows", "valid = rows < B", "live = valid")
        with source.block("if lengths is not None"):
            source.write("live = t < tl.load(lengths + rows, valid, other=0)")
        return source

    def _rows(self, phases: list[list[_Store]]) -> Stage:
        source, most = self._begin("cell_rows", "program"), 1
        for number, stores in enumerate(phases):
            source.write(*["tl.debug_barrier()"] * (number > 0))
            alike = defaultdict(list)
            for store in stores:
                if store.op == "sum":
                    most = max(most, self._sum(source, store))
                else:
                    alike[store.ref.width].append(store)
            for width, own in alike.items():
                most = max(most, count := min(bucket(width), _MOST_LANES))
                with source.block(f"for start{source.variables} in range(0, {width}, {count})"):
                    lanes = source.let(f"start{source.variables} + tl.arange(0, {count})")
                    self._store(source, own, lanes, source.let(f"{lanes} < {width}"))
        return Stage(source.jit(), 0, max(most // _WARP_LANES, 1))

    def _store(self, source: Source, stores: list[_Store], lanes: str, mask: str) -> None:
        """All loads come before the first store, which the compiler would not move them across."""
        values, lines = self._at_lanes(source, lanes, mask), []
        for op, ref, address, otherwise in stores:
            node = self.loop.nodes[ref.node]
            if op == "take":
                taken = self._taken(source, node.data, lanes, mask)
                value = self._at_lanes(source, taken, mask)(node.args[0])
            elif op == "own":
                value = self._computed(values, ref)
            else:
                value = values(ref)
            if otherwise != "0.0":
                otherwise = source.let(f"tl.load({otherwise} + {lanes}, {mask})")
            lines.append(
                f"tl.store({address} + {lanes}, tl.where(live, {value}, {otherwise}), {mask})"
            )
        source.write(*lines)

    def _taken(self, source: Source, runs: Runs, lanes: str, mask: str) -> str:
        if len(runs) > _MOST_RUNS:
            found = source.let(f"tl.load(table + {len(self.table)} + {lanes}, {mask}, other=0)")
            self.table += tuple(as_columns(runs))
            return found
        found, start = "0", 0
        for first, count, step in runs:
            own = f"{first} + ({lanes} - {start}) * {step}"
            found, start = (
                source.let(f"tl.where({lanes} >= {start}, {own}, {found})"),
                start + count,
            )
        return found

    def _computed(self, values: Values, ref: Ref) -> str:
        """A value that has a home, before it is there."""
        home = self.homes.pop(ref.node)
        value = values(ref)
        self.homes[ref.node] = home
        return value

    def _sum(self, source: Source, store: _Store) -> int:
        operand, groups = self.loop.nodes[store.ref.node].args[0], store.ref.width
        size = operand.width // groups
        across = min(bucket(size), _MOST_LANES)
        down = min(bucket(groups), _MOST_LANES // across)
        with source.block(f"for start{source.variables} in range(0, {groups}, {down})"):
            group = source.let(f"start{source.variables} + tl.arange(0, {down})")
            total = source.let(f"tl.zeros(({down}, {across}), WIDE)")
            with source.block(f"for start{source.variables} in range(0, {size}, {across})"):
                within = source.let(f"start{source.variables} + tl.arange(0, {across})[None, :]")
                mask = source.let(f"({group}[:, None] < {groups}) & ({within} < {size})")
                value = self._at_lanes(
                    source, source.let(f"{group}[:, None] * {size} + {within}"), mask
                )(operand)
                source.write(f"{total} += tl.where({mask}, {value}, 0.0)")
            found = f"tl.where(live, tl.sum({total}, 1), 0.0)"
            source.write(f"tl.store({store.address} + {group}, {found}, {group} < {groups})")
        return down * across

    def _products(self, stage: int) -> Stage:
        loop, (height, count, block) = self.loop, self.tile
        own = [i for i, node in enumerate(loop.nodes) if self.at[i] == stage]
        shapes = [loop.weights[loop.nodes[index].data] for index in own]
        *firsts, tiles = accumulate((g * -(-n // count) for g, n, _ in shapes), initial=0)
        source = self._begin(
            "cell_products",
            f"program // {tiles} * {height} + tl.arange(0, {height})[:, None]",
            ["PRECISION"],
        )
        for index, (groups, columns, depth), first in zip(own, shapes, firsts, strict=True):
            (operand, *addend), across = loop.nodes[index].args, -(-columns // count)
            tile = source.let(f"program % {tiles} - {first}")
            with source.block(f"if ({tile} >= 0) & ({tile} < {groups * across})"):
                group = source.let(f"{tile} // {across}")
                units = source.let(f"{tile} % {across} * {count} + tl.arange(0, {count})[None, :]")
                inside, lanes = (
                    source.let(f"{units} < {columns}"),
                    source.let(f"{group} * {columns} + {units}"),
                )
                left = f"{self._address(operand.node)} + {operand.start} + {group} * {depth}"
                right = f"weight{loop.nodes[index].data} + {lanes} * {depth}"
                # A product of one block has no loop, and then all its operands are in registers.
                sizes = f"{depth}, 1, 1, 0, {max(min(block, bucket(depth) // 2), 16)}, PRECISION"
                value = source.let(
                    f"products.products({left}, None, live, {right}, {inside}, {sizes})[0]"
                )
                mask = source.let(f"valid & {inside}")
                for ref in addend:
                    value = source.let(
                        f"{value} + {self._at_lanes(source, lanes, mask, 'valid')(ref)}"
                    )
                source.write(
                    f"tl.store({self.homes[index]} + {lanes}, tl.where(live, {value}, 0.0), {mask})"
                )
        return Stage(source.jit(), tiles, 0)

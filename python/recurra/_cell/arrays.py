"""Tensors of a traced step, as arrays that say where each element comes from.

An element's code names a column of the graph, and the sequence whose row it is in. torch's own
views and copies move the codes as they move numbers, so any layout needs no rule of its own. An op
that computes then checks that it keeps each sequence apart, and treats all of them alike.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from recurra._cell.config import MOST_NODES, MOST_RUNS, MOST_WIDTH, NeverFusable, Unfusable
from recurra._cell.graph import Graph, Ref, Value

Codes: TypeAlias = NDArray[np.int64]

# From the low bits up: the sequence, the column, whether it is detached, and the node.
_COLUMN_SHIFT, _DETACHED_SHIFT, _NODE_SHIFT = 24, 45, 46
_ROW, _COLUMN = (1 << _COLUMN_SHIFT) - 1, (1 << _DETACHED_SHIFT - _COLUMN_SHIFT) - 1
DETACHED = 1 << _DETACHED_SHIFT
MOST_BATCH = _ROW
_MIXES = "mixes the sequences of a batch, or treats them differently"


class Shared(NamedTuple):
    """A tensor that is the same for every sequence: its codes have no row."""

    codes: Codes


Array: TypeAlias = Codes | Shared


def codes_of(value: Value) -> Codes:
    """Of its columns, in row 0."""
    node, start, width = value.ref
    if len(value.graph.nodes) > MOST_NODES:
        raise NeverFusable(f"takes the step past {MOST_NODES} elementary operations")
    if value.graph.nodes[node].width > MOST_WIDTH:
        raise Unfusable(f"has more than {MOST_WIDTH} numbers for each sequence")
    return node << _NODE_SHIFT | np.arange(start, start + width, dtype=np.int64) << _COLUMN_SHIFT


def node_of(code: Any) -> int:
    return int(code >> _NODE_SHIFT)


def row_numbers(shape: Sequence[int], axis: int) -> Codes:
    own = np.arange(shape[axis], dtype=np.int64).reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.broadcast_to(own, shape)


class Arrays:
    """Makes a graph's nodes from operations on a batch of arrays."""

    def __init__(self, graph: Graph, batch: int) -> None:
        self.graph, self.batch, self.runs = graph, batch, 0

    def spread(self, value: Value, shape: Sequence[int], axis: int = 0) -> Codes:
        """A tensor with the batch on that axis, and the value's columns on the others."""
        rest = [1 if i == axis else size for i, size in enumerate(shape)]
        codes = codes_of(value)
        return (codes.reshape(rest) if value.width > 1 else codes[0]) | row_numbers(shape, axis)

    def in_order(self, codes: Codes) -> Value:
        """The inverse of `spread`, for a batch on the first axis."""
        if codes.shape[:1] != (self.batch,) or (codes & _ROW != row_numbers(codes.shape, 0)).any():
            raise Unfusable("does not have the batch on its first axis")
        return self.graph.spread(Lines(self, [codes]).value(codes), codes.size // self.batch)

    def gather(self, codes: Codes) -> Value:
        """A value with these columns. If all are one, it has only that."""
        columns = codes >> _COLUMN_SHIFT
        if (columns == columns[0]).all():
            return self._span(codes[0], 1)
        starts = np.flatnonzero(np.diff(columns, prepend=-2) != 1)
        sources, which = np.unique(codes >> _DETACHED_SHIFT, return_inverse=True)
        if len(starts) <= 2 * len(sources):
            widths = np.diff(starts, append=len(codes))
            return self.graph.cat(map(self._span, codes[starts], widths))
        spans: list[Value] = []
        table = np.empty_like(codes)
        for source in range(len(sources)):
            own = columns[which == source]
            table[which == source] = own - own.min() + sum(span.width for span in spans)
            spans.append(self._span(own.min() << _COLUMN_SHIFT, own.max() - own.min() + 1))
        taken = self.graph.cat(spans).take(table.tolist())
        self.runs += len(self.graph.nodes[taken.ref.node].data)
        if self.runs > MOST_RUNS:
            raise Unfusable(f"rearranges the features in more than {MOST_RUNS} pieces")
        return taken

    def _span(self, code: Any, width: Any) -> Value:
        index = node_of(code)
        node = self.graph.nodes[index]
        whole = Value(self.graph, Ref(index, 0, node.width))
        if code & DETACHED and node.op not in ("const", "detach"):
            whole = self.graph.add("detach", node.width, [whole])
        return whole.part(int(code >> _COLUMN_SHIFT & _COLUMN), int(width))

    def pointwise(self, formula: Callable[..., Value], /, *args: Any, **keywords: Any) -> Codes:
        """The formula gets a value for each array, and other arguments as they are."""
        lines = Lines(
            self, [a for a in (*args, *keywords.values()) if isinstance(a, np.ndarray | Shared)]
        )

        def own(arg: Any) -> Any:
            return lines.value(arg) if isinstance(arg, np.ndarray | Shared) else arg

        result = formula(*map(own, args), **{name: own(arg) for name, arg in keywords.items()})
        return lines.place(result)[..., 0]

    def sum(self, codes: Codes, axes: Sequence[int]) -> Codes:
        """The axes stay, with a size of 1."""
        moved = np.moveaxis(codes, axes, range(-len(axes), 0))
        moved = moved.reshape(*moved.shape[: -len(axes)], -1)
        lines = Lines(self, [moved], inner=True)
        total = lines.whole(moved).sum(lines.count)
        return np.expand_dims(lines.place(total)[..., 0], tuple(sorted(axes)))


class Lines:
    """Arrays that are broadcast together, and cut into the part of each sequence.

    A line is an element or, with `inner`, the last axis. Each sequence has `count` of them.
    """

    def __init__(self, owner: Arrays, arrays: Sequence[Array], inner: bool = False) -> None:
        self.owner = owner
        self.shape = np.broadcast_shapes(*(_plain(array).shape for array in arrays))
        first, *others = (a & _ROW for a in arrays if not isinstance(a, Shared))
        rows = np.broadcast_to(first, self.shape)
        if rows.size == 0:
            raise Unfusable("has a tensor without elements")
        self.rows = rows[..., 0] if inner else rows
        if any((rows != other).any() for other in (*others, *[self.rows[..., None]] * inner)):
            raise Unfusable(_MIXES)
        counts = np.bincount(self.rows.ravel(), minlength=owner.batch)
        if (counts != counts[0]).any():
            raise Unfusable(_MIXES)
        self.count = int(counts[0])
        self.order = np.argsort(self.rows, axis=None, kind="stable").reshape(owner.batch, -1)

    def common(self, array: Codes) -> Codes:
        """What every sequence has in its lines, of an array that need not hold codes."""
        own = np.broadcast_to(array, self.shape).reshape(self.rows.size, -1)[self.order]
        if (own != own[0]).any():
            raise Unfusable(_MIXES)
        return own[0].ravel()  # type: ignore[no-any-return]

    def value(self, array: Array) -> Value:
        return self.owner.gather(self.common(_plain(array) & ~_ROW))

    def whole(self, array: Array) -> Value:
        """Never of width 1 merely because its columns are all one."""
        return self.owner.graph.spread(
            self.value(array), int(np.prod(self.shape)) // self.owner.batch
        )

    def place(self, value: Value, size: int = 1) -> Codes:
        """An array whose lines have `size` of its columns each, along a new last axis."""
        own = codes_of(value)
        codes = np.empty((self.rows.size, size), np.int64)
        codes[self.order] = own.reshape(self.count, size) if value.width > 1 else own
        return codes.reshape(*self.rows.shape, size) | self.rows[..., None]


def _plain(array: Array) -> Codes:
    return array.codes if isinstance(array, Shared) else array

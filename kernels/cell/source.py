"""Writing a kernel's source: its arguments, and a loop's pointwise nodes as Triton expressions.

Every kernel of a loop takes the same first arguments. All tensors are contiguous:

    stream0, ...   (T, B, width)      weight0, ...  as the strategy needs them
    fixed0, ...    (B or 1, width)    output0, ...  (T, B, width)
    state0, ...    (B, width), or two of those       lengths  (B), or None

`spacing0, ...` is 1 for a fixed input that has a row for each sequence, and else 0.
"""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import triton
import triton.language as tl

from recurra._cell.config import Program
from recurra._cell.graph import Node, Ref

from ..common import activations, barrier, products, weight_tiles
from . import functions

_EXPRESSIONS = {
    **{op: f"tl.{op}({{0}})" for op in ("abs", "floor", "log", "erf", "sin", "cos")},
    **{op: f"functions.{op}({{0}})" for op in ("sqrt", "exp", "expm1", "log1p")},
    **{op: f"activations.{op}({{0}})" for op in ("sigmoid", "tanh")},
    **{op: f"{{0}} {sign} {{1}}" for op, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))},
    "copy": "{0}",
    "neg": "{0} * -1",
    "round": "functions.nearest({0})",
    "div": "functions.divide({0}, {1})",
    "pow": "functions.power({0}, {1})",
    "maximum": "tl.where({0} == {0}, tl.where({0} > {1}, {0}, {1}), {0})",
    "minimum": "tl.where({0} == {0}, tl.where({0} < {1}, {0}, {1}), {0})",
    "lt": "({0} < {1}).to(WIDE)",
    "le": "({0} <= {1}).to(WIDE)",
    "eq": "({0} == {1}).to(WIDE)",
    "ne": "1 - ({0} == {1}).to(WIDE)",  # Triton's != is false for NaN
    "sigmoid_slope": "{0} * ({1} * (1 - {1}))",
    "tanh_slope": "{0} * (1 - {1} * {1})",
    "where": "tl.where({0} == 0, {2}, {1})",
}
_MODULES = {"tl": tl, "activations": activations, "barrier": barrier, "functions": functions}
_MODULES |= {"products": products, "weight_tiles": weight_tiles}


class Source:
    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        numbers: Sequence[str] = (),
        constants: Sequence[str] = (),
    ) -> None:
        """No kernel is specialised on the `numbers`, which follow the other arguments."""
        self.name, self.numbers, self.variables, self.depth = name, list(numbers), 0, 1
        fixed = (f"{own}: tl.constexpr" for own in constants)
        self.lines = [f"def {name}({', '.join([*arguments, *numbers, *fixed])}):"]

    def write(self, *lines: str) -> None:
        self.lines += ("    " * self.depth + line for line in lines)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.write(f"{opening}:")
        self.depth += 1
        yield
        self.depth -= 1

    def let(self, expression: str) -> str:
        """Always a new name: Triton would carry an old one through a loop, in its old type."""
        self.variables += 1
        self.write(f"v{self.variables} = {expression}")
        return f"v{self.variables}"

    def jit(self) -> Any:
        """Triton reads a function's source, so it is put where `inspect` looks."""
        text = "\n".join(self.lines) + "\n"
        path = f"<recurra {self.name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
        names: dict[str, Any] = {"__name__": __name__, **_MODULES}
        exec(compile(text, path, "exec"), names)
        return triton.jit(names[self.name], do_not_specialize=self.numbers)


def kernel_source(
    name: str,
    loop: Program,
    pointers: Sequence[str],
    numbers: Sequence[str],
    constants: Sequence[str],
) -> Source:
    """With the loop's own arguments before each kind."""
    groups: dict[str, Sequence[Any]] = {"stream": loop.streams, "fixed": loop.fixed}
    groups |= {"state": loop.states, "weight": loop.weights, "output": loop.outputs}
    own = [f"{kind}{i}" for kind, group in groups.items() for i in range(len(group))]
    spacings = [f"spacing{i}" for i in range(len(loop.fixed))]
    return Source(name, [*own, "lengths", *pointers], [*spacings, *numbers], ["WIDE", *constants])


class Values:
    """A graph's values at some lanes, each computed once.

    `load(node, column, single)` gives the expression of a node that is not to be computed, or None.
    The lanes begin at that column, or with `single` they all are that column.
    """

    def __init__(
        self, source: Source, nodes: Sequence[Node], load: Callable[[int, int, bool], str | None]
    ) -> None:
        self.source, self.nodes, self.load = source, nodes, load
        self.known: dict[tuple[int, int, bool], str] = {}

    def __call__(self, ref: Ref, offset: int = 0) -> str:
        # Depth first, with a stack of its own: a chain may be longer than Python's.
        waiting = [root := self._at(ref, offset, False)]
        while waiting:
            index, column, single = own = waiting[-1]
            if own not in self.known and (loaded := self.load(*own)):
                self.known[own] = self.source.let(loaded)
            if own in self.known:
                waiting.pop()
                continue
            op, _, refs, data = self.nodes[index]
            args = [self._at(arg, column, single) for arg in refs]
            if op == "cat":
                starts = [sum(arg.width for arg in refs[:i]) for i in range(len(refs))]
                start, arg = max((s, a) for s, a in zip(starts, refs, strict=True) if s <= column)
                op, args = "copy", [self._at(arg, column - start, single)]
            if missing := [arg for arg in args if arg not in self.known]:
                waiting += missing
            elif op == "const":
                self.known[own] = self.source.let(f"tl.full((), float('{data!r}'), WIDE)")
            else:
                self.known[own] = self.source.let(
                    _EXPRESSIONS[op].format(*map(self.known.get, args))
                )
        return self.known[root]

    @staticmethod
    def _at(ref: Ref, offset: int, single: bool) -> tuple[int, int, bool]:
        return (
            (ref.node, ref.start, True)
            if ref.width == 1
            else (ref.node, ref.start + offset, single)
        )

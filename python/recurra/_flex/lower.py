"""Divides the calls into the kernel's program, and the torch ops that compute its sources."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from recurra._cell import formulas
from recurra._cell.config import Unfusable
from recurra._cell.graph import Graph, Value
from recurra._compat import constant_to_dynamo
from recurra._flex import integers, program
from recurra._flex.axes import COMPARISONS, PAIR, find_axes
from recurra._flex.calls import INDICES, Call, Calls, Integer, Node, calls_of, is_integer
from recurra._flex.program import NONE, TABLE

# The kernel rounds these as torch does. An ulp in any other could move a threshold.
_EXACT = {"add", "sub", "rsub", "mul", "div", "neg", "abs", "sqrt", "where", "masked_fill", "relu"}
_EXACT |= {"minimum", "maximum", "clamp", "clamp_min", "clamp_max", "_to_copy", "detach", "gather"}
_JUMPS = {*COMPARISONS, "floor", "ceil", "round", "trunc"}


class _Sources:
    """The torch ops, in the form that hoisted.py describes, and what the kernel reads of them."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls.calls
        self.axes, self.active = find_axes(self.calls)
        self.steps: list[Any] = []
        self.sources: list[program.Source] = []
        self.places: list[int] = []  # each source's step
        self._known: dict[Any, int] = {}

    def _add(self, op: str, dtype: torch.dtype, args: Any = (), keywords: Any = ()) -> int:
        step = (op, dtype, tuple(args), tuple(keywords))
        place = self._known.setdefault(repr(step), len(self.steps))
        self.steps += [step] * (place == len(self.steps))
        return place

    def _argument(self, value: Any, axis: int) -> tuple[str, Any]:
        if isinstance(value, Node):
            return "step", self.step(value.index, axis)
        return ("integer", value.place) if isinstance(value, Integer) else ("value", value)

    def step(self, index: int, axis: int) -> int:
        """Along the distance, i stands for i - j, and j for zero."""
        call, axis = self.calls[index], NONE if self.axes[index] == NONE else axis
        if (index, axis) in self._known:
            return self._known[index, axis]
        if call.op in INDICES:
            found = self._add(call.op, call.dtype, [("value", axis)])
        elif call.op in ("tensor", "gather"):
            place = [self._argument(own, axis) for own in call.args[1:2]]
            found = self._add(call.op, call.dtype, [("tensor", call.args[0][0]), *place])
        else:
            named = [(name, self._argument(value, axis)) for name, value in call.keywords]
            found = self._add(
                call.op, call.dtype, [self._argument(own, axis) for own in call.args], named
            )
        return self._known.setdefault((index, axis), found)

    def _source(self, place: int, source: program.Source, own: Any = None) -> int:
        index = self._known.setdefault((place, source, own), len(self.sources))
        if index == len(self.sources):
            self.sources.append(source)
            self.places.append(place)
        return index

    def of_call(self, index: int, integer: bool) -> int:
        axis = self.axes[index]
        return self._source(self.step(index, axis), program.Source(axis, integer))

    def of_integer(self, number: Integer, integer: bool) -> int:
        place = self._add("full", torch.int64, [("integer", number.place)])
        return self._source(place, program.Source(NONE, integer))

    def of_table(self, call: Call) -> int:
        tensor, _, plain = call.args
        place = self._add("table", call.dtype, [("tensor", tensor[0])])
        source = program.Source(TABLE, is_integer(call.dtype), *(name in plain for name in "bhi"))
        return self._source(place, source)


class _Function:
    def __init__(self, sources: _Sources, dtype: torch.dtype) -> None:
        """`dtype` is the query's."""
        self.sources, self.calls, self.coarsest = sources, sources.calls, torch.finfo(dtype).eps
        self.wide = self.calls[len(INDICES)].dtype
        self.graph, self.values = Graph(), dict[int, Value]()
        self.scored: set[int] = set()  # the calls that depend on the score
        self.inexact: set[int] = set()

    def read(self, arg: Any, integer: bool) -> Any:
        """As an int64, or in the compute dtype."""
        if isinstance(arg, Integer):
            return self.graph.add("source", 1, (), self.sources.of_integer(arg, integer))
        if not isinstance(arg, Node):
            return arg
        if self.sources.axes[arg.index] != PAIR:
            return self.graph.add("source", 1, (), self.sources.of_call(arg.index, integer))
        if arg.index not in self.values:
            self.values[arg.index] = self._computed(arg.index)
        value = self.values[arg.index]
        if is_integer(self.calls[arg.index].dtype) == integer:
            return value
        return self.graph.add("to_integer" if integer else "to_float", 1, [value])

    def _computed(self, index: int) -> Value:
        call = self.calls[index]
        try:
            value = self._formula(call)
        except NotImplementedError:
            raise Unfusable(f"aten.{call.name}{call.line} has no fused form") from None
        operands = set(call.operands)
        if call.op == "score" or operands & self.scored:
            self.scored.add(index)
            return value
        dtypes = {call.dtype, *(self.calls[own].dtype for own in operands)}
        jumps = call.name in _JUMPS or not call.dtype.is_floating_point
        if torch.float64 in dtypes - {self.wide} and not (
            self.sources.active[index] or call.op == "gather"
        ):
            raise Unfusable(f"aten.{call.name}{call.line} needs float64")
        if jumps and operands & self.inexact:
            raise Unfusable(f"aten.{call.name}{call.line} could jump on a rounding error")
        exact = call.name in _EXACT or (call.name == "pow" and call.args[1] == 2)
        rounds = not exact or (call.dtype != self.wide and call.name != "gather")
        if not jumps and (rounds or operands & self.inexact):
            self.inexact.add(index)
        return value

    def _formula(self, call: Call) -> Value:
        name, graph = call.name, self.graph
        dtypes = [self.calls[own].dtype for own in call.operands]
        if name == "score":
            return graph.add("score", 1)
        if name == "gather":
            return graph.add(
                "gather", 1, [self.read(call.args[1], True)], self.sources.of_table(call)
            )
        if name == "detach":
            return graph.add("detach", 1, [self.read(call.args[0], is_integer(call.dtype))])
        if name == "_to_copy":
            return self._cast(call)
        integer, args = is_integer(call.dtype), call.args
        if name in COMPARISONS:
            floats = [own for own in dtypes if own.is_floating_point]
            whole = not floats and not any(type(arg) is float for arg in args)
            integer = whole and any(map(is_integer, dtypes))
            if floats and type(args[1]) in (int, float):  # torch rounds it first
                args = args[0], torch.tensor(args[1], dtype=floats[0], device="cpu").item()
        table = integers.FORMULAS if integer else formulas.FORMULAS
        if name not in table:
            raise NotImplementedError
        condition = {"where": 0, "masked_fill": 1}.get(name)
        given = [self.read(arg, integer and i != condition) for i, arg in enumerate(args)]
        named = {key: self.read(value, integer) for key, value in call.keywords}
        if integer:
            value = table[name](*given, **named)
            return integers.narrowed(value, call.dtype) if is_integer(call.dtype) else value
        if name.startswith("bitwise") and all(isinstance(own, Value) for own in given):
            # They are truth values already.
            short = {"bitwise_and": "mul", "bitwise_or": "maximum", "bitwise_xor": "ne"}.get(name)
            if short:
                return graph.apply(short, *given)
        value = formulas.evaluate(name, *given, **named)
        return formulas.truth(value) if call.dtype == torch.bool and name == "add" else value

    def _cast(self, call: Call) -> Value:
        if is_integer(call.dtype):
            return integers.narrowed(self.read(call.args[0], True), call.dtype)
        value: Value = self.read(call.args[0], False)
        if call.dtype == torch.bool:
            return formulas.truth(value)
        if torch.finfo(call.dtype).eps > self.coarsest:
            raise Unfusable(f"the code{call.line} rounds to {call.dtype}")
        return value


def _lowered(steps: Any, mask: Any, score: Any, dtype: torch.dtype) -> tuple[Any, ...]:
    calls, faults = calls_of(steps), dict[tuple[str, str], int]()
    functions: list[program.Function | None] = []
    sources = _Sources(calls)
    for name, given in (("mask_mod", mask), ("score_mod", score)):
        if given is None:
            functions.append(None)
            continue
        (first, end, result), function = given, _Function(sources, dtype)
        node = calls.results[result]
        if name == "mask_mod" and calls.dtype(node) != torch.bool:
            raise Unfusable(f"mask_mod returns {calls.dtype(node)}")
        value = function.read(node, False)
        checks = [
            (function.read(own.fault, False), faults.setdefault(own[1:3], len(faults)))
            for own in calls.checks
            if first <= own.step < end
        ]
        functions.append(program.function_of(function.graph, value, checks))
    text = program.write(
        program.Program(tuple(sources.sources), functions[0], functions[1], tuple(faults))
    )
    kinds = [source.integer for source in sources.sources]
    return text, tuple(sources.steps), tuple(zip(sources.places, kinds, strict=True))


@lru_cache(maxsize=256)
def _cached(*arguments: Any) -> tuple[Any, ...] | str:
    try:
        return _lowered(*arguments)
    except Unfusable as fault:
        return str(fault)


@constant_to_dynamo
def lower(steps: Any, mask: Any, score: Any, dtype: torch.dtype) -> tuple[Any, ...] | str:
    """Each function is None, or (its first step, the one after its last, its result).

    Gives the program's text, the torch ops, and each source's (op, whether it is of integers); or
    why the functions cannot be fused.
    """
    return _cached(steps, mask, score, dtype)

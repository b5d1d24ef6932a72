"""From the recorded steps to calls of ATen's pointwise ops, with their dtypes.

Each step runs once on made-up numbers, so torch itself decomposes it and promotes its types. An
index or a divisor gets a check, and is then made harmless.
"""

from __future__ import annotations

from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor

from recurra._cell.config import Unfusable
from recurra._compat import DispatchMode, constant_to_dynamo
from recurra._core.clean_thread import run_in_clean_thread

INDICES = ("b", "h", "i", "j")
# It and the next few stand for a step's integers. Every integer dtype holds them.
_MARK = 101
_SAME = ("alias", "clone", "lift_fresh", "view", "_unsafe_view", "expand", "squeeze", "positive")
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None, "scalar_tensor": None}
# These are pointwise, though torch does not say so.
_UNTAGGED = {"floor_divide", "detach", "_to_copy", "rsub", "where", "masked_fill", "heaviside"}
_UNTAGGED |= {"__lshift__", "__rshift__", "log_sigmoid_forward", "gelu", "hardswish", "elu"}
_UNTAGGED |= {"hardtanh", "softplus", "leaky_relu", "hardsigmoid", "softshrink", "hardshrink"}
_UNTAGGED |= {"threshold", "mish", "celu"}


class Node(NamedTuple):
    """As an argument, an earlier call."""

    index: int  # type: ignore[assignment]


class Integer(NamedTuple):
    """As an argument, one of the call's integers."""

    place: int
    tag: str = "integer"  # so that it equals no Node


class Call(NamedTuple):
    """An op's name and overload; or one of INDICES, "score", "full", "tensor" or "gather"."""

    op: str
    dtype: torch.dtype
    args: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()
    line: str = ""

    @property
    def name(self) -> str:
        return self.op.partition(".")[0]

    @property
    def operands(self) -> list[int]:
        given = (*self.args, *(value for _, value in self.keywords))
        return [arg.index for arg in given if isinstance(arg, Node)]


class Check(NamedTuple):
    fault: Node  # true where it is one
    error: str  # the name of an exception
    message: str
    step: int


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype == torch.bool)


class _Ops(DispatchMode):
    def __init__(self, calls: Calls, line: str, integers: dict[int, Integer]) -> None:
        super().__init__()
        self.calls, self.line, self.integers = calls, line, integers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords, name = kwargs or {}, func.overloadpacket.__name__
        fill = name.removeprefix("new_").removesuffix("_like")
        known = Tag.pointwise in func.tags or name in (*_SAME, *_UNTAGGED) or fill in _FILLS
        if not known or name.endswith("_") != name.endswith("__") or "out" in keywords:
            raise Unfusable(f"aten.{name}{self.line} has no fused form")
        results = func(*args, **keywords)
        found = results[0] if name == "log_sigmoid_forward" else results
        if not isinstance(found, Tensor) or found.numel() != 1 or found.is_complex():
            raise Unfusable(f"aten.{name}{self.line} gives no single real number")
        if fill in _FILLS:
            number = args[-1] if _FILLS[fill] is None else _FILLS[fill]
            node = self.calls.add(Call("full", found.dtype, (self.read(number),)))
        elif name in _SAME and not any(isinstance(arg, torch.dtype) for arg in args):
            node = self.read(args[0])
        else:
            keywords = {} if name == "_to_copy" else keywords
            named = tuple((key, self.read(value)) for key, value in keywords.items())
            op = f"{name}.{func.name().partition('.')[2] or 'default'}"
            call = Call(op, found.dtype, tuple(map(self.read, args)), named, self.line)
            node = self.calls.checked(call)
        self.calls.known[id(found)] = found, node
        return results

    def read(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return self.integers.get(value, value) if type(value) is int else value
        if id(value) in self.calls.known:
            return self.calls.known[id(value)][1]
        return self.calls.add(Call("full", value.dtype, (self.read(value.item()),)))


class Calls:
    """`results` has the call that each step became."""

    def __init__(self, steps: tuple[Any, ...]) -> None:
        self.calls: list[Call] = []
        self.checks: list[Check] = []
        self.results: list[Node] = []
        self.known: dict[int, tuple[Tensor, Node]] = {}  # by id; each entry keeps its tensor alive
        self._made: dict[str, Node] = {}
        for step in steps:
            self.results.append(self._step(*step))

    def add(self, call: Call) -> Node:
        node = self._made.setdefault(repr(call[:4]), Node(len(self.calls)))
        if node.index == len(self.calls):
            self.calls.append(call)
        return node

    def dtype(self, node: Node) -> torch.dtype:
        return self.calls[node.index].dtype

    def _integral(self, op: str, *args: Any, dtype: torch.dtype = torch.int64) -> Node:
        return self.add(Call(op, dtype, args))

    def _as_node(self, value: Any) -> Node:
        return value if isinstance(value, Node) else self._integral("full", value)

    def checked(self, call: Call) -> Node:
        rounded = call.name in ("floor_divide", "remainder", "fmod", "div")
        if not (rounded and is_integer(call.dtype)):
            return self.add(call)
        dividend, divisor = map(self._as_node, call.args)
        zero = self._integral("eq.Scalar", divisor, 0, dtype=torch.bool)
        message = f"an integer is divided by zero{call.line}"
        self.checks.append(Check(zero, "ZeroDivisionError", message, len(self.results)))
        harmless = self._integral("masked_fill.Scalar", self._long(divisor), zero, 1)
        overload = {"floor_divide": "default", "div": "Tensor_mode"}.get(call.name, "Tensor")
        args = (self._long(dividend), harmless)
        wide = self.add(call._replace(op=f"{call.name}.{overload}", dtype=torch.int64, args=args))
        return self._cast(wide, call.dtype)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        same = self.dtype(node) == dtype
        return node if same else self._integral("_to_copy.default", node, dtype=dtype)

    def _long(self, node: Node) -> Node:
        return self._cast(node, torch.int64)

    def _argument(self, kind: str, value: Any, _: str = "") -> Any:
        return (
            self.results[value]
            if kind == "node"
            else Integer(value)
            if kind == "integer"
            else value
        )

    def _look_up(self, tensor: Any, axes: list[Any], line: str) -> Node:
        """Its arguments are the tensor, the place in that, and the indices as they were given."""
        indices = [self._as_node(index) for index in axes[::3]]
        terms, stride = list[Node](), None
        for axis in reversed(range(len(indices))):
            if self.dtype(indices[axis]) not in (torch.int64, torch.int32):
                raise Unfusable(f"the code{line} indexes with {self.dtype(indices[axis])}")
            index, size = self._long(indices[axis]), self._as_node(axes[3 * axis + 1])
            term = self._integral("remainder.Tensor", index, size)
            # Inside the axis, an index is its remainder, or that less the size.
            wrapped = self._integral("sub.Tensor", term, size)
            sides = (
                self._integral("ne.Tensor", index, own, dtype=torch.bool) for own in (term, wrapped)
            )
            outside = self._integral("bitwise_and.Tensor", *sides, dtype=torch.bool)
            message = f"an index{line} is out of bounds for dimension {axis} of a captured tensor"
            self.checks.append(Check(outside, "IndexError", message, len(self.results)))
            if axes[3 * axis + 2]:
                continue
            terms.append(term if stride is None else self._integral("mul.Tensor", term, stride))
            stride = size if stride is None else self._integral("mul.Tensor", stride, size)
        # From the first axis on, so that the sum for [b, h, i] is hoisted.
        place = reduce(partial(self._integral, "add.Tensor"), terms[::-1] or [self._as_node(0)])
        plain = tuple(self.calls[index.index].op for index in indices)
        return self.add(Call("gather", tensor[1], (tensor, place, plain), (), line))

    def _step(self, function: Any, arguments: Any, keywords: Any, line: str) -> Node:
        if function in (*INDICES, "score"):
            return self.add(Call(function, arguments[0] if arguments else torch.int64))
        if function in ("tensor", "gather") and arguments[0][1].is_complex:
            raise Unfusable(f"the code{line} uses complex numbers")
        if function == "tensor":
            return self.add(Call("tensor", arguments[0][1], arguments))
        if function == "gather":
            return self._look_up(
                arguments[0], [self._argument(*own) for own in arguments[1:]], line
            )

        integers: dict[int, Integer] = {}

        def made_up(value: Any) -> Any:
            if isinstance(value, Node):
                tensor = torch.ones((), dtype=self.dtype(value), device="cpu")
                self.known[id(tensor)] = tensor, value
                return tensor
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if isinstance(value, Integer):
                integers[mark := _MARK + len(integers)] = value
                return mark
            return value

        given = [self._argument(*own) for own in arguments]
        args = [made_up(value) for value in given]
        named = {name: made_up(self._argument(*own)) for name, own in keywords}
        with (ops := _Ops(self, line, integers)):
            found = (
                getattr(Tensor, function)(*args, **named)
                if isinstance(function, str)
                else function(*args, **named)
            )
        if not isinstance(found, Tensor):
            raise Unfusable(f"{getattr(function, '__name__', function)}{line} gives no tensor")
        return ops.read(found)  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def calls_of(steps: tuple[Any, ...]) -> Calls:
    return run_in_clean_thread(partial(Calls, steps), torch.device("cpu"))


@constant_to_dynamo
def dtype_of(steps: tuple[Any, ...]) -> torch.dtype:
    """Of the last."""
    found = calls_of(steps)
    return found.dtype(found.results[-1])

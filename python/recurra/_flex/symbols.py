"""Calls the user's functions on symbols, and notes what they do.

This runs at every call, so no captured number or tensor can go stale. It only fills a list, which
Dynamo can trace too. All that is made from the list is cached by it.

A step is (function, arguments, keywords, line). An argument is ("node", a step's index),
("integer", an index among the call's integers), or ("value", the value, its repr). These are steps
too, where a tensor is (its index among the call's tensors, its dtype, whether it wants a gradient):

    "b", "h", "i", "j", "score"   the functions' arguments; the last has its dtype
    "tensor"                      a captured tensor of one number
    "gather"                      a captured tensor; then for each axis an index, a size, and
                                  whether the tensor only repeats along it
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from numbers import Real
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from recurra._cell.config import MOST_NODES, Unfusable
from recurra._cell.guards import is_library
from recurra._flex import composites
from recurra._flex.calls import INDICES, dtype_of

_VALUES = (bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
# An integer beside one of these is a number of the call, so another one needs no new program.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_ARITHMETIC += ("and", "or", "xor", "lshift", "rshift")  # type: ignore[assignment]
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def users_line() -> str:
    """Empty under Dynamo, which has no frames."""
    if is_dynamo_compiling():
        return ""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


class Recording:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.steps: list[Any] = [(name, (), (), "") for name in INDICES]
        self.steps.append(("score", (dtype,), (), ""))
        self.tensors: list[Tensor] = []
        self.integers: list[Any] = []
        self.device, self.differentiates = device, torch.is_grad_enabled()
        self.line = ""  # where the user's own is not known

    @staticmethod
    def fixed(number: Any) -> Any:
        """Its present value, if a compiler has made it symbolic."""
        if not is_dynamo_compiling() and type(number) in (int, float):
            return number
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(number)

    def call(self, name: str, function: Callable[..., Any], with_score: bool) -> int:
        """Gives the step that is its result."""
        self.line = f" in {name}"
        symbols = [Symbol(self, index) for index in range(len(INDICES) + 1)]
        given = [symbols[-1], *symbols[:-1]] if with_score else symbols[:-1]
        with _EveryCall():
            found = function(*given)
        if not isinstance(found, (Symbol, Indexed, Tensor)):
            raise Unfusable(f"{name} returns a {type(found).__name__}")
        return self.argument(found)[1]  # type: ignore[no-any-return]

    def add(self, function: Any, arguments: Any, keywords: Any = ()) -> Symbol:
        line = users_line() or self.line
        if self.differentiates and not torch.is_grad_enabled():
            raise Unfusable(f"the code{line} runs without autograd, as in an autograd.Function")
        if len(self.steps) > MOST_NODES:
            raise Unfusable(f"the code{line} has too many operations")
        self.steps.append((function, tuple(arguments), tuple(keywords), line))
        return Symbol(self, len(self.steps) - 1)

    def apply(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Symbol:
        varies = function in _CLAMPS or function is torch.clamp or function is torch.clip
        named = [(name, self.argument(value, varies)) for name, value in keywords.items()]
        return self.add(function, [self.argument(value, varies) for value in args], named)

    def tensor(self, tensor: Tensor) -> tuple[int, torch.dtype, bool]:
        if tensor.dim() and tensor.device != self.device:
            raise Unfusable(f"the code{users_line()} uses a tensor on {tensor.device}")
        self.tensors.append(tensor)
        return len(self.tensors) - 1, tensor.dtype, tensor.requires_grad and self.differentiates

    def integer(self, number: Any) -> tuple[str, int]:
        self.integers.append(number)
        return "integer", len(self.integers) - 1

    def argument(self, value: Any, varies: bool = False) -> tuple[Any, ...]:
        if isinstance(value, Symbol):
            if value.recording is not self:
                raise Unfusable(f"the code{users_line()} keeps a value from an earlier call")
            return "node", value.index
        if isinstance(value, Tensor) and value.numel() == 1:
            return "node", self.add("tensor", [self.tensor(value)]).index
        if isinstance(value, _VALUES):
            return "value", value, ""
        if varies and isinstance(value, (int, torch.SymInt)):
            return self.integer(value)
        if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
            number = self.fixed(float(value) if isinstance(value, float) else value)
            return "value", number, repr(number)  # 1 equals 1.0, and 0.0 equals -0.0
        if isinstance(value, (tuple, list)) and len(value) == 0:
            return "value", (), ""
        if hasattr(type(value), "__index__") and not isinstance(value, Tensor):
            return self.argument(operator.index(value), varies)
        if isinstance(value, Real):
            return self.argument(float(value))
        raise Unfusable(f"the code{users_line()} computes with more than one number at a time")

    def index(self, tensor: Tensor, given: list[Any], more: Any) -> Symbol | Indexed:
        """`tensor[*given][more]`, where `given` has an index or a whole slice for each axis."""
        indices = [*given]
        free = [axis for axis, index in enumerate(given) if _is_whole(index)]
        more = [*more] if isinstance(more, tuple) else [more]
        dots = [place for place, index in enumerate(more) if index is Ellipsis]
        if dots:
            more[dots[0] : dots[0] + 1] = [slice(None)] * (len(free) - len(more) + 1)
        if len(more) > len(free) or tensor.numel() == 0:
            raise Unfusable(f"the code{users_line()} indexes past a tensor's axes")
        if any(index is None or isinstance(index, bool) for index in more):
            raise Unfusable(f"the code{users_line()} adds an axis to a tensor")
        for place, index in enumerate(more):
            indices[free[place]] = index
        if any(_is_whole(index) for index in indices):
            return Indexed(self, tensor, indices)
        arguments: list[Any] = []
        for axis, index in enumerate(indices):
            size, repeats = (
                tensor.shape[axis],
                bool(tensor.stride(axis) == 0 and not tensor.requires_grad),
            )
            arguments += [self.argument(index, True), self.integer(size), self.argument(repeats)]
            tensor = tensor.narrow(axis, 0, 1) if repeats else tensor
        return self.add("gather", [self.tensor(tensor), *arguments])


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and (index.start, index.stop, index.step) == (None,) * 3


class Indexed:
    """A captured tensor of which some axes have been indexed."""

    def __init__(self, recording: Recording, tensor: Tensor, indices: list[Any]) -> None:
        self.recording, self.tensor, self.indices = recording, tensor, indices

    def __getitem__(self, more: Any) -> Symbol | Indexed:
        return self.recording.index(self.tensor, self.indices, more)

    def __iter__(self) -> Any:
        axis = [_is_whole(index) for index in self.indices].index(True)
        return iter([self[index] for index in range(self.tensor.shape[axis])])


def _recording_of(values: Sequence[Any]) -> Any:
    for value in values:
        if isinstance(value, Symbol):
            return value.recording
        if isinstance(value, (tuple, list)) and (found := _recording_of(value)) is not None:
            return found
    return None


class Symbol:
    """Stands for a tensor without axes."""

    shape, ndim = torch.Size(), 0
    __array_ufunc__ = None  # NumPy's numbers then leave their operators to ours

    def __init__(self, recording: Recording, index: int) -> None:
        self.recording, self.index = recording, index

    @property
    def dtype(self) -> torch.dtype:
        found: torch.dtype = dtype_of(tuple(self.recording.steps[: self.index + 1]))
        return found

    @property
    def device(self) -> torch.device:
        return self.recording.device

    def dim(self) -> int:
        return 0

    def numel(self) -> int:
        return 1

    def size(self) -> torch.Size:
        return self.shape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for it. So does torch's C++, which would then read a tensor."""
        if is_dynamo_compiling():
            return Symbol
        code = sys._getframe(1).f_code
        if code is torch.is_tensor.__code__:
            return Tensor
        if "isinstance" in code.co_names and not is_library(code.co_filename):
            raise Unfusable(f"the code{users_line()} may ask for a value's type")
        return Symbol

    def __bool__(self) -> bool:
        raise Unfusable(f"the code{users_line()} branches on a value")

    def __hash__(self) -> int:
        return id(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def method(*args: Any, **keywords: Any) -> Symbol:
            return self.recording.apply(name, [self, *args], keywords)

        return method

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        recording = _recording_of([*args, *keywords.values()])
        found = composites.rewrite(recording, func, args, keywords)
        return recording.apply(func, args, keywords) if found is None else found


class _EveryCall(TorchFunctionMode):
    """`torch.as_tensor` does not look for a symbol, nor does Dynamo in `table[h, i]`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        if _recording_of([*args, *keywords.values()]) is None:
            return func(*args, **keywords)
        return Symbol.__torch_function__(func, types, args, keywords)


def _operator(name: str, varies: bool) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        recording = self.recording
        return recording.add(name, [recording.argument(own, varies) for own in (self, *others)])

    return method


def _in_place(name: str) -> Callable[..., Symbol]:
    def method(self: Symbol, other: Any) -> Symbol:
        self.index = getattr(self, name)(other).index
        return self

    return method


for _name in (*_ARITHMETIC, "pow"):
    setattr(Symbol, f"__i{_name}__", _in_place(f"__{_name}__"))
for _name in (*_ARITHMETIC, *[f"r{own}" for own in _ARITHMETIC], *_COMPARISONS):
    setattr(Symbol, f"__{_name}__", _operator(f"__{_name}__", True))
for _name in ("pow", "rpow", "neg", "pos", "abs", "invert"):
    setattr(Symbol, f"__{_name}__", _operator(f"__{_name}__", False))

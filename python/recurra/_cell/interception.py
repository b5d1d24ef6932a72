"""Watches one step as it runs: torch's ops, torch's Python functions, and Python's own calls."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra._cell.config import NeverFusable, Unfusable
from recurra._cell.functions import record_function
from recurra._cell.guards import Reach, is_library
from recurra._cell.outer import map_nested, nested_leaves
from recurra._cell.recorder import Recorder
from recurra._compat import DispatchMode, function_apply_code

# These show a tensor's values or history to Python, or change that history.
_HISTORY = ("requires_grad", "grad_fn", "is_leaf")
_FORBIDDEN = {
    *_HISTORY,
    *("tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "apply_", "map_", "__repr__"),
    *("register_hook", "retain_grad", "requires_grad_", "backward", "grad", "__set__"),
}
# What depends on the batch size only through a result's shape.
_SHAPING = {"view", "reshape", "expand", "broadcast_to", "repeat", "unflatten", "rand", "randn"}
_SHAPING |= {f"{new}{fill}" for new in ("", "new_") for fill in ("zeros", "ones", "empty", "full")}


def users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _batch_size_type(recorder: Recorder) -> type[int]:
    """An integer that tells the recorder when Python computes with it, or branches on it."""

    def noting(name: str) -> Callable[..., Any]:
        def method(size: int, *others: Any) -> Any:
            if not (name in ("eq", "ne") and type(others[0]) is type(size)):
                recorder.batch_matters = True
            return getattr(int, f"__{name}__")(size, *others)

        return method

    binary = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or")
    binary += ("xor", "lshift", "rshift")  # type: ignore[assignment]
    names = ["eq", "ne", "lt", "le", "gt", "ge", "hash", "int", "float", "neg", "abs", "round"]
    names += [f"{side}{name}" for name in binary for side in ("", "r")]
    return type("int", (int,), {f"__{name}__": noting(name) for name in names})


class _Application(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class Watch:
    """`stand_ins` has, by id, the CPU tensor that takes the place of each of the cell's own."""

    def __init__(self, recorder: Recorder, stand_ins: dict[int, Tensor], ran: Reach) -> None:
        self.recorder, self.stand_ins, self.ran = recorder, stand_ins, ran
        self.failure: Unfusable | None = None  # the cell might catch it
        self._busy = False
        self._applying: list[_Application] = []
        self._batch_size = _batch_size_type(recorder)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Functions(self), _Ops(self):
            sys.setprofile(self._on_call)
            try:
                yield
            finally:
                sys.setprofile(None)

    @contextmanager
    def _as(self, busy: bool) -> Iterator[None]:
        """While it is busy, the ops that it sees are its own."""
        previous, self._busy = self._busy, busy
        try:
            yield
        finally:
            self._busy = previous

    def _fail(self, what: str, fault: Unfusable) -> Unfusable:
        self.failure = self.failure or type(fault)(f"{what}{users_line()} {fault}")
        return self.failure

    def own(self, value: Any) -> Any:
        """With a stand-in for each tensor that has one."""
        return map_nested(lambda part: self.stand_ins.get(id(part), part), value)

    def on_op(self, op: Any, args: Any, keywords: Any) -> Any:
        if self._busy:
            return op(*args, **keywords)
        what = f"{op.namespace}.{op.overloadpacket.__name__}"
        try:
            with self._as(busy=True):
                return self.recorder.run(op, self.own(args), self.own(keywords))
        except NotImplementedError:
            raise self._fail(what, NeverFusable("has no fused form")) from None
        except Unfusable as fault:
            raise self._fail(what, fault) from None

    def on_function(self, function: Any, args: Any, keywords: Any) -> Any:
        if self._busy:
            return function(*args, **keywords)
        name, recorder = getattr(function, "__name__", ""), self.recorder
        args, keywords = self.own(args), self.own(keywords)
        if name == "__get__" and recorder.is_batched(args[0]):
            asked, caller = function.__self__.__name__, sys._getframe(2).f_code.co_filename
            name = asked if asked in _HISTORY and not is_library(caller) else name
        if name == "__getitem__" and recorder.is_batched(args[0]):  # torch skips a whole slice
            first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            partial = isinstance(first, slice) and first.stop is not None
            recorder.batch_matters |= partial and args[0].shape[0] % recorder.batch == 0
        if name in _FORBIDDEN:
            raise self._fail(name, NeverFusable("reaches into a tensor's values or its history"))
        if name not in _SHAPING:
            recorder.batch_matters |= self._batch_size in map(type, nested_leaves((args, keywords)))
        found = function(*args, **keywords)
        if not (args and recorder.is_batched(args[0])):
            return found
        if name in ("__len__", "numel", "nelement", "stride"):
            recorder.batch_matters = True
        elif isinstance(found, torch.Size):
            return torch.Size(map(self._marked, found))
        return self._marked(found) if name == "size" else found

    def _marked(self, size: int) -> int:
        """A multiple counts too: it may be the batch, flattened with another axis."""
        return self._batch_size(size) if size % self.recorder.batch == 0 else size

    def _on_call(self, frame: FrameType, event: str, found: Any) -> None:
        if self._busy or event not in ("call", "return"):
            return
        if frame.f_code is not function_apply_code:
            return self.ran.add(frame.f_code) if event == "call" else None
        if event == "call":
            own = frame.f_locals
            return self._applying.append(_Application(own["cls"], own["args"], dict(own["kwargs"])))
        function, _, keywords = applied = self._applying.pop()
        try:
            # By now its keywords and defaults have become positional.
            args = self.own(frame.f_locals["args"] if keywords else applied.args)
            with self._as(busy=True):
                record_function(self.recorder, function, args, found, self._call_watched)
        except Unfusable as fault:
            raise self._fail(function.__name__, fault) from None

    def _call_watched(self, function: Callable[..., Any], *args: Any) -> Any:
        def again() -> Any:
            sys.setprofile(self._on_call)  # Python 3.11 would not otherwise resume it
            return function(*args)

        with self._as(busy=False):
            return sys.call_tracing(again, ())


class _Functions(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watch.on_function(func, args, kwargs or {})


class _Ops(DispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watch.on_op(func, args, kwargs or {})

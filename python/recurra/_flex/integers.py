"""torch's integer ops, written in the kernel's few. Each takes the arguments of its ATen op."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from recurra._cell.graph import Graph, Value


def _apply(op: str, *operands: Any) -> Value:
    graph: Graph = next(own.graph for own in operands if isinstance(own, Value))
    args = [
        own if isinstance(own, Value) else graph.add("integer", 1, (), int(own)) for own in operands
    ]
    return graph.add(op, 1, args)


def _times(x: Any, factor: Any) -> Any:
    if isinstance(x, Value) or isinstance(factor, Value):
        return x if factor == 1 else _apply("imul", x, factor)
    return x * factor


def _clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else _apply("imax", x, low)
    return x if high is None else _apply("imin", x, high)


def _rest(quotient: str, x: Value, y: Value) -> Value:
    return _apply("isub", x, _apply("imul", _apply(quotient, x, y), y))


def _power(x: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value) or not 1 <= exponent <= 16:
        raise NotImplementedError
    power: Value = reduce(partial(_apply, "imul"), [x] * exponent)
    return power


def narrowed(x: Value, dtype: torch.dtype) -> Value:
    """As it wraps around in that dtype."""
    spare = 64 - torch.iinfo(dtype).bits
    if not spare:
        return x
    if not dtype.is_signed:
        return _apply("iand", x, torch.iinfo(dtype).max)
    return _apply("ishr", _apply("ishl", x, spare), spare)


_OWN = {"mul": "imul", "floor_divide": "ifloor", "minimum": "imin", "maximum": "imax"}
_OWN |= {"bitwise_and": "iand", "bitwise_or": "ior", "bitwise_xor": "ixor"}
_OWN |= dict.fromkeys(("bitwise_left_shift", "__lshift__"), "ishl")
_OWN |= dict.fromkeys(("bitwise_right_shift", "__rshift__"), "ishr")
_OWN |= {name: f"i{name}" for name in ("lt", "le", "eq", "ne")}

FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: partial(_apply, op) for name, op in _OWN.items()},
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), lambda x: x),
    **dict.fromkeys(("sign", "sgn"), lambda x: _clamp(x, -1, 1)),
    "add": lambda x, y, alpha=1: _apply("iadd", x, _times(y, alpha)),
    "sub": lambda x, y, alpha=1: _apply("isub", x, _times(y, alpha)),
    "rsub": lambda x, y, alpha=1: _apply("isub", y, _times(x, alpha)),
    "neg": lambda x: _apply("isub", 0, x),
    "abs": lambda x: _apply("imax", x, _apply("isub", 0, x)),
    "bitwise_not": lambda x: _apply("ixor", x, -1),
    "div": lambda x, y, rounding_mode: _apply(f"i{rounding_mode}", x, y),
    "remainder": partial(_rest, "ifloor"),
    "fmod": partial(_rest, "itrunc"),
    "pow": _power,
    "gt": lambda x, y: _apply("ilt", y, x),
    "ge": lambda x, y: _apply("ile", y, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: _clamp(x, 0),
    # Their conditions are truth values.
    "where": partial(_apply, "iwhere"),
    "masked_fill": lambda x, mask, value: _apply("iwhere", mask, value, x),
}

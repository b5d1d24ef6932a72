"""torch's pointwise ops, written in a graph's few. Each takes the arguments of its ATen op.

Where a function has a corner, its form is chosen to have torch's gradient there. A branch that
`where` leaves out must stay finite, or its gradient would be zero times infinity.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from recurra._cell.graph import UNARY, Operand, Value

Formula = Callable[..., Value]


def _primitive(op: str, x: Value, *others: Operand) -> Value:
    return x.apply(op, *others)


def sign(x: Value) -> Value:
    return (x > 0) - (x < 0)


def truth(x: Value) -> Value:
    return x.apply("ne", 0)


def trunc(x: Value) -> Value:
    return x.apply("abs").apply("floor") * sign(x)


def safe_sqrt(x: Value) -> Value:
    """With a gradient of zero at zero, as a norm has."""
    return x.where(x.where(x, 1).apply("sqrt"), 0)


def _divide(x: Value, y: Operand, rounding_mode: None = None) -> Value:
    if rounding_mode:  # torch's is exact where a rounded quotient is not
        raise NotImplementedError
    return x / y


def _power(x: Value, exponent: Operand) -> Value:
    if isinstance(exponent, Value) or 2 * exponent not in range(-8, 9) or exponent == 0:
        return x.apply("pow", exponent)
    if abs(exponent) == 0.5:
        result = x.apply("sqrt")
    elif exponent % 1:
        return x.apply("pow", exponent)
    else:
        result = math.prod([x] * (int(abs(exponent)) - 1), start=x)
    return result if exponent > 0 else 1 / result


def _clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    if isinstance(low, Value) or isinstance(high, Value):  # whose NaN wins, as x's does
        x = x if low is None else (x >= low).where(x, x.apply("maximum", low))
        return x if high is None else (x <= high).where(x, x.apply("minimum", high))
    x = x if low is None else (x < low).where(low, x)
    return x if high is None else (x > high).where(high, x)


def _threshold(x: Value, threshold: float, value: float) -> Value:
    return (x <= threshold).where(value, x)


def _hardtanh(x: Value, low: float = -1, high: float = 1) -> Value:
    return (x >= high).where(high, _threshold(x, low, low))


def _leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    return (x > 0).where(x, x * slope)


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    below = ((x > 0).where(0, x) * input_scale).apply("expm1") * (alpha * scale)
    return (x > 0).where(x * scale, below)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    linear = x * beta > threshold
    return linear.where(x, linear.where(0, x * beta).apply("exp").apply("log1p") * (1 / beta))


def _log_sigmoid(x: Value) -> Value:
    return x.apply("minimum", 0) - (-x.apply("abs")).apply("exp").apply("log1p")


def _logaddexp(x: Value, y: Value) -> Value:
    gap = x.apply("eq", y).where(0, x - y)  # two equal infinities have no difference
    return x.apply("maximum", y) + (-gap.apply("abs")).apply("exp").apply("log1p")


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)
    near = _hardtanh(x, -20, 20)  # its cube stays finite, and tanh has long been 1
    return (
        x
        * 0.5
        * (((near + near * near * near * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)
    )


def _round(x: Value, decimals: int = 0) -> Value:
    if decimals:
        raise NotImplementedError
    return x.apply("round")


def _softshrink(x: Value, limit: float = 0.5) -> Value:
    return (x.apply("abs") <= limit).where(0, x - sign(x) * limit)


FORMULAS: dict[str, Formula] = {
    **{op: partial(_primitive, op) for op in UNARY if op != "copy"},
    **{op: partial(_primitive, op) for op in ("maximum", "minimum", "lt", "le", "eq", "ne")},
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: x.graph.value(y) - x * alpha,
    "mul": lambda x, y: x * y,
    "div": _divide,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "exp2": lambda x: x.graph.apply("pow", 2, x),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "logaddexp": _logaddexp,
    "round": _round,
    "ceil": lambda x: -(-x).apply("floor"),
    "trunc": trunc,
    "sign": sign,
    "sgn": sign,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "heaviside": lambda x, at_zero: x.apply("eq", 0).where(at_zero, x > 0),
    "isnan": lambda x: x.apply("ne", x),
    "isinf": lambda x: x.apply("abs").apply("eq", math.inf),
    "logical_not": lambda x: x.apply("eq", 0),
    "logical_and": lambda x, y: truth(x) * truth(x.graph.value(y)),
    "logical_or": lambda x, y: truth(x).apply("maximum", truth(x.graph.value(y))),
    "logical_xor": lambda x, y: truth(x).apply("ne", truth(x.graph.value(y))),
    "where": lambda test, x, y: test.where(x, y),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "threshold": _threshold,
    "relu": Value.relu,
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "_prelu_kernel": _leaky_relu,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "log_sigmoid_forward": _log_sigmoid,
    "gelu": _gelu,
    "silu": lambda x: x * x.apply("sigmoid"),
    "mish": lambda x: x * _softplus(x, 1, 40).apply("tanh"),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * (_hardtanh(x + 3, 0, 6) / 6),
    "hardshrink": lambda x, limit=0.5: (x.apply("abs") <= limit).where(0, x),
    "softshrink": _softshrink,
}
# Only truth values come to these.
FORMULAS |= {f"bitwise_{op}": FORMULAS[f"logical_{op}"] for op in ("not", "and", "or", "xor")}


def evaluate(name: str, first: Any, *others: Any, **keywords: Any) -> Value:
    """The first operand may be a number, as in `2 ** x`."""
    like = next(arg for arg in (first, *others, *keywords.values()) if isinstance(arg, Value))
    return FORMULAS[name](like.graph.value(first), *others, **keywords)

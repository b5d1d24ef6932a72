"""The ATen ops that are not pointwise, and compute from a batch: products, reductions and norms.

Each takes a `Step` and its op's arguments, and gives codes. A result that nothing may use is None.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import add, mul, sub, truediv
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor

from recurra._cell.arrays import Arrays, Codes, Lines, Shared
from recurra._cell.config import Unfusable
from recurra._cell.formulas import safe_sqrt
from recurra._cell.graph import Value

# A weight that serves several lines of a sequence is repeated for each.
_MOST_REPEATED = 1 << 24


class Step(Protocol):
    arrays: Arrays

    def is_batched(self, tensor: Tensor) -> bool: ...

    def read(self, value: Any) -> Any:
        """A tensor's array, or anything else as it is."""

    def unexpanded(self, tensor: Tensor) -> Tensor | None: ...

    def weight(self, tensor: Tensor, arrange: Callable[..., Tensor], *args: Any) -> int:
        """The slot of `arrange(tensor, *args)`."""


def _as_groups(weight: Tensor, shape: Sequence[int], transpose: bool, repeats: int) -> Tensor:
    weight = weight if weight.shape == shape else weight.reshape(shape)
    weight = weight[:, None] if weight.dim() == 1 else weight
    weight = weight.mT if transpose else weight
    weight = weight[None] if weight.dim() == 2 else weight
    return weight if repeats == 1 else weight.repeat_interleave(repeats, 0)


def _product(step: Step, left: Tensor, right: Tensor) -> Codes:
    """mm, bmm or mv."""
    on_left, copies = step.is_batched(left), 1
    source: Tensor | None = right if on_left else left
    if on_left and step.is_batched(right):  # matmul repeats a weight for each sequence
        source = step.unexpanded(right) if right.dim() == 3 else None
        if source is None and right.dim() == 3:
            source, on_left = step.unexpanded(left), False
        copies = step.arrays.batch
    if source is None or not step.is_batched(left if on_left else right):
        raise Unfusable("multiplies two matrices that both depend on the batch")
    operand, weight = (step.read(left), right) if on_left else (step.read(right), left)
    weight = weight[: len(weight) // copies]
    if operand.ndim == 1:
        raise Unfusable("multiplies by a vector that has the batch for its axis")
    operand = operand if on_left else operand.swapaxes(-1, -2)
    lines = Lines(step.arrays, [operand], inner=True)
    groups = len(weight) if weight.dim() == 3 else 1
    repeats = lines.count // groups
    if weight.dim() == 3:
        own = lines.common(np.arange(groups * copies)[:, None, None] % groups)[:: operand.shape[-1]]
        if not np.array_equal(own, np.arange(groups).repeat(repeats)):
            raise Unfusable("gives its matrices unequal parts of a sequence")
    if repeats > 1 and repeats * weight.numel() > _MOST_REPEATED:
        raise Unfusable("applies one matrix to too many parts of a sequence")
    columns = weight.numel() // groups // operand.shape[-1]
    slot = step.weight(source, _as_groups, tuple(weight.shape), on_left, repeats)
    data = (slot, (lines.count, columns, operand.shape[-1]))
    value = step.arrays.graph.add("product", lines.count * columns, [lines.whole(operand)], data)
    result = lines.place(value, columns)
    return result[..., 0] if weight.dim() == 1 else result if on_left else result.swapaxes(-1, -2)


def _product_plus(
    step: Step, addend: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Codes:
    product = _product(step, left, right)
    if beta == 0:
        return step.arrays.pointwise(mul, product, alpha)
    return step.arrays.pointwise(lambda p, a: p * alpha + a * beta, product, step.read(addend))


def _embedding(
    step: Step, table: Tensor, indices: Tensor, padding: int = -1, *options: bool
) -> Codes:
    # The indices pass through float32.
    if step.is_batched(table) or any(options) or len(table) > 1 << 24:
        raise NotImplementedError
    codes, size = step.read(indices), table.shape[1]
    lines, data = Lines(step.arrays, [codes]), (step.weight(table, Tensor.contiguous), padding)
    value = step.arrays.graph.add("embedding", lines.count * size, [lines.whole(codes)], data)
    return lines.place(value, size)


def _axes(x: Codes, dims: Sequence[int] | None) -> list[int]:
    return [dim % x.ndim for dim in dims or range(x.ndim)] if x.ndim else []


def _count(x: Codes, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(arrays: Arrays, x: Codes, axes: Sequence[int], correction: float = 0) -> Codes:
    return arrays.pointwise(truediv, arrays.sum(x, axes), max(_count(x, axes) - correction, 0))


def _mean_square(arrays: Arrays, x: Codes, axes: Sequence[int], correction: float = 0) -> Codes:
    return _mean(arrays, arrays.pointwise(mul, x, x), axes, correction)


def _reduction(
    reduce: Callable[..., Any],
    step: Step,
    tensor: Tensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    **keywords: Any,
) -> Any:
    """The caller gives the results their shape."""
    x = step.read(tensor)
    return reduce(step.arrays, x, _axes(x, dim), **keywords) if x.ndim else _unsupported()


def _unsupported() -> NoReturn:
    raise NotImplementedError


def _var_mean(
    arrays: Arrays, x: Codes, axes: Sequence[int], correction: float | None = None
) -> tuple[Codes, Codes]:
    mean = _mean(arrays, x, axes)
    centred = arrays.pointwise(sub, x, mean)
    return _mean_square(arrays, centred, axes, 1 if correction is None else correction), mean


def _std_mean(arrays: Arrays, *args: Any, **keywords: Any) -> tuple[Codes, Codes]:
    variance, mean = _var_mean(arrays, *args, **keywords)
    return arrays.pointwise(safe_sqrt, variance), mean


def _vector_norm(step: Step, tensor: Tensor, order: float = 2, *args: Any, **keywords: Any) -> Any:
    def reduce(arrays: Arrays, x: Codes, axes: Sequence[int]) -> Any:
        if order == 1:
            return arrays.sum(arrays.pointwise(Value.apply, x, "abs"), axes)
        return arrays.pointwise(safe_sqrt, arrays.sum(arrays.pointwise(mul, x, x), axes))

    return (
        _reduction(reduce, step, tensor, *args, **keywords) if order in (1, 2) else _unsupported()
    )


def _normalised(arrays: Arrays, x: Codes, axes: Sequence[int], eps: float) -> Codes:
    centred = arrays.pointwise(sub, x, _mean(arrays, x, axes))
    scale = arrays.pointwise(
        lambda v: 1 / (v + eps).apply("sqrt"), _mean_square(arrays, centred, axes)
    )
    return arrays.pointwise(mul, centred, scale)


def _affine(step: Step, x: Codes, shape: Sequence[int], weight: Any, bias: Any) -> Any:
    for formula, tensor in ((mul, weight), (add, bias)):
        if tensor is not None:
            own = step.read(tensor)
            own = Shared(own.codes.reshape(shape)) if isinstance(own, Shared) else _unsupported()
            x = step.arrays.pointwise(formula, x, own)
    return x, None, None


def _layer_norm(
    step: Step, tensor: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> Any:
    x = step.read(tensor) if step.is_batched(tensor) else _unsupported()
    x = _normalised(step.arrays, x, range(x.ndim - len(shape), x.ndim), eps)
    return _affine(step, x, shape, weight, bias)


def _group_norm(step: Step, tensor: Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    batch, channels, _, groups, eps = sizes
    x = step.read(tensor) if step.is_batched(tensor) else _unsupported()
    x = _normalised(step.arrays, x.reshape(batch, groups, -1), [2], eps)
    return _affine(step, x.reshape(batch, channels, -1), (channels, 1), weight, bias)


def _batch_norm(step: Step, tensor: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """In evaluation."""
    mean, variance, *_, eps = rest
    shape = (-1, *[1] * (tensor.dim() - 2))
    statistics = (Shared(step.read(own).codes.reshape(shape)) for own in (mean, variance))
    x = step.arrays.pointwise(
        lambda x, m, v: (x - m) / (v + eps).apply("sqrt"), step.read(tensor), *statistics
    )
    return _affine(step, x, shape, weight, bias)


def _pad(step: Step, tensor: Tensor, amounts: Sequence[int], value: float = 0) -> Any:
    x, pairs = step.read(tensor), list(zip(amounts[::2], amounts[1::2], strict=True))
    widths = [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]
    filling = step.arrays.pointwise(lambda own: own.graph.value(value), x)
    if min(amounts) < 0:
        _unsupported()
    return np.where(
        np.pad(np.ones(x.shape, bool), widths), np.pad(x, widths), np.pad(filling, widths, "edge")
    )


def _glu(step: Step, tensor: Tensor, dim: int = -1) -> Codes:
    halves = np.split(step.read(tensor), 2, dim)
    return step.arrays.pointwise(lambda a, b: a * b.apply("sigmoid"), *halves)


def _index_put(
    step: Step, tensor: Tensor, indices: Sequence[Any], value: Tensor, add: bool = False
) -> Any:
    """Only `x[mask] = number`."""
    mask = indices[0]
    if len(indices) > 1 or mask.dtype != torch.bool or mask.shape != tensor.shape:
        _unsupported()
    if add or value.dim():
        _unsupported()
    return step.arrays.pointwise(Value.where, *map(step.read, (mask, value, tensor)))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "bmm", "mv"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product_plus),
    "embedding": _embedding,
    "sum": partial(_reduction, Arrays.sum),
    "mean": partial(_reduction, _mean),
    "var": partial(_reduction, lambda *args, **keywords: _var_mean(*args, **keywords)[0]),
    "std": partial(_reduction, lambda *args, **keywords: _std_mean(*args, **keywords)[0]),
    "var_mean": partial(_reduction, _var_mean),
    "std_mean": partial(_reduction, _std_mean),
    "linalg_vector_norm": _vector_norm,
    "norm": _vector_norm,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "constant_pad_nd": _pad,
    "glu": _glu,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
}

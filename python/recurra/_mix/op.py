"""The layer mix as an op: its tensors are (weights, mask, *layers)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._core import checks, dispatch, library
from recurra._core.dtypes import Tensors, compute_dtype
from recurra._core.op import Op
from recurra._core.routing import Route
from recurra._mix import reference, validate
from recurra._mix.config import NORMS, new_results, new_statistics, result_dtype


def mix(
    layers: list[Tensor],
    weights: Tensor,
    norm: str = "none",
    mask: Tensor | None = None,
    owner: object = None,
) -> Any:
    """Takes what `as_layers` gave. Gives a tensor for (L) weights, and a tuple for (L, M)."""
    checks.check_tensor("weights", weights)
    op = MixOp(norm, len(layers), weights.shape[1] if weights.dim() == 2 else 1)
    results = dispatch.run(op, (weights, mask, *layers), owner)
    return tuple(results) if weights.dim() == 2 else results[0]


class MixOp(Op):
    NAME = "layer_mix"

    def __init__(self, norm: str, sources: int, outputs: int) -> None:
        self.config = self.norm = norm
        self.sources, self.outputs = sources, int(outputs)

    def prepare(self, arguments: Tensors) -> Tensors:
        weights, mask, *layers = arguments
        dtype = compute_dtype(result_dtype(layers))
        if dtype == torch.float64:  # a kernel widens only 16 bits
            layers = [layer.double() for layer in layers]
        matrix = (weights if weights.dim() == 2 else weights[:, None]).to(dtype)
        return matrix, None if mask is None else mask.bool(), *layers

    def names(self) -> Sequence[str]:
        return ["weights", "mask", *(f"layers[{i}]" for i in range(self.sources))]

    def is_empty(self, tensors: Tensors) -> bool:
        return bool(self.outputs == 0 or tensors[2].numel() == 0)

    def reference(self, tensors: Tensors) -> Tensors:
        return reference.forward(self.norm, tensors[2:], *tensors[:2])

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        return self.backend(route).forward(self.norm, tensors[2:], *tensors[:2], save)

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        """An output that gets no gradient is left out, with its column of the weights."""
        weights, mask, *layers = tensors
        given = [j for j, grad in enumerate(incoming) if grad is not None]
        whole = len(given) == len(incoming)
        used = weights if whole else torch.stack([weights[:, j] for j in given], 1)
        grads = [self.new_gradient(i, t) if needs[i] else None for i, t in enumerate(layers, 2)]
        arguments = (self.norm, layers, used, mask, reserve, [incoming[j] for j in given], grads)
        compiled_for = (self.outputs,) if route.backend == "triton" else ()
        grad_weights = self.backend(route).backward(*arguments, needs[0], *compiled_for)
        if grad_weights is not None and not whole:
            columns, zeros = iter(grad_weights.unbind(1)), weights.new_zeros(self.sources)
            grad_weights = torch.stack([zeros if g is None else next(columns) for g in incoming], 1)
        return grad_weights, None, *grads

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        return list(tensors[2:]), tensors[0], tensors[1], self.norm

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Op, Tensors]:
        layers, weights, mask, norm = arguments
        if norm not in NORMS:
            raise ValueError(f"norm must be one of {', '.join(NORMS)}; got {norm!r}")
        if weights.dim() != 2 or weights.shape[1] == 0:
            raise ValueError(f"weights must be (L, M), got {list(weights.shape)}")
        return cls(norm, len(layers), weights.shape[1]), (
            weights,
            mask,
            *validate.as_layers(layers),
        )

    def validate(self, arguments: Tensors) -> None:
        weights, mask, *layers = arguments
        validate.check(self.norm, layers, weights, mask)
        if not self.in_op:  # which converts nothing
            return
        for index, layer in enumerate(layers):
            if compute_dtype(layer.dtype) != weights.dtype:
                raise RuntimeError(f"weights must have the compute dtype of layers[{index}]")
        if mask is not None and mask.dtype != torch.bool:
            raise RuntimeError(f"mask must have dtype torch.bool, got {mask.dtype}")

    def present(self) -> Sequence[bool]:
        return [True] * self.outputs

    def new_results(self, tensors: Tensors) -> Tensors:
        return new_results(tensors[2:], self.outputs)

    def new_reserve(self, tensors: Tensors) -> Tensor:
        return new_statistics(self.norm, tensors[2:], tensors[0])


library.register(MixOp, "Tensor[] layers, Tensor weights, Tensor? mask, str norm", "Tensor[]")

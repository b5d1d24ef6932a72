"""The layer mix: its checks, and its call, whose tensors are (weights, mask, *layers)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._spec import KERNEL_DTYPES, compute_dtype
from recurra._spec.mix import NORMS, new_results, new_statistics, result_dtype
from recurra.ops import checks, choice, differentiable, library, routing
from recurra.ops.differentiable import Call, Tensors
from recurra.ops.routing import Route
from recurra.reference import mix as reference


def as_layers(layers: Any, name: str = "layers") -> list[Tensor]:
    """Checks a sequence of layers, or a tensor that is their stack."""
    routing.quiet_tracer()
    if layers is None:
        raise TypeError(
            f"{name} must be a sequence of tensors, got None; a Hugging Face model returns its "
            "hidden_states only with output_hidden_states=True"
        )
    if isinstance(layers, Tensor) and layers.dim() > 0:
        layers = layers.unbind()
    if isinstance(layers, (Tensor, str, dict)) or not hasattr(layers, "__iter__"):
        raise TypeError(f"{name} must be a sequence of tensors, got {type(layers).__name__}")
    found = list(layers)
    if not found:
        raise ValueError(f"{name} is empty: there is no {name}[0]")
    for index, layer in enumerate(found):
        own = f"{name}[{index}]"
        checks.check_tensor(own, layer)
        checks.check_device(own, layer, found[0], f"{name}[0]")
        if layer.shape != found[0].shape:
            raise RuntimeError(
                f"{own} has shape {list(layer.shape)}, but {name}[0] has {list(found[0].shape)}"
            )
        if layer.dtype not in KERNEL_DTYPES and not layer.is_complex():
            raise RuntimeError(f"{own} must have 16, 32 or 64-bit floats, got {layer.dtype}")
    return found


def check_count(count: int, expected: int, why: str, name: str = "layers") -> None:
    if count != expected:
        fault = f"{name}[{count}] is missing"
        fault = f"{name}[{expected}] has no weight" if count > expected else fault
        raise RuntimeError(f"{name} holds {count} tensors, but {why}: {fault}")


def _check(norm: str, layers: Sequence[Tensor], weights: Tensor, mask: Tensor | None) -> None:
    first = layers[0]
    checks.check_tensor("weights", weights)
    checks.check_device("weights", weights, first, "layers[0]")
    if weights.dim() not in (1, 2):
        raise ValueError(f"weights must be (L) or (L, M), got {list(weights.shape)}")
    check_count(len(layers), weights.shape[0], f"weights has shape {list(weights.shape)}")
    is_complex = result_dtype(layers).is_complex
    if not (weights.is_floating_point() or (is_complex and weights.is_complex())):
        raise RuntimeError(f"weights must have a floating-point dtype, got {weights.dtype}")
    if is_complex and norm != "none":
        raise RuntimeError("do_layer_norm needs layers of real numbers")
    if first.dim() == 0 and (norm != "none" or mask is not None):
        raise ValueError("layers[0] must have at least one dimension, for a norm or a mask")
    if mask is not None:
        checks.check_tensor("mask", mask)
        checks.check_device("mask", mask, first, "layers[0]")
        if mask.is_floating_point() or mask.is_complex():
            raise RuntimeError(f"mask must have a bool or integer dtype, got {mask.dtype}")
        if mask.shape != first.shape[:-1]:
            raise RuntimeError(
                f"mask must have shape {list(first.shape[:-1])}, a flag for each token of "
                f"layers[0] {list(first.shape)}; got {list(mask.shape)}"
            )


def mix(
    layers: list[Tensor],
    weights: Tensor,
    norm: str = "none",
    mask: Tensor | None = None,
    owner: object = None,
) -> Any:
    """Takes what `as_layers` gave. Gives a tensor for (L) weights, and a tuple for (L, M)."""
    _check(norm, layers, weights, mask)
    dtype = compute_dtype(result_dtype(layers))
    if dtype == torch.float64:  # a kernel widens only 16 bits
        layers = [layer.double() for layer in layers]
    matrix = (weights if weights.dim() == 2 else weights[:, None]).to(dtype)
    if matrix.shape[1] == 0:
        return ()
    tensors = (matrix, None if mask is None else mask.bool(), *layers)
    route = routing.choose(tensors, matrix)
    call = Mix(norm, len(layers), matrix.shape[1])
    if route.backend == "triton" and not (routing.is_captured() or call.is_empty(tensors)):
        route = call.refine(route, tensors, routing.needs_gradient(tensors))
    routing.announce(owner, route)
    results = differentiable.run(route, call, tensors)
    return tuple(results) if weights.dim() == 2 else results[0]


class Mix(Call):
    OP, FAMILY = "layer_mix", "mix"

    def __init__(self, norm: str, sources: int, outputs: int) -> None:
        self.norm, self.sources, self.outputs = norm, sources, int(outputs)

    def names(self) -> Sequence[str]:
        return ["weights", "mask", *(f"layers[{i}]" for i in range(self.sources))]

    def is_empty(self, tensors: Tensors) -> bool:
        return bool(tensors[2].numel() == 0)

    def reference(self, tensors: Tensors) -> Tensors:
        return reference.forward(self.norm, tensors[2:], *tensors[:2])

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        return self.launchers(route).forward(self.norm, tensors[2:], *tensors[:2], save)

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        """An output that gets no gradient is left out, with its column of the weights."""
        weights, mask, *layers = tensors
        given = [j for j, grad in enumerate(incoming) if grad is not None]
        whole = len(given) == len(incoming)
        used = weights if whole else torch.stack([weights[:, j] for j in given], 1)
        grads = [t.new_empty(t.shape) if needs[i] else None for i, t in enumerate(layers, 2)]
        arguments = (self.norm, layers, used, mask, reserve, [incoming[j] for j in given], grads)
        compiled_for = (self.outputs,) if route.backend == "triton" else ()
        grad_weights = self.launchers(route).backward(*arguments, needs[0], *compiled_for)
        if grad_weights is not None and not whole:
            columns, zeros = iter(grad_weights.unbind(1)), weights.new_zeros(self.sources)
            grad_weights = torch.stack([zeros if g is None else next(columns) for g in incoming], 1)
        return grad_weights, None, *grads

    def refine(self, route: Route, tensors: Tensors, train: bool) -> Route:
        chosen: Route = choice.trials("mix").choose(route, self.norm, tensors, train)
        return chosen

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        return list(tensors[2:]), tensors[0], tensors[1], self.norm

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Call, Tensors]:
        layers, weights, mask, norm = arguments
        if norm not in NORMS:
            raise ValueError(f"norm must be one of {', '.join(NORMS)}; got {norm!r}")
        if weights.dim() != 2 or weights.shape[1] == 0:
            raise ValueError(f"weights must be (L, M), got {list(weights.shape)}")
        return cls(norm, len(layers), weights.shape[1]), (weights, mask, *as_layers(layers))

    def validate(self, tensors: Tensors) -> None:
        weights, mask, *layers = tensors
        _check(self.norm, layers, weights, mask)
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


library.register(Mix, "Tensor[] layers, Tensor weights, Tensor? mask, str norm", "Tensor[]")

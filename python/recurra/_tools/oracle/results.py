"""The results and gradients of a module, whatever the structure of its arguments."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def leaves(value: Any) -> list[Tensor]:
    """The floating-point tensors in a module's arguments or results."""
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, Tensor):
        return [value]
    return [leaf for part in value or () for leaf in leaves(part)]


def map_tensors(function: Any, value: Any) -> Any:
    """`value` with `function` applied to each of its `leaves`."""
    if isinstance(value, PackedSequence):
        data = function(value.data)
        return PackedSequence(data, *value.to(data.device)[1:])
    if isinstance(value, Tensor):
        return function(value)
    return None if value is None else tuple(map_tensors(function, part) for part in value)


def evaluate(
    module: torch.nn.Module, arguments: Any, dtype: torch.dtype, device: str = "cpu"
) -> dict[str, Tensor]:
    """A copy of the module's results, with and without autograd, and all its gradients."""
    module = copy.deepcopy(module).to(device, dtype)
    arguments = map_tensors(lambda t: t.detach().to(device, dtype).requires_grad_(), arguments)
    with torch.no_grad():
        found = {f"result {i} (no_grad)": t for i, t in enumerate(leaves(module(*arguments)))}
    results = leaves(module(*arguments))
    found |= {f"result {i}": t.detach() for i, t in enumerate(results)}
    generator = torch.Generator().manual_seed(0)
    # Multiples of 1/16, which every dtype holds exactly.
    incoming = [(torch.randint(-32, 33, t.shape, generator=generator) / 16).to(t) for t in results]
    sources = {f"argument {i}": t for i, t in enumerate(leaves(arguments))}
    sources |= dict(module.named_parameters())
    grads = torch.autograd.grad(results, list(sources.values()), incoming)
    return found | {f"gradient of {name}": grad for name, grad in zip(sources, grads, strict=True)}

"""The Python loop over a cell. It is what `Recurrent` means, and runs whatever is not fused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from recurra._cell.structure import Form, flatten, unflatten
from recurra._compat import is_any_autocast_enabled


class Request(NamedTuple):
    """A call whose arguments have been checked. Its inputs and masks have time first."""

    cell: Module
    forms: Form  # of (inputs, state, *context)
    inputs: Sequence[Tensor]
    states: Mapping[str, Tensor]
    context: Sequence[Tensor]
    lengths: Tensor | None
    cuts: Tensor | None  # (T, B): where the state is zeroed before the step
    reverse: bool
    given_context: Sequence[Any] = ()  # as the cell takes it


def gives_state_alone(cell: Module) -> bool:
    """As torch's cells do, and those that derive from their base and have no `forward` of their
    own."""
    return isinstance(cell, torch.nn.RNNCellBase) and type(cell).forward.__module__.startswith(
        ("torch.", "recurra.")
    )


def call_cell(cell: Module, x: Any, state: Any, *context: Any) -> Any:
    """Gives the output and the new state."""
    found = cell(x, state, *context)
    if gives_state_alone(cell):
        return (found if isinstance(found, Tensor) else found[0]), found
    if not isinstance(found, (tuple, list)) or len(found) != 2:
        given = f"{len(found)} values" if isinstance(found, (tuple, list)) else type(found).__name__
        raise TypeError(f"cell must return (output, state), got {given}")
    return found


def check_states(old: Sequence[Tensor], new: Mapping[str, Tensor], autocast: bool) -> None:
    """Under autocast, a state may take the dtype of the cell's products."""
    if len(old) != len(new):
        raise ValueError(f"state has {len(old)} tensors, but the cell returned {len(new)}")
    for before, (name, after) in zip(old, new.items(), strict=True):
        if before.shape != after.shape:
            shapes = f"from {list(before.shape)} to {list(after.shape)}"
            raise ValueError(f"the cell changes the shape of {name} {shapes}")
        cast = autocast and before.is_floating_point() and after.is_floating_point()
        if before.dtype != after.dtype and not cast:
            raise ValueError(
                f"the cell changes the dtype of {name} from {before.dtype} to {after.dtype}"
            )


def real_tokens(lengths: Tensor, steps: int) -> Tensor:
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


def cuts_of(reset: Tensor, lengths: Tensor | None, reverse: bool) -> Tensor:
    """In reverse a boundary is met a step earlier, and none lies beyond a sequence's end."""
    if not reverse:
        return reset
    reset = reset if lengths is None else reset & real_tokens(lengths, reset.shape[0])
    return torch.cat([reset, torch.zeros_like(reset[:1])]).roll(-1, 0).narrow(0, 0, reset.shape[0])


def _along(mask: Tensor, tensor: Tensor) -> Tensor:
    return mask.reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim()))


def without_padding(x: Tensor, real: Tensor) -> Tensor:
    """The padding becomes a copy of a real token, with which a cell's work stays finite. Zero
    would not do for a logarithm."""
    longest = real[0].to(torch.uint8).argmax(0, keepdim=True)
    token = x[0].detach().index_select(0, longest).where(real[0].any(), x.new_ones(()))
    return x.where(_along(real, x), token)


def run(request: Request) -> tuple[Any, Any]:
    """Gives the outputs with time first, and the last state."""
    cell, (_, (input_form, state_form, *_)), inputs, given, _, lengths, cuts, reverse, context = (
        request
    )
    steps, states, real = inputs[0].shape[0], list(given.values()), None
    if lengths is not None:
        real = real_tokens(lengths, steps)
        inputs = [without_padding(x, real) for x in inputs]
    xs, gathered = [x.unbind() for x in inputs], []
    for t in reversed(range(steps)) if reverse else range(steps):
        old = states if cuts is None else [s.masked_fill(_along(cuts[t], s), 0) for s in states]
        if real is not None:  # a step that does not count must reach no gradient
            old = [s.where(_along(real[t], s), s.detach()) for s in old]
        x = unflatten(input_form, [own[t] for own in xs])
        output, state = call_cell(cell, x, unflatten(state_form, old), *context)
        outputs: dict[str, Tensor] = {}
        updates: dict[str, Tensor] = {}
        output_form, state_form = (
            flatten("output", output, outputs),
            flatten("state", state, updates),
        )
        check_states(old, updates, is_any_autocast_enabled())
        found, new = list(outputs.values()), list(updates.values())
        if real is not None:
            found = [y.masked_fill(~_along(real[t], y), 0) for y in found]
            new = [
                a.where(_along(real[t], a), b.to(a.dtype)) for a, b in zip(new, states, strict=True)
            ]
        states = new
        gathered.append(found)
    stacked = [torch.stack(own) for own in zip(*gathered[:: -1 if reverse else 1], strict=True)]
    return unflatten(output_form, stacked), unflatten(state_form, states)

"""One recurrent layer as a loop of torch operations, differentiated by autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from recurra._core.dtypes import compute_dtype
from recurra._recurrence import definitions
from recurra._recurrence.config import (
    JOINT,
    LSTM,
    CellOptions,
    Masks,
    Result,
    RNNConfig,
    Weights,
)

# (h,) or (h, c)
State = tuple[Tensor, ...]


def _normalised(x: Tensor, groups: int, gain: Any, bias: Any, eps: float) -> Tensor:
    x = x.unflatten(-1, (groups, x.shape[-1] // groups))
    x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return torch.addcmul(bias, x.flatten(-2), gain)


def _clipped(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(-limit, limit)


def _lstm(x: Tensor, r: Tensor, state: State, w: Weights, options: CellOptions) -> State:
    gates = x + r
    if options.norm:
        groups = 1 if options.norm == JOINT else 4
        gates = _normalised(gates, groups, w.norm_weight, w.norm_bias, options.eps)
    (c, o), _ = definitions.remember(gates.chunk(4, -1), state[1])
    if options.norm == JOINT:
        c = _normalised(c, 1, w.cell_norm_weight, w.cell_norm_bias, options.eps)
    (h, c), _ = definitions.show(c, o, options.cell_clip, options.output_tanh)
    return h if w.hr is None else _clipped(linear(h, w.hr), options.proj_clip), c


def next_state(config: RNNConfig, x: Tensor, r: Tensor, state: State, w: Weights) -> State:
    """Takes x = W_ih input + b_ih, r = W_hh h + b_hh and the state, and gives the next state."""
    options, gates = config.options, config.cell.gates
    if config.kind == LSTM:
        return _lstm(x, r, state, w, options)

    def norm(sums: Any, first: int) -> Any:
        if w.norm_weight is None or w.norm_bias is None:
            return sums
        own = slice(first * config.hidden_size, (first + len(sums)) * config.hidden_size)
        groups = 1 if options.norm == JOINT else len(sums)
        found = _normalised(
            torch.cat(sums, -1), groups, w.norm_weight[own], w.norm_bias[own], options.eps
        )
        return found.chunk(len(sums), -1)

    cell = definitions.WITHOUT_C[config.kind]
    return tuple(cell(x.chunk(gates, -1), r.chunk(gates, -1), state[0], norm)[0])


class _Step(NamedTuple):
    """A step with fewer rows than the batch leaves the other rows' state as it is."""

    x: Tensor
    live: Tensor | None  # (B, 1), as `cut` is
    cut: Tensor | None  # whether the state is zeroed first
    kept: Tensor | None  # this direction's part of the zoneout mask


def _advance(
    config: RNNConfig, step: _Step, old: State, w: Weights, dropout: Tensor | None
) -> State:
    rows = step.x.shape[0]
    if step.cut is not None:
        old = tuple(part.masked_fill(step.cut[:rows], 0) for part in old)
    entering = old[0] if dropout is None else old[0] * dropout[:rows]
    new = next_state(config, step.x, linear(entering, w.hh, w.bias_hh), old, w)
    if step.kept is None and not config.options.zoneout:
        return new
    shares: Sequence[Any] = [config.options.zoneout] * len(old)
    if step.kept is not None:
        shares = step.kept.to(step.x.dtype).split([part.shape[-1] for part in old], -1)
    return tuple(k * a + (1 - k) * b for k, a, b in zip(shares, old, new, strict=True))


def _scan(
    config: RNNConfig, steps: Sequence[_Step], state: State, w: Weights, dropout: Tensor | None
) -> tuple[list[Tensor], State]:
    outputs = []
    for step in steps:
        rows = step.x.shape[0]
        everyone = rows == state[0].shape[0]
        old = state if everyone else tuple(part[:rows] for part in state)
        if step.live is not None:  # a finished sequence's state must not reach a gradient
            old = tuple(part.where(step.live, 0) for part in old)
        new = _advance(config, step, old, w, dropout)
        outputs.append(new[0] if step.live is None else new[0].where(step.live, 0))
        if step.live is not None:
            new = tuple(a.where(step.live, b) for a, b in zip(new, state, strict=True))
        elif not everyone:
            new = tuple(torch.cat([a, b[rows:]]) for a, b in zip(new, state, strict=True))
        state = new
    return outputs, state


def _cuts(reset: Tensor, live: Tensor | None, sizes: list[int] | None, reverse: bool) -> Tensor:
    """In reverse a boundary is met a step earlier, and none lies beyond a sequence's end."""
    reset = reset[..., None]
    if not reverse:
        return reset
    if sizes is not None:
        rows = torch.arange(sizes[0], device=reset.device)
        live = (rows < torch.tensor(sizes, device=reset.device)[:, None])[..., None]
    reset = reset if live is None else reset & live
    return torch.cat([reset[1:], torch.zeros_like(reset[:1])])


def forward(
    config: RNNConfig,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    masks: Masks,
) -> Result:
    """Takes the forms that `RNNConfig` describes. An absent state is zero."""
    dtype, wide = input.dtype, compute_dtype(input.dtype)
    input, live = input.to(wide), None
    batch = config.batch_size(input, masks.batch_sizes)
    sizes = None if masks.batch_sizes is None else masks.batch_sizes.tolist()
    if masks.lengths is not None:
        times = torch.arange(input.shape[0], device=input.device)
        live = (times[:, None] < masks.lengths)[..., None]
        input = input.where(live, 0)

    def own(given: Tensor, direction: int) -> Tensor:
        return (given if config.single_step else given[direction]).to(wide)

    def start(given: Tensor | None, width: int, direction: int) -> Tensor:
        return input.new_zeros(batch, width) if given is None else own(given, direction)

    def by_step(tensor: Tensor, packed: bool) -> Sequence[Tensor]:
        if config.single_step:
            return [tensor]
        return tensor.split(sizes) if packed else tensor.unbind()

    outputs, finals = [], []
    for direction, w in enumerate(config.by_direction([weight.to(wide) for weight in weights])):
        state: State = (start(h0, config.state_size, direction),)
        if config.cell.has_c:
            state += (start(c0, config.hidden_size, direction),)
        xs = by_step(linear(input, w.ih, w.bias_ih), sizes is not None)
        absent: Sequence[Any] = [None] * len(xs)
        lives, cuts, kept = absent if live is None else live.unbind(), absent, absent
        if masks.reset is not None:
            cuts = by_step(_cuts(masks.reset, live, sizes, direction == 1), False)
        if masks.zoneout_mask is not None:
            flags = masks.zoneout_mask.chunk(config.directions, -1)[direction]
            kept = by_step(flags, sizes is not None)
        steps = [_Step(*parts) for parts in zip(xs, lives, cuts, kept, strict=True)]
        dropout = None if masks.dropout_mask is None else own(masks.dropout_mask, direction)
        order = -1 if direction else 1
        hs, state = _scan(config, steps[::order], state, w, dropout)
        if config.single_step:
            return None, state[0].to(dtype), state[1].to(dtype) if config.cell.has_c else None
        outputs.append(torch.stack(hs[::order]) if sizes is None else torch.cat(hs[::order]))
        finals.append(state)
    h, *c = (torch.stack(parts).to(dtype) for parts in zip(*finals, strict=True))
    return torch.cat(outputs, -1).to(dtype), h, c[0] if c else None

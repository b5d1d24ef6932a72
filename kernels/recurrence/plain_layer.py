"""The launch plan of the commonest call: a persistent forward pass with no lengths and no masks.

It launches what `strategies.Persistent` would, and the same binary. The arguments are laid out once
for each signature, with a slot for each tensor, so a call only allocates and fills the slots.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._core.caches import planned
from recurra._core.dtypes import compute_dtype
from recurra._core.precision import switches
from recurra._recurrence.config import Result, RNNConfig, uses_tf32
from recurra._recurrence.gemm import planned_mm, tf32_override

from ..common.arguments import null, slot
from ..common.cards import Card
from ..common.launch import card_of, run
from . import persistent, step, strategies


class PlainLayer:
    """It holds no tensor of a call, so any thread may run it."""

    def __init__(
        self, plan: strategies.Sequences, config: RNNConfig, shape: torch.Size, dtype: torch.dtype
    ) -> None:
        (steps, batch, features), device = shape, plan.forward.device
        tokens, width, directions = steps * batch, config.hidden_size, config.directions
        self.bidirectional, self.has_c = config.bidirectional, config.cell.has_c
        self.counters, self.override = plan.counters, tf32_override(config, dtype)
        self.no_state, self.no_reserve = null(dtype, device), null(compute_dtype(dtype), device)
        self.gates = (tokens, config.cell.gates * width)
        self.rows = ((tokens, features), (features, 1))
        self.transposed = ((features, self.gates[1]), (1, features))
        self.state, self.output = (directions, batch, width), (steps, batch, directions * width)

        reserve, h0, c0, h_n, c_n, counters, exchange, x_gates, output, *own = map(slot, range(12))
        given: Any = dict.fromkeys(step.Pointers._fields) | {"reserve": reserve}
        given |= zip(("hh", "bias_ih", "bias_hh") if config.bias else ("hh",), own, strict=False)
        states = persistent.States(h0, c0 if self.has_c else None, h_n, c_n)
        tensors = (step.Pointers(**given), states, None, counters, exchange, x_gates, output)
        self.launches = [(plan.forward, plan.grid, (*tensors, *plan.numbers, steps, batch, tokens))]

    def forward(
        self,
        input: Tensor,
        h0: Tensor | None,
        c0: Tensor | None,
        weights: Sequence[Tensor],
        reserve: Tensor | None,
    ) -> Result:
        """All but the input must be `aligned`."""
        # `as_strided` is quicker than the views that end in it, and sizes than a tuple of them.
        x = input.as_strided(*self.rows) if input.is_contiguous() else input.flatten(0, 1)
        new = input.new_empty
        if self.bidirectional:
            each, x_gates = len(weights) // 2, new(2, *self.gates)
            for direction in range(2):
                ih = weights[direction * each].as_strided(*self.transposed)
                planned_mm(self.override, x, ih, x_gates[direction])
            own: Any = [torch.stack((weights[i], weights[each + i])) for i in range(1, each)]
        else:
            ih, own = weights[0].as_strided(*self.transposed), weights[1:]
            x_gates = planned_mm(self.override, x, ih, new(*self.gates))
        output, h_n = new(*self.output), new(*self.state)
        c_n = new(*self.state) if self.has_c else None
        tensors = (
            self.no_reserve if reserve is None else reserve,
            self.no_state if h0 is None else h0,
            self.no_state if c0 is None else c0,
            h_n,
            c_n,
            input.new_zeros(self.counters, dtype=torch.int64) if self.counters else None,
            new(2, *self.state) if self.counters else None,
            x_gates,
            output,
            *own,
        )
        run(self.launches, None, tensors)
        return output, h_n, c_n


def plan_for(strategy: str, config: RNNConfig, input: Tensor) -> PlainLayer | None:
    """None if the layer runs stepwise."""
    device = input.device
    return _plan(strategy, config, input.shape, input.dtype, device, card_of(device), switches())


@planned
def _plan(
    strategy: str,
    config: RNNConfig,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    card: Card,
    _switches: Hashable,
) -> PlainLayer | None:
    tf32 = uses_tf32(config, dtype)
    found = strategies.sequences(strategy, config, shape[-2], dtype, tf32, device, card)
    return PlainLayer(found, config, shape, dtype) if found else None

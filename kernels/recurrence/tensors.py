"""One recurrent layer's tensors, laid out as step.py describes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._recurrence.config import Masks, RNNConfig, uses_tf32
from recurra._recurrence.hoisting import Hoisted

from ..common.arguments import aligned
from . import step


class LayerTensors(Hoisted):
    def __init__(
        self,
        config: RNNConfig,
        input: Tensor,
        weights: Sequence[Tensor],
        masks: Masks,
        reserve: Tensor | None,
    ) -> None:
        super().__init__(config, input, weights, masks)
        self.device, self.tf32 = input.device, uses_tf32(config, self.dtype)
        own: Any = self.weights[0][1:]
        if config.bidirectional:
            pairs: Any = zip(own, self.weights[1][1:], strict=True)
            own = [None if pair[0] is None else torch.stack(pair) for pair in pairs]
        _, lengths, reset, dropout_mask, zoneout_mask = masks
        if reset is not None or zoneout_mask is not None:
            reset, zoneout_mask = self._resets(reset), self._flags(zoneout_mask)
        given = (*own, lengths, reset, dropout_mask, zoneout_mask, reserve)
        self.given = step.Pointers._make([t if t is None else aligned(t) for t in given])

    def _flags(self, flags: Tensor | None) -> Any:
        # Triton 3.6 cannot compile a float64 product that depends on bytes.
        return flags.int() if flags is not None and self.dtype == torch.float64 else flags

    def _real_packed_tokens(self, sizes: list[int]) -> Tensor:
        """(T, B). A graph can capture these fills, but not a copy from the host."""
        real = self.x.new_ones(self.steps, self.batch, dtype=torch.bool)
        for t in range(1, self.steps):
            if sizes[t] < sizes[t - 1]:
                real[t:, sizes[t] : sizes[t - 1]].zero_()
        return real

    def _resets(self, reset: Tensor | None) -> Any:
        """The reverse direction reads one step beyond a sequence's last."""
        if reset is not None and self.config.bidirectional:
            if self.batch_sizes is not None:
                reset = reset & self._real_packed_tokens(self.batch_sizes.tolist())
            elif self.lengths is not None:
                reset = reset & self.real_tokens(self.lengths)
        return self._flags(reset)

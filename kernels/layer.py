"""One recurrent layer's tensors, laid out as step.py describes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._spec.hoisting import Hoisted, dense
from recurra._spec.precision import uses_tf32
from recurra._spec.recurrence import Extras, Spec

from . import step, tuning


class Layer(Hoisted):
    def __init__(
        self,
        spec: Spec,
        input: Tensor,
        weights: Sequence[Tensor],
        extras: Extras,
        reserve: Tensor | None,
    ) -> None:
        super().__init__(spec, input, weights, extras)
        self.constants = tuning.layer_constants(spec, self.dtype, uses_tf32(spec, self.dtype))
        stacked = (self._stacked(each) for each in list(zip(*self.weights, strict=True))[1:])
        masks = (
            self._resets(extras.reset),
            dense(extras.dropout_mask),
            self._flags(extras.zoneout_mask),
        )
        self.given = step.Layer(*stacked, self.lengths, *masks, dense(reserve))  # type: ignore[call-arg]

    @staticmethod
    def _stacked(weights: tuple[Any, ...]) -> Any:
        return (
            dense(weights[0]) if len(weights) == 1 or weights[0] is None else torch.stack(weights)
        )

    def _flags(self, flags: Tensor | None) -> Any:
        # Triton 3.6 cannot compile a float64 product that depends on bytes.
        return dense(flags.int() if flags is not None and self.dtype == torch.float64 else flags)

    def _real_packed_tokens(self, sizes: list[int]) -> Tensor:
        """(T, B). A graph can capture these fills, but not a copy from the host."""
        real = self.x.new_ones(self.steps, self.batch, dtype=torch.bool)
        for t in range(1, self.steps):
            if sizes[t] < sizes[t - 1]:
                real[t:, sizes[t] : sizes[t - 1]].zero_()
        return real

    def _resets(self, reset: Tensor | None) -> Any:
        """The reverse direction reads one step beyond a sequence's last."""
        if reset is not None and self.spec.bidirectional:
            if self.batch_sizes is not None:
                reset = reset & self._real_packed_tokens(self.batch_sizes.tolist())
            elif self.lengths is not None:
                reset = reset & self.real_tokens(self.lengths)
        return self._flags(reset)

"""One recurrent layer's tensors, laid out as step.py describes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._spec import compute_dtype, readable
from recurra._spec.recurrence import Extras, Spec

from . import step, tuning


def dense(tensor: Tensor | None) -> Any:
    return None if tensor is None else readable(tensor).contiguous()


class Layer:
    """What the two passes of a call, and all strategies, have in common."""

    def __init__(
        self,
        spec: Spec,
        input: Tensor,
        weights: Sequence[Tensor],
        extras: Extras,
        reserve: Tensor | None,
    ) -> None:
        self.spec, self.dtype, self.wide = spec, input.dtype, compute_dtype(input.dtype)
        self.x = input.resolve_neg().reshape(-1, spec.input_size)
        self.weights, self.batch_sizes = spec.by_direction(weights), extras.batch_sizes
        self.tokens, self.batch = self.x.shape[0], spec.batch_size(input, self.batch_sizes)
        self.steps = (
            self.tokens // self.batch if self.batch_sizes is None else len(self.batch_sizes)
        )
        self.sizes = (self.steps, self.batch, self.tokens)
        self.lengths = dense(extras.lengths)
        self.constants = tuning.layer_constants(
            spec, self.dtype, tuning.uses_tf32(spec, self.dtype)
        )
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

    def _resets(self, reset: Tensor | None) -> Any:
        """The reverse direction reads one step beyond a sequence's last."""
        if reset is not None and self.spec.bidirectional:
            if self.batch_sizes is not None:
                reset = reset & self.real_tokens(self.packed_timeline()[0])
            elif self.lengths is not None:
                reset = reset & self.real_tokens(self.lengths)
        return self._flags(reset)

    def real_tokens(self, lengths: Tensor) -> Tensor:
        """(T, B)"""
        return torch.arange(self.steps, device=self.x.device)[:, None] < lengths

    def packed_timeline(self) -> tuple[Tensor, Tensor]:
        """The lengths, and each step's first token, on the device. A graph cannot capture this."""
        sizes: Any = self.batch_sizes
        lengths = torch.searchsorted(-sizes, -torch.arange(self.batch, device="cpu"))
        # Each begins at an even place, because Triton compiles again for another alignment.
        both = torch.cat([lengths, lengths[: self.batch % 2], sizes.cumsum(0) - sizes])
        both = both.to(self.x.device, non_blocking=True)
        return both[: self.batch], both[-self.steps :]

    def new(self, *shape: int) -> Tensor:
        """For a kernel to write each real token's part of."""
        return self.x.new_empty(shape) if self.lengths is None else self.x.new_zeros(shape)

    def per_token(self, width: int) -> Tensor:
        return self.new(self.spec.directions, self.tokens, width)

    def new_state(self, width: int) -> Tensor:
        return self.x.new_empty(self.spec.state_shape(self.batch, width))

    def wide_state(self, given: Tensor | None, width: int, *copies: int) -> Tensor:
        """A buffer that a kernel may overwrite."""
        shape = (*copies, *self.spec.state_shape(self.batch, width))
        state = self.x.new_empty(shape, dtype=self.wide)
        return state.zero_() if given is None else state.copy_(given)

    def product(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """a @ b, never in TF32 where the module that is replaced would not use it."""
        out = a.new_empty(a.shape[0], b.shape[1]) if out is None else out
        matmul: Any = torch.backends.cuda.matmul
        loose = a.dtype == torch.float32 and matmul.fp32_precision == "tf32"
        if loose and not tuning.allows_tf32(self.spec):
            return out.copy_(torch.mm(a.double(), b.double()))
        # With `out`, autocast stays away: it may be on around a float32 layer's backward pass.
        return torch.mm(a, b, out=out)

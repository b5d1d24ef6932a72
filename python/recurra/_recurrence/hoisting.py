"""What a recurrent layer does on a GPU outside its time loop, whichever backend has that loop.

The input product and the weights' gradients are single torch products.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from recurra._core.caches import planned
from recurra._core.dtypes import compute_dtype, dense
from recurra._recurrence.config import NORM_NAMES, Masks, RNNConfig, Weights
from recurra._recurrence.gemm import addmm, mm

# (h, c), or their gradients; an absent one is None.
State = tuple[Any, Any]


class Gradients(NamedTuple):
    """Of the tokens. The rows of padding are never written."""

    output: Any  # given
    x_gates: Any
    h_gates: Any  # the same tensor as x_gates if SUMS_GATES
    entered: Any  # (D, N, P): what W_hh multiplied, if the reserve does not have that


class Others(NamedTuple):
    """What only a projection or a norm leaves for the weights' gradients."""

    d_projected: Any = None
    unprojected: Any = None
    d_norms: Any = None


@planned
def _directions(config: RNNConfig) -> list[Callable[[Sequence[Any]], Any]]:
    """`RNNConfig.by_direction`, worked out once. Each takes the flat weights and then a None."""
    positions: Any = range(len(config.weight_shapes()))
    found = config.by_direction(positions)
    return [itemgetter(*(-1 if i is None else i for i in own)) for own in found]


@planned
def _roles(config: RNNConfig) -> list[tuple[str, int]]:
    """For each of the flat weights, its field of `Weights` and its direction."""
    positions: Any = range(len(config.weight_shapes()))
    found = {
        position: (name, direction)
        for direction, own in enumerate(config.by_direction(positions))
        for name, position in own._asdict().items()
    }
    return [found[position] for position in positions]


class Hoisted:
    """What the two passes of a call have in common."""

    def __init__(
        self, config: RNNConfig, input: Tensor, weights: Sequence[Tensor], masks: Masks
    ) -> None:
        self.config, self.masks, self.shape, self.dtype = config, masks, input.shape, input.dtype
        self.wide, self.batch_sizes = compute_dtype(self.dtype), masks.batch_sizes
        self.x = input.resolve_neg().reshape(-1, config.input_size)
        flat = (*weights, None)
        self.weights = [Weights._make(own(flat)) for own in _directions(config)]
        self.tokens, self.batch = self.x.shape[0], config.batch_size(input, self.batch_sizes)
        self.steps = (
            self.tokens // self.batch if self.batch_sizes is None else len(self.batch_sizes)
        )
        self.sizes = (self.steps, self.batch, self.tokens)
        self.lengths = dense(masks.lengths)

    def real_tokens(self, lengths: Tensor) -> Tensor:
        """(T, B)"""
        return torch.arange(self.steps, device=self.x.device)[:, None] < lengths

    def packed_timeline(self) -> tuple[Tensor, Tensor]:
        """The lengths, and each step's first token, on the device. A graph cannot capture this."""
        sizes = cast(Tensor, self.batch_sizes).numpy()  # torch's ops would take four times as long
        lengths = np.searchsorted(-sizes, np.arange(0, -self.batch, -1))
        # Each begins at an even place, because Triton compiles again for another alignment.
        joined = np.concatenate([lengths, lengths[: self.batch % 2], sizes.cumsum() - sizes])
        both = torch.from_numpy(joined).to(self.x.device, non_blocking=True)
        return both[: self.batch], both[-self.steps :]

    def new(self, *shape: int) -> Tensor:
        """For a kernel to write each real token's part of."""
        return self.x.new_empty(shape) if self.lengths is None else self.x.new_zeros(shape)

    def per_token(self, width: int) -> Tensor:
        return self.new(self.config.directions, self.tokens, width)

    def new_state(self, width: int) -> Tensor:
        return self.x.new_empty(self.config.state_shape(self.batch, width))

    def wide_state(self, given: Tensor | None, width: int, *copies: int) -> Tensor:
        """A buffer that a kernel may overwrite."""
        shape = (*copies, *self.config.state_shape(self.batch, width))
        state = self.x.new_empty(shape, dtype=self.wide)
        return state.zero_() if given is None else state.copy_(given)

    def product(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """a @ b, with TF32 as in the module that is replaced."""
        return mm(self.config, a, b, a.new_empty(a.shape[0], b.shape[1]) if out is None else out)

    def input_gates(self) -> Tensor:
        config = self.config
        x_gates = self.x.new_empty(
            config.directions, self.tokens, config.cell.gates * config.hidden_size
        )
        for direction, own in enumerate(self.weights):
            self.product(self.x, own.ih.t(), x_gates[direction])
        return x_gates

    def new_output(self) -> Tensor | None:
        width = self.config.directions * self.config.state_size
        return None if self.config.single_step else self.new(*self.shape[:-1], width)

    def backward(
        self,
        loop: Callable[[Gradients, State, State], tuple[State, Others]],
        reserve: Tensor,
        incoming: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        """From the gradients of (output, h_n, c_n), the needed ones of (input, h0, c0, *weights).

        `loop` takes the tokens' gradients to fill, the last state's, and which of h0's and c0's
        are needed.
        """
        config, masks = self.config, self.masks
        hidden, state, dtype = config.hidden_size, config.state_size, self.dtype
        d_x_gates = self.per_token(config.cell.gates * hidden)
        d_h_gates = (
            d_x_gates if config.cell.sums_gates else self.per_token(config.cell.gates * hidden)
        )
        as_saved = dtype == self.wide and masks.lengths is None and masks.dropout_mask is None
        entered = None if as_saved else self.per_token(state)
        grads = Gradients(dense(incoming[0]), d_x_gates, d_h_gates, entered)
        d_state, others = loop(grads, (incoming[1], incoming[2]), (needs[1], needs[2]))

        x = self.x
        if masks.lengths is not None and any(needs[3:]):  # zero times NaN is NaN
            x = x.where(self.real_tokens(masks.lengths).view(-1, 1), 0)
        if entered is None:
            entered = reserve.narrow(2, config.cell.saved * hidden, state)

        d_input = None
        by_input = d_x_gates.unbind()
        by_state = by_input if d_h_gates is d_x_gates else d_h_gates.unbind()
        if needs[0]:
            d_input = self.product(by_input[0], self.weights[0].ih)
            if config.bidirectional:
                addmm(config, by_input[1], self.weights[1].ih, d_input)
            d_input = d_input.view(self.shape)

        sums: dict[int, Tensor] = {}  # an LSTM's two biases have the same gradient

        def weight_gradient(name: str, d: int) -> Tensor:
            if name == "ih":
                return self.product(by_input[d].t(), x)
            if name == "hh":
                return self.product(by_state[d].t(), entered[d])
            if name == "hr":
                return self.product(others.d_projected[d].t(), others.unprojected[d])
            if name in ("bias_ih", "bias_hh"):
                gates = (by_input if name == "bias_ih" else by_state)[d]
                if id(gates) in sums:
                    return sums[id(gates)].clone()
                return sums.setdefault(id(gates), gates.sum(0, dtype=dtype))
            start, size = ((0, 4), (4, 4), (8, 1), (9, 1))[NORM_NAMES.index(name)]
            parts: Tensor = others.d_norms[d].narrow(1, start * hidden, size * hidden)
            return parts.sum(0, dtype=self.wide).to(dtype)

        wanted = zip(_roles(config), needs[3:], strict=True)
        return [d_input, *d_state, *[weight_gradient(*role) if n else None for role, n in wanted]]

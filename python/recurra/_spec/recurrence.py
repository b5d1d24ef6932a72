"""A recurrent call, as every backend takes it.

Letters: T steps, B sequences, D directions, N real tokens; widths I of the input, H of the cell
and P of h, which is H unless there is a projection.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# The numbers are those of CellKind in csrc/recurrence/problem.h.
LSTM, GRU, RNN_TANH, RNN_RELU = range(4)


class Cell(NamedTuple):
    mode: str  # torch's name for it
    gates: int
    saved: int  # values of each unit that the backward pass needs
    has_c: bool = False
    sums_gates: bool = True  # it uses the input and recurrent products only through their sum


CELLS = (
    Cell("LSTM", gates=4, saved=5, has_c=True),
    Cell("GRU", gates=3, saved=4, sums_gates=False),
    Cell("RNN_TANH", gates=1, saved=1),
    Cell("RNN_RELU", gates=1, saved=1),
)
KINDS = {cell.mode: kind for kind, cell in enumerate(CELLS)}

# The fields of a Spec as a plain tuple, which is several times quicker to make.
Description = tuple[int, int, int, int, int, bool, bool, bool, bool]

# (output, h_n, c_n). A single step has no output, and only an LSTM has c.
Result = tuple[Tensor | None, Tensor, Tensor | None]


class Weights(NamedTuple):
    """The tensors of one layer in one direction."""

    ih: Tensor
    hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    hr: Tensor | None


class Spec(NamedTuple):
    """Everything about a recurrent call but its tensors.

    A backend is given one layer, in one of three forms:

    ===========  =========  =====================  =============
    form         input      h0 and h_n (c has H)   output
    ===========  =========  =====================  =============
    padded       (T, B, I)  (D, B, P)              (T, B, D * P)
    packed       (N, I)     (D, B, P)              (N, D * P)
    single step  (B, I)     (B, P)                 none
    ===========  =========  =====================  =============
    """

    kind: int
    input_size: int
    hidden_size: int
    proj_size: int = 0
    layers: int = 1
    bias: bool = True
    bidirectional: bool = False
    batch_first: bool = False
    single_step: bool = False

    @property
    def cell(self) -> Cell:
        return CELLS[self.kind]

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def state_size(self) -> int:
        return self.proj_size or self.hidden_size

    @property
    def weights_per_direction(self) -> int:
        return 2 + 2 * bool(self.bias) + bool(self.proj_size)

    def layer(self, index: int) -> Spec:
        """One layer of the stack, time-major."""
        width = self.directions * self.state_size if index else self.input_size
        return self._replace(input_size=width, layers=1, batch_first=False)

    def weight_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        """torch's names and shapes, in the order of its flat list of weights."""
        gates, state = self.cell.gates * self.hidden_size, self.state_size
        found: list[tuple[str, tuple[int, ...]]] = []
        for layer in range(self.layers):
            width = self.directions * state if layer else self.input_size
            for direction in ("", "_reverse")[: self.directions]:
                end = "" if self.single_step else f"_l{layer}{direction}"
                found += [(f"weight_ih{end}", (gates, width)), (f"weight_hh{end}", (gates, state))]
                if self.bias:
                    found += [(f"bias_ih{end}", (gates,)), (f"bias_hh{end}", (gates,))]
                if self.proj_size:
                    found.append((f"weight_hr{end}", (state, self.hidden_size)))
        return found

    def by_direction(self, flat: Sequence[Tensor]) -> list[Weights]:
        each = self.weights_per_direction
        return [
            Weights(
                flat[at],
                flat[at + 1],
                flat[at + 2] if self.bias else None,
                flat[at + 3] if self.bias else None,
                flat[at + each - 1] if self.proj_size else None,
            )
            for at in range(0, len(flat), each)
        ]

    def batch_size(self, input: Tensor, batch_sizes: Tensor | None) -> int:
        return input.shape[-2] if batch_sizes is None else int(batch_sizes[0])

    def state_shape(self, batch: int, width: int) -> tuple[int, ...]:
        return (batch, width) if self.single_step else (self.layers * self.directions, batch, width)

    def reserve_shape(self, input: Tensor) -> tuple[int, int, int]:
        """What every kernel backend keeps for its backward pass, in the compute dtype.

        A token's row has the cell's saved values, then the h that entered the step.
        """
        tokens = input.shape[0] * input.shape[1] if input.dim() == 3 else input.shape[0]
        return self.directions, tokens, self.cell.saved * self.hidden_size + self.state_size

"""A recurrent call, as every backend takes it.

Letters: T steps, B sequences, D directions, N real tokens; widths I of the input, H of the cell
and P of h, which is H unless there is a projection.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from recurra._core.precision import rnn_allows_tf32

T = TypeVar("T")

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
NONLINEARITIES = {"tanh": RNN_TANH, "relu": RNN_RELU}

# The numbers are those of CellNorm in csrc/recurrence/problem.h.
NO_NORM, PER_GATE, JOINT = range(3)
NORM_NAMES = ("norm_weight", "norm_bias", "cell_norm_weight", "cell_norm_bias")
# A normalised token's inverse deviations of the gates (4), and the mean and that of c. The rest of
# the cache line is unused.
STATISTICS = 16


def norm_count(kind: int, norm: int) -> int:
    """How many of NORM_NAMES a layer has in each direction."""
    return 2 * (norm if kind == LSTM else min(norm, 1))


class CellOptions(NamedTuple):
    """What torch's cells lack. The clips and `output_tanh` are the LSTM's."""

    cell_clip: float | None = None
    proj_clip: float | None = None
    norm: int = NO_NORM
    eps: float = 1e-5
    output_tanh: bool = True
    zoneout: float = 0.0  # the share of the old state that stays, where there is no mask


PLAIN = CellOptions()


class Masks(NamedTuple):
    """The optional tensors of a layer. None of them has a gradient."""

    batch_sizes: Tensor | None = None  # (T), int64, on the CPU; it makes the input a packed one
    lengths: Tensor | None = None  # (B), int64
    reset: Tensor | None = None  # (T, B), or (B) for a single step
    dropout_mask: Tensor | None = None  # like h0, in the compute dtype; it multiplies h for W_hh
    zoneout_mask: Tensor | None = None  # like the input, with a flag for each of `zoned_size`


NO_MASKS = Masks()

# The fields of a RNNConfig as a plain tuple, which is several times quicker to make.
ConfigFields = tuple[int, int, int, int, int, bool, bool, bool, bool, CellOptions]

# (output, h_n, c_n). A single step has no output, and only an LSTM has c.
Result = tuple[Tensor | None, Tensor, Tensor | None]


def grouped(tensors: Sequence[Any]) -> tuple[Tensor, Any, Any, list[Tensor], Masks]:
    """From (input, h0, c0, *weights, *masks)."""
    count = len(NO_MASKS)
    return tensors[0], tensors[1], tensors[2], list(tensors[3:-count]), Masks(*tensors[-count:])


class Weights(NamedTuple):
    """The tensors of one layer in one direction."""

    ih: Tensor
    hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    hr: Tensor | None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    cell_norm_weight: Tensor | None = None
    cell_norm_bias: Tensor | None = None


class RNNConfig(NamedTuple):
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
    options: CellOptions = PLAIN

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
        """Of torch's."""
        return 2 + 2 * bool(self.bias) + bool(self.proj_size)

    @property
    def norms_per_direction(self) -> int:
        return norm_count(self.kind, self.options.norm)

    @property
    def zoned_size(self) -> int:
        """The units of a token that zoneout acts on: for each direction those of h, then of c."""
        return self.directions * (self.state_size + self.cell.has_c * self.hidden_size)

    def layer(self, index: int) -> RNNConfig:
        """One layer of the stack, time-major."""
        width = self.directions * self.state_size if index else self.input_size
        return self._replace(input_size=width, layers=1, batch_first=False)

    def weight_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        """The flat list of weights: torch's, in its order, and then those of the norms."""
        gates, state = self.cell.gates * self.hidden_size, self.state_size
        found: list[tuple[str, tuple[int, ...]]] = []
        norms: list[tuple[str, tuple[int, ...]]] = []
        for layer in range(self.layers):
            width = self.directions * state if layer else self.input_size
            for direction in ("", "_reverse")[: self.directions]:
                end = "" if self.single_step else f"_l{layer}{direction}"
                found += [(f"weight_ih{end}", (gates, width)), (f"weight_hh{end}", (gates, state))]
                if self.bias:
                    found += [(f"bias_ih{end}", (gates,)), (f"bias_hh{end}", (gates,))]
                if self.proj_size:
                    found.append((f"weight_hr{end}", (state, self.hidden_size)))
                for i, name in enumerate(NORM_NAMES[: self.norms_per_direction]):
                    norms.append((name + end, (gates if i < 2 else self.hidden_size,)))
        return found + norms

    def part(self, flat: Sequence[T], index: int, parts: int) -> list[T]:
        """From a flat list, that of one of its layers, or of one of a layer's directions."""
        count = self.layers * self.directions
        each, norms = (
            n * count // parts for n in (self.weights_per_direction, self.norms_per_direction)
        )
        start = each * parts + index * norms
        return [*flat[index * each : (index + 1) * each], *flat[start : start + norms]]

    def by_direction(self, flat: Sequence[Tensor]) -> list[Weights]:
        found, each = [], self.weights_per_direction
        for direction in range(self.directions):
            own = self.part(flat, direction, self.directions)
            biases = (own[2], own[3]) if self.bias else (None, None)
            hr = own[each - 1] if self.proj_size else None
            found.append(Weights(own[0], own[1], *biases, hr, *own[each:]))  # type: ignore[call-arg]
        return found

    def batch_size(self, input: Tensor, batch_sizes: Tensor | None) -> int:
        return input.shape[-2] if batch_sizes is None else int(batch_sizes[0])

    def state_shape(self, batch: int, width: int) -> tuple[int, ...]:
        return (batch, width) if self.single_step else (self.layers * self.directions, batch, width)

    @property
    def reserve_size(self) -> int:
        """What a kernel keeps of a token for its backward pass, in the compute dtype.

        That is the cell's saved values and the h that entered the step; with `proj_clip` the h that
        was clipped; with a norm the normalised gates and the statistics.
        """
        states = 1 if self.options.proj_clip is None else 2
        norm = self.cell.gates * self.hidden_size + STATISTICS if self.options.norm else 0
        return self.cell.saved * self.hidden_size + states * self.state_size + norm

    def reserve_shape(self, input: Tensor) -> tuple[int, int, int]:
        tokens = input.shape[0] * input.shape[1] if input.dim() == 3 else input.shape[0]
        return self.directions, tokens, self.reserve_size


def uses_tf32(config: RNNConfig, dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and rnn_allows_tf32(config.single_step)


def uses_tensor_cores(config: RNNConfig, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 or uses_tf32(config, dtype)

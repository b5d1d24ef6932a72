"""The recurrent layers and cells as functions of their weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from recurra._spec import recurrence as _spec
from recurra.ops import checks as _checks
from recurra.ops import recurrence as _ops
from recurra.ops import validation as _validation

_Input = TypeVar("_Input", Tensor, PackedSequence)


def lstm(
    input: _Input,
    hx: tuple[Tensor, Tensor] | None,
    weights: Sequence[Tensor],
    *,
    num_layers: int = 1,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    bidirectional: bool = False,
) -> tuple[_Input, tuple[Tensor, Tensor]]:
    """What `torch.nn.LSTM` computes: gives `output, (h_n, c_n)`.

    `weights` is flat, in the order of that module's parameters. For each layer and direction it has
    weight_ih, weight_hh, then bias_ih and bias_hh if `bias`, then weight_hr if h is projected.
    Sizes are taken from the weights. `hx=None` is a zero state.
    """
    h, c = _validation.split_state(hx)
    options = (num_layers, bias, batch_first, dropout, training, bidirectional)
    output, h_n, c_n = _layers(_spec.LSTM, input, h, c, weights, *options)
    return output, (h_n, c_n)


def gru(
    input: _Input,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    *,
    num_layers: int = 1,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    bidirectional: bool = False,
) -> tuple[_Input, Tensor]:
    """What `torch.nn.GRU` computes: gives `output, h_n`. The arguments are those of `lstm`."""
    options = (num_layers, bias, batch_first, dropout, training, bidirectional)
    return _layers(_spec.GRU, input, hx, None, weights, *options)[:2]


def rnn(
    input: _Input,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    *,
    num_layers: int = 1,
    nonlinearity: str = "tanh",
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    bidirectional: bool = False,
) -> tuple[_Input, Tensor]:
    """What `torch.nn.RNN` computes: gives `output, h_n`. `nonlinearity` is "tanh" or "relu"."""
    options = (num_layers, bias, batch_first, dropout, training, bidirectional)
    return _layers(_validation.rnn_kind(nonlinearity), input, hx, None, weights, *options)[:2]


def lstm_cell(
    input: Tensor,
    hx: tuple[Tensor, Tensor] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """What `torch.nn.LSTMCell` computes: gives the next `(h, c)`."""
    h, c = _validation.split_state(hx)
    return _step(_spec.LSTM, input, h, c, [weight_ih, weight_hh, bias_ih, bias_hh])[1:]


def gru_cell(
    input: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Tensor:
    """What `torch.nn.GRUCell` computes: gives the next h."""
    return _step(_spec.GRU, input, hx, None, [weight_ih, weight_hh, bias_ih, bias_hh])[1]


def rnn_cell(
    input: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
) -> Tensor:
    """What `torch.nn.RNNCell` computes: gives the next h."""
    kind = _validation.rnn_kind(nonlinearity)
    return _step(kind, input, hx, None, [weight_ih, weight_hh, bias_ih, bias_hh])[1]


def _layers(
    kind: int,
    input: Any,
    h: Tensor | None,
    c: Tensor | None,
    weights: Sequence[Tensor],
    num_layers: int,
    bias: bool,
    batch_first: bool,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Any, Tensor, Tensor]:
    flags = {
        "bias": bias,
        "batch_first": batch_first,
        "training": training,
        "bidirectional": bidirectional,
    }
    for name, flag in flags.items():
        _checks.check_flag(name, flag)
    if not isinstance(num_layers, int):
        raise TypeError(f"num_layers should be of type int, got: {type(num_layers).__name__}")
    if num_layers <= 0:
        raise ValueError("num_layers must be greater than zero")
    _checks.check_probability("dropout", dropout)
    if isinstance(weights, Tensor) or not hasattr(weights, "__iter__"):
        raise TypeError(f"weights must be a sequence of tensors, got {type(weights).__name__}")
    flat = list(weights)
    sizes = _validation.infer_sizes(kind, flat, bias, num_layers * (1 + bidirectional))
    description = (kind, *sizes, num_layers, bias, bidirectional, batch_first, False)
    return _ops.recurrent(description, input, h, c, flat, dropout if training else 0.0)


def _step(
    kind: int, input: Tensor, h: Tensor | None, c: Tensor | None, weights: list[Any]
) -> tuple[None, Tensor, Tensor]:
    input_size, hidden_size, _ = _validation.infer_sizes(kind, weights[:2], False, 1, True)
    return _ops.step(kind, input_size, hidden_size, input, h, c, weights)

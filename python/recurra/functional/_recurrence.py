"""The recurrent layers and cells as functions of their weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from recurra._core import checks
from recurra._recurrence import call, config, validate
from recurra._recurrence.options import CellKeywords, MaskRequest, as_norm, as_options

_Input = TypeVar("_Input", Tensor, PackedSequence)
_Lengths = Tensor | Sequence[int] | None
_DEFAULTS = tuple(CellKeywords())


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
    lengths: _Lengths = None,
    reset: Tensor | None = None,
    cell_clip: float | None = None,
    proj_clip: float | None = None,
    layer_norm: str | None = None,
    layer_norm_eps: float = 1e-5,
    output_tanh: bool = True,
    zoneout: float = 0.0,
    recurrent_dropout: float = 0.0,
) -> tuple[_Input, tuple[Tensor, Tensor]]:
    """What `torch.nn.LSTM` computes: gives `output, (h_n, c_n)`.

    `weights` is flat, in the order of that module's parameters. For each layer and direction it has
    weight_ih, weight_hh, then bias_ih and bias_hh if `bias`, then weight_hr if h is projected.
    Those of `layer_norm` come after all these. Sizes are taken from the weights. `hx=None` is a
    zero state. The arguments from `lengths` on are those of `recurra.nn.LSTM`.
    """
    h, c = validate.split_state(hx)
    options = (num_layers, bias, batch_first, dropout, training, bidirectional)
    own = (cell_clip, proj_clip, layer_norm, layer_norm_eps, output_tanh)
    settings = CellKeywords(*own, zoneout, recurrent_dropout)
    output, h_n, c_n = _layers(
        config.LSTM, input, h, c, weights, *options, lengths, reset, settings
    )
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
    lengths: _Lengths = None,
    reset: Tensor | None = None,
    layer_norm: str | None = None,
    layer_norm_eps: float = 1e-5,
    zoneout: float = 0.0,
    recurrent_dropout: float = 0.0,
) -> tuple[_Input, Tensor]:
    """What `torch.nn.GRU` computes: gives `output, h_n`. The arguments are those of `lstm`."""
    options = (num_layers, bias, batch_first, dropout, training, bidirectional)
    settings = CellKeywords(
        None, None, layer_norm, layer_norm_eps, True, zoneout, recurrent_dropout
    )
    return _layers(config.GRU, input, hx, None, weights, *options, lengths, reset, settings)[:2]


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
    lengths: _Lengths = None,
    reset: Tensor | None = None,
    layer_norm: str | None = None,
    layer_norm_eps: float = 1e-5,
    zoneout: float = 0.0,
    recurrent_dropout: float = 0.0,
) -> tuple[_Input, Tensor]:
    """What `torch.nn.RNN` computes: gives `output, h_n`. `nonlinearity` is "tanh" or "relu"."""
    options = (num_layers, bias, batch_first, dropout, training, bidirectional)
    settings = CellKeywords(
        None, None, layer_norm, layer_norm_eps, True, zoneout, recurrent_dropout
    )
    return _layers(
        validate.rnn_kind(nonlinearity),
        input,
        hx,
        None,
        weights,
        *options,
        lengths,
        reset,
        settings,
    )[:2]


def lstm_cell(
    input: Tensor,
    hx: tuple[Tensor, Tensor] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    reset: Tensor | None = None,
    zoneout: float = 0.0,
    training: bool = True,
    cell_clip: float | None = None,
    layer_norm: str | None = None,
    layer_norm_eps: float = 1e-5,
    output_tanh: bool = True,
    norm_weights: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """What `torch.nn.LSTMCell` computes: gives the next `(h, c)`.

    The keywords are those of `recurra.nn.LSTMCell`; `norm_weights` has the parameters that its
    `layer_norm` adds.
    """
    h, c = validate.split_state(hx)
    weights = [weight_ih, weight_hh, bias_ih, bias_hh, *_as_list("norm_weights", norm_weights)]
    settings = (cell_clip, None, layer_norm, layer_norm_eps, output_tanh, zoneout, 0.0)
    return _step(config.LSTM, input, h, c, weights, reset, training, settings)[1:]


def gru_cell(
    input: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    reset: Tensor | None = None,
    zoneout: float = 0.0,
    training: bool = True,
    layer_norm: str | None = None,
    layer_norm_eps: float = 1e-5,
    norm_weights: Sequence[Tensor] = (),
) -> Tensor:
    """What `torch.nn.GRUCell` computes: gives the next h."""
    weights = [weight_ih, weight_hh, bias_ih, bias_hh, *_as_list("norm_weights", norm_weights)]
    settings = (None, None, layer_norm, layer_norm_eps, True, zoneout, 0.0)
    return _step(config.GRU, input, hx, None, weights, reset, training, settings)[1]


def rnn_cell(
    input: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    reset: Tensor | None = None,
    zoneout: float = 0.0,
    training: bool = True,
    layer_norm: str | None = None,
    layer_norm_eps: float = 1e-5,
    norm_weights: Sequence[Tensor] = (),
) -> Tensor:
    """What `torch.nn.RNNCell` computes: gives the next h."""
    kind = validate.rnn_kind(nonlinearity)
    weights = [weight_ih, weight_hh, bias_ih, bias_hh, *_as_list("norm_weights", norm_weights)]
    settings = (None, None, layer_norm, layer_norm_eps, True, zoneout, 0.0)
    return _step(kind, input, hx, None, weights, reset, training, settings)[1]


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
    lengths: _Lengths,
    reset: Tensor | None,
    settings: CellKeywords,
) -> tuple[Any, Tensor, Tensor]:
    flags = {
        "bias": bias,
        "batch_first": batch_first,
        "training": training,
        "bidirectional": bidirectional,
    }
    for name, flag in flags.items():
        checks.check_flag(name, flag)
    if not isinstance(num_layers, int):
        raise TypeError(f"num_layers should be of type int, got: {type(num_layers).__name__}")
    if num_layers <= 0:
        raise ValueError("num_layers must be greater than zero")
    checks.check_probability("dropout", dropout)
    flat, norm = _as_list("weights", weights), as_norm(settings.layer_norm)
    sizes = validate.infer_sizes(kind, flat, bias, num_layers * (1 + bidirectional), norm=norm)
    options = as_options(kind, sizes[2], settings)
    fields = (kind, *sizes, num_layers, bias, bidirectional, batch_first, False, options)
    random = (settings.zoneout, settings.recurrent_dropout) if training else (0.0, 0.0)
    request = MaskRequest(lengths, reset, *random)
    return call.recurrent(fields, input, h, c, flat, dropout if training else 0.0, None, request)


def _as_list(name: str, weights: Any) -> list[Tensor]:
    if isinstance(weights, Tensor) or not hasattr(weights, "__iter__"):
        raise TypeError(f"{name} must be a sequence of tensors, got {type(weights).__name__}")
    return list(weights)


def _step(
    kind: int,
    input: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    weights: list[Any],
    reset: Tensor | None,
    training: bool,
    settings: tuple[Any, ...],
) -> tuple[None, Tensor, Tensor]:
    sizes = validate.infer_sizes(kind, weights[:2], False, 1, True)[:2]
    if reset is None and len(weights) == 4 and settings == _DEFAULTS:
        return call.step(kind, *sizes, input, h, c, weights)
    checks.check_flag("training", training)
    options = as_options(kind, 0, CellKeywords(*settings))
    if len(weights) != 4 + (count := config.norm_count(kind, options.norm)):
        raise RuntimeError(f"norm_weights must hold {count} tensors, got {len(weights) - 4}")
    request = MaskRequest(None, reset, options.zoneout if training else 0.0)
    return call.step(kind, *sizes, input, h, c, weights, None, options, request)

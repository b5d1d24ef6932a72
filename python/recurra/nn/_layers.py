"""LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import rnn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import has_torch_function

from recurra._compat import has_expanded_weight, layer_weights
from recurra._core import routing
from recurra._recurrence.call import recurrent
from recurra._recurrence.config import KINDS, PLAIN
from recurra._recurrence.cpu import try_module
from recurra._recurrence.options import CellKeywords
from recurra._recurrence.validate import split_state
from recurra.nn._options import WithOptions
from recurra.nn._tracing import divert, is_diverted

Input = TypeVar("Input", Tensor, PackedSequence)
Lengths = Tensor | Sequence[int] | None
_STOCK: dict[str, Any] = {
    "LSTM": rnn.LSTM,
    "GRU": rnn.GRU,
    "RNN_TANH": rnn.RNN,
    "RNN_RELU": rnn.RNN,
}


class _Sequence(WithOptions, rnn.RNNBase):
    def _suffixes(self) -> list[str]:
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [f"_l{layer}{end}" for layer in range(self.num_layers) for end in directions]

    def _run(
        self, input: Any, h: Tensor | None, c: Tensor | None, lengths: Lengths, reset: Tensor | None
    ) -> tuple[Any, Tensor, Tensor]:
        kind, weights, options, request = KINDS[self.mode], layer_weights(self), PLAIN, None
        if self._has_options or lengths is not None or reset is not None:
            options, norms, request = self._asked(kind, lengths, reset)
            weights = [*weights, *norms]
        if (
            has_torch_function(weights)
            and not is_dynamo_compiling()
            and has_expanded_weight(weights)
        ):
            if self._changed() or lengths is not None or reset is not None:
                raise RuntimeError(
                    "call_for_per_sample_grads cannot take recurra's options; use torch.func.vmap"
                )
            return self._on_torch(input, h, c)  # type: ignore[no-any-return]
        fields = (
            kind,
            self.input_size,
            self.hidden_size,
            self.proj_size,
            self.num_layers,
            self.bias,
            self.bidirectional,
            self.batch_first,
            False,
            options,
        )
        dropout = self.dropout if self.training else 0.0
        return recurrent(fields, input, h, c, weights, dropout, self, request)

    def _on_torch(self, input: Any, h: Any, c: Any) -> Any:
        routing.leave_to_stock(self, "call_for_per_sample_grads knows only torch's op")
        if self.mode != "LSTM":
            return *_STOCK[self.mode].forward(self, input, h), None
        output, state = _STOCK[self.mode].forward(self, input, h if h is None else (h, c))
        return output, *state


class LSTM(_Sequence, rnn.LSTM):
    """`torch.nn.LSTM` on fused kernels, with the same arguments, parameters and results.

    Args:
        cell_clip, proj_clip: c, and the projected h, are clamped to plus or minus these.
        layer_norm: "per_gate" normalises each gate's sum by itself. "joint" normalises the four
            together, and also c. Both add gains and biases as parameters.
        layer_norm_eps: joins a norm's variance.
        output_tanh: if false, h = o * c.
        zoneout: the probability that a unit of the state keeps its old value.
        recurrent_dropout: acts on h where it enters W_hh, with one mask for each sequence.

    A call also takes `lengths`, of the sequences in a padded batch, and `reset`, which is true for
    each token before which the state is zeroed.
    """

    def __init__(
        self,
        *args: Any,
        cell_clip: float | None = None,
        proj_clip: float | None = None,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        output_tanh: bool = True,
        zoneout: float = 0.0,
        recurrent_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        own = (cell_clip, proj_clip, layer_norm, layer_norm_eps, output_tanh)
        self._set_up(KINDS[self.mode], CellKeywords(*own, zoneout, recurrent_dropout))

    def forward(
        self,
        input: Input,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: Lengths = None,
        reset: Tensor | None = None,
    ) -> tuple[Input, tuple[Tensor, Tensor]]:
        if reset is None and lengths is None and not (is_dynamo_compiling() or is_grad_enabled()):
            found = try_module(KINDS[self.mode], False, self, input, hx, None)
            if found is not None:
                return found  # type: ignore[no-any-return]
        if (
            is_diverted(self, input)
            and (found := divert(self, rnn.LSTM, input, hx, lengths=lengths, reset=reset))
            is not None
        ):
            return found  # type: ignore[no-any-return]
        output, h, c = self._run(input, *split_state(hx), lengths, reset)
        return output, (h, c)


class _WithoutCell(_Sequence):
    def __init__(
        self,
        *args: Any,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        zoneout: float = 0.0,
        recurrent_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        settings = CellKeywords(
            None, None, layer_norm, layer_norm_eps, True, zoneout, recurrent_dropout
        )
        self._set_up(KINDS[self.mode], settings)

    def forward(
        self,
        input: Input,
        hx: Tensor | None = None,
        *,
        lengths: Lengths = None,
        reset: Tensor | None = None,
    ) -> tuple[Input, Tensor]:
        if reset is None and lengths is None and not (is_dynamo_compiling() or is_grad_enabled()):
            found = try_module(KINDS[self.mode], False, self, input, hx, None)
            if found is not None:
                return found  # type: ignore[no-any-return]
        if is_diverted(self, input):
            stock = _STOCK[self.mode]
            if (found := divert(self, stock, input, hx, lengths=lengths, reset=reset)) is not None:
                return found  # type: ignore[no-any-return]
        return self._run(input, hx, None, lengths, reset)[:2]


class GRU(_WithoutCell, rnn.GRU):
    """`torch.nn.GRU` on fused kernels, with the same arguments, parameters and results.

    It takes `layer_norm`, `zoneout` and `recurrent_dropout`, and its call `lengths` and `reset`, as
    `LSTM` does. A "joint" norm takes the reset and update gates together, and the new gate alone.
    """


class RNN(_WithoutCell, rnn.RNN):
    """`torch.nn.RNN` on fused kernels, with the same arguments, parameters and results.

    It takes `layer_norm`, `zoneout` and `recurrent_dropout`, and its call `lengths` and `reset`, as
    `LSTM` does. It has one gate, so the two norms are the same.
    """

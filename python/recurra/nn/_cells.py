"""LSTMCell, GRUCell and RNNCell."""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import rnn

from recurra._compat import cell_weights
from recurra._recurrence.call import step
from recurra._recurrence.config import GRU, LSTM, NONLINEARITIES, RNN_TANH
from recurra._recurrence.cpu import try_module
from recurra._recurrence.deferred import try_step
from recurra._recurrence.options import CellKeywords
from recurra._recurrence.validate import rnn_kind, split_state
from recurra.nn._options import WithOptions
from recurra.nn._tracing import divert, is_diverted


class _Cell(WithOptions, rnn.RNNCellBase):
    def _suffixes(self) -> list[str]:
        return [""]

    def _run(
        self, kind: int, input: Tensor, h: Tensor | None, c: Tensor | None, reset: Tensor | None
    ) -> tuple[None, Tensor, Tensor]:
        weights = cell_weights(self)
        if reset is None and not self._has_options:
            if not is_dynamo_compiling() and (found := try_step(kind, weights, input, h, c)):
                return found  # type: ignore[return-value]
            return step(kind, self.input_size, self.hidden_size, input, h, c, weights, self)
        if self.recurrent_dropout:
            raise ValueError(
                "recurrent_dropout has one mask for a sequence, so a cell cannot take it"
            )
        options, norms, request = self._asked(kind, None, reset)
        sizes = (self.input_size, self.hidden_size)
        return step(kind, *sizes, input, h, c, [*weights, *norms], self, options, request)


class LSTMCell(_Cell, rnn.LSTMCell):
    """`torch.nn.LSTMCell` on fused kernels, with the same arguments, parameters and results.

    The keyword-only arguments, and its call's `reset`, are those of `LSTM`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        cell_clip: float | None = None,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        output_tanh: bool = True,
        zoneout: float = 0.0,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self._set_up(
            LSTM, CellKeywords(cell_clip, None, layer_norm, layer_norm_eps, output_tanh, zoneout)
        )

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None, *, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if reset is None and not (is_dynamo_compiling() or is_grad_enabled()):
            found = try_module(LSTM, True, self, input, hx, None)
            if found is not None:
                return found  # type: ignore[no-any-return]
        if (
            is_diverted(self, input)
            and (found := divert(self, rnn.LSTMCell, input, hx, reset=reset)) is not None
        ):
            return found  # type: ignore[no-any-return]
        h, c = split_state(hx)
        return self._run(LSTM, input, h, c, reset)[1:]


class GRUCell(_Cell, rnn.GRUCell):
    """`torch.nn.GRUCell` on fused kernels, with the same arguments, parameters and results.

    The keyword-only arguments, and its call's `reset`, are those of the layer.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        zoneout: float = 0.0,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self._set_up(GRU, CellKeywords(None, None, layer_norm, layer_norm_eps, True, zoneout))

    def forward(
        self, input: Tensor, hx: Tensor | None = None, *, reset: Tensor | None = None
    ) -> Tensor:
        if reset is None and not (is_dynamo_compiling() or is_grad_enabled()):
            found = try_module(GRU, True, self, input, hx, None)
            if found is not None:
                return found  # type: ignore[no-any-return]
        if (
            is_diverted(self, input)
            and (found := divert(self, rnn.GRUCell, input, hx, reset=reset)) is not None
        ):
            return found  # type: ignore[no-any-return]
        return self._run(GRU, input, hx, None, reset)[1]


class RNNCell(_Cell, rnn.RNNCell):
    """`torch.nn.RNNCell` on fused kernels, with the same arguments, parameters and results.

    The keyword-only arguments, and its call's `reset`, are those of the layer.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
        *,
        layer_norm: str | None = None,
        layer_norm_eps: float = 1e-5,
        zoneout: float = 0.0,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, nonlinearity, device, dtype)
        self._set_up(RNN_TANH, CellKeywords(None, None, layer_norm, layer_norm_eps, True, zoneout))

    def forward(
        self, input: Tensor, hx: Tensor | None = None, *, reset: Tensor | None = None
    ) -> Tensor:
        if reset is None and not (is_dynamo_compiling() or is_grad_enabled()):
            kind = NONLINEARITIES.get(self.nonlinearity, -1)
            if (found := try_module(kind, True, self, input, hx, None)) is not None:
                return found  # type: ignore[no-any-return]
        if (
            is_diverted(self, input)
            and (found := divert(self, rnn.RNNCell, input, hx, reset=reset)) is not None
        ):
            return found  # type: ignore[no-any-return]
        return self._run(rnn_kind(self.nonlinearity, RuntimeError), input, hx, None, reset)[1]

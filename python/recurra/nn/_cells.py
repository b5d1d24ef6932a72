"""LSTMCell, GRUCell and RNNCell. What _layers.py says of attributes holds here too."""

from __future__ import annotations

import torch
from torch import Tensor

from recurra._spec.recurrence import GRU, LSTM
from recurra.nn._tracing import is_traced, trace
from recurra.ops.recurrence import step
from recurra.ops.validation import rnn_kind, split_state


def _run(
    module: torch.nn.RNNCellBase, kind: int, input: Tensor, h: Tensor | None, c: Tensor | None
) -> tuple[None, Tensor, Tensor]:
    own = module._parameters  # Module.__getattr__ takes half a microsecond for each
    try:
        weights = [own["weight_ih"], own["weight_hh"], own["bias_ih"], own["bias_hh"]]
    except KeyError:  # parametrized, pruned or replaced by a plain tensor
        weights = [module.weight_ih, module.weight_hh, module.bias_ih, module.bias_hh]  # type: ignore[list-item]
    return step(kind, module.input_size, module.hidden_size, input, h, c, weights, module)


class LSTMCell(torch.nn.LSTMCell):
    """`torch.nn.LSTMCell` on fused kernels, with the same arguments, parameters and results."""

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if is_traced(input):
            return trace(self, torch.nn.LSTMCell, input, hx)  # type: ignore[no-any-return]
        h, c = split_state(hx)
        return _run(self, LSTM, input, h, c)[1:]


class GRUCell(torch.nn.GRUCell):
    """`torch.nn.GRUCell` on fused kernels, with the same arguments, parameters and results."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if is_traced(input):
            return trace(self, torch.nn.GRUCell, input, hx)  # type: ignore[no-any-return]
        return _run(self, GRU, input, hx, None)[1]


class RNNCell(torch.nn.RNNCell):
    """`torch.nn.RNNCell` on fused kernels, with the same arguments, parameters and results."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if is_traced(input):
            return trace(self, torch.nn.RNNCell, input, hx)  # type: ignore[no-any-return]
        return _run(self, rnn_kind(self.nonlinearity, RuntimeError), input, hx, None)[1]

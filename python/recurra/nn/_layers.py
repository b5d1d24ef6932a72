"""LSTM, GRU and RNN.

`convert` changes the class of a live module and runs no constructor, and pickles hold no more than
torch's attributes. So any attribute added here needs a default on the class.
"""

from __future__ import annotations

from operator import is_
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from recurra._spec.recurrence import KINDS
from recurra.nn._tracing import is_traced, trace
from recurra.ops.recurrence import recurrent
from recurra.ops.validation import split_state

Input = TypeVar("Input", Tensor, PackedSequence)


def _run(
    module: torch.nn.RNNBase, input: Any, h: Tensor | None, c: Tensor | None
) -> tuple[Any, Tensor, Tensor]:
    # torch's own search for replaced weights takes microseconds; usually none has been.
    registered = map(module._parameters.get, module._flat_weights_names)
    if is_dynamo_compiling() or not all(map(is_, registered, module._flat_weights)):
        module._update_flat_weights()
    description = (
        KINDS[module.mode],
        module.input_size,
        module.hidden_size,
        module.proj_size,
        module.num_layers,
        module.bias,
        module.bidirectional,
        module.batch_first,
        False,
    )
    dropout = module.dropout if module.training else 0.0
    return recurrent(description, input, h, c, module._flat_weights, dropout, module)


class LSTM(torch.nn.LSTM):
    """`torch.nn.LSTM` on fused kernels, with the same arguments, parameters and results."""

    def forward(
        self, input: Input, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Input, tuple[Tensor, Tensor]]:
        if is_traced(input):
            return trace(self, torch.nn.LSTM, input, hx)  # type: ignore[no-any-return]
        output, h, c = _run(self, input, *split_state(hx))
        return output, (h, c)


class GRU(torch.nn.GRU):
    """`torch.nn.GRU` on fused kernels, with the same arguments, parameters and results."""

    def forward(self, input: Input, hx: Tensor | None = None) -> tuple[Input, Tensor]:
        if is_traced(input):
            return trace(self, torch.nn.GRU, input, hx)  # type: ignore[no-any-return]
        return _run(self, input, hx, None)[:2]


class RNN(torch.nn.RNN):
    """`torch.nn.RNN` on fused kernels, with the same arguments, parameters and results."""

    def forward(self, input: Input, hx: Tensor | None = None) -> tuple[Input, Tensor]:
        if is_traced(input):
            return trace(self, torch.nn.RNN, input, hx)  # type: ignore[no-any-return]
        return _run(self, input, hx, None)[:2]

"""The decoder's loop in plain torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from recurra._attention import reference as attention
from recurra._decoder.config import ATTENTION, Decoding
from recurra._recurrence.reference import State, next_state


def forward(call: Decoding) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Takes tensors in the compute dtype."""
    inputs, outputs, alignments = call.inputs, [], []
    starts = [inputs.h0, inputs.c0][: 1 + call.cell.has_c]
    states: list[State] = [tuple(start[i] for start in starts) for i in range(call.layers)]

    def attend() -> Tensor:
        h = states[-1][0]
        query = h if inputs.query_weight is None else linear(h, inputs.query_weight)
        found: Any = attention.forward(ATTENTION, call.attention(query[None]))
        alignments.append(found[1][:, :, 0])
        return found[0].flatten(1)  # type: ignore[no-any-return]

    fed = inputs.feed0
    for t, gates in enumerate(inputs.gates.unbind()):
        x = fed if call.feeds else attend()
        for i, flat in enumerate(call.weights):
            (w,) = call.config(i).by_direction(flat)
            if i and inputs.dropout_mask is not None:
                x = x * inputs.dropout_mask[i - 1, t]
            x, r = linear(x, w.ih, w.bias_ih), linear(states[i][0], w.hh, w.bias_hh)
            states[i] = next_state(call.config(i), x if i else x + gates, r, states[i], w)
            x = states[i][0]
        if call.feeds:
            x = fed = linear(torch.cat([attend(), x], -1), inputs.output_weight).tanh()
        outputs.append(x)
    h, *c = (torch.stack(parts) for parts in zip(*states, strict=True))
    return torch.stack(outputs), torch.stack(alignments), h, c[0] if c else None

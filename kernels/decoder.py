"""The decoder's loops on a GPU, for arguments that have been validated.

Each layer is a stepwise pass, whose state stays in the compute dtype. Attention and torch's
products run between its steps. Nothing waits for the device, so a CUDA graph can capture it all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._spec.decoder import ATTENTION, Decoding, Slopes, Tape
from recurra._spec.hoisting import Gradients
from recurra._spec.recurrence import Extras

from . import attention
from .launch import on_device
from .layer import Layer
from .strategies import Stepwise

_QUERY_ALONE = (True, False, False, False, False, False)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def _passes(call: Decoding, tape: Tape) -> list[Stepwise]:
    """A layer is shown its input only for its sizes."""
    inputs = [tape.fed[: call.steps], *tape.h[:-1, 1:]]
    reserves = [None] * call.layers if tape.saved is None else tape.saved
    parts = zip(inputs, call.weights, reserves, strict=True)
    return [
        Stepwise(Layer(call.spec(i), x, weights, Extras(), reserve))
        for i, (x, weights, reserve) in enumerate(parts)
    ]


def _own(state: Tensor | None, layer: int) -> Tensor | None:
    return None if state is None else state[layer]


def forward(call: Decoding, tape: Tape, alignments: Tensor, c: Tensor | None) -> None:
    """Turns `c` from the first state into the last."""
    inputs, save = call.inputs, tape.saved is not None
    x_gates = inputs.gates.new_empty(call.layers, *inputs.gates.shape)
    x_gates[0] = inputs.gates
    walks = [
        own.start_forward(x_gates[i], (inputs.h0[i], _own(c, i)), tape.h[i, 1:])
        for i, own in enumerate(_passes(call, tape))
    ]
    attending, queries = call.attending(tape.h[-1]), call.queries(tape)
    contexts, weights, reserves = [], [], []

    def attend(t: int) -> Tensor:
        if inputs.query_weight is not None:
            torch.mm(attending[t], inputs.query_weight.t(), out=queries[t])
        found: Any = attention.forward(ATTENTION, call.attention(queries[t : t + 1]), save, True)
        (context, own), reserve = found
        contexts.append(context.flatten(1))
        weights.append(own[:, :, 0])
        reserves.append(reserve)
        return contexts[-1]  # type: ignore[no-any-return]

    with on_device(alignments):
        for t in range(call.steps):
            x_gates[0, t].addmm_(tape.fed[t] if call.feeds else attend(t), call.weights[0][0].t())
            walks[0].take(t)
            for i in range(1, call.layers):
                x = tape.h[i - 1, t + 1]
                if inputs.dropout_mask is not None:
                    x = torch.mul(x, inputs.dropout_mask[i - 1, t], out=torch.empty_like(x))
                torch.mm(x, call.weights[i][0].t(), out=x_gates[i, t])
                walks[i].take(t)
            if call.feeds:
                torch.cat([attend(t), attending[t]], 1, out=tape.joined[t])
                torch.mm(tape.joined[t], inputs.output_weight.t(), out=tape.fed[t + 1]).tanh_()

    torch.stack(weights, out=alignments)
    if c is not None:
        c.copy_(torch.stack([walk.state[1] for walk in walks]))
    if save:
        torch.stack([reserve[:, :, 0] for reserve in reserves], out=tape.scores)
    if save and not call.feeds:
        torch.stack(contexts, out=tape.fed)


def backward(call: Decoding, tape: Tape, incoming: Sequence[Any], slopes: Slopes) -> None:
    """`incoming` has the gradients of the outputs and the alignments."""
    inputs, size = call.inputs, call.context_size
    # What reaches each h from outside its layer, and what reaches each output that is fed.
    d_h = torch.zeros_like(tape.h)
    d_fed = torch.zeros_like(tape.fed) if call.feeds else d_h[-1]
    if incoming[0] is not None:
        d_fed[1:] = incoming[0]
    walks = [
        own.start_backward(
            Gradients(d_h[i, 1:], slopes.x_gates[i], slopes.h_gates[i], None),
            (slopes.h0[i], _own(slopes.c0, i)),
        )
        for i, own in enumerate(_passes(call, tape))
    ]
    d_attending, queries, d_queries = call.attending(d_h[-1]), call.queries(tape), []

    def through_attention(t: int) -> None:
        grads = (
            call.by_head(slopes.contexts[t : t + 1]),
            None if incoming[1] is None else incoming[1][t, :, :, None],
        )
        given, reserve = call.attention(queries[t : t + 1]), tape.scores[t, :, :, None]
        found: Any = attention.backward(ATTENTION, given, reserve, grads, _QUERY_ALONE)[0]
        d_queries.append(found.flatten(1))
        if inputs.query_weight is None:
            d_attending[t].add_(d_queries[-1])
        else:
            d_attending[t].addmm_(d_queries[-1], inputs.query_weight)

    with on_device(d_h):
        for t in reversed(range(call.steps)):
            if call.feeds:
                grad = slopes.outputs[t]
                torch.ops.aten.tanh_backward(d_fed[t + 1], tape.fed[t + 1], grad_input=grad)
                torch.mm(grad, inputs.output_weight[:, :size], out=slopes.contexts[t])
                torch.mm(grad, inputs.output_weight[:, size:], out=d_attending[t])
                through_attention(t)
            for i in range(call.layers - 1, 0, -1):
                walks[i].take(t)
                torch.mm(slopes.x_gates[i, t], call.weights[i][0], out=d_h[i - 1, t + 1])
                if inputs.dropout_mask is not None:
                    d_h[i - 1, t + 1].mul_(inputs.dropout_mask[i - 1, t])
            walks[0].take(t)
            if call.feeds:
                d_fed[t].addmm_(slopes.x_gates[0, t], call.weights[0][0])
            else:
                torch.mm(slopes.x_gates[0, t], call.weights[0][0], out=slopes.contexts[t])
                through_attention(t)
        for i, (take, (dh, dc), others) in enumerate(walks):
            take(-1)
            torch.add(dh, d_h[i, 0], out=slopes.h0[i])
            if dc is not None:
                slopes.c0[i] = dc
            if slopes.norms is not None:
                torch.sum(others.d_norms[0], 0, out=slopes.norms[i])
    torch.stack(d_queries[::-1], out=slopes.queries)
    if call.feeds:
        slopes.feed0.copy_(d_fed[0])

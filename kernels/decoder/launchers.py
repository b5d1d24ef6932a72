"""The decoder's loops on a GPU, for arguments that have been validated.

A step is a list of launches: each layer's stepwise step, attention, and the products between them.
The launcher repeats that list, so no Python runs for a step. Nothing waits for the device, and a
CUDA graph can capture it all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._core.dtypes import compute_dtype
from recurra._decoder.config import ATTENTION, DecoderGradients, Decoding, Inputs, Tape
from recurra._recurrence.config import Masks, uses_tf32
from recurra._recurrence.hoisting import Gradients

from ..attention import launchers as attention
from ..attention.plans import Backward, Forward
from ..common.arguments import aligned, each_step, filled, like_new, rows_of
from ..common.launch import ASSEMBLY, Launch, bind, run, wrapped
from ..common.operands import strided
from ..recurrence import tuning
from ..recurrence.strategies import Stepwise
from ..recurrence.tensors import LayerTensors
from . import between_steps
from .between_steps import Operands, Product

_THREADS = 128


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def _passes(call: Decoding, tape: Tape) -> list[Stepwise]:
    """A layer is shown its input only for its sizes."""
    found = []
    for i, x in enumerate([tape.fed[: call.steps], *tape.h[:-1, 1:]]):
        layer = LayerTensors(call.config(i), x, call.weights[i], Masks(), None)
        if tape.saved is not None:
            layer.given = layer.given._replace(reserve=rows_of(tape.saved[i]))
        found.append(Stepwise(layer))
    return found


def _own(tensors: Tensor | None, layer: int) -> Tensor | None:
    return None if tensors is None else tensors[layer]


def _product(
    call: Decoding,
    operands: Operands,
    matrix: Tensor,
    *,
    transposed: bool = False,
    start: int = 0,
    adds: bool = False,
    tanh: bool = False,
) -> Launch:
    """With a contiguous matrix, from its column `start` on; or with its transpose."""
    config, dtype, width = call.config(0), matrix.dtype, operands.out.shape[-1]
    stage, settings = tuning.stage(
        config, call.batch, dtype, True, False, False, device=matrix.device
    )
    depths = (operands.x.shape[-1], 0 if operands.y is None else operands.y.shape[-1])
    strides = (1, matrix.shape[1]) if transposed else (matrix.shape[1], 1)
    tile = (stage.ROWS, stage.UNITS, stage.BLOCK, "tf32" if uses_tf32(config, dtype) else "ieee")
    constants = wrapped(Product._make((width, *depths, start, *strides, adds, tanh, *tile)))
    kernel = bind(between_steps.product, matrix.device, P=constants, **settings)
    programs = -(-call.batch // stage.ROWS) * -(-width // stage.UNITS)
    given = Operands._make(map(strided, operands))
    return kernel, (programs,), (given, aligned(matrix), range(call.steps), call.batch)


def _add_up(parts: Tensor, out: Any, also: Any = None) -> Launch:
    """`parts` is (..., splits, width)."""
    splits, width = parts.shape[-2:]
    settings = {"WIDTH": width, "BLOCK": _THREADS, "num_warps": _THREADS // 32}
    kernel = bind(between_steps.add_up, parts.device, **settings, **ASSEMBLY)
    count = parts.numel() // splits
    return kernel, (-(-count // _THREADS),), (parts, out, also, count, splits)


def _on(launch: Launch, *tensors: Any) -> Launch:
    kernel, grid, arguments = launch
    return kernel, grid, filled(arguments, tensors)


def _by_step(call: Decoding, rows: Tensor) -> Tensor:
    """(T, B, width) to (T, B, heads, 1, width / heads)"""
    return torch.unflatten(rows, -1, (call.heads, 1, -1))


def _attention_inputs(call: Decoding, tape: Tape) -> tuple[Tensor, tuple[Any, ...]]:
    """Each step's query, and the inputs that follow it."""
    queries = call.queries(tape)
    return _by_step(call, queries), attention.usable(call.attention(queries[:1]))[1:]


def prepared(inputs: Inputs) -> Inputs:
    """With the memory and the masks laid out as in the call that was checked."""
    return inputs._replace(
        keys=like_new(inputs.keys),
        values=like_new(inputs.values),
        score_weight=aligned(inputs.score_weight),
        mask=aligned(inputs.mask),
        dropout_mask=aligned(inputs.dropout_mask),
    )


def _attend(call: Decoding, tape: Tape, contexts: Tensor, alignments: Tensor) -> list[Launch]:
    queries, others = _attention_inputs(call, tape)
    contexts, saves = _by_step(call, contexts), tape.scores is not None
    plan = Forward(ATTENTION, (queries[0], *others), saves, True, contexts[0])
    scratch = alignments.new_empty(plan.reserve, dtype=plan.wide)
    if saves:
        tape.scores.fill_(-torch.inf)  # a score that is out of reach is never written
    reserve = each_step(tape.scores) if saves else scratch
    results = (each_step(contexts), each_step(alignments), reserve, plan.new_workspace(scratch))
    found = [_on(launch, each_step(queries), *others, *results) for launch in plan.launches]
    if call.inputs.query_weight is not None:
        operands = Operands(call.attending(tape.h[-1]), tape.queries)
        found.insert(0, _product(call, operands, call.inputs.query_weight, transposed=True))
    return found


def forward(call: Decoding, tape: Tape, alignments: Tensor, c: Tensor | None) -> None:
    """Turns `c` from the first state into the last."""
    inputs = call.inputs
    x_gates = inputs.gates.new_empty(call.layers, *inputs.gates.shape)
    x_gates[0] = inputs.gates
    contexts = tape.joined[..., : call.context_size] if call.feeds else tape.fed
    attending, attend = call.attending(tape.h[-1]), _attend(call, tape, contexts, alignments)

    step, walks = [] if call.feeds else attend, []
    for i, own in enumerate(_passes(call, tape)):
        state = (inputs.h0[i], _own(c, i))
        walks.append(own.start_forward(rows_of(x_gates[i]), state, rows_of(tape.h[i, 1:])))
        x, mask = (tape.h[i - 1, 1:], _own(inputs.dropout_mask, i - 1)) if i else (tape.fed, None)
        operands = Operands(x, x_gates[i], x_factor=mask)
        step += [_product(call, operands, call.weights[i][0], transposed=True, adds=i == 0)]
        step += walks[i].step
    if call.feeds:
        operands = Operands(contexts, tape.fed[1:], y=attending)
        step += [
            *attend,
            _product(call, operands, inputs.output_weight, transposed=True, tanh=True),
        ]
    run(step, range(call.steps))

    if call.feeds:
        tape.joined[..., call.context_size :] = attending
    if c is not None:
        torch.stack([walk.state[1] for walk in walks], out=c)


def _through_attention(
    call: Decoding, tape: Tape, slopes: DecoderGradients, grad_weights: Any, d_attending: Tensor
) -> list[Launch]:
    """From a step's gradient of the context, to that of the h which attended."""
    queries, others = _attention_inputs(call, tape)
    d_contexts, weight = _by_step(call, slopes.contexts), call.inputs.query_weight
    if grad_weights is None:
        grad_weights = queries.new_zeros(call.keys).expand(*tape.scores.shape[:-1], call.keys)
    grad_weights = like_new(grad_weights, False).unsqueeze(-2)
    shown = (queries[0], *others, d_contexts[0], grad_weights[0])
    plan = Backward(ATTENTION, shown, call.keys, True)
    given = (each_step(queries), *others, *map(each_step, (d_contexts, grad_weights, tape.scores)))

    means = parts = tape.scores.new_empty(*plan.means_shape, 1)
    found = [_on(plan.row_sums, *given, parts, None)]
    if plan.row_splits > 1:
        means = parts.new_empty(plan.heads)
        found.append(_add_up(parts, means))
    d_query = tape.scores.new_zeros(plan.heads, plan.key_splits, queries.shape[-1])
    found.append(_on(plan.gradients, *given, means, d_query, *[None] * 5))
    if weight is None:
        return [*found, _add_up(d_query, each_step(slopes.queries), each_step(d_attending))]
    through = _product(call, Operands(slopes.queries, d_attending), weight, adds=True)
    return [*found, _add_up(d_query, each_step(slopes.queries)), through]


def backward(call: Decoding, tape: Tape, incoming: Sequence[Any], slopes: DecoderGradients) -> None:
    """`incoming` has the gradients of the outputs and the alignments."""
    inputs = call.inputs
    # What reaches each h from outside its layer, and what reaches each output that is fed.
    d_h = torch.zeros_like(tape.h)
    d_fed = torch.zeros_like(tape.fed) if call.feeds else d_h[-1]
    if incoming[0] is not None:
        d_fed[1:] = incoming[0]
    d_attending = call.attending(d_h[-1])
    attend = _through_attention(call, tape, slopes, incoming[1], d_attending)

    step, walks = [], []
    if call.feeds:
        # Once a row of d_fed is complete, it is taken through the tanh. feed0 came through none.
        tanh_slope = 1 - tape.fed.to(compute_dtype(d_fed.dtype)).square()
        tanh_slope[0] = 1
        d_fed[-1] *= tanh_slope[-1]
        for out, start in ((slopes.contexts, 0), (d_attending, call.context_size)):
            step.append(_product(call, Operands(d_fed[1:], out), inputs.output_weight, start=start))
        step += attend
    for i, own in reversed(list(enumerate(_passes(call, tape)))):
        tokens = map(rows_of, (d_h[i, 1:], slopes.x_gates[i], slopes.h_gates[i]))
        state = (slopes.h0[i], _own(slopes.c0, i))
        walks.append(own.start_backward(Gradients(*tokens, None), state))  # type: ignore[call-arg]
        if i:
            out, factor = d_h[i - 1, 1:], _own(inputs.dropout_mask, i - 1)
        else:
            out, factor = (d_fed, tanh_slope) if call.feeds else (slopes.contexts, None)
        operands, adds = Operands(slopes.x_gates[i], out, factor=factor), out is d_fed
        step += [*walks[-1].step, _product(call, operands, call.weights[i][0], adds=adds)]
    run(step if call.feeds else step + attend, range(call.steps)[::-1])
    run([walk.finish for walk in walks])

    for i, (_, (dh, dc), others, _) in enumerate(walks[::-1]):
        torch.add(dh, d_h[i, 0], out=slopes.h0[i])
        if dc is not None:
            slopes.c0[i] = dc
        if slopes.norms is not None:
            torch.sum(others.d_norms[0], 0, out=slopes.norms[i])
    if call.feeds:
        slopes.feed0.copy_(d_fed[0])
        slopes.outputs.copy_(d_fed[1:])

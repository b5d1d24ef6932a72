"""A GRU or RNN layer with a norm. It has no time loop of its own: its definition becomes a program
for the loop that users' cells run on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from recurra._cell import cpu, text
from recurra._cell.config import Operands, extract
from recurra._cell.graph import Graph, Value
from recurra._cell.loop import cuts_of, real_tokens
from recurra._cell.op import ScanOp
from recurra._compat import constant_to_dynamo
from recurra._core import dispatch, memory
from recurra._core.dtypes import Tensors, compute_dtype
from recurra._core.routing import Route
from recurra._recurrence.config import CELLS, JOINT, LSTM, RNNConfig, grouped
from recurra._recurrence.definitions import WITHOUT_C

# The layer has announced its route, so that of its loop belongs to nobody.
_NOBODY = object()


def covers(config: RNNConfig) -> bool:
    return bool(config.options.norm) and config.kind != LSTM


class _Form(NamedTuple):
    kind: int
    width: int
    joint: bool
    bias: bool
    resets: bool
    drops: bool
    zoneout: str  # the kind of input that has it, if any


@cache
def _program(form: _Form) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """Its text, and the names of its streams and of its fixed inputs."""
    graph, width, gates = Graph(), form.width, CELLS[form.kind].gates

    def given(op: str, name: str, count: int) -> Value:
        return graph.add(op, count, (), name)

    def by_gate(value: Value) -> list[Value]:
        return [value.part(i * width, width) for i in range(value.width // width)]

    def norm(sums: Sequence[Value], first: int) -> list[Value]:
        found = []
        for own in [graph.cat(sums)] if form.joint else sums:
            centred = own - own.sum() / own.width
            variance = (centred * centred).sum() / own.width + given("fixed", "eps", 1)
            found += by_gate(centred * (1 / variance.apply("sqrt")))
        gains, biases = (
            by_gate(given("fixed", name, gates * width))[first:] for name in ("gain", "bias")
        )
        return [own * gains[i] + biases[i] for i, own in enumerate(found)]

    x, h = given("stream", "x", gates * width), given("state", "h", width)
    h = given("stream", "cut", 1).where(0, h) if form.resets else h
    args = [h * given("fixed", "dropout", width) if form.drops else h]
    args += [given("fixed", "bias_hh", gates * width)] * form.bias
    r = graph.add("product", gates * width, args, "hh")
    (new,), _ = WITHOUT_C[form.kind](by_gate(x), by_gate(r), h, norm)
    if form.zoneout:
        kept = given(form.zoneout, "kept", width if form.zoneout == "stream" else 1)
        new = kept * h + (1 - kept) * new
    program, names = extract(graph, [new], {"h": new}, {"hh": (1, gates * width, width)})
    return text.write(program), tuple(names.streams), tuple(names.fixed)


@constant_to_dynamo
def _program_of(*form: Any) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    return _program(_Form(*form))


def _scan(source: str, operands: Operands, lengths: Tensor | None, reverse: bool) -> Any:
    if is_dynamo_compiling():
        return torch.ops.recurra.scan(False, source, *operands, lengths, reverse)[:2]
    if not isinstance(operands.weights[0], Tensor):
        return ScanOp(source, reverse).forward(Route("cpu"), (*operands.flat(), lengths), False)[0]
    return dispatch.run(ScanOp(source, reverse), (*operands.flat(), lengths), _NOBODY)


def _project(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Tensor):
        return linear(x, weight.to(x.dtype), bias)
    gates = memory.new_empty(x, (*x.shape[:-1], weight.columns))
    cpu.project(x, weight, bias if bias is None else bias[None], gates)
    return gates


def run(config: RNNConfig, tensors: Tensors) -> Tensors:
    """Takes one layer, in any form that `RNNConfig` describes. Its matrices may be frozen."""
    x, h0, _, weights, (batch_sizes, lengths, reset, dropout, kept) = grouped(tensors)
    dtype, wide, options = x.dtype, compute_dtype(x.dtype), config.options
    narrow = dtype if x.is_cuda else wide  # of the products
    if batch_sizes is not None:
        kept = kept if kept is None else pad_packed_sequence(PackedSequence(kept, batch_sizes))[0]
        x, sizes = pad_packed_sequence(PackedSequence(x, batch_sizes))
        lengths = sizes.to(x.device)
    elif config.single_step:
        x, h0, reset, kept = (t if t is None else t[None] for t in (x, h0, reset, kept))  # type: ignore[assignment]
    elif lengths is not None:
        x = x.where(real_tokens(lengths, x.shape[0])[..., None], 0)
    zoneout = "stream" if kept is not None else "fixed" if options.zoneout else ""
    flags = options.norm == JOINT, bool(config.bias), reset is not None, dropout is not None
    source, streams, fixed = _program_of(config.kind, int(config.hidden_size), *flags, zoneout)
    one, outputs, finals = x.new_ones((1, 1), dtype=wide), [], []
    for direction, w in enumerate(config.by_direction(weights)):
        bias = None if w.bias_ih is None else w.bias_ih.to(narrow)
        given: dict[str, Any] = {
            "x": _project(x.to(narrow), w.ih, bias),
            "eps": one * options.eps,
        }
        given |= {"gain": w.norm_weight, "bias": w.norm_bias, "bias_hh": w.bias_hh}
        given["kept"] = (
            one * options.zoneout if kept is None else kept.chunk(config.directions, -1)[direction]
        )
        given["cut"] = None if reset is None else cuts_of(reset, lengths, direction == 1)[..., None]
        given["dropout"] = None if dropout is None else dropout[direction]
        h = one.new_zeros(x.shape[1], config.hidden_size) if h0 is None else h0[direction].to(wide)
        operands = Operands(
            [h],
            [given[name].to(wide) for name in streams],
            [torch.atleast_2d(given[name]).to(wide) for name in fixed],
            [w.hh[None].to(narrow) if isinstance(w.hh, Tensor) else w.hh],
        )
        output, h = _scan(source, operands, lengths, direction == 1)
        outputs.append(output)
        finals.append(h)
    if config.single_step:
        return None, finals[0].to(dtype), None
    output = (torch.cat(outputs, -1) if config.bidirectional else outputs[0]).to(dtype)
    output = output if batch_sizes is None else pack_padded_sequence(output, sizes).data
    return output, torch.stack(finals).to(dtype), None

"""A decoder's teacher-forced loop as a call: its tensors are (*Inputs, *each layer's weights)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._spec import compute_dtype, readable
from recurra._spec.decoder import ATTENTION, Decoding, Inputs, Slopes, Tape
from recurra._spec.recurrence import CELLS, KINDS, NORM_NAMES, Options
from recurra.ops import choice, decoder_validation, differentiable, library, routing
from recurra.ops.attention_call import Attention
from recurra.ops.autocast import autocast_dtype, cast, without_autocast
from recurra.ops.differentiable import Call, Tensors
from recurra.ops.routing import Route
from recurra.reference import decoder as reference

_COUNT = len(Inputs._fields)
_MASK = Inputs._fields.index("dropout_mask")


def decode(
    kind: int, options: Options, inputs: Inputs, weights: list[Any], owner: object
) -> Tensors:
    """Gives (outputs, alignments, h_n, c_n)."""
    call, tensors = Loop(kind, options, len(weights)), [*inputs, *weights]
    if not torch._C._is_any_autocast_enabled():
        return _run(call, tensors, owner)
    dtype = autocast_dtype(inputs.gates)
    tensors = [t if i == _MASK else cast(t, dtype) for i, t in enumerate(tensors)]
    with without_autocast(inputs.gates):
        return _run(call, tensors, owner)


def _run(call: Loop, tensors: Tensors, owner: object) -> Tensors:
    call.validate(tensors)
    if routing.is_tracing() and not routing.is_onnx_export():  # the reference would be unrolled
        return differentiable.run(Route("op"), call, tensors)
    route = routing.choose(tensors, tensors[0])
    if route.backend == "triton" and not (routing.is_captured() or call.is_empty(tensors)):
        route = call.refine_for(route, tensors, routing.each_needs_gradient(tensors))
    routing.announce(owner, route)
    return differentiable.run(route, call, tensors)


def _as(dtype: torch.dtype, tensors: Tensors) -> list[Any]:
    return [t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors]


class Loop(Call):
    OP, FAMILY = "attention_decoder", "decoder"

    def __init__(self, kind: int, options: Options, weights: int, is_op: bool = False) -> None:
        self.kind, self.options, self.count, self.is_op = kind, options, weights, is_op

    def _decoding(self, tensors: Tensors, dtype: torch.dtype | None = None) -> Decoding:
        if dtype is not None:
            tensors = [*_as(dtype, tensors[:_MASK]), tensors[_MASK], *_as(dtype, tensors[_COUNT:])]
        return Decoding(self.kind, self.options, tensors)

    def names(self) -> Sequence[str]:
        own = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", *NORM_NAMES[: 2 * self.options.norm])
        places = (divmod(i, len(own)) for i in range(self.count))
        return [*Inputs._fields, *(f"cells.{layer}.{own[i]}" for layer, i in places)]

    def is_empty(self, tensors: Tensors) -> bool:
        return bool(tensors[1].numel() == 0 or tensors[2].numel() == 0)

    def reference(self, tensors: Tensors) -> Tensors:
        if routing.is_onnx_export():
            raise RuntimeError("ONNX has no node for AttentionDecoder's loop; export its `step`")
        dtype = tensors[0].dtype
        return _as(dtype, reference.forward(self._decoding(tensors, compute_dtype(dtype))))

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        backend, dtype = self.launchers(route), tensors[0].dtype
        call = self._decoding(tensors, backend.working_dtype(dtype))
        call.inputs = backend.prepared(call.inputs)
        inputs, reserve = call.inputs, call.new_reserve(save)
        if self.is_op and save:  # the tape leaves gaps, and all that an op returns must be defined
            reserve.zero_()
        tape = call.tape(reserve, save)
        tape.h[:, 0] = inputs.h0
        if call.feeds:
            tape.fed[0] = inputs.feed0
        alignments = inputs.gates.new_empty(call.steps, call.batch, call.heads, call.keys)
        c = None if inputs.c0 is None else inputs.gates.new_empty(inputs.c0.shape).copy_(inputs.c0)
        with torch._C._DisableAutocast():
            backend.forward(call, tape, alignments, c)
        # Copies, so that a result may be edited in place.
        outputs, h = (
            tensors[0].new_empty(part.shape).copy_(part)
            for part in ((tape.fed if call.feeds else tape.h[-1])[1:], tape.h[:, -1])
        )
        return _as(dtype, (outputs, alignments, h, c)), reserve if save else None

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        backend, dtype = self.launchers(route), tensors[0].dtype
        working = backend.working_dtype(dtype)
        call = self._decoding(tensors, working)
        call.inputs = backend.prepared(call.inputs)
        incoming = [None if g is None else readable(g) for g in _as(working, incoming)]
        tape, slopes = call.tape(reserve.contiguous()), call.new_slopes(*incoming[2:])
        with torch._C._DisableAutocast():
            backend.backward(call, tape, incoming[:2], slopes)
            grads: list[Any] = [
                slopes.x_gates[0],
                *_memory_gradients(route, call, tape, slopes, incoming[1], needs[1:4]),
                _summed(slopes.queries, call.attending(tape.h[-1])) if needs[4] else None,
                _summed(slopes.outputs, tape.joined) if needs[5] else None,
                *(*slopes[:3], None, None, None),
                *_cell_gradients(call, tape, slopes, needs[_COUNT:]),
            ]
        return [g.to(dtype).contiguous() if needs[i] else None for i, g in enumerate(grads)]

    def refine(self, route: Route, tensors: Tensors, train: bool) -> Route:
        return self.refine_for(route, tensors, [train and t is not None for t in tensors])

    def refine_for(self, route: Route, tensors: Tensors, needs: Sequence[bool]) -> Route:
        chosen: Route = choice.trials("decoder").choose(route, self._decoding(tensors), needs)
        return chosen

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        clip, _, norm, eps, output_tanh, _ = self.options
        cell = (CELLS[self.kind].mode, clip, norm, eps, output_tanh)
        return *tensors[:_COUNT], list(tensors[_COUNT:]), *cell

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Call, Tensors]:
        weights, cell, clip, norm, eps, output_tanh = arguments[_COUNT:]
        if cell not in ("LSTM", "GRU"):
            raise ValueError(f"cell must be LSTM or GRU, got {cell!r}")
        options = Options(clip, None, norm, eps, output_tanh)
        return cls(KINDS[cell], options, len(weights), True), (*arguments[:_COUNT], *weights)

    def validate(self, tensors: Tensors) -> None:
        decoder_validation.check(self.kind, self.options, tensors, self.names)

    def present(self) -> Sequence[bool]:
        return True, True, True, CELLS[self.kind].has_c

    def new_results(self, tensors: Tensors) -> Tensors:
        call, new = self._decoding(tensors), tensors[0].new_empty
        state, tokens = call.inputs.h0.shape, (call.steps, call.batch)
        c = new(state) if call.cell.has_c else None
        return new(*tokens, call.hidden), new(*tokens, call.heads, call.keys), new(state), c

    def new_reserve(self, tensors: Tensors) -> Tensor:
        return self._decoding(tensors).new_reserve()


def _summed(grads: Tensor, inputs: Tensor) -> Tensor:
    """A weight's gradient, from those of its products and what it multiplied."""
    return grads.flatten(0, 1).t() @ inputs.flatten(0, 1)


def _memory_gradients(
    route: Route, call: Decoding, tape: Tape, slopes: Slopes, grad: Any, needs: Tensors
) -> Tensors:
    """Of the keys, values and score weight: attention's backward pass, for all steps at once."""
    if not any(needs):
        return None, None, None
    incoming = (call.by_head(slopes.contexts), None if grad is None else grad.permute(1, 2, 0, 3))
    inputs, reserve = call.attention(call.queries(tape)), tape.scores.permute(1, 2, 0, 3)
    wanted = (False, *needs, False, False)
    found = Attention(ATTENTION, True).backward(
        route, inputs, reserve.contiguous(), incoming, wanted
    )
    return found[1:4]


def _cell_gradients(call: Decoding, tape: Tape, slopes: Slopes, needs: Tensors) -> Tensors:
    grads: list[Any] = []
    for i, weights in enumerate(call.weights):
        own, dx, dr = needs[len(grads) :], slopes.x_gates[i], slopes.h_gates[i]
        x = tape.h[i - 1, 1:] if i else tape.fed[: call.steps]
        if own[0] and i and call.inputs.dropout_mask is not None:
            x = (x * call.inputs.dropout_mask[i - 1]).to(x.dtype)
        grads.append(_summed(dx, x) if own[0] else None)
        grads.append(_summed(dr, tape.h[i, :-1]) if own[1] else None)
        grads.append(dx.sum((0, 1)) if own[2] else None)
        same = own[2] and call.cell.sums_gates
        grads.append(grads[-1].clone() if same else dr.sum((0, 1)) if own[3] else None)
        if slopes.norms is not None:
            grads += [g.clone() for g in slopes.norms[i].split([len(w) for w in weights[4:]])]
    return grads


library.register(
    Loop,
    "Tensor gates, Tensor keys, Tensor values, Tensor? score_weight, Tensor? query_weight, "
    "Tensor? output_weight, Tensor h0, Tensor? c0, Tensor? feed0, Tensor? lengths, Tensor? mask, "
    "Tensor? dropout_mask, Tensor[] weights, "
    "str cell, float? cell_clip, int norm, float eps, bool output_tanh",
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
)

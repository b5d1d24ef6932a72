"""A decoder's teacher-forced loop as an op: its tensors are (*Inputs, *each layer's weights)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._attention.op import AttentionOp
from recurra._compat import disable_autocast
from recurra._core import library
from recurra._core.autocast import autocast_dtype, cast
from recurra._core.dtypes import Tensors, compute_dtype, readable
from recurra._core.memory import new_empty
from recurra._core.modes import is_onnx_export
from recurra._core.op import Op
from recurra._core.routing import Route
from recurra._decoder import reference, validate
from recurra._decoder.config import ATTENTION, DecoderGradients, Decoding, Inputs, Tape
from recurra._recurrence.config import CELLS, KINDS, NORM_NAMES, CellOptions

_COUNT = len(Inputs._fields)
_MASK = Inputs._fields.index("dropout_mask")


def _as(dtype: torch.dtype, tensors: Tensors) -> list[Any]:
    return [t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors]


class DecoderOp(Op):
    """Its results are (outputs, alignments, h_n, c_n)."""

    NAME, has_loop = "attention_decoder", True

    def __init__(self, kind: int, options: CellOptions, weights: int) -> None:
        self.config = self.kind, self.options, self.count = kind, options, weights

    def autocast(self, arguments: Tensors) -> Tensors:
        dtype = autocast_dtype(arguments[0])
        return [t if i == _MASK else cast(t, dtype) for i, t in enumerate(arguments)]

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
        if is_onnx_export():
            raise RuntimeError("ONNX has no node for AttentionDecoder's loop; export its `step`")
        dtype = tensors[0].dtype
        return _as(dtype, reference.forward(self._decoding(tensors, compute_dtype(dtype))))

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        backend, dtype = self.backend(route), tensors[0].dtype
        call = self._decoding(tensors, backend.working_dtype(dtype))
        call.inputs = backend.prepared(call.inputs)
        inputs, reserve = call.inputs, call.new_reserve(save)
        if self.save:  # the tape leaves gaps, and all that an op returns must be defined
            reserve.zero_()
        tape = call.tape(reserve, save)
        tape.h[:, 0] = inputs.h0
        if call.feeds:
            tape.fed[0] = inputs.feed0
        alignments = new_empty(inputs.gates, (call.steps, call.batch, call.heads, call.keys))
        c = None if inputs.c0 is None else inputs.gates.new_empty(inputs.c0.shape).copy_(inputs.c0)
        with disable_autocast():
            backend.forward(call, tape, alignments, c)
        # Copies, so that a result may be edited in place.
        outputs, h = (
            new_empty(tensors[0], part.shape).copy_(part)
            for part in ((tape.fed if call.feeds else tape.h[-1])[1:], tape.h[:, -1])
        )
        return _as(dtype, (outputs, alignments, h, c)), reserve if save else None

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        backend, dtype = self.backend(route), tensors[0].dtype
        working = backend.working_dtype(dtype)
        call = self._decoding(tensors, working)
        call.inputs = backend.prepared(call.inputs)
        incoming = [None if g is None else readable(g) for g in _as(working, incoming)]
        tape, slopes = call.tape(reserve.contiguous()), call.new_slopes(*incoming[2:])
        with disable_autocast():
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

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        clip, _, norm, eps, output_tanh, _ = self.options
        cell = (CELLS[self.kind].mode, clip, norm, eps, output_tanh)
        return *tensors[:_COUNT], list(tensors[_COUNT:]), *cell

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Op, Tensors]:
        weights, cell, clip, norm, eps, output_tanh = arguments[_COUNT:]
        if cell not in ("LSTM", "GRU"):
            raise ValueError(f"cell must be LSTM or GRU, got {cell!r}")
        options = CellOptions(clip, None, norm, eps, output_tanh)
        return cls(KINDS[cell], options, len(weights)), (*arguments[:_COUNT], *weights)

    def validate(self, arguments: Tensors) -> None:
        validate.check(self.kind, self.options, arguments, self.names)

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
    total = new_empty(grads, (grads.shape[-1], inputs.shape[-1]))
    return torch.mm(grads.flatten(0, 1).t(), inputs.flatten(0, 1), out=total)


def _memory_gradients(
    route: Route, call: Decoding, tape: Tape, slopes: DecoderGradients, grad: Any, needs: Tensors
) -> Tensors:
    """Of the keys, values and score weight: attention's backward pass, for all steps at once."""
    if not any(needs):
        return None, None, None
    incoming = (call.by_head(slopes.contexts), None if grad is None else grad.permute(1, 2, 0, 3))
    inputs, reserve = call.attention(call.queries(tape)), tape.scores.permute(1, 2, 0, 3)
    wanted = (False, *needs, False, False)
    found = AttentionOp(ATTENTION, True).backward(
        route, inputs, reserve.contiguous(), incoming, wanted
    )
    return found[1:4]


def _cell_gradients(
    call: Decoding, tape: Tape, slopes: DecoderGradients, needs: Tensors
) -> Tensors:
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
    DecoderOp,
    "Tensor gates, Tensor keys, Tensor values, Tensor? score_weight, Tensor? query_weight, "
    "Tensor? output_weight, Tensor h0, Tensor? c0, Tensor? feed0, Tensor? lengths, Tensor? mask, "
    "Tensor? dropout_mask, Tensor[] weights, "
    "str cell, float? cell_clip, int norm, float eps, bool output_tanh",
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
)

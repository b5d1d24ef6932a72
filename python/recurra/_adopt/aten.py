"""A call of one of torch's recurrent ops, as a call of recurra's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from recurra._adopt import handoff
from recurra._adopt.handoff import LeftToTorch
from recurra._core.dtypes import Tensors
from recurra._core.routing import Route
from recurra._recurrence.call import RNNCall
from recurra._recurrence.config import LSTM, PLAIN
from recurra._recurrence.stock import PACKED, PADDED, STEP, AtenOp

_MALFORMED = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class AtenCall(RNNCall):
    """Raises LeftToTorch where recurra's own modules would raise, or fall back."""

    route = Route("cpu")  # that of the fast path

    def autocast(self, arguments: Tensors) -> Tensors:
        return handoff.cast_as_torch_would(self.fields, self.packed is not None, arguments)

    def step_on_torch(self, reason: str, arguments: Tensors) -> Any:
        """It must come to `run`, to be counted."""
        return None

    def validate(self, arguments: Tensors) -> None:
        input, h0, c0, weights = arguments
        handoff.require_kernel((input, h0, c0, *weights))
        try:
            super().validate(arguments)
        except _MALFORMED as error:
            raise LeftToTorch(str(error), invalid=True) from None
        if not input.numel() or not h0.numel():
            raise LeftToTorch("it is empty", invalid=True)

    def autotune(self, route: Route, tensors: Tensors, needs: Sequence[bool]) -> Route:
        route = super().autotune(route, tensors, needs)
        return route._replace(backend="stock") if route.backend == "reference" else route

    def run(self, route: Route, tensors: Tensors) -> Any:
        """None where torch is faster. Its op then gets the caller's own arguments."""
        self.route = route
        return None if route.backend == "stock" else super().run(route, tensors)


def _layer(kind: int, input: Any, hx: Any, weights: Any, *rest: Any) -> tuple[AtenCall, Tensors]:
    bias, layers, dropout, train, bidirectional, batch_first = rest
    h, c = hx if kind == LSTM else (hx, None)
    _, _, state = h.shape
    hidden = hx[1].shape[2] if kind == LSTM else state
    has_flags = type(bias) is type(train) is type(bidirectional) is type(batch_first) is bool
    if not (has_flags and type(layers) is int and layers >= 1 and 0 <= dropout <= 1):
        raise ValueError
    sizes = (input.shape[-1], hidden, 0 if state == hidden else state, layers)
    fields = (kind, *sizes, bias, bidirectional, batch_first, False, PLAIN)
    call = AtenCall(fields, None, dropout if train and layers > 1 else 0.0)
    return call, (input, h, c, list(weights))


def _padded(kind: int, input: Any, *rest: Any) -> tuple[AtenCall, Tensors]:
    if input.dim() != 3:
        raise ValueError
    return _layer(kind, input, *rest)


def _packed(kind: int, data: Any, batch_sizes: Any, *rest: Any) -> tuple[AtenCall, Tensors]:
    call, tensors = _layer(kind, data, *rest, False)
    call.packed = PackedSequence._make((data, batch_sizes, None, None))
    return call, tensors


def _step(
    kind: int, input: Any, hx: Any, ih: Any, hh: Any, bias_ih: Any = None, bias_hh: Any = None
) -> tuple[AtenCall, Tensors]:
    h, c = hx if kind == LSTM else (hx, None)
    (_, width), (_, hidden) = input.shape, h.shape
    if kind == LSTM and c is None:
        raise ValueError
    bias = bias_ih is not None or bias_hh is not None
    call = AtenCall((kind, width, hidden, 0, 1, bias, False, False, True, PLAIN))
    return call, (input, h, c, [ih, hh, bias_ih, bias_hh] if bias else [ih, hh])


_PARSERS: dict[str, Any] = {PADDED: _padded, PACKED: _packed, STEP: _step}


def parse(op: AtenOp, arguments: Sequence[Any]) -> tuple[AtenCall, Tensors] | None:
    """None for arguments that no module of torch's would pass."""
    try:
        return _PARSERS[op.form](op.kind, *arguments)  # type: ignore[no-any-return]
    except _MALFORMED:
        return None


def as_returned(op: AtenOp, results: Tensors) -> Any:
    output, h, c = results
    if op.form == STEP:
        return h if c is None else (h, c)
    output = output.data if op.form == PACKED else output
    return (output, h) if c is None else (output, h, c)

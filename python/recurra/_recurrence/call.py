"""A recurrent call as the user makes it, brought to the time-major layers that backends take."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from recurra._compat import disable_dynamo, is_profiling
from recurra._core.autocast import autocast_dtype, cast
from recurra._core.call import Call
from recurra._core.casts import cast_weights
from recurra._core.checks import check_tensor
from recurra._core.dispatch import run as dispatch
from recurra._core.dtypes import Tensors
from recurra._core.modes import is_plain_eager, needs_gradient
from recurra._core.profiling import named
from recurra._core.routing import Route, settings
from recurra._recurrence import cpu, normed, stack, stock, validate
from recurra._recurrence.config import (
    CELLS,
    LSTM,
    NO_MASKS,
    PLAIN,
    CellOptions,
    ConfigFields,
    Masks,
    RNNConfig,
)
from recurra._recurrence.losses import why_torch_wins
from recurra._recurrence.op import LayerOp
from recurra._recurrence.options import MaskRequest, as_masks

_OP = torch.ops.recurra.recurrent_layer.default


def recurrent(
    fields: ConfigFields,
    input: Any,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: list[Any],
    dropout: float = 0.0,
    owner: object = None,
    request: MaskRequest | None = None,
) -> tuple[Any, Any, Any]:
    """Gives (output, h_n, c_n). `dropout` acts between layers; `owner` is the calling module."""
    if not isinstance(input, PackedSequence):
        return dispatch(RNNCall(fields, request, dropout), (input, h0, c0, weights), owner)  # type: ignore[no-any-return]
    if is_dynamo_compiling():  # checking its sizes would break the graph many times
        return _uncompiled(fields, input, h0, c0, weights, dropout, owner, request)  # type: ignore[no-any-return]
    call = RNNCall(fields, request, dropout, input)
    return dispatch(call, (input.data, h0, c0, weights), owner)  # type: ignore[no-any-return]


_uncompiled = disable_dynamo(recurrent)


def step(
    kind: int,
    input_size: int,
    hidden_size: int,
    input: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    weights: list[Any],
    owner: object = None,
    options: CellOptions | None = None,
    request: MaskRequest | None = None,
) -> tuple[Any, Any, Any]:
    """`weights` is [weight_ih, weight_hh, bias_ih, bias_hh, *norms]; a bias may be None."""
    bias = True
    if weights[2] is None or weights[3] is None:
        biases = _both_or_neither(CELLS[kind].gates * hidden_size, *weights[2:4])
        weights, bias = [*weights[:2], *biases, *weights[4:]], len(biases) > 0
    fields = (kind, input_size, hidden_size, 0, 1, bias, False, False, True, options or PLAIN)
    return dispatch(RNNCall(fields, request), (input, h, c, weights), owner)  # type: ignore[no-any-return]


def _both_or_neither(size: int, bias_ih: Any, bias_hh: Any) -> list[Tensor]:
    if bias_ih is not None:
        check_tensor("bias_ih", bias_ih)
        return [bias_ih, bias_ih.new_zeros(size)]
    if bias_hh is not None:
        check_tensor("bias_hh", bias_hh)
        return [bias_hh.new_zeros(size), bias_hh]
    return []


@lru_cache(maxsize=256)
def _only_layer(fields: ConfigFields) -> tuple[LayerOp | None, bool]:
    """The op of a stack that has one layer, and whether that is batch-first."""
    config = RNNConfig(*fields)
    return LayerOp(config.layer(0)) if config.layers == 1 else None, config.batch_first


class RNNCall(Call):
    """Its arguments are (input, h0, c0, weights), and its tensors those of a `LayerOp`."""

    HAS_CUDA = True
    # `prepare` sets these.
    config: RNNConfig
    unbatched = transposed = False

    def __init__(
        self,
        fields: ConfigFields,
        request: MaskRequest | None = None,
        dropout: float = 0.0,
        packed: PackedSequence | None = None,
    ) -> None:
        self.fields, self.request, self.dropout, self.packed = fields, request, dropout, packed

    def traced(self, arguments: Tensors) -> Any:
        """A plain cell's step on a batch. The op validates it when it runs."""
        input, h0, c0, weights = arguments
        kind, _, _, _, _, bias, _, _, single_step, _ = self.fields
        if not single_step or self.request is not None:
            return None
        save = False
        for tensor in (input, h0, c0, *weights):
            if tensor is not None and not isinstance(tensor, Tensor):
                return None
            save = save or (is_grad_enabled() and tensor is not None and tensor.requires_grad)
        if input is None or input.dim() != 2:
            return None
        plain = (None, None, None, None, None, None, 0, 1e-5, True, 0.0)  # no masks or options
        layer = (weights, None, CELLS[kind].mode, bias, False, *plain)
        save = save and not torch.compiler.is_exporting()
        _, h, c, _ = _OP(save, input, h0, c0, *layer)
        return None, h, c if kind == LSTM else None

    def fast_path(self, arguments: Tensors) -> Any:
        """Without gradients, one native call runs all the layers."""
        input, h0, c0, weights = arguments
        request, masks = self.request, None
        if self.dropout or self.packed is not None:
            return None
        if request is None:
            if (reason := why_torch_wins(self.fields, input)) and not settings().forced:
                return self.step_on_torch(reason, arguments)
        else:
            if request.zoneout or request.recurrent_dropout:
                return None
            if request.lengths is not None or request.reset is not None:
                masks = (None, request.lengths, request.reset, None, None)
        if is_grad_enabled() and needs_gradient((input, h0, c0, *weights)):
            return None if masks else self._train_one_layer(input, h0, c0, weights)
        if is_profiling():
            given = (self.fields, input, h0, c0, weights, masks, None)
            return named(LayerOp.NAME, input, cpu.try_forward, *given)
        return cpu.try_forward(self.fields, input, h0, c0, weights, masks, None)

    def step_on_torch(self, reason: str, arguments: Tensors) -> Any:
        """Validation would make a narrow step slower than torch's, whose op checks the sizes."""
        input, h0, c0, weights = arguments
        config = RNNConfig(*self.fields)
        plain = all(h is None or (type(h) is Tensor and h.dim() == 2) for h in (h0, c0))
        if not (config.single_step and plain):
            return None
        try:
            return stock.forward(config, input, h0, c0, weights, NO_MASKS)
        except (RuntimeError, TypeError):
            return None  # validation then names the argument

    def _train_one_layer(self, input: Any, h0: Any, c0: Any, weights: list[Any]) -> Any:
        op, batch_first = _only_layer(self.fields)
        if op is None or type(input) is not Tensor or not input.is_cpu:
            return None
        if batch_first and not cpu.is_batch(op.config, input):
            return None
        x = input.transpose(0, 1) if batch_first else input
        if not (
            done := named(op.NAME, x, cpu.try_forward, op.config, x, h0, c0, weights, None, True)
        ):
            return None
        results = op.recorded((x, h0, c0, *weights, *NO_MASKS), done)
        return (results[0].transpose_(0, 1), *results[1:]) if batch_first else results

    def autocast(self, arguments: Tensors) -> Tensors:
        input, h0, c0, weights = arguments
        config, dtype = RNNConfig(*self.fields), autocast_dtype(input)
        # As torch's cells do. Rounded at each call, a stream's c would stop growing.
        keeps_state = dtype and input.is_cpu and config.single_step and config.cell.gates > 1
        if keeps_state and getattr(h0 if c0 is None else c0, "dtype", None) == torch.float32:
            dtype = torch.float32
        return *[cast(t, dtype) for t in (input, h0, c0)], cast_weights(weights, dtype)

    def signature(self, arguments: Tensors) -> tuple[Hashable, tuple[Any, ...]]:
        input, h0, c0, weights = arguments
        options = (self.fields, self.dropout > 0, self.request is None, self.packed is None)
        return options, (input, h0, c0, *weights, *(self.request[:-1] if self.request else ()))

    def validate(self, arguments: Tensors) -> None:
        input, h0, c0, weights = arguments
        batch_sizes = None if self.packed is None else self.packed.batch_sizes
        validate.check_call(RNNConfig(*self.fields), input, h0, c0, weights, batch_sizes)

    def prepare(self, arguments: Tensors) -> Tensors:
        x, h, c, weights = arguments
        config, packed, masks = RNNConfig(*self.fields), self.packed, NO_MASKS
        batch_sizes = None if packed is None else packed.batch_sizes
        if self.request is not None:
            masks = as_masks(config, self.request, x, batch_sizes)
        if packed is not None:
            h, c, masks = _sorted(packed, h, c, masks._replace(batch_sizes=batch_sizes))
        elif x.dim() == (1 if config.single_step else 2):
            self.unbatched = True
            x, h, c = (t if t is None else t.unsqueeze(-2) for t in (x, h, c))
        elif config.batch_first:
            self.transposed, x = True, x.transpose(0, 1)
        self.config = config._replace(batch_first=False) if config.batch_first else config
        self.has_loop = not config.single_step
        return x, h, c, *weights, *masks

    def is_empty(self, tensors: Tensors) -> bool:
        return LayerOp(self.config).is_empty(tensors)

    def autotune(self, route: Route, tensors: Tensors, needs: Sequence[bool]) -> Route:
        if normed.covers(self.config):  # its loop is tuned when it runs
            return self.untuned(route, tensors)
        layerwise = self.dropout > 0 and self.config.layers > 1
        op = LayerOp(self.config)
        return op.backend(route).autotune(route, op, tensors, needs, stack.run, layerwise)  # type: ignore[no-any-return]

    def untuned(self, route: Route, tensors: Tensors) -> Route:
        if normed.covers(self.config) and self.config.single_step and not route.forced:
            return Route("reference", route.reason or "a time loop gains nothing on one step")
        plain = self.request is None and self.packed is None and is_plain_eager()
        if route.backend != "cpu" or route.forced or not plain or self.is_empty(tensors):
            return route
        reason = why_torch_wins(self.config, tensors[0])
        return Route("stock", reason) if reason and self.config.options == PLAIN else route

    def plan(self, route: Route, tensors: Tensors) -> Route | None:
        """A packed batch's sizes are values, which must be checked."""
        if self.packed or normed.covers(self.config):
            return None
        return LayerOp(self.config).with_launches(route, tensors)

    def run_stack(self, route: Route, tensors: Tensors) -> Tensors:
        return stack.run(route, self.config, tensors, self.dropout or None)

    def run(self, route: Route, tensors: Tensors) -> tuple[Any, Any, Any]:
        output, h, c = self.run_stack(route, tensors)
        if (packed := self.packed) is not None:
            return PackedSequence(output, *packed[1:]), *_reorder(packed.unsorted_indices, h, c)
        if self.unbatched:
            output, h, c = (t if t is None else t.squeeze(-2) for t in (output, h, c))
        if not self.transposed:
            return output, h, c
        # In place, as in torch, because a view refuses `detach_`. cuDNN saves its output, though.
        in_place = route.backend != "stock" and is_plain_eager()
        return output.transpose_(0, 1) if in_place else output.transpose(0, 1), h, c


def _sorted(packed: PackedSequence, h: Any, c: Any, masks: Masks) -> tuple[Any, Any, Masks]:
    """The state and the masks in the order of the packed sequences."""
    batch, order = int(packed.batch_sizes[0]), packed.sorted_indices
    validate.check_order("sorted_indices", order, batch, packed.data)
    validate.check_order("unsorted_indices", packed.unsorted_indices, batch, packed.data)
    reset, dropout_mask = _reorder(order, masks.reset, masks.dropout_mask)
    return *_reorder(order, h, c), masks._replace(reset=reset, dropout_mask=dropout_mask)


def _reorder(indices: Tensor | None, h: Tensor | None, c: Tensor | None) -> tuple[Any, Any]:
    if indices is None:
        return h, c
    h, c = (None if state is None else state.index_select(1, indices) for state in (h, c))
    return h, c

"""torch's own recurrent ops, which stay within reach while `recurra.enable` stands in for them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra._core.dtypes import Tensors
from recurra._core.modes import needs_gradient
from recurra._recurrence.config import CELLS, Masks, RNNConfig

# The forms of `RNNConfig`, as the ends of the ops' names.
PADDED, PACKED, STEP = ".input", ".data", "_cell"


class AtenOp(NamedTuple):
    kind: int
    form: str

    @property
    def name(self) -> str:
        return CELLS[self.kind].mode.lower() + self.form

    @property
    def function(self) -> str:
        """Its name in `torch`."""
        return self.name.partition(".")[0]

    @property
    def overload(self) -> Any:
        packet = getattr(torch.ops.aten, self.function)
        return getattr(packet, self.name.partition(".")[2] or "default")


OPS = [AtenOp(kind, form) for kind in range(len(CELLS)) for form in (PADDED, PACKED, STEP)]
_FUNCTIONS: dict[tuple[int, str], str] = {op: op.function for op in OPS}

# While an op has recurra's kernel, this has a call that goes straight to torch's.
bypasses: dict[tuple[int, str], Callable[..., Any]] = {}


def _call(kind: int, form: str, *arguments: Any) -> Any:
    function = bypasses.get((kind, form)) or getattr(torch, _FUNCTIONS[kind, form])
    return function(*arguments)


@cache
def _allow_scattered_weights() -> None:
    """cuDNN then copies them, and advises a call that is not the user's to make."""
    warnings.filterwarnings("ignore", "RNN module weights are not part of", module=r"recurra\.")


def forward(
    config: RNNConfig, x: Tensor, h0: Any, c0: Any, weights: Sequence[Tensor], masks: Masks
) -> Tensors:
    """For a time-major call without options."""
    batch, has_c = config.batch_size(x, masks.batch_sizes), config.cell.has_c

    def state(given: Tensor | None, width: int) -> Tensor:
        return (
            x.new_zeros(config.state_shape(batch, width)) if given is None else given.contiguous()
        )

    h = state(h0, config.state_size)
    hx = (h, state(c0, config.hidden_size)) if has_c else h
    if config.single_step:
        found = _call(config.kind, STEP, x, hx, *weights)
        return (None, found[0], found[1]) if has_c else (None, found, None)

    _allow_scattered_weights()
    # cuDNN has a backward pass only after a forward pass in training mode.
    train = needs_gradient((x, h0, c0, *weights))
    settings = (config.bias, config.layers, 0.0, train, config.bidirectional)
    if masks.batch_sizes is None:
        found = _call(config.kind, PADDED, x, hx, weights, *settings, False)
    else:
        sizes = masks.batch_sizes.contiguous()
        found = _call(config.kind, PACKED, x, sizes, hx, weights, *settings)
    return *found[:2], found[2] if has_c else None

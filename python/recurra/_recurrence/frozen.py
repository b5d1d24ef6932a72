"""A recurrent call on frozen matrices, without gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from recurra._core.dtypes import Tensors
from recurra._core.modes import is_plain_eager
from recurra._core.packing import Matrix
from recurra._core.profiling import named
from recurra._core.routing import Route
from recurra._recurrence import cpu
from recurra._recurrence.call import RNNCall
from recurra._recurrence.config import NO_MASKS
from recurra._recurrence.op import LayerOp


@lru_cache(maxsize=256)
def _shaped(shape: torch.Size) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu").expand(shape)


class FrozenCall(RNNCall):
    """Only the CPU kernel reads packed matrices. Everything else is given their values."""

    float_weights: Callable[[], Sequence[Tensor]]
    _packed_weights: Sequence[Any] = ()

    def stand_in(self, arguments: Tensors) -> Tensors:
        """For `dispatch.run`, the arguments with a tensor in place of each `Matrix`."""
        *given, weights = arguments
        if weights[0].packed is None or not is_plain_eager():
            return *given, self.float_weights()
        self._packed_weights = [w.packed if type(w) is Matrix else w for w in weights]
        return *given, [_shaped(w.shape) if type(w) is Matrix else w for w in weights]

    def fast_path(self, arguments: Tensors) -> Any:
        request, masks = self.request, None
        if self.dropout or self.packed is not None or not self._packed_weights:
            return None
        if request is not None:
            if request.zoneout or request.recurrent_dropout:
                return None
            masks = (None, request.lengths, request.reset, None, None)
        given = (self.fields, *arguments[:3], self._packed_weights, masks, None)
        return named(LayerOp.NAME, arguments[0], cpu.try_forward, *given)

    def untuned(self, route: Route, tensors: Tensors) -> Route:
        return route if self._packed_weights else super().untuned(route, tensors)

    def run_stack(self, route: Route, tensors: Tensors) -> Tensors:
        if self._packed_weights:
            on_kernel = route.backend == "cpu" and not self.is_empty(tensors)
            weights = self._packed_weights if on_kernel else self.float_weights()
            tensors = (*tensors[:3], *weights, *tensors[-len(NO_MASKS) :])
            route = route._replace(direct=on_kernel)
        return super().run_stack(route, tensors)

"""Attention as an op: its tensors are the fields of `Inputs`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra._attention import cpu, reference, validate
from recurra._attention.config import AttentionConfig, Inputs, new_gradient, new_like, new_reserve
from recurra._core import library
from recurra._core.dtypes import Tensors
from recurra._core.op import Op
from recurra._core.routing import Route


class AttentionOp(Op):
    NAME = "attention"
    ADDED_TENSORS = 1
    config: AttentionConfig

    def __init__(self, config: AttentionConfig, keep_scores: bool) -> None:
        self.config, self.keep_scores = config, keep_scores

    def names(self) -> Sequence[str]:
        return Inputs._fields

    def is_empty(self, tensors: Tensors) -> bool:
        return Inputs(*tensors).is_empty

    def reference(self, tensors: Tensors) -> Tensors:
        return reference.forward(self.config, Inputs(*tensors))

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        return self.backend(route).forward(self.config, Inputs(*tensors), save, self.keep_scores)

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        inputs = Inputs(*tensors)
        wanted = inputs.kernel_needs(needs)
        grads = self.backend(route).backward(self.config, inputs, reserve, incoming, wanted)
        for index in (3, 4):  # the weight and the bias
            if needs[index] and not wanted[index]:
                grads[index] = tensors[index].new_zeros(tensors[index].shape)
            elif needs[index]:
                grads[index] = grads[index].sum_to_size(tensors[index].shape).to(tensors[index])
        return *grads, None, None, None, None

    def try_backward(
        self, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors | None:
        if any(needs[3:]):
            return None
        grads = [new_gradient(i, t) if needs[i] else None for i, t in enumerate(tensors[:3])]
        given = (self.config, tuple(tensors), reserve, tuple(incoming), (*grads, None, None, None))
        return (*grads, *[None] * 7) if cpu.try_backward(*given) else None

    def try_forward(self, tensors: Tensors, save: bool) -> Any:
        if save or self.config.dropout_p or not tensors[0].is_contiguous():
            return None
        results = cpu.try_forward(self.config, tensors, None, None)
        return results and (results, None)

    def signature(self, arguments: Tensors) -> Any:
        return super().signature((*arguments, self.keep_scores))

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        return *tensors[:9], *self.config, self.keep_scores, tensors[9]

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Op, Tensors]:
        config, inputs = AttentionConfig(*arguments[9:15]), Inputs(*arguments[:9], *arguments[16:])
        validate.check_op_config(config, inputs)
        return cls(config, arguments[15]), inputs

    def validate(self, arguments: Tensors) -> None:
        validate.check_op(self.config, Inputs(*arguments))

    def present(self) -> Sequence[bool]:
        return True, self.config.need_weights

    def new_results(self, tensors: Tensors) -> Tensors:
        query, _, value, *_ = inputs = Inputs(*tensors)
        weights = query.new_empty(inputs.scores_shape) if self.config.need_weights else None
        return new_like(query, value.shape[-1]), weights

    def new_reserve(self, tensors: Tensors) -> Tensor:
        return new_reserve(self.config, Inputs(*tensors), self.keep_scores)

    new_gradient = staticmethod(new_gradient)


library.register(
    AttentionOp,
    "Tensor query, Tensor key, Tensor value, Tensor? weight, Tensor? bias, Tensor? centers, "
    "Tensor? mask, Tensor? key_lengths, Tensor? seed, float scale, bool causal, int window, "
    "SymInt offset, float dropout_p, bool need_weights, bool keep_scores, "
    "Tensor? offsets=None",
    "(Tensor, Tensor, Tensor)",
)

"""Attention as a call: its tensors are the fields of `Inputs`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra._spec.attention import Inputs, Options, new_like, new_reserve
from recurra.ops import attention_validation, choice, library
from recurra.ops.differentiable import Call, Tensors
from recurra.ops.routing import Route
from recurra.reference import attention as reference


class Attention(Call):
    OP, FAMILY = "attention", "attention"

    def __init__(self, options: Options, keep_scores: bool) -> None:
        self.options, self.keep_scores = options, keep_scores

    def names(self) -> Sequence[str]:
        return Inputs._fields

    def is_empty(self, tensors: Tensors) -> bool:
        return bool(tensors[0].numel() == 0 or tensors[2].numel() == 0)

    def reference(self, tensors: Tensors) -> Tensors:
        return reference.forward(self.options, Inputs(*tensors))

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        return self.launchers(route).forward(self.options, Inputs(*tensors), save, self.keep_scores)

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        grads = self.launchers(route).backward(
            self.options, Inputs(*tensors), reserve, incoming, needs
        )
        for index in (3, 4):  # the weight and the bias
            if needs[index]:
                grads[index] = grads[index].sum_to_size(tensors[index].shape).to(tensors[index])
        return *grads, None, None, None

    def refine(self, route: Route, tensors: Tensors, train: bool) -> Route:
        return self.refine_for(route, tensors, [train and t is not None for t in tensors])

    def refine_for(self, route: Route, tensors: Tensors, needs: Sequence[bool]) -> Route:
        chosen: Route = choice.trials("attention").choose(route, self, Inputs(*tensors), needs)
        return chosen

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        return *tensors, *self.options, self.keep_scores

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Call, Tensors]:
        return cls(Options(*arguments[9:15]), arguments[15]), arguments[:9]

    def validate(self, tensors: Tensors) -> None:
        attention_validation.check_op(self.options, Inputs(*tensors))

    def present(self) -> Sequence[bool]:
        return True, self.options.need_weights

    def new_results(self, tensors: Tensors) -> Tensors:
        query, _, value, *_ = inputs = Inputs(*tensors)
        weights = query.new_empty(inputs.scores_shape) if self.options.need_weights else None
        return new_like(query, value.shape[-1]), weights

    def new_reserve(self, tensors: Tensors) -> Tensor:
        return new_reserve(self.options, Inputs(*tensors), self.keep_scores)

    def new_gradient(self, index: int, tensor: Tensor) -> Tensor:
        return new_like(tensor, tensor.shape[-1]) if index < 3 else tensor.new_empty(tensor.shape)


library.register(
    Attention,
    "Tensor query, Tensor key, Tensor value, Tensor? weight, Tensor? bias, Tensor? centers, "
    "Tensor? mask, Tensor? key_lengths, Tensor? seed, float scale, bool causal, int window, "
    "SymInt offset, float dropout_p, bool need_weights, bool keep_scores",
    "(Tensor, Tensor, Tensor)",
)

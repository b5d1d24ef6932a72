"""Flex attention as an op. Its results are the context, the log-sum-exps and the largest scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra._attention.config import STATISTICS, new_gradient, new_like
from recurra._core import library, memory, routing
from recurra._core.dtypes import Tensors, compute_dtype
from recurra._core.op import Op
from recurra._core.routing import Route
from recurra._flex import reference, validate
from recurra._flex.config import FIXED, FlexConfig, Inputs, split


class FlexOp(Op):
    NAME = "flex_attention"
    config: FlexConfig

    def __init__(self, config: FlexConfig, sources: int) -> None:
        self.config, self.sources = config, sources

    def names(self) -> Sequence[str]:
        return [*Inputs._fields, *["a captured tensor"] * self.sources]

    def is_empty(self, tensors: Tensors) -> bool:
        return bool(tensors[0].numel() == 0 or tensors[2].numel() == 0)

    def reference(self, tensors: Tensors) -> Tensors:
        return reference.forward(self.config, tensors)

    def autotune(self, route: Route, tensors: Tensors, needs: Sequence[bool]) -> Route:
        reason = "recurra has no GPU kernel for flex attention, and torch's cannot take this call"
        if route.forced:
            raise routing.refusal(route.backend, reason)
        return Route("reference", reason)

    def plan(self, route: Route, tensors: Tensors) -> None:
        return None

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        results, reserve = self.new_results(tensors), self.new_reserve(tensors) if save else None
        self.backend(route).forward(self.config, tensors, results, reserve)
        return results, reserve

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        return self.backend(route).backward(self.config, tensors, reserve, incoming, needs)  # type: ignore[no-any-return]

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        return *tensors[:FIXED], list(tensors[FIXED:]), *self.config

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Op, Tensors]:
        sources = arguments[FIXED]
        validate.check_tensors(*arguments[:3])
        return cls(FlexConfig(*arguments[FIXED + 1 :]), len(sources)), (
            *arguments[:FIXED],
            *sources,
        )

    def validate(self, arguments: Tensors) -> None:
        validate.check_op(self.config, *split(arguments))

    def present(self) -> Sequence[bool]:
        return True, True, True

    def new_results(self, tensors: Tensors) -> Tensors:
        query, _, value = tensors[:3]
        per_query = [
            query.new_empty(query.shape[:3], dtype=compute_dtype(query.dtype)) for _ in range(2)
        ]
        return new_like(query, value.shape[-1]), *per_query

    def new_reserve(self, tensors: Tensors) -> Tensor:
        query, _, value = tensors[:3]
        shape = (*query.shape[:3], STATISTICS + value.shape[-1])
        return memory.new_empty(query, shape, compute_dtype(query.dtype))

    new_gradient = staticmethod(new_gradient)


library.register(
    FlexOp,
    "Tensor query, Tensor key, Tensor value, Tensor? seed, Tensor? kv_num_blocks, "
    "Tensor? kv_indices, Tensor? full_kv_num_blocks, Tensor? full_kv_indices, Tensor[] sources, "
    "str program, int block_queries, int block_keys, float scale, float dropout_p",
    "(Tensor, Tensor, Tensor, Tensor)",
)

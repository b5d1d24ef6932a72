"""A call that is one forward pass of a kernel, and has a backward pass and a registered op."""

from __future__ import annotations

import importlib
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from recurra._core import autograd, memory, modes, routing
from recurra._core.call import Call
from recurra._core.dtypes import Tensors
from recurra._core.profiling import named
from recurra._core.routing import Route


@cache
def _sibling(module: str, name: str) -> Any:
    """Loaded on first use, because importing Triton takes a while."""
    return importlib.import_module(f"..{name}", module)


class Op(Call):
    """The forward pass saves a reserve, which only the backend that wrote it can read."""

    NAME: str  # in torch.ops.recurra; that of its derivative ends in "_backward"
    CPU_CHECKS_BACKWARD = False  # whether that kernel declines all that is not valid
    ADDED_TENSORS = 0  # its last ones, for which a graph of the first release has no `needs`
    config: Hashable
    # A registered op's first argument. Unless it is None, the reserve follows the results, and the
    # derivative is the caller's business.
    save: bool | None = None

    def names(self) -> Sequence[str]:
        """Of the tensors."""
        raise NotImplementedError

    def reference(self, tensors: Tensors) -> Tensors:
        raise NotImplementedError

    def can_unroll(self, tensors: Tensors) -> bool:
        """Whether the reference can be traced: the length of its loop must be a plain number."""
        return not self.has_loop or isinstance(tensors[0].shape[0], int)

    def forward(self, route: Route, tensors: Tensors, save: bool) -> tuple[Tensors, Any]:
        """The results and, if `save`, the reserve."""
        raise NotImplementedError

    def try_forward(self, tensors: Tensors, save: bool) -> Any:
        """The same on the CPU, for tensors that have not been validated; or None."""
        return None

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        """The gradient of each tensor that needs one, from those of the results."""
        raise NotImplementedError

    def try_backward(
        self, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors | None:
        """The same on the CPU, by a native entry that checks all that it is given; or None."""
        return None

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        """Those of the registered op, after `save`."""
        raise NotImplementedError

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Op, Tensors]:
        """The inverse of `arguments`."""
        raise NotImplementedError

    def present(self) -> Sequence[bool]:
        """Which of the results this call has."""
        raise NotImplementedError

    def new_results(self, tensors: Tensors) -> Tensors:
        """Empty ones, laid out as the kernels' are. The same goes for the next two."""
        raise NotImplementedError

    def new_reserve(self, tensors: Tensors) -> Tensor:
        raise NotImplementedError

    def new_gradient(self, index: int, tensor: Tensor) -> Tensor:
        return memory.new_empty(tensor, tensor.shape)

    # The rest is the same for every family.

    @classmethod
    def backend(cls, route: Route) -> Any:
        """The cpu.py or gpu.py beside the family's op.py."""
        return _sibling(cls.__module__, "cpu" if route.backend == "cpu" else "gpu")

    def signature(self, arguments: Tensors) -> tuple[Hashable, tuple[Any, ...]]:
        return (self.config, self.in_op, self.save), tuple(arguments)

    def needs(self, tensors: Tensors) -> Sequence[bool]:
        if self.save is None:
            return super().needs(tensors)
        return [self.save and tensor is not None for tensor in tensors]

    def autotune(self, route: Route, tensors: Tensors, needs: Sequence[bool]) -> Route:
        route = route._replace(keeps_reserve=bool(self.save))
        return self.backend(route).autotune(route, self, tensors, needs)  # type: ignore[no-any-return]

    def plan(self, route: Route, tensors: Tensors) -> Route | None:
        """Validation looks at the values of lengths that are on the CPU."""
        looks = any(t is not None and t.is_cpu and not t.is_floating_point() for t in tensors)
        return None if looks else route

    def fast_path(self, arguments: Tensors) -> Any:
        train = self.save is None and modes.needs_gradient(arguments)
        if not (done := self.try_forward(arguments, train or bool(self.save))):
            return None
        if train:
            return self.recorded(arguments, done)
        return self._returned(routing.FAST_ROUTES[routing.settings().forced is not None], *done)

    def recorded(self, tensors: Tensors, done: Any) -> Tensors:
        """The results of `try_forward`, with their derivative."""
        return self.record(
            routing.FAST_ROUTES[routing.settings().forced is not None], tensors, done
        )

    def record(self, route: Route, tensors: Tensors, done: Any = None) -> Tensors:
        """For an eager call."""
        return autograd.record(route, self, tensors, done)

    def run(self, route: Route, tensors: Tensors) -> Tensors:
        train = self.save is None and modes.needs_gradient(tensors)
        if not route.direct:
            if route.backend == "reference" or self.is_empty(tensors):
                return self._on_reference(route, tensors)
            if not self.in_op and (modes.is_captured() or modes.is_tracing()):
                # Such a graph runs in either mode, and its op saves when it meets a gradient.
                save = train and not (modes.is_tracing() or torch.compiler.is_exporting())
                op = getattr(torch.ops.recurra, self.NAME)
                return self.only_present(op(save, *self.arguments(tensors)))
            self.check_storage(tensors)
        if train:
            return self.record(route, tensors)
        if self.in_op:  # the profiler has seen the op
            return self._returned(route, *self.forward(route, tensors, bool(self.save)))
        return named(self.NAME, tensors[0], self.forward, route, tensors, False)[0]

    def _returned(self, route: Route, results: Tensors, reserve: Tensor | None) -> Tensors:
        if self.save is None:
            return results
        return *results, reserve if reserve is None else autograd.signed(reserve, route)

    def _on_reference(self, route: Route, tensors: Tensors) -> Tensors:
        """A registered op's results must be laid out as a kernel's. Nothing reads its reserve."""
        results = self.reference(tensors)
        if self.save is None:
            return results
        if not (modes.needs_gradient(results) or modes.why_unreadable(results)):
            results = [
                part if part is None or part.stride() == laid.stride() else laid.copy_(part)
                for part, laid in zip(results, self.new_results(tensors), strict=True)
            ]
        reserve = self.new_reserve(tensors).fill_(torch.nan) if self.save else None
        return self._returned(route._replace(backend="reference"), results, reserve)

    def only_present(self, parts: Tensors) -> Tensors:
        """From what the registered op returns to the call's own results."""
        return [parts[i] if present else None for i, present in enumerate(self.present())]

    def check_storage(self, tensors: Tensors) -> None:
        """Sharding frees a tensor's storage and leaves its shape."""
        for index, tensor in enumerate(tensors):
            if tensor is not None and not tensor.untyped_storage().nbytes() and tensor.numel():
                raise RuntimeError(f"the storage of {self.names()[index]} has been freed")

"""What `dispatch.run` asks of a family."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from recurra._core.dtypes import Tensors
from recurra._core.modes import needs_gradient
from recurra._core.routing import Route


class Call:
    """Everything about one call but its tensors.

    `arguments` are the tensors as the caller gave them, and `tensors` what `prepare` made of those.
    The first of either gives the dtype and the device.
    """

    HAS_CUDA = False  # whether it has kernels in CUDA C++
    PLANS_ON_CPU = (
        False  # whether many CPU calls miss its fast path, so that routes are worth keeping
    )
    has_loop = False  # whether torch.jit.trace would unroll its reference
    in_op = False  # whether it is the body of a registered op

    def traced(self, arguments: Tensors) -> Any:
        """Under Dynamo, the results of the registered op on the arguments as they are, or None.
        Dynamo guards each function that it traces, and checks those guards on every call."""
        return None

    def fast_path(self, arguments: Tensors) -> Any:
        """The results of a native entry, which checks its own arguments; None if it declines."""
        return None

    def autocast(self, arguments: Tensors) -> Tensors:
        return arguments

    def signature(self, arguments: Tensors) -> tuple[Hashable, tuple[Any, ...]]:
        """Its options, and a flat tuple of its tensors and numbers."""
        raise NotImplementedError

    def validate(self, arguments: Tensors) -> None:
        raise NotImplementedError

    def prepare(self, arguments: Tensors) -> Tensors:
        """Unlike `validate`, this runs for every call, so it may check values and draw masks."""
        return arguments

    def is_empty(self, tensors: Tensors) -> bool:
        """Whether a kernel has nothing to do. The reference then runs, whatever was forced."""
        raise NotImplementedError

    def needs(self, tensors: Tensors) -> Sequence[bool]:
        """Which of them will get a gradient."""
        return [needs_gradient([tensor]) for tensor in tensors]

    def autotune(self, route: Route, tensors: Tensors, needs: Sequence[bool]) -> Route:
        """From a GPU backend as a whole to the fastest kernel that is right on this card."""
        raise NotImplementedError

    def untuned(self, route: Route, tensors: Tensors) -> Route:
        """The route where nothing is measured."""
        return route

    def plan(self, route: Route, tensors: Tensors) -> Route | None:
        """The route of later calls with this signature; None if each must be validated."""
        return route

    def run(self, route: Route, tensors: Tensors) -> Any:
        raise NotImplementedError

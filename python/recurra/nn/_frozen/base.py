"""What all frozen modules have in common.

They are mixed into users' classes, so their private names begin with `_frozen`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from recurra._compat import WithOwnState, base_of, plain_apply
from recurra._core.dtypes import Tensors
from recurra._core.modes import is_plain_eager, is_tracing
from recurra._core.packing import Matrix
from recurra.nn._tracing import FusedModule


class Choice(NamedTuple):
    """A matrix whose precision is to be chosen."""

    name: str
    takes_input: bool  # it is the first layer's input product
    set: Callable[[str], None]
    # If the module owns the matrix: gives the tensor that the reference multiplies by; and takes
    # the matrix as values and scales.
    read: Callable[[], Tensor] | None = None
    put: Callable[[Tensor, Tensor], None] | None = None


class Frozen(WithOwnState, FusedModule):
    # Whether the original's results wanted gradients whatever its inputs.
    _frozen_trained = True

    def _frozen_begin(self, precision: str, prefix: str) -> None:
        """Takes the place of a constructor, once the class has changed. The choices then narrow the
        matrices. `prefix` begins the names of the module's tensors in messages."""
        raise NotImplementedError

    def _frozen_choices(self) -> list[Choice]:
        raise NotImplementedError

    def _frozen_contents(self) -> dict[str, Matrix]:
        raise NotImplementedError

    def _frozen_was_read(self) -> bool:
        """Whether some code has taken a matrix as a tensor."""
        return False

    def _frozen_as_plain(self, state: dict[str, Any]) -> dict[str, Any]:
        """What a pickle holds."""
        raise NotImplementedError

    def _frozen_restore(self) -> None:
        """The inverse, in place, if that has not been done."""
        raise NotImplementedError

    def _frozen_move(self, device: torch.device) -> None:
        """Raises before anything has moved."""
        raise NotImplementedError

    def _frozen_device(self) -> torch.device:
        raise NotImplementedError

    def _own_move(self, convert: Callable[[Tensor], Tensor]) -> None:
        probe = convert(torch.empty(0, dtype=torch.float32, device=self._frozen_device()))
        if probe.dtype != torch.float32:
            raise TypeError(
                f"a frozen {type(self).__name__} takes float32, and cannot become {probe.dtype}"
            )
        self._frozen_move(probe.device)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile a frozen {type(self).__name__}: script the original"
        )


def _refusal(ctx: Any, *incoming: Tensor) -> NoReturn:
    raise RuntimeError(
        "a module frozen by recurra.freeze is for inference, and has no backward pass: train the "
        "original model, or call the frozen one under torch.no_grad()"
    )


class _RecurraFrozen(torch.autograd.Function):
    backward = staticmethod(_refusal)

    @staticmethod
    def forward(ctx: Any, results: Tensors, *inputs: Tensor) -> Any:
        return tuple([t if t is None or base_of(t) is None else t.detach() for t in results])


class _RecurraFrozenResult(torch.autograd.Function):
    """The same for one result, in the slower form that torch.func takes."""

    generate_vmap_rule = True
    backward = staticmethod(_refusal)

    @staticmethod
    def forward(result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: Tensor) -> Tensor:
        return tangent


_refuse = plain_apply(_RecurraFrozen)
_REFUSAL = _RecurraFrozen._backward_cls
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)


def without_backward(module: Frozen, run: Callable[[], Tensors], inputs: Sequence[Any]) -> Tensors:
    """For a call with gradients enabled. A backward pass through its results says why it cannot be.

    An earlier step's results are left out of the graph, so a stream's history does not grow.
    """
    with torch.no_grad():
        results = run()
    wanted = [t for t in inputs if isinstance(t, Tensor) and t.requires_grad]
    if is_plain_eager():
        if not (wanted or module._frozen_trained):
            return results
        wanted = [t for t in wanted if type(t.grad_fn) is not _REFUSAL]
        return _refuse(results, _ANCHOR, *wanted)  # type: ignore[no-any-return]
    if is_tracing() or torch.compiler.is_exporting():
        return results
    given = [t for t in inputs if isinstance(t, Tensor)]
    return [t if t is None else _RecurraFrozenResult.apply(t, *given) for t in results]

"""A time loop over a cell that the user writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from recurra._cell import call, compiled, validate
from recurra._cell.loop import Request
from recurra._cell.structure import flatten, unflatten
from recurra._core import checks, modes
from recurra.nn._tracing import FusedModule


class Recurrent(FusedModule):
    """Runs a cell over a sequence, in fused forward and backward time loops.

    The results are those of this loop::

        for t in range(T):
            outputs[t], state = cell(inputs[t], state, *context)

    A cell that cannot be fused runs as that loop, with one warning that says why.

    Args:
        cell: A module that takes one step, in plain torch. torch's `LSTMCell`, `GRUCell` and
            `RNNCell`, which return only their state, are accepted too.
        batch_first: Whether inputs, outputs and `reset` begin with (B, T), not (T, B).
        reverse: Whether the loop goes from the last step to the first.
    """

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        """Copies and pickles come this way too."""
        layer = super().__new__(cls)
        compiled.layers[id(layer)] = layer
        return layer

    def __init__(self, cell: Module, batch_first: bool = False, reverse: bool = False) -> None:
        super().__init__()
        if not isinstance(cell, Module):
            raise TypeError(f"cell must be a torch.nn.Module, got {type(cell).__name__}")
        checks.check_flag("batch_first", batch_first)
        checks.check_flag("reverse", reverse)
        self.cell, self.batch_first, self.reverse = cell, batch_first, reverse

    def forward(
        self,
        inputs: Any,
        state: Any = None,
        *context: Any,
        lengths: Tensor | Sequence[int] | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, Any]:
        """Returns the outputs of all steps, and the last state.

        Args:
            inputs: A (T, B, ...) tensor, or a tuple of them.
            state: A (B, ...) tensor, or a tuple of them. For torch's cells, None means zeros.
            context: What every step is given as it is.
            lengths: (B) integers. Past a sequence's end its outputs are 0, and its state is kept.
            reset: (T, B) flags. Where one is true, the state is zeroed before that step.
        """
        modes.quiet_tracer()
        arguments = (inputs, state, *context)
        request = validate.as_request(
            self.cell, arguments, lengths, reset, self.batch_first, self.reverse
        )
        outputs, state = self._loop(request)
        if self.batch_first:
            parts: dict[str, Tensor] = {}
            form = flatten("output", outputs, parts)
            outputs = unflatten(form, [part.transpose(0, 1) for part in parts.values()])
        return outputs, state

    def _loop(self, request: Request) -> tuple[Any, Any]:
        return (compiled.run if is_dynamo_compiling() else call.run)(self, request)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}=True" for name in ("batch_first", "reverse") if getattr(self, name)
        )

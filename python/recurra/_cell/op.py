"""A cell's program over a sequence, as an op: its tensors are (*operands, lengths)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra._cell import passes, reference, text, validate
from recurra._cell.config import Operands, Timeline
from recurra._core import library, memory
from recurra._core.dtypes import Tensors
from recurra._core.op import Op
from recurra._core.routing import Route


class ScanOp(Op):
    NAME = "scan"
    has_loop = True
    # For a frozen cell's forward pass on the CPU: its weights, as the extension takes them.
    packed: Sequence[Any] = ()

    def __init__(self, source: str, reverse: bool) -> None:
        self.config = source, reverse
        self.source, self.program, self.reverse = source, text.read(source), reverse

    def parts(self, tensors: Tensors) -> tuple[Timeline, Operands]:
        """The first stream gives the number of steps, whether or not the program reads it."""
        operands = Operands.split(self.program, tensors)
        steps, batch = operands.streams[0].shape[:2]
        return Timeline(steps, batch, self.reverse, tensors[-1]), operands

    def names(self) -> Sequence[str]:
        sizes = ((kind, len(getattr(self.program, kind))) for kind in Operands._fields)
        return [*(f"{kind}[{i}]" for kind, size in sizes for i in range(size)), "lengths"]

    def validate(self, arguments: Tensors) -> None:
        validate.check_operands(self.program, self.names(), arguments)

    def is_empty(self, tensors: Tensors) -> bool:
        return bool(tensors[0].shape[0] == 0)

    def can_unroll(self, tensors: Tensors) -> bool:
        return isinstance(self.parts(tensors)[0].steps, int)

    def reference(self, tensors: Tensors) -> Tensors:
        return reference.forward(self.program, *self.parts(tensors))

    def forward(self, route: Route, tensors: Tensors, save: bool) -> Any:
        reserve = self.new_reserve(tensors) if save else None
        timeline, operands = self.parts(tensors)
        if self.packed and route.backend == "cpu":
            operands = operands._replace(weights=self.packed)
        described = (self.backend(route), route, self.program, timeline, operands)
        return passes.Passes(*described, reserve).forward(), reserve

    def backward(
        self, route: Route, tensors: Tensors, reserve: Tensor, incoming: Tensors, needs: Tensors
    ) -> Tensors:
        described = (self.backend(route), route, self.program, *self.parts(tensors))
        found = passes.Passes(*described, reserve.contiguous()).backward(incoming, needs[:-1])
        for i, needed in enumerate(needs[:-1] if self.in_op else ()):
            if needed and found[i] is None:  # a registered op's results are fixed in advance
                found[i] = self.new_gradient(i, tensors[i]).zero_()
        return *found, None

    def arguments(self, tensors: Tensors) -> Sequence[Any]:
        return self.source, *Operands.split(self.program, tensors), tensors[-1], self.reverse

    @classmethod
    def parse(cls, *arguments: Any) -> tuple[Op, Tensors]:
        source, *groups, lengths, reverse = arguments
        op, operands = cls(source, reverse), Operands(*groups)
        for kind, group in zip(Operands._fields, operands, strict=True):
            if len(group) != (count := len(getattr(op.program, kind))):
                raise ValueError(
                    f"{kind} must hold {count} tensors for this program, got {len(group)}"
                )
        return op, (*operands.flat(), lengths)

    def present(self) -> Sequence[bool]:
        return [True] * (len(self.program.outputs) + len(self.program.states))

    def new_results(self, tensors: Tensors) -> Tensors:
        steps, batch, *_ = self.parts(tensors)[0]
        outputs = [tensors[0].new_empty(steps, batch, ref.width) for ref in self.program.outputs]
        return [*outputs, *(tensors[0].new_empty(batch, width) for width in self.program.states)]

    def new_reserve(self, tensors: Tensors) -> Tensor:
        steps, batch, *_ = self.parts(tensors)[0]
        return memory.new_empty(tensors[0], [steps * batch * passes.reserve_width(self.program)])


library.register(
    ScanOp,
    "str program, Tensor[] states, Tensor[] streams, Tensor[] fixed, Tensor[] weights, "
    "Tensor? lengths, bool reverse",
    "Tensor[]",
)

"""Runs the passes of lower.py: a backend's GEMMs, around its time loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from recurra._cell import lower
from recurra._cell.config import Operands, Program, Timeline
from recurra._core import memory
from recurra._core.dtypes import Tensors
from recurra._core.routing import Route

Named = dict[Any, Any]
_KINDS = ("state", "stream", "fixed", "weight")
# For each weight: a chunk packs it again, and calls its GEMMs.
_LEAST_CHUNK_TOKENS = 320


def reserve_width(program: Program) -> int:
    return sum(program.nodes[index].width for index in lower.saved_nodes(program))


def _columns(tensor: Tensor, start: int, width: int) -> Tensor:
    return tensor if tensor.shape[-1] == width else tensor.narrow(-1, start, width)


class Passes:
    """One call. Its tensors go by the names of lower.py."""

    def __init__(
        self,
        backend: Any,
        route: Route,
        program: Program,
        timeline: Timeline,
        operands: Operands,
        reserve: Tensor | None,
    ) -> None:
        """The reserve has one saved node after another, each for all steps."""
        self.backend, self.route, self.program, self.timeline = backend, route, program, timeline
        self.like, self.saves = operands.states[0], reserve is not None
        kinds = zip(_KINDS, operands, strict=True)
        self.inputs: Named = {(kind, i): t for kind, own in kinds for i, t in enumerate(own)}
        # Those that have a row for each step.
        self.stepped: Named = {("stream", i): x for i, x in enumerate(operands.streams)}
        if reserve is not None:
            saved, tokens = lower.saved_nodes(program), timeline.steps * timeline.batch
            parts = reserve.split_with_sizes([tokens * program.nodes[i].width for i in saved])
            self.stepped |= {
                ("node", i): t.view(*timeline[:2], -1) for i, t in zip(saved, parts, strict=True)
            }

    def _new(self, width: int, steps: int | None = None) -> Tensor:
        return memory.new_empty(
            self.like, (steps or self.timeline.steps, self.timeline.batch, width)
        )

    def _chunks(self, reverse: bool, passing: Named) -> Iterator[tuple[Timeline, Named]]:
        """Runs of steps, in order, with their tensors. `passing` has the widths of those that are
        needed only within a run, and whose memory the next one takes."""
        steps, batch, _, lengths = self.timeline
        size = steps * batch * sum(passing.values()) * self.like.element_size()
        least = _LEAST_CHUNK_TOKENS * max(len(self.program.weights), 2)
        count = max(min(-(-size // self.backend.CHUNK_BYTES), steps * batch // least), 1)
        most = -(-steps // count)
        buffers = {key: self._new(width, most) for key, width in passing.items()}
        if most == steps:
            yield Timeline(steps, batch, reverse, lengths), self.inputs | self.stepped | buffers
            return
        for start in range(0, steps, most)[:: -1 if reverse else 1]:
            own = min(most, steps - start)
            named = self.inputs | {key: t.narrow(0, start, own) for key, t in self.stepped.items()}
            named |= {key: t[:own] for key, t in buffers.items()}
            yield Timeline(own, batch, reverse, None if lengths is None else lengths - start), named

    def _loop(
        self, plan: Any, timeline: Timeline, named: Named, states: Tensors, outputs: Any
    ) -> Any:
        given = Operands(states, *([named[key] for key in keys] for keys in plan.keys[1:]))
        return self.backend.run_loop(
            self.route, plan.loop, timeline, given, [named[k] for k in outputs]
        )

    def forward(self) -> list[Tensor]:
        """Gives the outputs and the last states, and fills the reserve if there is one."""
        nodes, plan = self.program.nodes, lower.forward(self.program, self.saves)
        outputs = {
            ("output", i): self._new(ref.width) for i, ref in enumerate(self.program.outputs)
        }
        self.stepped |= outputs
        for index, host in plan.hosts if self.backend.IN_PLACE else ():
            self.stepped.setdefault(("node", index), self.stepped["node", host])
        passing = {
            ("node", i): nodes[i].width for i in plan.projections if ("node", i) not in self.stepped
        }
        states = [self.inputs[key] for key in plan.keys.states]
        written = [*outputs, *(("node", index) for index in plan.stored)]
        for timeline, named in self._chunks(self.timeline.reverse, passing):
            for index in plan.projections:
                args: Any = [None, None]
                for place, (node, start, width) in enumerate(nodes[index].args):
                    op, _, _, data = nodes[node]
                    args[place] = _columns(
                        named[("node", node) if op == "product" else (op, data)], start, width
                    )
                self.backend.project(
                    args[0], named["weight", nodes[index].data], args[1], named["node", index]
                )
            states = self._loop(plan, timeline, named, states, written)
        return [*outputs.values(), *states]

    def backward(self, incoming: Tensors, needs: Sequence[bool]) -> list[Tensor | None]:
        """From the gradients of the outputs and the last states, those of the inputs that they
        reach."""
        count, keys = len(self.program.outputs), list(self.inputs)
        plan = lower.backward(self.program, tuple(needs), tuple(g is not None for g in incoming))
        self.stepped |= {
            ("incoming", i): g for i, g in enumerate(incoming[:count]) if g is not None
        }
        self.inputs |= {
            key: self.inputs["weight", key[1]].mT for key in plan.keys.weights if key[0] != "weight"
        }
        states = []
        for (kind, i), width in zip(plan.keys.states, plan.loop.states, strict=True):
            given = incoming[count + i] if kind == "state" else None
            states.append(
                self.like.new_zeros(self.timeline.batch, width) if given is None else given
            )
        passing = {("output", i): ref.width for i, ref in enumerate(plan.loop.outputs)}
        written, grads = list(passing), {}
        for i in {*plan.streams, *(own.stream for own in plan.products if own.stream is not None)}:
            grads["stream", i] = self.stepped["gradient", i] = self._new(self.program.streams[i])
            if i in plan.streams:
                del passing[key := ("output", plan.streams[i])]
                self.stepped[key] = grads["stream", i]

        for timeline, named in self._chunks(not self.timeline.reverse, passing):
            states, begun = self._loop(plan, timeline, named, states, written), set(plan.streams)
            for index, columns, operand, stream in plan.products:
                weight, grad = named[key := ("weight", index)], named[columns.key]
                if operand:
                    x, total = _columns(named[operand.key], *operand[1:]), grads.get(key)
                    grads[key] = self.backend.weight_gradient(grad, x, weight, total)
                if stream is not None:
                    out = named["gradient", stream]
                    self.backend.project(grad, weight.mT, out if stream in begun else None, out)
                    begun.add(stream)

        for key, grad in zip(plan.keys.states, states, strict=True):
            grads[key] = grad if self.inputs[key].shape == grad.shape else grad.sum(0, keepdim=True)
        return [
            grads[key].to(self.inputs[key].dtype) if needed and key in grads else None
            for key, needed in zip(keys, needs, strict=True)
        ]

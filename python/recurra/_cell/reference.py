"""A program as a loop of torch operations, differentiated by autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from recurra._cell.config import Operands, Program, Timeline
from recurra._cell.evaluate import Evaluator
from recurra._cell.loop import real_tokens


def forward(program: Program, timeline: Timeline, operands: Operands) -> list[Tensor]:
    """Gives the outputs, and then the last states."""
    steps, batch, reverse, lengths = timeline
    evaluate = Evaluator(program.nodes, (*program.outputs, *program.updates))
    real = None if lengths is None else real_tokens(lengths, steps)[..., None]
    streams, states = [x.unbind() for x in operands.streams], list(operands.states)
    weights = [weight.to(states[0].dtype) for weight in operands.weights]
    gathered, count = [], len(program.outputs)
    for t in reversed(range(steps)) if reverse else range(steps):
        old = states if real is None else [s.where(real[t], s.detach()) for s in states]
        given: Any = {"stream": [x[t] for x in streams], "fixed": operands.fixed, "state": old}
        found = evaluate(lambda op, i, given=given: given[op][i], weights.__getitem__, old[0])  # type: ignore[misc]
        found = [own.expand(batch, -1) for own in found]
        outputs, new = found[:count], found[count:]
        if real is not None:
            outputs = [y.where(real[t], 0) for y in outputs]
            new = [a.where(real[t], b) for a, b in zip(new, states, strict=True)]
        states = new
        gathered.append(outputs)
    stacked = [torch.stack(own) for own in zip(*gathered[:: -1 if reverse else 1], strict=True)]
    return [*stacked, *(state.clone(memory_format=torch.contiguous_format) for state in states)]

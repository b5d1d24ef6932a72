"""The launches that take a layer through time, for each strategy."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra._spec.hoisting import Gradients, Others, State, dense

from . import barrier, cells, persistent, plans, stepwise, tuning
from .launch import launch
from .layer import Layer

# Each direction's first token and number of sequences, at one step.
_Bounds = tuple[int, int, int, int]
_NO_STEP = (0, 0, 0, 0)


class Walk(NamedTuple):
    """A stepwise pass whose caller takes the steps, and may launch other kernels between them."""

    take: Callable[[int], None]
    state: State  # the buffers in which it ends
    others: Others = Others()


class Stepwise:
    def __init__(self, layer: Layer) -> None:
        self.layer, spec = layer, layer.spec
        self.normed, self.projected = bool(spec.options.norm), bool(spec.proj_size)
        given = layer.batch_sizes
        sizes = [layer.batch] * layer.steps if given is None else given.tolist()
        times = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
        reverse = times[::-1] if spec.bidirectional else [(0, 0)] * len(times)
        self.steps: list[_Bounds] = [(*a, *b) for a, b in zip(times, reverse, strict=True)]
        options = spec.options
        numbers = (options.cell_clip or 0, options.proj_clip or 0, options.eps, options.zoneout)
        self.numbers = (*map(float, numbers), *layer.sizes)

    def _launches(self, cell: Any, stages: list[str], backward: bool) -> list[tuple[int, int, Any]]:
        """For each launch of a step: the rows of a tile, the tiles in a row, and the keywords."""
        layer, spec, found = self.layer, self.layer.spec, []
        for names in stages:
            flags = (name in names for name in ("product", "cell", "state"))
            stage, settings = tuning.stage(spec, layer.batch, layer.dtype, *flags)
            of_state = stage.STATE and (backward or not stage.CELL)
            tiles = -(-(spec.state_size if of_state else spec.hidden_size) // stage.UNITS)
            constants = {"CELL": cell, "C": layer.constants, "S": tuning.wrapped(stage)}
            found.append((stage.ROWS, tiles, constants | settings))
        return found

    def _buffers(self, state: State, *copies: int) -> stepwise.Buffers:
        layer, spec = self.layer, self.layer.spec

        def room(width: int) -> Tensor:
            return layer.x.new_empty(spec.directions, layer.batch, width, dtype=layer.wide)

        return stepwise.Buffers(
            layer.wide_state(state[0], spec.state_size, *copies),
            layer.wide_state(state[1], spec.hidden_size) if spec.cell.has_c else None,
            room(4 * spec.hidden_size) if self.normed and copies else None,
            room(spec.hidden_size) if self.projected or self.normed else None,
        )

    def start_forward(self, x_gates: Tensor, state: State, output: Tensor | None) -> Walk:
        """A step reads its part of `x_gates` only when it is taken."""
        layer, spec = self.layer, self.layer.spec
        buffers = self._buffers(state, 2)  # both halves: in reverse a sequence may join late
        h_n = layer.new_state(spec.state_size)
        if layer.lengths is not None:  # a sequence may be empty
            h_n.copy_(buffers.h[0])
        stages = ["product", "cell"] if self.normed else ["product cell"]
        stages = [*stages, "state"] if self.projected else [*stages[:-1], f"{stages[-1]} state"]
        launches = self._launches(cells.FORWARD[spec.kind], stages, False)
        fixed = (layer.given, buffers, x_gates, output, h_n, *self.numbers)

        def take(index: int) -> None:
            bounds = self.steps[index]
            for rows, tiles, keywords in launches:
                grid = (-(-max(bounds[1::2]) // rows) * tiles, spec.directions)
                launch(stepwise.forward_step, grid, *fixed, index, *bounds, **keywords)

        return Walk(take, (h_n, buffers.c))

    def forward(self, x_gates: Tensor, state: State, output: Tensor | None) -> State:
        take, (h, c), _ = self.start_forward(x_gates, state, output)
        for index in range(len(self.steps)):
            take(index)
        return h, None if c is None else c.to(self.layer.dtype)

    def start_backward(self, grads: Gradients, state: State) -> Walk:
        """Step -1, which has no sequences, completes the gradient of h0."""
        layer, spec = self.layer, self.layer.spec
        buffers, others = self._buffers(state), Others()
        if self.projected:
            others = Others(layer.per_token(spec.state_size), layer.per_token(spec.hidden_size))
        if self.normed:
            width = sum(w.numel() for w in layer.weights[0][5:] if w is not None)
            sums = buffers.h.new_zeros(spec.directions, layer.batch, width)
            others = others._replace(d_norms=sums)
            stages = ["state", *["product"] * self.projected, "cell"]
        else:
            stages = ["state", "product cell"] if self.projected else ["state cell"]
        launches = self._launches(cells.BACKWARD[spec.kind], stages, True)
        fixed, steps = (
            (layer.given, buffers, grads, *others, *self.numbers),
            [*self.steps, _NO_STEP],
        )

        def take(index: int) -> None:
            bounds, last = steps[index], steps[index + 1]
            for rows, tiles, keywords in launches if index >= 0 else launches[:1]:
                grid = (-(-max(*bounds[1::2], *last[1::2]) // rows) * tiles, spec.directions)
                launch(stepwise.backward_step, grid, *fixed, index, *bounds, *last, **keywords)

        return Walk(take, buffers[:2], others)

    def backward(self, grads: Gradients, state: State, needs: State) -> tuple[State, Others]:
        take, found, others = self.start_backward(grads, state)
        for index in range(self.layer.steps - 1, -2 if needs[0] else -1, -1):
            take(index)
        dh, dc = (t.to(self.layer.dtype) if needs[i] else None for i, t in enumerate(found))
        return (dh, dc), others


class Persistent:
    def __init__(self, layer: Layer, plan: plans.Plan) -> None:
        self.layer, self.plan = layer, plan

    def _launch(
        self, kernel: Any, cell: Any, state: State, wanted: State, *arguments: Any
    ) -> State:
        layer, plan, spec = self.layer, self.plan, self.layer.spec
        given, offsets = layer.given, None
        if layer.batch_sizes is not None:
            lengths, offsets = layer.packed_timeline()
            given = given._replace(lengths=lengths)
        groups, counters = min(-(-layer.batch // plan.rows), plan.groups), None
        if plan.parts > 1:
            count = groups * spec.directions * barrier.SPACING.value
            counters = layer.x.new_zeros(count, dtype=torch.int64)
        h, c = (layer.new_state(spec.hidden_size) if flag else None for flag in wanted)
        wide = plan.units > 16 and layer.dtype.itemsize == 2
        full = plan.parts > 1 and (
            wide if kernel is persistent.forward_sequence else plan.rows > 16
        )
        launch(
            kernel,
            (groups * plan.parts, spec.directions),
            *(given, persistent.States(*map(dense, state), h, c), offsets, counters, *arguments),  # type: ignore[call-arg]
            *(float(spec.options.cell_clip or 0), float(spec.options.zoneout), *layer.sizes),
            CELL=cell,
            C=layer.constants,
            S=tuning.wrapped(persistent.Shape(*plan[:6], len(plan.chunks), full)),
            num_warps=plans.WARPS,
            num_stages=1,
            launch_cooperative_grid=plan.parts > 1,
            **tuning.ASSEMBLY,
        )
        return h, c

    def forward(self, x_gates: Tensor, state: State, output: Tensor | None) -> State:
        layer, spec, exchange = self.layer, self.layer.spec, None
        if self.plan.parts > 1:
            exchange = layer.x.new_empty(2, spec.directions, layer.batch, spec.hidden_size)
        kernel, cell = persistent.forward_sequence, cells.FORWARD[spec.kind]
        return self._launch(kernel, cell, state, (True, spec.cell.has_c), exchange, x_gates, output)

    def backward(self, grads: Gradients, state: State, needs: State) -> tuple[State, Others]:
        kernel, cell = persistent.backward_sequence, cells.BACKWARD[self.layer.spec.kind]
        return self._launch(kernel, cell, state, needs, grads), Others()


def named(name: str, layer: Layer) -> Stepwise | Persistent:
    """The strategies share their reserve, so stepwise can stand in if a plan has ceased to fit, as
    it may when TF32 is switched off between the passes."""
    plan = tuning.persistent_plans(layer.spec, layer.batch, layer.dtype, layer.x.device).get(name)
    return Persistent(layer, plan) if plan else Stepwise(layer)

"""The launches that take a layer through time, for each strategy."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra._core.caches import planned
from recurra._recurrence.config import RNNConfig
from recurra._recurrence.hoisting import Gradients, Others, State

from ..common import barrier, weight_tiles
from ..common.arguments import aligned, null
from ..common.cards import Card, bucket
from ..common.launch import Kernel, Launch, assembly, bind, card_of, run, wrapped
from . import cells, persistent, stepwise, tuning
from .tensors import LayerTensors


class Walk(NamedTuple):
    """A stepwise pass whose caller runs it, and may put other launches between its steps."""

    step: list[Launch]
    state: State  # the buffers in which it ends
    others: Others = Others()
    finish: Any = None  # the launch that completes the gradient of h0


class _Stage(NamedTuple):
    kernel: Kernel
    rows: int  # of a tile
    tiles: int  # in a row


@planned
def _stages(
    config: RNNConfig,
    batch: int,
    dtype: torch.dtype,
    tf32: bool,
    device: torch.device,
    backward: bool,
) -> list[_Stage]:
    """The launches of a step."""
    normed, projected = bool(config.options.norm), bool(config.proj_size)
    if not backward:
        names = ["product", "cell"] if normed else ["product cell"]
        names = [*names, "state"] if projected else [*names[:-1], f"{names[-1]} state"]
    elif normed:
        names = ["state", *["product"] * projected, "cell"]
    else:
        names = ["state", "product cell"] if projected else ["state cell"]
    function = stepwise.backward_step if backward else stepwise.forward_step
    cell, found = (cells.BACKWARD if backward else cells.FORWARD)[config.kind], []
    constants = tuning.layer_constants(config, dtype, tf32)
    for name in names:
        flags = (part in name for part in ("product", "cell", "state"))
        stage, settings = tuning.stage(config, batch, dtype, *flags, device=device)
        of_state = stage.STATE and (backward or not stage.CELL)
        tiles = -(-(config.state_size if of_state else config.hidden_size) // stage.UNITS)
        kernel = bind(function, device, CELL=cell, C=constants, S=wrapped(stage), **settings)
        found.append(_Stage(kernel, stage.ROWS, tiles))
    return found


def _with_output(grads: Gradients, layer: LayerTensors) -> Gradients:
    given = grads.output
    return grads._replace(
        output=null(layer.dtype, layer.device) if given is None else aligned(given)
    )


class Stepwise:
    def __init__(self, layer: LayerTensors) -> None:
        self.layer, config = layer, layer.config
        self.normed, self.projected = bool(config.options.norm), bool(config.proj_size)
        given = layer.batch_sizes
        sizes = [layer.batch] * layer.steps if given is None else given.tolist()
        firsts, unused = list(accumulate(sizes[:-1], initial=0)), [0] * layer.steps
        reverse = (firsts[::-1], sizes[::-1]) if config.bidirectional else (unused, unused)
        # Each direction's first token and number of sequences, for each step.
        self.bounds: tuple[list[int], ...] = (firsts, sizes, *reverse)
        options = config.options
        numbers = (options.cell_clip or 0, options.proj_clip or 0, options.eps, options.zoneout)
        self.numbers = (*map(float, numbers), *layer.sizes)

    def _launches(self, backward: bool, fixed: tuple[Any, ...], *bounds: list[int]) -> list[Launch]:
        layer, found = self.layer, []
        described = (layer.config, bucket(layer.batch), layer.dtype, layer.tf32, layer.device)
        arguments = (*fixed, *self.numbers, range(layer.steps), *bounds)
        busiest = None if layer.batch_sizes is None else list(map(max, *bounds[1::2]))
        for kernel, rows, tiles in _stages(*described, backward):
            programs: Any = -(-layer.batch // rows) * tiles
            if busiest is not None:
                programs = [-(-count // rows) * tiles for count in busiest]
            found.append((kernel, (programs, layer.config.directions), arguments))
        return found

    def _new_buffers(self, state: State, *copies: int) -> stepwise.Buffers:
        layer, config = self.layer, self.layer.config

        def room(width: int) -> Tensor:
            return layer.x.new_empty(config.directions, layer.batch, width, dtype=layer.wide)

        return stepwise.Buffers(
            layer.wide_state(state[0], config.state_size, *copies),
            layer.wide_state(state[1], config.hidden_size) if config.cell.has_c else None,
            room(4 * config.hidden_size) if self.normed and copies else None,
            room(config.hidden_size) if self.projected or self.normed else None,
        )

    def start_forward(self, x_gates: Any, state: State, output: Any) -> Walk:
        """A step reads its part of `x_gates` only when it is taken."""
        layer = self.layer
        buffers = self._new_buffers(state, 2)  # both halves: in reverse a sequence may join late
        h_n = layer.new_state(layer.config.state_size)
        if layer.lengths is not None:  # a sequence may be empty
            h_n.copy_(buffers.h[0])
        fixed = (layer.given, buffers, x_gates, output, h_n)
        return Walk(self._launches(False, fixed, *self.bounds), (h_n, buffers.c))

    def forward(self, x_gates: Tensor, state: State, output: Tensor | None) -> State:
        walk = self.start_forward(x_gates, state, output)
        run(walk.step, range(self.layer.steps))
        h, c = walk.state
        return h, None if c is None else c.to(self.layer.dtype)

    def start_backward(self, grads: Gradients, state: State) -> Walk:
        layer, config = self.layer, self.layer.config
        buffers, others = self._new_buffers(state), Others()
        if self.projected:
            others = Others(layer.per_token(config.state_size), layer.per_token(config.hidden_size))
        if self.normed:
            width = sum(w.numel() for w in layer.weights[0][5:] if w is not None)
            sums = buffers.h.new_zeros(config.directions, layer.batch, width)
            others = others._replace(d_norms=sums)
        fixed = (layer.given, buffers, grads, *others)
        later = ([*each[1:], 0] for each in self.bounds)
        step = self._launches(True, fixed, *self.bounds, *later)
        # A step before the first, which has no sequences.
        kernel, (programs, directions), _ = step[0]
        grid = (programs if layer.batch_sizes is None else programs[0], directions)
        before = (-1, 0, 0, 0, 0, *(each[0] for each in self.bounds))
        return Walk(step, buffers[:2], others, (kernel, grid, (*fixed, *self.numbers, *before)))

    def backward(self, grads: Gradients, state: State, needs: State) -> tuple[State, Others]:
        layer = self.layer
        walk = self.start_backward(_with_output(grads, layer), state)
        run(walk.step, range(layer.steps)[::-1])
        if needs[0]:
            run([walk.finish])
        dh, dc = (t.to(layer.dtype) if needs[i] else None for i, t in enumerate(walk.state))
        return (dh, dc), walk.others


class Sequences(NamedTuple):
    """The launch plan of a persistent strategy."""

    forward: Kernel
    backward: Kernel
    grid: tuple[int, int]
    counters: int  # for the barriers; none if no program waits for another
    numbers: tuple[float, float]


@planned
def sequences(
    name: str,
    config: RNNConfig,
    batch: int,
    dtype: torch.dtype,
    tf32: bool,
    device: torch.device,
    card: Card,
) -> Sequences | None:
    """`persistent_plans` reads the TF32 switch and the card, so they are part of the signature."""
    plan = tuning.persistent_plans(config, batch, dtype, device).get(name)
    if plan is None:
        return None
    cooperative = plan.parts > 1

    def bound(function: Any, cell: Any, full: bool) -> Kernel:
        shape = weight_tiles.Shape(*plan[:6], len(plan.chunks), cooperative and full)
        return bind(
            function,
            device,
            CELL=cell[config.kind],
            C=tuning.layer_constants(config, dtype, tf32),
            S=wrapped(shape),
            num_stages=1,
            launch_cooperative_grid=cooperative,
            **assembly(plan.warps),
        )

    groups = min(-(-batch // plan.rows), plan.groups)
    return Sequences(
        bound(persistent.forward_sequence, cells.FORWARD, plan.units > 16 and dtype.itemsize == 2),
        bound(persistent.backward_sequence, cells.BACKWARD, plan.rows > 16),
        (groups * plan.parts, config.directions),
        groups * config.directions * barrier.SPACING.value if cooperative else 0,
        (float(config.options.cell_clip or 0), float(config.options.zoneout)),
    )


class Persistent:
    def __init__(self, layer: LayerTensors, plan: Sequences) -> None:
        self.layer, self.plan = layer, plan

    def _launch(self, kernel: Kernel, state: State, wanted: State, *arguments: Any) -> State:
        layer, plan, config = self.layer, self.plan, self.layer.config
        given, offsets = layer.given, None
        if layer.batch_sizes is not None:
            lengths, offsets = layer.packed_timeline()
            given = given._replace(lengths=lengths)
        if given.reserve is None:
            given = given._replace(reserve=null(layer.wide, layer.device))
        counters = layer.x.new_zeros(plan.counters, dtype=torch.int64) if plan.counters else None
        no_h = null(layer.dtype, layer.device)
        no_c = no_h if config.cell.has_c else None
        h = layer.new_state(config.hidden_size) if wanted[0] else None
        c = layer.new_state(config.hidden_size) if wanted[1] else None
        states = persistent.States(
            no_h if state[0] is None else aligned(state[0]),
            no_c if state[1] is None else aligned(state[1]),
            no_h if h is None else h,
            no_c if c is None else c,
        )
        arguments = (given, states, offsets, counters, *arguments, *plan.numbers, *layer.sizes)
        run(((kernel, plan.grid, arguments),))
        return h, c

    def forward(self, x_gates: Tensor, state: State, output: Tensor | None) -> State:
        layer, config, exchange = self.layer, self.layer.config, None
        if self.plan.counters:
            exchange = layer.x.new_empty(2, config.directions, layer.batch, config.hidden_size)
        wanted = (True, config.cell.has_c)
        return self._launch(self.plan.forward, state, wanted, exchange, x_gates, output)

    def backward(self, grads: Gradients, state: State, needs: State) -> tuple[State, Others]:
        given = _with_output(grads, self.layer)
        return self._launch(self.plan.backward, state, needs, given), Others()


def named(name: str, layer: LayerTensors) -> Stepwise | Persistent:
    """The strategies share their reserve, so stepwise can stand in if a plan has ceased to fit, as
    it may when TF32 is switched off between the passes."""
    described = (layer.config, layer.batch, layer.dtype, layer.tf32, layer.device)
    plan = sequences(name, *described, card_of(layer.device))
    return Persistent(layer, plan) if plan else Stepwise(layer)

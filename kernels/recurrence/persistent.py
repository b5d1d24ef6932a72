"""The persistent strategies: one launch for all steps and both directions of step.py's equations.

A group of PARTS programs owns a tile of ROWS sequences in one direction, and then the tile that is
a grid further on. Each program owns UNITS units with all their gates, and keeps their weights in
shared memory and their state in registers. With one part the strategy is the resident one, and no
program waits for another. Otherwise it is cooperative: the parts meet once a step, to exchange h in
the forward pass, and the gradient of W_hh h in the backward pass.

The grid is (groups * PARTS, D). A finished sequence keeps its state, and its program still arrives.
Without a reserve or an output's gradient, its pointer is null: one binary serves all such calls.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common import barrier, weight_tiles
from ..common.operands import if_given, is_given, widen
from ..common.products import Place
from . import step


class States(NamedTuple):
    """In the layer's dtype. Any may be null, and c is None for a cell without it. In the backward
    pass these are the gradients."""

    h_in: Any
    c_in: Any
    h_out: Any
    c_out: Any


class Span(NamedTuple):
    lengths: Any  # of a tile's sequences
    longest: Any


@triton.jit
def _program(counters: tl.tensor, C: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The direction, first sequence, distance to the next tile, units and counter."""
    direction, group = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) // S.PARTS
    units = tl.program_id(0) % S.PARTS * S.UNITS + tl.arange(0, S.UNITS)[None, :]
    counter = direction
    if S.PARTS > 1:
        counter = counters + (group * C.D + direction) * barrier.SPACING
    stride = tl.num_programs(0).to(tl.int64) // S.PARTS * S.ROWS
    return direction, group * S.ROWS, stride, units, counter


@triton.jit
def _lengths(layer: tl.tuple, sizes: tl.tuple, rows: tl.tensor) -> tl.tuple:
    lengths, longest = tl.where(rows < sizes.batch, sizes.steps, 0), sizes.steps
    if layer.lengths is not None:  # nobody has looked at these
        given = tl.load(layer.lengths + rows, rows < sizes.batch, other=0)
        lengths = tl.minimum(tl.maximum(given, 0), lengths).to(lengths.dtype)
        longest = tl.max(tl.max(lengths, 1), 0)
    return Span(lengths, longest)


@triton.jit
def _moment(
    layer: tl.tuple,
    offsets: tl.tensor,
    sizes: tl.tuple,
    place: tl.tuple,
    span: tl.tuple,
    index: tl.tensor,
) -> tl.tuple:
    """At the step that is the tile's `index`-th. Beyond either end no token is real."""
    lengths, longest = span
    t = tl.where(place.direction == 0, index, longest - 1 - index)
    live = t < tl.where(t >= 0, lengths, t)  # in 64 bits, this takes 15 more registers
    t = t.to(tl.int64)
    first = t * sizes.batch
    if offsets is not None:
        first = tl.load(offsets + t, (t >= 0) & (t < longest), other=0)
    return step.moment_of(layer, sizes, place, t, first, live)


@triton.jit
def _load_state(
    state: tl.tensor, sizes: tl.tuple, place: tl.tuple, C: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    tile = tl.zeros((S.ROWS, S.UNITS), C.WIDE)
    if state is not None:
        mask = if_given(state, (place.rows < sizes.batch) & (place.units < C.H))
        tile = widen(tl.load(step.state_at(state, sizes, place, C.H), mask, other=0.0))
    return tile


@triton.jit
def _store_state(
    state: tl.tensor, tile: tl.tensor, sizes: tl.tuple, place: tl.tuple, C: tl.constexpr
) -> None:
    if state is not None:
        mask = if_given(state, (place.rows < sizes.batch) & (place.units < C.H))
        tl.store(step.state_at(state, sizes, place, C.H), tile, mask)


@triton.jit
def _inputs(
    x_gates: tl.tensor, sizes: tl.tuple, place: tl.tuple, moment: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    at = step.gates_at(x_gates, sizes, place, moment, C)
    return step.load_blocks(at, moment.live & (place.units < C.H), C.GATES, C.H)


@triton.jit(do_not_specialize=["T", "B", "N"])
def forward_sequence(
    layer: tl.tuple,
    states: tl.tuple,
    offsets: tl.tensor,  # (T): a packed batch's first token at each time
    counters: tl.tensor,
    exchange: tl.tensor,  # (2, D, B, H), in the layer's dtype
    x_gates: tl.tensor,
    output: tl.tensor,
    cell_clip: tl.float64,
    zoneout: tl.float64,
    T: tl.tensor,
    B: tl.tensor,
    N: tl.tensor,
    CELL: tl.constexpr,
    C: tl.constexpr,
    S: tl.constexpr,
) -> None:
    direction, start, stride, units, counter = _program(counters, C, S)
    tiles = weight_tiles.hold(layer.hh + direction * (C.GATES * C.H * C.H), units, False, C, S)
    sizes, inside = step.Sizes(T, B, N), units < C.H
    clip, share = tl.full((), cell_clip, C.WIDE), tl.full((), zoneout, C.WIDE)
    arrivals = tl.zeros((), tl.int64)
    for first_row in tl.range(start, B, stride, num_stages=1, disable_licm=S.FULL):
        rows = first_row + tl.arange(0, S.ROWS)[:, None].to(tl.int64)
        place, span = Place(direction, rows, units), _lengths(layer, sizes, rows)
        x_biases = step.per_gate(layer.bias_ih, place, C)
        r_biases = step.per_gate(layer.bias_hh, place, C)
        # Their sum takes fewer registers, above all in the layout of the product.
        if C.SUMS_GATES and layer.bias_hh is not None:
            r_biases = step.biased(r_biases, x_biases)
            x_biases = step.per_gate(None, place, C)
        factor = _load_state(layer.dropout_mask, sizes, place, C, S)
        h, c = (
            _load_state(states.h_in, sizes, place, C, S),
            _load_state(states.c_in, sizes, place, C, S),
        )
        coming = _moment(layer, offsets, sizes, place, span, 0)
        coming_x = _inputs(x_gates, sizes, place, coming, C)

        # A pipelined loop would read the exchange before the barrier.
        for index in tl.range(0, span.longest, num_stages=1, disable_licm=S.FULL):
            moment, x = coming, coming_x
            live, mask = moment.live, moment.live & inside
            old_h, old_c = step.after_reset(h, layer, moment), step.after_reset(c, layer, moment)
            entering = old_h if layer.dropout_mask is None else old_h * factor
            entering = weight_tiles.operand(entering, tiles, C)
            if S.PARTS > 1:
                # Nobody writes a half again before all have arrived once more, and so have read it.
                shared = exchange + ((index % 2 * C.D + direction) * B + rows) * C.H
                tl.store(shared + units, entering, mask)
                barrier.arrive(counter)
            coming = _moment(layer, offsets, sizes, place, span, index + 1)
            coming_x = _inputs(x_gates, sizes, place, coming, C)
            kept_h = step.kept_share(layer, place, moment, share, False, C)
            kept_c = step.kept_share(layer, place, moment, share, True, C)
            if S.PARTS > 1:
                arrivals += S.PARTS
                barrier.wait(counter, arrivals)
                chunks = weight_tiles.gather(shared, live, 1, True, C, S)[0]
            else:
                chunks = (entering,)

            sums = ()  # type: tl.tuple
            for gate in tl.static_range(C.GATES):
                sums += (
                    weight_tiles.multiply(chunks, tiles, gate, weight_tiles.new_sums(C, S), C),
                )
            r = weight_tiles.totals(sums, S)
            new_h, new_c, saved = CELL(
                step.biased(x, x_biases), step.biased(r, r_biases), old_h, old_c, clip, C
            )
            h = tl.where(mask, step.zoned(old_h, new_h, kept_h, C), h)
            if C.HAS_C:
                c = tl.where(mask, step.zoned(old_c, new_c, kept_c, C), c)
            tl.store(step.output_at(output, place, moment, C), h, mask)
            if is_given(layer.reserve):
                at = step.reserve_at(layer, sizes, place, moment, C)
                step.store_blocks(at, saved, mask, C.H)
                tl.store(at + C.SAVED * C.H, old_h, mask)
        _store_state(states.h_out, h, sizes, place, C)
        _store_state(states.c_out, c, sizes, place, C)


@triton.jit
def _remains(
    layer: tl.tuple,
    grads: tl.tuple,
    sizes: tl.tuple,
    place: tl.tuple,
    moment: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    """The cell's saved values, the old h, and the output's gradient."""
    mask = moment.live & (place.units < C.H)
    tiles = step.load_blocks(
        step.reserve_at(layer, sizes, place, moment, C), mask, C.SAVED + 1, C.H
    )
    at = step.output_at(grads.output, place, moment, C)
    return tiles + (tl.load(at, if_given(grads.output, mask), other=0.0),)  # noqa: RUF005


@triton.jit(do_not_specialize=["T", "B", "N"])
def backward_sequence(
    layer: tl.tuple,
    states: tl.tuple,
    offsets: tl.tensor,
    counters: tl.tensor,
    grads: tl.tuple,  # its h_gates are the exchange
    cell_clip: tl.float64,
    zoneout: tl.float64,
    T: tl.tensor,
    B: tl.tensor,
    N: tl.tensor,
    CELL: tl.constexpr,
    C: tl.constexpr,
    S: tl.constexpr,
) -> None:
    direction, start, stride, units, counter = _program(counters, C, S)
    tiles = weight_tiles.hold(layer.hh + direction * (C.GATES * C.H * C.H), units, True, C, S)
    sizes, inside = step.Sizes(T, B, N), units < C.H
    clip, share = tl.full((), cell_clip, C.WIDE), tl.full((), zoneout, C.WIDE)
    arrivals = tl.zeros((), tl.int64)
    for first_row in tl.range(start, B, stride, num_stages=1, disable_licm=S.FULL):
        rows = first_row + tl.arange(0, S.ROWS)[:, None].to(tl.int64)
        place, span = Place(direction, rows, units), _lengths(layer, sizes, rows)
        factor = _load_state(layer.dropout_mask, sizes, place, C, S)
        dh, dc = (
            _load_state(states.h_in, sizes, place, C, S),
            _load_state(states.c_in, sizes, place, C, S),
        )
        coming = _moment(layer, offsets, sizes, place, span, span.longest - 1)
        coming_tiles = _remains(layer, grads, sizes, place, coming, C)

        for done in tl.range(0, span.longest, num_stages=1, disable_licm=S.FULL):
            moment, remains = coming, coming_tiles
            live, mask, old_h = moment.live, moment.live & inside, remains[C.SAVED]
            saved = ()  # type: tl.tuple
            for i in tl.static_range(C.SAVED):
                saved += (remains[i],)
            whole = dh + widen(remains[C.SAVED + 1])
            kept_h = step.kept_share(layer, place, moment, share, False, C)
            kept_c = step.kept_share(layer, place, moment, share, True, C)
            to_old_h, to_h = step.zoned_backward(whole, kept_h, C)
            to_old_c, to_c = step.zoned_backward(dc, kept_c, C)
            dx, dr, direct, to_c, _unused = CELL(saved, old_h, to_h, to_c, clip, C)
            step.store_blocks(step.gates_at(grads.h_gates, sizes, place, moment, C), dr, mask, C.H)
            if S.PARTS > 1:
                barrier.arrive(counter)
            if not C.SUMS_GATES:
                step.store_blocks(
                    step.gates_at(grads.x_gates, sizes, place, moment, C), dx, mask, C.H
                )
            slot = step.slot_of(sizes, place, moment)
            if grads.entered is not None:
                entered = old_h if layer.dropout_mask is None else old_h * factor
                tl.store(grads.entered + slot * C.H + units, entered, mask)
            coming = _moment(layer, offsets, sizes, place, span, span.longest - 2 - done)
            coming_tiles = _remains(layer, grads, sizes, place, coming, C)
            if S.PARTS > 1:
                arrivals += S.PARTS
                barrier.wait(counter, arrivals)

            sums = weight_tiles.new_sums(C, S)
            for first in tl.static_range(0, C.GATES, S.GATHERED):
                if S.PARTS > 1:
                    shared = grads.h_gates + (slot * C.GATES + first) * C.H
                    operands = weight_tiles.gather(
                        shared, live, min(S.GATHERED, C.GATES - first), False, C, S
                    )
                else:
                    operands = ()
                    for gate in tl.static_range(first, min(first + S.GATHERED, C.GATES)):
                        operands += (
                            (weight_tiles.operand(tl.where(inside, dr[gate], 0), tiles, C),),
                        )
                for gate in tl.static_range(len(operands)):
                    sums = weight_tiles.multiply(operands[gate], tiles, first + gate, sums, C)
            through = weight_tiles.totals((sums,), S)[0]
            if layer.dropout_mask is not None:
                through *= factor
            dh = tl.where(mask, step.after_reset(to_old_h + direct + through, layer, moment), dh)
            if C.HAS_C:
                dc = tl.where(mask, step.after_reset(to_old_c + to_c, layer, moment), dc)
        _store_state(states.h_out, dh, sizes, place, C)
        _store_state(states.c_out, dc, sizes, place, C)

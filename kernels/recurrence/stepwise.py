"""The stepwise strategy: one launch a time step, for both directions. step.py has the equations.

A program owns a tile of ROWS sequences by UNITS units of one direction, with all their gates. A
step has up to three stages, and a launch runs those that a tile can do without waiting for others:

    forward:   PRODUCT  W_hh h                   CELL     STATE    W_hr, and the new h
    backward:  STATE    dh += dR' W_hh + d_output   PRODUCT  dh W_hr   CELL

dR' belongs to the step that the backward pass took before. A projection ends a launch, because it
needs every unit of a sequence. So does a norm, whose CELL has a whole sequence for its tile.

At a step, each direction covers the sequences below `rows`, whose tokens begin at `first`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.operands import if_given, widen
from ..common.products import own_tile, products
from . import norms, step
from .cells import clipped


class Stage(NamedTuple):
    PRODUCT: bool
    CELL: bool
    STATE: bool
    ROWS: int
    UNITS: int
    BLOCK: int


class Buffers(NamedTuple):
    """The state between launches. The backward pass keeps the gradients in the same places."""

    h: Any  # forward, (2, D, B, P): a step reads the half of its parity, and writes the other
    c: Any
    gates: Any  # forward, (D, B, GATES * H): the product, for a CELL that is launched apart
    unprojected: Any  # (D, B, H): the cell's own h


@triton.jit
def _moment(
    layer: tl.tuple, sizes: tl.tuple, place: tl.tuple, index: tl.tensor, bounds: tl.tuple
) -> tl.tuple:
    """At the step that is a direction's `index`-th. `bounds` is (first, rows) of each direction."""
    first_0, rows_0, first_1, rows_1 = bounds
    forward = place.direction == 0
    t = tl.where(forward, index, sizes.steps - 1 - index)
    live = place.rows < tl.where(forward, rows_0, rows_1)
    if layer.lengths is not None:
        live &= t < tl.load(layer.lengths + place.rows, live, other=0)
    return step.moment_of(layer, sizes, place, t, tl.where(forward, first_0, first_1), live)


@triton.jit
def _norm_at(
    layer: tl.tuple, sizes: tl.tuple, place: tl.tuple, moment: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    before: tl.constexpr = C.SAVED * C.H + (2 * C.P if C.PROJ_CLIP else C.P)
    return layer.reserve + step.slot_of(sizes, place, moment) * C.RESERVED + before


_VARYING = ["T", "B", "N", "index", "first_0", "rows_0", "first_1", "rows_1"]


@triton.jit(do_not_specialize=_VARYING)
def forward_step(
    layer: tl.tuple,
    buffers: tl.tuple,
    x_gates: tl.tensor,
    output: tl.tensor,
    h_n: tl.tensor,
    cell_clip: tl.float64,
    proj_clip: tl.float64,
    eps: tl.float64,
    zoneout: tl.float64,
    T: tl.tensor,
    B: tl.tensor,
    N: tl.tensor,
    index: tl.tensor,
    first_0: tl.tensor,
    rows_0: tl.tensor,
    first_1: tl.tensor,
    rows_1: tl.tensor,
    CELL: tl.constexpr,
    C: tl.constexpr,
    S: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = C.H if S.PRODUCT or S.CELL else C.P
    sizes, place = step.Sizes(T, B, N), own_tile(WIDTH, S.ROWS, S.UNITS)
    direction, rows, units = place
    moment = _moment(layer, sizes, place, index, (first_0, rows_0, first_1, rows_1))
    live, inside = moment.live, units < WIDTH
    mask, sequence = live & inside, direction * B + rows
    parity, share = index.to(tl.int64) % 2, tl.full((), zoneout, C.WIDE)
    old_rows = buffers.h + (parity * C.D * B + sequence) * C.P
    if S.STATE:
        old_h = step.after_reset(tl.load(old_rows + units, mask, other=0.0), layer, moment)

    if S.PRODUCT:
        weights = layer.hh + (direction * (C.GATES * C.H) + units) * C.P
        factors = None if layer.dropout_mask is None else layer.dropout_mask + sequence * C.P
        r = products(
            old_rows, factors, live & ~moment.cut, weights, inside,
            C.P, 1, C.GATES, C.H * C.P, S.BLOCK, C.PRECISION,
        )  # fmt: skip
        if not S.CELL:
            step.store_blocks(step.state_at(buffers.gates, sizes, place, 4 * C.H), r, mask, C.H)
    elif S.CELL:
        r = step.load_blocks(step.state_at(buffers.gates, sizes, place, 4 * C.H), mask, 4, C.H)

    if S.CELL:
        x = step.load_blocks(step.gates_at(x_gates, sizes, place, moment, C), mask, C.GATES, C.H)
        x = step.biased(x, step.per_gate(layer.bias_ih, place, C))
        r = step.biased(r, step.per_gate(layer.bias_hh, place, C))
        old_c, clip = tl.zeros_like(r[0]), tl.full((), cell_clip, C.WIDE)
        if C.HAS_C:
            c_at = step.state_at(buffers.c, sizes, place, C.H)
            old_c = step.after_reset(tl.load(c_at, mask, other=0.0), layer, moment)
        if C.NORM:
            rest = None if layer.reserve is None else _norm_at(layer, sizes, place, moment, C)
            tiny = tl.full((), eps, C.WIDE)
            new_h, new_c, saved = norms.forward(
                layer, place, live, x, r, old_c, rest, clip, tiny, C
            )
        else:
            new_h, new_c, saved = CELL(x, r, old_h if S.STATE else old_c, old_c, clip, C)
        if C.HAS_C:
            new_c = step.zoned(
                old_c, new_c, step.kept_share(layer, place, moment, share, True, C), C
            )
            tl.debug_barrier()  # a small tile may have one element read by several warps
            tl.store(c_at, new_c, mask)
        if layer.reserve is not None:
            step.store_blocks(step.reserve_at(layer, sizes, place, moment, C), saved, mask, C.H)
        if not S.STATE:
            tl.store(step.state_at(buffers.unprojected, sizes, place, C.H), new_h, mask)
    elif S.STATE:
        left, right = (
            buffers.unprojected + sequence * C.H,
            layer.hr + (direction * C.P + units) * C.H,
        )
        new_h = products(left, None, live, right, inside, C.H, 1, 1, 0, S.BLOCK, C.PRECISION)[0]

    if S.STATE:
        if layer.reserve is not None:
            states = (old_h, new_h) if C.PROJ_CLIP else (old_h,)
            at = step.reserve_at(layer, sizes, place, moment, C) + C.SAVED * C.H
            step.store_blocks(at, states, mask, C.P)
        if C.PROJ_CLIP:
            new_h = clipped(new_h, tl.full((), proj_clip, C.WIDE))
        new_h = step.zoned(old_h, new_h, step.kept_share(layer, place, moment, share, False, C), C)
        tl.store(buffers.h + ((1 - parity) * C.D * B + sequence) * C.P + units, new_h, mask)
        tl.store(step.state_at(h_n, sizes, place, C.P), new_h, mask)
        if output is not None:
            tl.store(step.output_at(output, place, moment, C), new_h, mask)


@triton.jit(do_not_specialize=[*_VARYING, *(f"last_{name}" for name in _VARYING[4:])])
def backward_step(
    layer: tl.tuple,
    buffers: tl.tuple,  # h lacks the part of its gradient that the last step passes through W_hh
    grads: tl.tuple,
    d_projected: tl.tensor,  # (D, N, P)
    unprojected: tl.tensor,  # (D, N, H)
    d_norms: tl.tensor,  # (D, B, the norms' weights): sums over time
    cell_clip: tl.float64,
    proj_clip: tl.float64,
    eps: tl.float64,
    zoneout: tl.float64,
    T: tl.tensor,
    B: tl.tensor,
    N: tl.tensor,
    index: tl.tensor,
    first_0: tl.tensor,
    rows_0: tl.tensor,
    first_1: tl.tensor,
    rows_1: tl.tensor,
    last_first_0: tl.tensor,
    last_rows_0: tl.tensor,
    last_first_1: tl.tensor,
    last_rows_1: tl.tensor,
    CELL: tl.constexpr,
    C: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """A sequence that ran only in the last step is left with its whole gradient in `buffers.h`."""
    WIDTH: tl.constexpr = C.P if S.STATE else C.H
    sizes, place = step.Sizes(T, B, N), own_tile(WIDTH, S.ROWS, S.UNITS)
    direction, _, units = place
    moment = _moment(layer, sizes, place, index, (first_0, rows_0, first_1, rows_1))
    live, inside = moment.live, units < WIDTH
    mask, slot = live & inside, step.slot_of(sizes, place, moment)
    saved_at, share = step.reserve_at(layer, sizes, place, moment, C), tl.full((), zoneout, C.WIDE)

    if S.STATE:
        bounds = (last_first_0, last_rows_0, last_first_1, last_rows_1)
        last = _moment(layer, sizes, place, index + 1, bounds)
        passes, touched = last.live & ~last.cut, (live | last.live) & inside
        left = grads.h_gates + step.slot_of(sizes, place, last) * (C.GATES * C.H)
        right = layer.hh + direction * (C.GATES * C.H * C.P) + units
        through = products(
            left, None, passes, right, inside, C.GATES * C.H, C.P, 1, 0, S.BLOCK, C.PRECISION
        )[0]
        old_h = tl.load(saved_at + C.SAVED * C.H, mask, other=0.0)
        entered = old_h
        if layer.dropout_mask is not None:
            factor = tl.load(
                step.state_at(layer.dropout_mask, sizes, place, C.P), touched, other=0.0
            )
            through, entered = through * factor, entered * factor
        if grads.entered is not None:
            tl.store(grads.entered + slot * C.P + units, entered, mask)
        h_at = step.state_at(buffers.h, sizes, place, C.P)
        whole = tl.load(h_at, touched, other=0.0) + tl.where(passes, through, 0)
        output_at = step.output_at(grads.output, place, moment, C)
        whole += widen(tl.load(output_at, if_given(grads.output, mask), other=0.0))
        to_old_h, dh = step.zoned_backward(
            whole, step.kept_share(layer, place, moment, share, False, C), C
        )
        if C.PROJ_CLIP:
            unclipped = tl.load(saved_at + C.SAVED * C.H + C.P, mask, other=0.0)
            dh = tl.where(tl.abs(unclipped) > tl.full((), proj_clip, C.WIDE), 0, dh)
    elif S.PRODUCT:
        left, right = d_projected + slot * C.P, layer.hr + direction * (C.P * C.H) + units
        dh = products(left, None, live, right, inside, C.P, C.H, 1, 0, S.BLOCK, C.PRECISION)[0]
    else:
        dh = tl.load(step.state_at(buffers.unprojected, sizes, place, C.H), mask, other=0.0)

    if S.CELL:
        saved = step.load_blocks(saved_at, mask, C.SAVED, C.H)
        dc, clip = tl.zeros_like(dh), tl.full((), cell_clip, C.WIDE)
        if C.HAS_C:
            c_at = step.state_at(buffers.c, sizes, place, C.H)
            kept = step.kept_share(layer, place, moment, share, True, C)
            to_old_c, dc = step.zoned_backward(tl.load(c_at, mask, other=0.0), kept, C)
        if C.NORM:
            rest = _norm_at(layer, sizes, place, moment, C)
            sums = step.state_at(d_norms, sizes, place, (10 if C.NORM == norms.JOINT else 8) * C.H)
            result = norms.backward(layer, place, live, saved, dh, dc, rest, sums, clip, C)
        else:
            result = CELL(saved, old_h if S.STATE else dc, dh, dc, clip, C)
        dx, dr, direct, dc, new_h = result
        step.store_blocks(step.gates_at(grads.x_gates, sizes, place, moment, C), dx, mask, C.H)
        if not C.SUMS_GATES:
            step.store_blocks(step.gates_at(grads.h_gates, sizes, place, moment, C), dr, mask, C.H)
        if C.PROJECTED:
            tl.store(unprojected + slot * C.H + units, new_h, mask)
        if S.STATE:
            to_old_h += direct
    elif S.STATE and C.PROJECTED:
        tl.store(d_projected + slot * C.P + units, dh, mask)
    else:
        tl.store(step.state_at(buffers.unprojected, sizes, place, C.H), dh, mask)

    tl.debug_barrier()  # a small tile may have one element read by several warps
    if S.CELL and C.HAS_C:
        tl.store(c_at, step.after_reset(dc + to_old_c, layer, moment), mask)
    if S.STATE:
        tl.store(h_at, tl.where(live, step.after_reset(to_old_h, layer, moment), whole), touched)

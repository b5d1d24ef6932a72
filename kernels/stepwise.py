"""The stepwise strategy: one launch a time step, for both directions.

    forward:   (h, c) = cell(x_gates + b_ih, W_hh h + b_hh, h, c);   h = W_hr h
    backward:  dh += dR' W_hh + d_output;   dh = dh W_hr;   (dX, dR, dh, dc) = cell'(dh, dc)

dR' belongs to the step that the backward pass took before. A program owns a tile of ROWS sequences
by UNITS units of one direction, with all their gates. A projection needs every unit of a sequence,
so it splits a step into two launches of the same kernel: the half with the cell, and the half that
works on the projected state.

All tensors are contiguous, with the direction outermost except in `output`:

    x_gates, d_x_gates, d_h_gates  (D, N, GATES * H)    h, dh  (D, B, P)
    reserve                        (D, N, SAVED * H + P)  c, dc  (D, B, H)
    output, d_output               (N, D * P)

State and the reserve have the compute dtype. A direction's step covers the sequences below `rows`,
whose tokens begin at `first`. No argument that varies with T or the lengths is specialised on.
"""

import triton
import triton.language as tl

from .operands import rounded


@triton.jit
def _tile(WIDTH: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr) -> tl.tuple:
    """The direction, sequences (a column) and units (a row) of this program.

    Tiles share grid axis 0, the only one that is not limited to 65,535.
    """
    TILES: tl.constexpr = (WIDTH + UNITS - 1) // UNITS
    program = tl.program_id(0).to(tl.int64)
    rows = program // TILES * ROWS + tl.arange(0, ROWS)[:, None]
    units = program % TILES * UNITS + tl.arange(0, UNITS)[None, :]
    return tl.program_id(1).to(tl.int64), rows, units


@triton.jit
def _products(
    left: tl.tensor,
    live: tl.tensor,
    right: tl.tensor,
    inside: tl.tensor,
    DEPTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    COUNT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """COUNT tiles of sum_k left[k] * right[k * DEPTH_STRIDE + i * COUNT_STRIDE].

    `left` is a column of pointers and `right` a row; `live` and `inside` are their masks.
    """
    stored: tl.constexpr = right.dtype.element_ty
    wide: tl.constexpr = tl.float64 if stored == tl.float64 else tl.float32
    sums = ()  # type: tl.tuple
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros((left.shape[0], right.shape[1]), wide),)
    for start in range(0, DEPTH, BLOCK):
        k = start + tl.arange(0, BLOCK)
        a = tl.load(left + k[None, :], live & (k[None, :] < DEPTH), other=0.0).to(stored)
        a = rounded(a, PRECISION)
        weights = right + k[:, None].to(tl.int64) * DEPTH_STRIDE
        updated = ()  # type: tl.tuple
        for i in tl.static_range(COUNT):
            b = tl.load(weights + i * COUNT_STRIDE, inside & (k[:, None] < DEPTH), other=0.0)
            b = rounded(b, PRECISION)
            updated += (tl.dot(a, b, sums[i], input_precision=PRECISION, out_dtype=wide),)
        sums = updated
    return sums


@triton.jit(do_not_specialize=["parity", "first_0", "rows_0", "first_1", "rows_1", "N", "B"])
def forward_step(
    x_gates: tl.tensor,
    w_hh: tl.tensor,
    bias_ih: tl.tensor,
    bias_hh: tl.tensor,
    w_hr: tl.tensor,
    h: tl.tensor,  # (2, D, B, P): a step reads the half that `parity` names and writes the other
    c: tl.tensor,
    unprojected: tl.tensor,  # (D, B, H)
    output: tl.tensor,
    h_n: tl.tensor,
    reserve: tl.tensor,
    N: tl.tensor,
    B: tl.tensor,
    parity: tl.tensor,
    first_0: tl.tensor,
    rows_0: tl.tensor,
    first_1: tl.tensor,
    rows_1: tl.tensor,
    CELL: tl.constexpr,
    GATES: tl.constexpr,
    SAVED: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    P: tl.constexpr,
    CELL_HALF: tl.constexpr,
    STATE_HALF: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = H if CELL_HALF else P
    direction, rows, units = _tile(WIDTH, ROWS, UNITS)
    live = rows < tl.where(direction == 0, rows_0, rows_1)
    inside = units < WIDTH
    mask = live & inside
    token = tl.where(direction == 0, first_0, first_1) + rows
    sequence = direction * B + rows
    old_rows = h + (parity.to(tl.int64) * D * B + sequence) * P
    new_rows = h + ((1 - parity).to(tl.int64) * D * B + sequence) * P
    if reserve is not None:
        saved_at = reserve + (direction * N + token) * (SAVED * H + P) + units
    if STATE_HALF:
        old_h = tl.load(old_rows + units, mask, other=0.0)

    if CELL_HALF:
        gate_row = direction * (GATES * H) + units
        products = _products(
            old_rows, live, w_hh + gate_row * P, inside, P, 1, GATES, H * P, BLOCK, PRECISION
        )
        x_at = x_gates + (direction * N + token) * (GATES * H) + units
        x = ()  # type: tl.tuple
        r = ()  # type: tl.tuple
        for gate in tl.static_range(GATES):
            r_gate = products[gate]
            x_gate = tl.load(x_at + gate * H, mask, other=0.0).to(r_gate.dtype)
            if bias_ih is not None:
                x_gate += tl.load(bias_ih + gate_row + gate * H, inside, other=0.0).to(r_gate.dtype)
                r_gate += tl.load(bias_hh + gate_row + gate * H, inside, other=0.0).to(r_gate.dtype)
            x += (x_gate,)
            r += (r_gate,)
        old_c = tl.zeros_like(products[0])
        if c is not None:
            old_c = tl.load(c + sequence * H + units, mask, other=0.0)
        new_h, new_c, saved = CELL(x, r, old_h if STATE_HALF else old_c, old_c)
        if c is not None:
            tl.debug_barrier()  # a small tile may have one element read by several warps
            tl.store(c + sequence * H + units, new_c, mask)
        if reserve is not None:
            for i in tl.static_range(SAVED):
                tl.store(saved_at + i * H, saved[i], mask)
    else:
        left, right = unprojected + sequence * H, w_hr + (direction * P + units) * H
        new_h = _products(left, live, right, inside, H, 1, 1, 0, BLOCK, PRECISION)[0]

    if STATE_HALF:
        tl.store(new_rows + units, new_h, mask)
        tl.store(h_n + sequence * P + units, new_h, mask)
        if output is not None:
            tl.store(output + (token * D + direction) * P + units, new_h, mask)
        if reserve is not None:
            tl.store(saved_at + SAVED * H, old_h, mask)
    else:
        tl.store(unprojected + sequence * H + units, new_h, mask)


@triton.jit(
    do_not_specialize=[
        *("first_0", "rows_0", "first_1", "rows_1", "N", "B"),
        *("last_first_0", "last_rows_0", "last_first_1", "last_rows_1"),
    ]
)
def backward_step(
    reserve: tl.tensor,
    w_hh: tl.tensor,
    w_hr: tl.tensor,
    d_output: tl.tensor,
    dh: tl.tensor,  # all of it but the part that the last step passes through W_hh
    dc: tl.tensor,
    d_x_gates: tl.tensor,
    d_h_gates: tl.tensor,  # the same tensor as d_x_gates if SUMS_GATES
    d_projected: tl.tensor,  # (D, N, P)
    unprojected: tl.tensor,  # (D, N, H)
    N: tl.tensor,
    B: tl.tensor,
    first_0: tl.tensor,
    rows_0: tl.tensor,
    first_1: tl.tensor,
    rows_1: tl.tensor,
    last_first_0: tl.tensor,
    last_rows_0: tl.tensor,
    last_first_1: tl.tensor,
    last_rows_1: tl.tensor,
    CELL: tl.constexpr,
    GATES: tl.constexpr,
    SAVED: tl.constexpr,
    SUMS_GATES: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    P: tl.constexpr,
    CELL_HALF: tl.constexpr,
    STATE_HALF: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A sequence that ran only in the last step is left with its whole gradient in `dh`."""
    WIDTH: tl.constexpr = P if STATE_HALF else H
    direction, rows, units = _tile(WIDTH, ROWS, UNITS)
    live = rows < tl.where(direction == 0, rows_0, rows_1)
    inside = units < WIDTH
    mask = live & inside
    token = tl.where(direction == 0, first_0, first_1) + rows
    slot = direction * N + token
    sequence = direction * B + rows

    if STATE_HALF:
        was_live = rows < tl.where(direction == 0, last_rows_0, last_rows_1)
        last_slot = direction * N + tl.where(direction == 0, last_first_0, last_first_1) + rows
        left = d_h_gates + last_slot * (GATES * H)
        right = w_hh + direction * (GATES * H * P) + units
        through = _products(left, was_live, right, inside, GATES * H, P, 1, 0, BLOCK, PRECISION)[0]
        touched = (live | was_live) & inside
        whole = tl.load(dh + sequence * P + units, touched, other=0.0)
        whole += tl.where(was_live, through, 0)
        if d_output is not None:
            at = d_output + (token * D + direction) * P + units
            whole += tl.load(at, mask, other=0.0).to(whole.dtype)
    else:
        left, right = d_projected + slot * P, w_hr + direction * (P * H) + units
        whole = _products(left, live, right, inside, P, H, 1, 0, BLOCK, PRECISION)[0]

    direct = tl.zeros_like(whole)
    if CELL_HALF:
        saved_at = reserve + slot * (SAVED * H + P) + units
        saved = ()  # type: tl.tuple
        for i in tl.static_range(SAVED):
            saved += (tl.load(saved_at + i * H, mask, other=0.0),)
        old_h, new_dc = direct, direct
        if STATE_HALF:
            old_h = tl.load(saved_at + SAVED * H, mask, other=0.0)
        if dc is not None:
            new_dc = tl.load(dc + sequence * H + units, mask, other=0.0)
        dx, dr, direct, old_dc, new_h = CELL(saved, old_h, whole, new_dc)
        for gate in tl.static_range(GATES):
            offsets = (slot * GATES + gate) * H + units
            tl.store(d_x_gates + offsets, dx[gate], mask)
            if not SUMS_GATES:
                tl.store(d_h_gates + offsets, dr[gate], mask)
        if not STATE_HALF:
            tl.store(unprojected + slot * H + units, new_h, mask)
    else:
        tl.store(d_projected + slot * P + units, whole, mask)

    tl.debug_barrier()  # a small tile may have one element read by several warps
    if CELL_HALF and dc is not None:
        tl.store(dc + sequence * H + units, old_dc, mask)
    if STATE_HALF:
        tl.store(dh + sequence * P + units, tl.where(live, direct, whole), touched)

"""The cells: what a tile of units does in one step, and its derivative.

forward(x, r, h, c, clip, C) -> (h, c, saved)
    `x` and `r` have a tile for each gate, of W_ih x + b_ih and of W_hh h + b_hh.
backward(saved, h, dh, dc, clip, C) -> (dx, dr, dh, dc, h)
    Takes the old h and the gradients of the new state. Gives those of `x`, `r` and the old state
    (but for W_hh's part), and the new h if the cell can be projected.

A cell without c passes it through. `clip` is that of c, and C holds the layer's constants.
"""

import triton
import triton.language as tl

from recurra._recurrence.config import GRU, LSTM, RNN_RELU, RNN_TANH

from ..common.activations import sigmoid, tanh


@triton.jit
def clipped(x: tl.tensor, clip: tl.tensor) -> tl.tensor:
    """Unlike a minimum and a maximum, this keeps NaN."""
    return tl.where(x > clip, clip, tl.where(x < -clip, -clip, x))


# The LSTM comes in two halves, because a norm may stand between them.
@triton.jit
def remember(x: tl.tuple, r: tl.tuple, c: tl.tensor) -> tl.tuple:
    i = sigmoid(x[0] + r[0])
    f = sigmoid(x[1] + r[1])
    g = tanh(x[2] + r[2])
    o = sigmoid(x[3] + r[3])
    return i, f, g, o, c


@triton.jit
def remembered(saved: tl.tuple) -> tl.tensor:
    """The new c."""
    i, f, g, _o, c = saved
    return f * c + i * g


@triton.jit
def output_gate(saved: tl.tuple) -> tl.tensor:
    _i, _f, _g, o, _c = saved
    return o


@triton.jit
def remember_backward(saved: tl.tuple, dc: tl.tensor, d_o: tl.tensor) -> tl.tuple:
    """The gradients of the gates' sums, and of the old c."""
    i, f, g, o, c = saved
    dx = (
        dc * g * (i * (1 - i)),
        dc * (c * (f * (1 - f))),
        dc * i * (1 - g * g),
        d_o * (o * (1 - o)),
    )
    return dx, dc * f


@triton.jit
def show(o: tl.tensor, c: tl.tensor, clip: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The new h and c."""
    if C.CELL_CLIP:
        c = clipped(c, clip)
    return o * (tanh(c) if C.OUTPUT_TANH else c), c


@triton.jit
def show_backward(
    o: tl.tensor, c: tl.tensor, dh: tl.tensor, dc: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The gradients of o and of the c that was given, and the new h."""
    shown = clipped(c, clip) if C.CELL_CLIP else c
    if C.OUTPUT_TANH:
        shown = tanh(shown)
        dc += dh * o * (1 - shown * shown)
    else:
        dc += dh * o
    if C.CELL_CLIP:
        dc = tl.where(tl.abs(c) > clip, 0, dc)
    return dh * shown, dc, o * shown


@triton.jit
def lstm_forward(
    x: tl.tuple, r: tl.tuple, h: tl.tensor, c: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    saved = remember(x, r, c)
    new_h, new_c = show(output_gate(saved), remembered(saved), clip, C)
    return new_h, new_c, saved


@triton.jit
def lstm_backward(
    saved: tl.tuple, h: tl.tensor, dh: tl.tensor, dc: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    d_o, dc, new_h = show_backward(output_gate(saved), remembered(saved), dh, dc, clip, C)
    dx, dc = remember_backward(saved, dc, d_o)
    return dx, dx, tl.zeros_like(dh), dc, new_h


@triton.jit
def gru_forward(
    x: tl.tuple, r: tl.tuple, h: tl.tensor, c: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    reset = sigmoid(x[0] + r[0])
    z = sigmoid(x[1] + r[1])
    n = tanh(x[2] + reset * r[2])
    return n + z * (h - n), c, (reset, z, n, r[2])


@triton.jit
def gru_backward(
    saved: tl.tuple, h: tl.tensor, dh: tl.tensor, dc: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    reset, z, n, r_n = saved
    dn = dh * (1 - z) * (1 - n * n)
    d_reset = dn * (r_n * (reset * (1 - reset)))
    dz = dh * ((h - n) * (z * (1 - z)))
    return (d_reset, dz, dn), (d_reset, dz, dn * reset), dh * z, dc, h


@triton.jit
def tanh_forward(
    x: tl.tuple, r: tl.tuple, h: tl.tensor, c: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    new_h = tanh(x[0] + r[0])
    return new_h, c, (new_h,)


@triton.jit
def tanh_backward(
    saved: tl.tuple, h: tl.tensor, dh: tl.tensor, dc: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    (new_h,) = saved
    dx = (dh * (1 - new_h * new_h),)
    return dx, dx, tl.zeros_like(dh), dc, h


@triton.jit
def relu_forward(
    x: tl.tuple, r: tl.tuple, h: tl.tensor, c: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    total = x[0] + r[0]
    new_h = tl.where(total <= 0, 0, total)  # unlike a maximum, this keeps NaN
    return new_h, c, (new_h,)


@triton.jit
def relu_backward(
    saved: tl.tuple, h: tl.tensor, dh: tl.tensor, dc: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    (new_h,) = saved
    dx = (tl.where(new_h <= 0, 0, dh),)
    return dx, dx, tl.zeros_like(dh), dc, h


FORWARD = {LSTM: lstm_forward, GRU: gru_forward, RNN_TANH: tanh_forward, RNN_RELU: relu_forward}
BACKWARD = {
    LSTM: lstm_backward,
    GRU: gru_backward,
    RNN_TANH: tanh_backward,
    RNN_RELU: relu_backward,
}

"""The cells: what a tile of units does in one step, and its derivative. Their arithmetic is
generated from recurra/_recurrence/definitions.py.

forward(x, r, h, c, clip, C) -> (h, c, saved)
    `x` and `r` have a tile for each gate, of W_ih x + b_ih and of W_hh h + b_hh.
backward(saved, h, dh, dc, clip, C) -> (dx, dr, dh, dc, h)
    Takes the old h and the gradients of the new state. Gives those of `x`, `r` and the old state
    (but for W_hh's part), and the new h if the cell can be projected.

A cell without c passes it through. `clip` is that of c, and C holds the layer's constants.
"""

from functools import partial
from itertools import product
from typing import Any

import triton
import triton.language as tl

from recurra._recurrence import definitions
from recurra._recurrence.config import GRU, LSTM, RNN_RELU, RNN_TANH

from ..cell.pointwise import generate


def _show(clips: bool, output_tanh: bool, c: Any, o: Any, clip: Any) -> Any:
    return definitions.show(c, o, clip if clips else None, output_tanh)


def _without_c(kind: int, gates: int, *inputs: Any) -> Any:
    return definitions.WITHOUT_C[kind](inputs[:gates], inputs[gates:-1], inputs[-1])


remember, remembered, remember_backward = generate(
    "remember", {"True": lambda *inputs: definitions.remember(inputs[:4], inputs[4])}, 5
)
show, shown, show_backward = generate(
    "show",
    {
        f"C.CELL_CLIP == {clips} and C.OUTPUT_TANH == {bends}": partial(_show, clips, bends)
        for clips, bends in product((False, True), repeat=2)
    },
    3,
    kept=[2],
)
_gru, _, _gru_backward = generate("gru", {"True": partial(_without_c, GRU, 3)}, 7, kept=[6])
_tanh, _, _tanh_backward = generate("tanh", {"True": partial(_without_c, RNN_TANH, 1)}, 3)
_relu, _, _relu_backward = generate("relu", {"True": partial(_without_c, RNN_RELU, 1)}, 3)


@triton.jit
def clipped(x: tl.tensor, clip: tl.tensor) -> tl.tensor:
    """Unlike a minimum and a maximum, this keeps NaN."""
    return tl.where(x > clip, clip, tl.where(x < -clip, -clip, x))


@triton.jit
def lstm_forward(
    x: tl.tuple, r: tl.tuple, h: tl.tensor, c: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    halfway, saved = remember((x[0] + r[0], x[1] + r[1], x[2] + r[2], x[3] + r[3], c), C)
    new_h, new_c = show((halfway[0], halfway[1], clip), C)[0]
    return new_h, new_c, saved


@triton.jit
def lstm_backward(
    saved: tl.tuple, h: tl.tensor, dh: tl.tensor, dc: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    new_c, o = remembered(saved, C)
    d_new_c, d_o, _d_clip = show_backward((new_c, o, clip), (dh, dc), C)
    di, df, dg, do, dc = remember_backward(saved, (d_new_c, d_o), C)
    return (di, df, dg, do), (di, df, dg, do), tl.zeros_like(dh), dc, shown((new_c, o, clip), C)[0]


@triton.jit
def gru_forward(
    x: tl.tuple, r: tl.tuple, h: tl.tensor, c: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    results, saved = _gru(x + r + (h,), C)
    return results[0], c, saved


@triton.jit
def gru_backward(
    saved: tl.tuple, h: tl.tensor, dh: tl.tensor, dc: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    d = _gru_backward(saved + (h,), (dh,), C)  # noqa: RUF005
    return (d[0], d[1], d[2]), (d[3], d[4], d[5]), d[6], dc, h


@triton.jit
def tanh_forward(
    x: tl.tuple, r: tl.tuple, h: tl.tensor, c: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    results, saved = _tanh((x[0], r[0], h), C)
    return results[0], c, saved


@triton.jit
def tanh_backward(
    saved: tl.tuple, h: tl.tensor, dh: tl.tensor, dc: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    dx = (_tanh_backward(saved, (dh,), C)[0],)
    return dx, dx, tl.zeros_like(dh), dc, h


@triton.jit
def relu_forward(
    x: tl.tuple, r: tl.tuple, h: tl.tensor, c: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    results, saved = _relu((x[0], r[0], h), C)
    return results[0], c, saved


@triton.jit
def relu_backward(
    saved: tl.tuple, h: tl.tensor, dh: tl.tensor, dc: tl.tensor, clip: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    dx = (_relu_backward(saved, (dh,), C)[0],)
    return dx, dx, tl.zeros_like(dh), dc, h


FORWARD = {LSTM: lstm_forward, GRU: gru_forward, RNN_TANH: tanh_forward, RNN_RELU: relu_forward}
BACKWARD = {
    LSTM: lstm_backward,
    GRU: gru_backward,
    RNN_TANH: tanh_backward,
    RNN_RELU: relu_backward,
}

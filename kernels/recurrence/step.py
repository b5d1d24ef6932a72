"""What every strategy does to a tile in one step, around the cell and the recurrent product.

    forward:   (h, c) = 0 at a reset
               (h', c') = cell(x_gates + b_ih, W_hh (h * mask) + b_hh, h, c)
               h' = clip(W_hr h');   (h, c) = zoneout * (h, c) + (1 - zoneout) * (h', c')

State, masks and the reserve have the compute dtype. All tensors are contiguous:

    x_gates, d_x_gates, d_h_gates  (D, N, GATES * H)     h, dh, dropout_mask  (D, B, P)
    reserve                        (D, N, RESERVED)      c, dc                (D, B, H)
    output, d_output               (N, D * P)            reset                (T, B)
    zoneout_mask                   (N, D, P [+ H])       lengths              (B)

No argument that varies with T, B or the lengths is specialised on.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.operands import widen


class Constants(NamedTuple):
    """What a layer's kernels are compiled for, whatever the strategy."""

    GATES: int
    SAVED: int
    SUMS_GATES: bool
    HAS_C: bool
    D: int
    H: int
    P: int
    RESERVED: int
    PROJECTED: bool
    CELL_CLIP: bool
    PROJ_CLIP: bool
    NORM: int
    OUTPUT_TANH: bool
    ZONEOUT: bool
    WIDE: Any  # the compute dtype
    PRECISION: str


class Pointers(NamedTuple):
    """What both passes are given. A weight has the direction for its first axis."""

    hh: Any
    bias_ih: Any
    bias_hh: Any
    hr: Any
    norm_weight: Any
    norm_bias: Any
    cell_norm_weight: Any
    cell_norm_bias: Any
    lengths: Any
    reset: Any  # false past each sequence's end
    dropout_mask: Any
    zoneout_mask: Any
    reserve: Any


class Sizes(NamedTuple):
    steps: Any
    batch: Any
    tokens: Any


class Moment(NamedTuple):
    """A place's tokens at one step. Each is a column."""

    token: Any
    live: Any  # whether it is real
    cut: Any  # whether a reset precedes it


@triton.jit
def moment_of(
    layer: tl.tuple,
    sizes: tl.tuple,
    place: tl.tuple,
    t: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    """`first` is the first token at time t."""
    direction, rows, _ = place
    cut = rows < 0
    if layer.reset is not None:
        at = tl.zeros_like(rows) + t + direction  # in reverse, a boundary is met a step earlier
        cut = (
            tl.load(layer.reset + at * sizes.batch + rows, live & (at < sizes.steps), other=0) != 0
        )
    return Moment(first + rows, live, cut)


@triton.jit
def slot_of(sizes: tl.tuple, place: tl.tuple, moment: tl.tuple) -> tl.tensor:
    """The row in a tensor that is (D, N, ...)."""
    return place.direction * sizes.tokens + moment.token


@triton.jit
def state_at(state: tl.tensor, sizes: tl.tuple, place: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    return state + (place.direction * sizes.batch + place.rows) * WIDTH + place.units


@triton.jit
def reserve_at(
    layer: tl.tuple, sizes: tl.tuple, place: tl.tuple, moment: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    return layer.reserve + slot_of(sizes, place, moment) * C.RESERVED + place.units


@triton.jit
def load_blocks(
    at: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    blocks = ()  # type: tl.tuple
    for i in tl.static_range(COUNT):
        blocks += (tl.load(at + i * STRIDE, mask, other=0.0),)
    return blocks


@triton.jit
def store_blocks(at: tl.tensor, blocks: tl.tuple, mask: tl.tensor, STRIDE: tl.constexpr) -> None:
    for i in tl.static_range(len(blocks)):
        tl.store(at + i * STRIDE, blocks[i], mask)


@triton.jit
def gates_at(
    gates: tl.tensor, sizes: tl.tuple, place: tl.tuple, moment: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    return gates + slot_of(sizes, place, moment) * (C.GATES * C.H) + place.units


@triton.jit
def output_at(output: tl.tensor, place: tl.tuple, moment: tl.tuple, C: tl.constexpr) -> tl.tensor:
    return output + (moment.token * C.D + place.direction) * C.P + place.units


@triton.jit
def per_gate(weight: tl.tensor, place: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """A row for each gate, from a weight that is (D, GATES * H); none if that is absent."""
    rows = ()  # type: tl.tuple
    if weight is not None:
        at = weight + place.direction * (C.GATES * C.H) + place.units
        for gate in tl.static_range(C.GATES):
            rows += (widen(tl.load(at + gate * C.H, place.units < C.H, other=0.0)),)
    return rows


@triton.jit
def biased(gates: tl.tuple, biases: tl.tuple) -> tl.tuple:
    sums = ()  # type: tl.tuple
    for gate in tl.static_range(len(gates)):
        sums += (widen(gates[gate]) + biases[gate] if len(biases) > 0 else widen(gates[gate]),)
    return sums


@triton.jit
def after_reset(x: tl.tensor, layer: tl.tuple, moment: tl.tuple) -> tl.tensor:
    if layer.reset is not None:
        x = tl.where(moment.cut, 0, x)
    return x


@triton.jit
def kept_share(
    layer: tl.tuple,
    place: tl.tuple,
    moment: tl.tuple,
    zoneout: tl.tensor,
    OF_C: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """How much of each unit of the old h, or c, zoneout keeps."""
    share = zoneout
    if layer.zoneout_mask is not None and (C.HAS_C or not OF_C):
        row = (moment.token * C.D + place.direction) * (C.P + C.H if C.HAS_C else C.P)
        at = layer.zoneout_mask + row + (C.P if OF_C else 0) + place.units
        mask = moment.live & (place.units < (C.H if OF_C else C.P))
        share = (tl.load(at, mask, other=0) != 0).to(C.WIDE)
    return share


@triton.jit
def zoned(old: tl.tensor, new: tl.tensor, share: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.ZONEOUT:
        new = share * old + (1 - share) * new
    return new


@triton.jit
def zoned_backward(grad: tl.tensor, share: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The gradients of the old and of the new state."""
    to_old = tl.zeros_like(grad)
    if C.ZONEOUT:
        to_old, grad = share * grad, (1 - share) * grad
    return to_old, grad

"""The LSTM with layer norm, on a tile that is one whole sequence.

    gates = norm(x + r) * gain + bias, over each gate or over all four;   if JOINT, c likewise

`rest` points at the part of the token's reserve that has the normalised gates and the statistics.
"""

import triton
import triton.language as tl

from recurra._recurrence import config

from ..common.operands import add_to, widen
from . import cells
from .step import biased, load_blocks, per_gate, store_blocks

JOINT = tl.constexpr(config.JOINT)


@triton.jit
def _mean(tiles: tl.tuple, inside: tl.tensor, C: tl.constexpr) -> tl.tensor:
    total = tiles[0]
    for i in tl.static_range(1, len(tiles)):
        total += tiles[i]
    return tl.sum(tl.where(inside, total, 0), 1, keep_dims=True) / (len(tiles) * C.H)


@triton.jit
def _times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    products = ()  # type: tl.tuple
    for i in tl.static_range(len(a)):
        products += (a[i] * b[i],)
    return products


@triton.jit
def _normalise(tiles: tl.tuple, inside: tl.tensor, eps: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The tiles, normalised together; their mean; and their inverse deviation."""
    mean = _mean(tiles, inside, C)
    centred = ()  # type: tl.tuple
    for i in tl.static_range(len(tiles)):
        centred += (tiles[i] - mean,)
    scale = 1 / tl.sqrt(_mean(_times(centred, centred), inside, C) + eps)
    normalised = ()  # type: tl.tuple
    for i in tl.static_range(len(tiles)):
        normalised += (centred[i] * scale,)
    return normalised, mean, scale


@triton.jit
def _normalise_backward(
    grads: tl.tuple, normalised: tl.tuple, scale: tl.tensor, inside: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    mean, along = _mean(grads, inside, C), _mean(_times(grads, normalised), inside, C)
    results = ()  # type: tl.tuple
    for i in tl.static_range(len(grads)):
        results += (scale * (grads[i] - mean - normalised[i] * along),)
    return results


@triton.jit
def _of_c(weight: tl.tensor, place: tl.tuple, C: tl.constexpr) -> tl.tensor:
    return widen(
        tl.load(weight + place.direction * C.H + place.units, place.units < C.H, other=0.0)
    )


@triton.jit
def forward(
    layer: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    x: tl.tuple,
    r: tl.tuple,
    c: tl.tensor,
    rest: tl.tensor,
    clip: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Gives what a cell does."""
    inside = place.units < C.H
    normalised = ()  # type: tl.tuple
    scales = ()  # type: tl.tuple
    if C.NORM == JOINT:
        sums = (x[0] + r[0], x[1] + r[1], x[2] + r[2], x[3] + r[3])
        normalised, _, scale = _normalise(sums, inside, eps, C)
        scales = (scale,)
    else:
        for gate in tl.static_range(4):
            own, _, scale = _normalise((x[gate] + r[gate],), inside, eps, C)
            normalised += own
            scales += (scale,)
    gains, biases = per_gate(layer.norm_weight, place, C), per_gate(layer.norm_bias, place, C)
    halfway, saved = cells.remember(biased(_times(normalised, gains), biases) + (c,), C)  # noqa: RUF005
    new_c, o = halfway
    if rest is not None:
        store_blocks(rest + place.units, normalised, live & inside, C.H)
        store_blocks(rest + 4 * C.H, scales, live, 1)
    if C.NORM == JOINT:
        own, mean, scale = _normalise((new_c,), inside, eps, C)
        new_c = own[0] * _of_c(layer.cell_norm_weight, place, C)
        new_c += _of_c(layer.cell_norm_bias, place, C)
        if rest is not None:
            store_blocks(rest + 4 * C.H + 4, (mean, scale), live, 1)
    new_h, new_c = cells.show((new_c, o, clip), C)[0]
    return new_h, new_c, saved


@triton.jit
def backward(
    layer: tl.tuple,
    place: tl.tuple,
    live: tl.tensor,
    saved: tl.tuple,
    dh: tl.tensor,
    dc: tl.tensor,
    rest: tl.tensor,
    sums: tl.tensor,
    clip: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Gives what a cell does. `sums` points at this sequence's sums of the norms' gradients, which
    lie in the order of the weights."""
    inside = place.units < C.H
    mask = live & inside
    new_c, o = cells.remembered(saved, C)
    if C.NORM == JOINT:
        mean, scale = load_blocks(rest + 4 * C.H + 4, live, 2, 1)
        own, gain = (new_c - mean) * scale, _of_c(layer.cell_norm_weight, place, C)
        new_c = own * gain + _of_c(layer.cell_norm_bias, place, C)
    new_h = cells.shown((new_c, o, clip), C)[0]
    dc, d_o, _d_clip = cells.show_backward((new_c, o, clip), (dh, dc), C)
    if C.NORM == JOINT:
        add_to(sums + 8 * C.H, dc * own, mask)
        add_to(sums + 9 * C.H, dc, mask)
        dc = _normalise_backward((dc * gain,), (own,), scale, inside, C)[0]
    di, df, dg, do, dc = cells.remember_backward(saved, (dc, d_o), C)
    grads = (di, df, dg, do)

    normalised = load_blocks(rest + place.units, mask, 4, C.H)
    for gate in tl.static_range(4):
        add_to(sums + gate * C.H, grads[gate] * normalised[gate], mask)
        add_to(sums + (4 + gate) * C.H, grads[gate], mask)
    grads = _times(grads, per_gate(layer.norm_weight, place, C))
    scales = load_blocks(rest + 4 * C.H, live, 1 if C.NORM == JOINT else 4, 1)
    dx = ()  # type: tl.tuple
    if C.NORM == JOINT:
        dx = _normalise_backward(grads, normalised, scales[0], inside, C)
    else:
        for gate in tl.static_range(4):
            dx += _normalise_backward((grads[gate],), (normalised[gate],), scales[gate], inside, C)
    return dx, dx, tl.zeros_like(dh), dc, new_h

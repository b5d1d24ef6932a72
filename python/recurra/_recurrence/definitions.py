"""The built-in cells, each defined once.

The reference calls these on tensors. On a graph's values they give the Triton cells, and the
programs of a GRU or an RNN with a norm. `x` and `r` have an item for each gate, of
W_ih input + b_ih and of W_hh h + b_hh. Each function gives its results, and the values that its
derivative needs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

Values = Sequence[Any]
# Normalises the sums of some gates, the first of which has that number.
Norm = Callable[[Values, int], Values]


def no_norm(sums: Values, first: int) -> Values:
    return sums


# The LSTM comes in two halves, because a norm may stand between them.
def remember(sums: Values, c: Any) -> tuple[Values, Values]:
    """Its results are the new c and the output gate."""
    i, f, g, o = sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()
    return (f * c + i * g, o), (i, f, g, o, c)


def show(c: Any, o: Any, clip: Any, output_tanh: bool) -> tuple[Values, Values]:
    """Its results are the new h and c."""
    clipped = c if clip is None else c.clamp(-clip, clip)
    return (o * (clipped.tanh() if output_tanh else clipped), clipped), (c, o)


def gru(x: Values, r: Values, h: Any, norm: Norm = no_norm) -> tuple[Values, Values]:
    sums = norm([x[0] + r[0], x[1] + r[1]], 0)
    reset, z = sums[0].sigmoid(), sums[1].sigmoid()
    n = norm([x[2] + reset * r[2]], 2)[0].tanh()
    return (n + z * (h - n),), (reset, z, n, r[2])


def rnn_tanh(x: Values, r: Values, h: Any, norm: Norm = no_norm) -> tuple[Values, Values]:
    new_h = norm([x[0] + r[0]], 0)[0].tanh()
    return (new_h,), (new_h,)


def rnn_relu(x: Values, r: Values, h: Any, norm: Norm = no_norm) -> tuple[Values, Values]:
    (total,) = norm([x[0] + r[0]], 0)
    return (total.relu(),), (total,)


# By kind; the LSTM's is 0.
WITHOUT_C: Sequence[Any] = (None, gru, rnn_tanh, rnn_relu)

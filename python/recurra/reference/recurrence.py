"""One recurrent layer as a loop of torch operations, differentiated by autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from recurra._spec import compute_dtype
from recurra._spec.recurrence import GRU, LSTM, RNN_RELU, RNN_TANH, Result, Spec, Weights

# (h,) or (h, c)
State = tuple[Tensor, ...]


def _lstm(x: Tensor, r: Tensor, state: State) -> State:
    i, f, g, o = (x + r).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru(x: Tensor, r: Tensor, state: State) -> State:
    (x_reset, x_z, x_n), (r_reset, r_z, r_n) = x.chunk(3, -1), r.chunk(3, -1)
    n = (x_n + (x_reset + r_reset).sigmoid() * r_n).tanh()
    return (n + (x_z + r_z).sigmoid() * (state[0] - n),)


# Each takes x = W_ih input + b_ih, r = W_hh h + b_hh and the state, and gives the next state.
_CELLS: dict[int, Callable[[Tensor, Tensor, State], State]] = {
    LSTM: _lstm,
    GRU: _gru,
    RNN_TANH: lambda x, r, _: ((x + r).tanh(),),
    RNN_RELU: lambda x, r, _: ((x + r).relu(),),
}


def _scan(
    spec: Spec, steps: Sequence[Tensor], state: State, w: Weights
) -> tuple[list[Tensor], State]:
    """A step with fewer rows than the batch leaves the other rows' state as it is."""
    outputs = []
    for x in steps:
        rows = x.shape[0]
        everyone = rows == state[0].shape[0]
        old = state if everyone else tuple(part[:rows] for part in state)
        new = _CELLS[spec.kind](x, linear(old[0], w.hh, w.bias_hh), old)
        if w.hr is not None:
            new = (linear(new[0], w.hr), *new[1:])
        outputs.append(new[0])
        if not everyone:
            new = tuple(torch.cat([a, b[rows:]]) for a, b in zip(new, state, strict=True))
        state = new
    return outputs, state


def forward(
    spec: Spec,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    batch_sizes: Tensor | None,
) -> Result:
    """Takes the forms that `Spec` describes. An absent state is zero."""
    dtype, wide = input.dtype, compute_dtype(input.dtype)
    input = input.to(wide)
    batch = spec.batch_size(input, batch_sizes)

    def start(given: Tensor | None, width: int, direction: int) -> Tensor:
        if given is None:
            return input.new_zeros(batch, width)
        return (given if spec.single_step else given[direction]).to(wide)

    outputs, finals = [], []
    for direction, w in enumerate(spec.by_direction([weight.to(wide) for weight in weights])):
        state: State = (start(h0, spec.state_size, direction),)
        if spec.cell.has_c:
            state += (start(c0, spec.hidden_size, direction),)
        x = linear(input, w.ih, w.bias_ih)
        if spec.single_step:
            h, *c = (part.to(dtype) for part in _scan(spec, [x], state, w)[1])
            return None, h, c[0] if c else None
        steps = x.unbind() if batch_sizes is None else x.split(batch_sizes.tolist())
        order = -1 if direction else 1
        hs, state = _scan(spec, steps[::order], state, w)
        outputs.append(torch.stack(hs[::order]) if batch_sizes is None else torch.cat(hs[::order]))
        finals.append(state)
    h, *c = (torch.stack(parts).to(dtype) for parts in zip(*finals, strict=True))
    return torch.cat(outputs, -1).to(dtype), h, c[0] if c else None

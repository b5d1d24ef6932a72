"""Launchers of the Triton recurrent kernels, for arguments that have been validated.

The input product and the weight gradients are single matrix products outside the time loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from recurra._spec import compute_dtype, readable
from recurra._spec.recurrence import Result, Spec

from . import cells, stepwise, tuning
from .launch import launch, on_device

# first_0, rows_0, first_1, rows_1: each direction's first token and number of sequences.
Step = tuple[int, int, int, int]
_NO_STEP = (0, 0, 0, 0)


class _Layer:
    """What the two passes of a call have in common."""

    def __init__(
        self, spec: Spec, input: Tensor, weights: Sequence[Tensor], batch_sizes: Tensor | None
    ) -> None:
        self.spec, self.input = spec, input
        self.x = input.resolve_neg().reshape(-1, spec.input_size)
        self.weights = spec.by_direction(weights)
        self.tokens, self.batch = self.x.shape[0], spec.batch_size(input, batch_sizes)
        self.wide = compute_dtype(input.dtype)
        padded = [self.batch] * (self.tokens // self.batch)
        sizes = padded if batch_sizes is None else batch_sizes.tolist()
        times = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
        reverse = times[::-1] if spec.bidirectional else [(0, 0)] * len(times)
        self.steps: list[Step] = [(*a, *b) for a, b in zip(times, reverse, strict=True)]
        self.constants = {
            "GATES": spec.cell.gates,
            "SAVED": spec.cell.saved,
            "D": spec.directions,
            "H": spec.hidden_size,
            "P": spec.state_size,
            **tuning.step_constants(spec, self.batch, input.dtype),
        }

    def stacked(self, name: str) -> Tensor | None:
        """A weight of both directions, as one contiguous tensor."""
        first, *rest = (getattr(weights, name) for weights in self.weights)
        if first is None:
            return None
        return torch.stack([first, *rest]) if rest else _dense(first)

    def per_token(self, width: int) -> Tensor:
        return self.x.new_empty(self.spec.directions, self.tokens, width)

    def state(self, given: Tensor | None, width: int, *copies: int) -> Tensor:
        """A buffer that a kernel may overwrite."""
        shape = (*copies, *self.spec.state_shape(self.batch, width))
        state = self.x.new_empty(shape, dtype=self.wide)
        return state.zero_() if given is None else state.copy_(given)

    def product(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """a @ b, never in TF32 where the module that is replaced would not use it."""
        out = a.new_empty(a.shape[0], b.shape[1]) if out is None else out
        matmul: Any = torch.backends.cuda.matmul
        loose = a.dtype == torch.float32 and matmul.fp32_precision == "tf32"
        if loose and not tuning.allows_tf32(self.spec):
            return out.copy_(torch.mm(a.double(), b.double()))
        # With `out`, autocast stays away: it may be on around a float32 layer's backward pass.
        return torch.mm(a, b, out=out)

    def launch(
        self, kernel: Any, rows: int, cell: bool, state: bool, *arguments: Any, **constants: Any
    ) -> None:
        """One or both halves of a step, over the first `rows` sequences."""
        width = self.spec.hidden_size if cell else self.spec.state_size
        tiles = -(-rows // self.constants["ROWS"]) * -(-width // self.constants["UNITS"])
        halves = {"CELL_HALF": cell, "STATE_HALF": state}
        grid = (tiles, self.spec.directions)
        launch(kernel, grid, *arguments, **halves, **constants, **self.constants)


def _dense(tensor: Tensor) -> Tensor:
    return readable(tensor).contiguous()


def forward(
    spec: Spec,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    batch_sizes: Tensor | None,
    save: bool,
) -> tuple[Result, Tensor | None]:
    """Gives the result and, if `save`, the reserve."""
    layer = _Layer(spec, input, weights, batch_sizes)
    hidden, state = spec.hidden_size, spec.state_size
    x_gates = layer.per_token(spec.cell.gates * hidden)
    for direction, own in enumerate(layer.weights):
        layer.product(layer.x, own.ih.t(), x_gates[direction])

    h = layer.state(h0, state, 2)  # both copies, because in reverse a sequence may join at any step
    c = layer.state(c0, hidden) if spec.cell.has_c else None
    unprojected = layer.state(None, hidden) if spec.proj_size else None
    output = None
    if not spec.single_step:
        output = input.new_empty(*input.shape[:-1], spec.directions * state)
    h_n = input.new_empty(h.shape[1:])
    reserve = input.new_empty(spec.reserve_shape(input), dtype=layer.wide) if save else None

    stacked = [layer.stacked(name) for name in ("hh", "bias_ih", "bias_hh", "hr")]
    fixed = (x_gates, *stacked, h, c, unprojected, output, h_n, reserve, layer.tokens, layer.batch)
    halves = [(True, False), (False, True)] if spec.proj_size else [(True, True)]
    kernel, cell = stepwise.forward_step, cells.FORWARD[spec.kind]
    with on_device(input):
        for index, step in enumerate(layer.steps):
            for half in halves:
                layer.launch(kernel, max(step[1::2]), *half, *fixed, index % 2, *step, CELL=cell)
    return (output, h_n, None if c is None else c.to(input.dtype)), reserve


def backward(
    spec: Spec,
    input: Tensor,
    weights: Sequence[Tensor],
    batch_sizes: Tensor | None,
    reserve: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of (output, h_n, c_n), the needed ones of (input, h0, c0, *weights)."""
    layer = _Layer(spec, input, weights, batch_sizes)
    hidden, state, dtype = spec.hidden_size, spec.state_size, input.dtype
    d_output = None if incoming[0] is None else _dense(incoming[0])
    dh = layer.state(incoming[1], state)
    dc: Any = layer.state(incoming[2], hidden) if spec.cell.has_c else None
    d_x_gates = layer.per_token(spec.cell.gates * hidden)
    d_h_gates = d_x_gates if spec.cell.sums_gates else torch.empty_like(d_x_gates)
    d_projected: Any = layer.per_token(state) if spec.proj_size else None
    unprojected: Any = layer.per_token(hidden) if spec.proj_size else None

    given = (_dense(reserve), layer.stacked("hh"), layer.stacked("hr"), d_output)
    written = (dh, dc, d_x_gates, d_h_gates, d_projected, unprojected)
    fixed = (*given, *written, layer.tokens, layer.batch)
    halves = [(False, True), (True, False)] if spec.proj_size else [(True, True)]
    cell = {"CELL": cells.BACKWARD[spec.kind], "SUMS_GATES": spec.cell.sums_gates}
    last = _NO_STEP
    with on_device(input):
        # A step without sequences completes dh, which is then the gradient of h0.
        for step in layer.steps[::-1] + [_NO_STEP] * needs[1]:
            rows = max(*step[1::2], *last[1::2])
            for half in halves[:1] if step is _NO_STEP else halves:
                layer.launch(stepwise.backward_step, rows, *half, *fixed, *step, *last, **cell)
            last = step

    def weight_gradient(name: str, d: int) -> Tensor:
        if name == "ih":
            return layer.product(d_x_gates[d].t(), layer.x)
        if name == "hh":
            return layer.product(d_h_gates[d].t(), reserve[d, :, -state:].to(dtype))
        if name == "hr":
            return layer.product(d_projected[d].t(), unprojected[d])
        return (d_x_gates if name == "bias_ih" else d_h_gates)[d].sum(0, dtype=dtype)

    d_input = None
    if needs[0]:
        d_input, *rest = (layer.product(d_x_gates[d], w.ih) for d, w in enumerate(layer.weights))
        d_input = (d_input.add_(*rest) if rest else d_input).view(input.shape)
    results = [d_input, dh.to(dtype) if needs[1] else None, dc.to(dtype) if needs[2] else None]
    needed = iter(needs[3:])
    for d, own in enumerate(layer.weights):
        for name, weight in own._asdict().items():
            if weight is not None:
                results.append(weight_gradient(name, d) if next(needed) else None)
    return results

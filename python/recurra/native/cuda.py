"""Launchers of the CUDA C++ recurrent kernels, for arguments that have been validated.

The strategy "cell" takes one step, of a cell or of a layer, and "cluster" takes a sequence.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra._spec.gemm import addmm
from recurra._spec.hoisting import Gradients, Hoisted, Others, State, dense
from recurra._spec.recurrence import Description, Extras, Result, Spec

STRATEGIES = ("cell", "cluster")
# Neither uses tensor cores, so beyond this batch they cannot win.
MOST_SEQUENCES = 32
_DECLINED = "recurra's CUDA kernel cannot read the memory of an argument"


class _Buffers(NamedTuple):
    """csrc/cuda/job.h describes them."""

    x_gates: Any
    h_gates: Any
    output: Any
    entered: Any
    h_in: Any
    c_in: Any
    h_out: Any
    c_out: Any
    lengths: Any
    offsets: Any
    reset: Any
    reserve: Any


@cache
def load() -> tuple[Any, str]:
    """The extension, or None and the reason. Loading it asks nothing of a driver."""
    try:
        module = importlib.import_module("recurra.native._cuda")
        module.connect(torch.Tensor, torch.nn.Parameter)
    except ModuleNotFoundError:
        return None, "they were not built; install nvcc, then reinstall recurra"
    except (ImportError, AttributeError, RuntimeError, ValueError) as error:
        return None, f"they failed to load ({error})"
    return module, ""


def why_unavailable(device: torch.device) -> str:
    module, reason = load()
    if module is None:
        return f"no CUDA C++ kernels: {reason}"
    if device.type != module.device_type or torch.version.hip:
        return f"the CUDA C++ kernels need tensors on an NVIDIA GPU, and these are on {device.type}"
    return ""


def _current(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _stream(like: Tensor) -> int:
    return torch._C._cuda_getCurrentRawStream(like.get_device()) if like.is_cuda else 0


@lru_cache(maxsize=1024)
def why_not(spec: Spec, batch: int, dtype: torch.dtype, device: torch.device, masked: bool) -> str:
    """Why no kernel takes these layers; empty if one does. `masked` is for dropout or zoneout."""
    if reason := why_unavailable(device):
        return reason
    if batch > MOST_SEQUENCES:
        return f"its kernels take at most {MOST_SEQUENCES} sequences"
    try:
        with _current(device):
            covered = load()[0].covers(spec.layer(0), dtype.itemsize, device.index or 0)
    except RuntimeError as error:  # such as a driver that is older than the toolkit
        return str(error)
    if masked or not covered:
        return (
            "its kernels take an LSTM or GRU in 16 or 32 bits, without a projection, norm, "
            "zoneout or recurrent dropout; a sequence needs sm_90 or later, and a width that fits"
        )
    return ""


def strategy_of(spec: Spec) -> str:
    return STRATEGIES[not spec.single_step]


def is_one_step(spec: Spec, input: Tensor, extras: Extras) -> bool:
    """Whether a time-major batch has a form that the cell kernel takes."""
    if spec.single_step:
        return True
    return len(input) == 1 and extras.batch_sizes is None and extras.lengths is None


@lru_cache(maxsize=1024)
def has_cell(
    spec: Spec, batch: int, dtype: torch.dtype, device: torch.device, masked: bool
) -> bool:
    """Whether the cell kernel takes one step of these layers."""
    cell = spec._replace(layers=1, bidirectional=False, single_step=True)
    return not why_not(cell, batch, dtype, device, masked)


def try_step(
    description: Description, input: Tensor, h0: Any, c0: Any, weights: Sequence[Any], reset: Any
) -> Result | None:
    """One step of a cell or of a stack of layers, with the axes that the user gave it.

    Without gradients or validation, on the current device. None for what it cannot take.
    """
    step = load()[0].step
    return step(description, input, h0, c0, tuple(weights), reset, None, _stream(input))  # type: ignore[no-any-return]


def _uses_cell(strategy: str, spec: Spec, input: Tensor, extras: Extras) -> bool:
    """An op's backward pass may come without a strategy."""
    return strategy != "cluster" and is_one_step(spec, input, extras)


def _walk(
    layer: Hoisted,
    cell: bool,
    weights: Sequence[Tensor],
    reserve: Tensor | None,
    backward: bool,
    tokens: Sequence[Any],
    state: State,
    wanted: State,
) -> State:
    timeline = (layer.lengths, None) if layer.batch_sizes is None else layer.packed_timeline()
    h, c = (layer.new_state(layer.spec.hidden_size) if flag else None for flag in wanted)
    given = (
        *tokens,
        *map(dense, state),
        h,
        c,
        *timeline,
        dense(layer.extras.reset),
        dense(reserve),
    )
    tensors = (tuple(map(dense, weights)), _Buffers(*given))
    with _current(layer.x.device):
        if not load()[0].walk(layer.spec, cell, backward, *layer.sizes, *tensors, _stream(layer.x)):
            raise RuntimeError(_DECLINED)
    return h, c


def forward(
    strategy: str,
    spec: Spec,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    extras: Extras,
    reserve: Tensor | None,
) -> Result:
    """Fills `reserve`, if there is one."""
    if not _uses_cell(strategy, spec, input, extras):
        layer = Hoisted(spec, input, weights, extras)
        output, state = layer.new_output(), (h0, c0)
        tokens = (layer.input_gates(), None, output, None)
        return output, *_walk(
            layer, False, weights, reserve, False, tokens, state, (True, spec.cell.has_c)
        )
    step, rest = load()[0].step, (dense(extras.reset), reserve, _stream(input))
    with _current(input.device):
        result: Result | None = step(spec, input, h0, c0, tuple(weights), *rest) or step(
            spec, *map(dense, (input, h0, c0)), tuple(map(dense, weights)), *rest
        )
    if result is None:
        raise RuntimeError(_DECLINED)
    return result


def _loop_backward(
    layer: Hoisted,
    cell: bool,
    weights: Sequence[Tensor],
    reserve: Tensor,
    grads: Gradients,
    state: State,
    needs: State,
) -> tuple[State, Others]:
    tokens = (grads.x_gates, grads.h_gates, grads.output, grads.entered)
    dh, dc = _walk(layer, cell, weights, reserve, True, tokens, state, needs)
    if cell and dh is not None:
        spec, reset = layer.spec, layer.extras.reset
        by_direction = [dh] if spec.single_step else dh.unbind()
        for d, own in enumerate(by_direction):
            addmm(spec, grads.h_gates[d], layer.weights[d].hh, own)
        if reset is not None:  # the reverse direction crosses no boundary
            by_direction[0].masked_fill_(reset.reshape(-1, 1), 0)
    return (dh, dc), Others()


def backward(
    strategy: str,
    spec: Spec,
    input: Tensor,
    weights: Sequence[Tensor],
    extras: Extras,
    reserve: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of (output, h_n, c_n), the needed ones of (input, h0, c0, *weights)."""
    layer, cell = Hoisted(spec, input, weights, extras), _uses_cell(strategy, spec, input, extras)
    loop = partial(_loop_backward, layer, cell, weights, reserve)
    return layer.backward(loop, reserve, incoming, needs)

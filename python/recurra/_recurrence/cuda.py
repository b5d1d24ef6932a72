"""Launchers of the CUDA C++ recurrent kernels, for arguments that have been validated."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra._compat import cuda_device, cuda_stream
from recurra._core import cuda_extension
from recurra._core.dtypes import dense
from recurra._recurrence.config import Masks, Result, RNNConfig, uses_tensor_cores
from recurra._recurrence.gemm import addmm
from recurra._recurrence.hoisting import Gradients, Hoisted, Others, State

# Beyond this batch, a kernel without tensor cores cannot win.
MOST_SEQUENCES = 32
ON_TENSOR_CORES = ("mma-cluster", "mma-grid")
_NUMBERS = {name: number for number, name in enumerate(cuda_extension.STRATEGIES)}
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


def _current(device: torch.device) -> AbstractContextManager[Any]:
    is_other = device.type == "cuda" and device.index != cuda_device()
    return torch.cuda.device(device) if is_other else nullcontext()


def _stream(like: Tensor) -> int:
    return cuda_stream(like.get_device()) if like.is_cuda else 0


@lru_cache(maxsize=1024)
def _fitting(config: RNNConfig, itemsize: int, device: torch.device) -> list[str] | str:
    """The strategies that the card can run for these layers, or why it can run none at all."""
    if reason := cuda_extension.why_unavailable(device):
        return reason
    covers, layer = cuda_extension.load()[0].covers, config.layer(0)
    try:
        with _current(device):
            return [
                name
                for name, number in _NUMBERS.items()
                if (name == "cell") == config.single_step
                and covers(layer, number, itemsize, device.index or 0)
            ]
    except RuntimeError as error:  # such as a driver that is older than the toolkit
        return str(error)


def legal_strategies(
    config: RNNConfig, batch: int, dtype: torch.dtype, device: torch.device, masked: bool = False
) -> list[str]:
    """`masked` is for dropout or zoneout."""
    fitting = _fitting(config, dtype.itemsize, device)
    if masked or isinstance(fitting, str):
        return []
    tensor_cores, few = uses_tensor_cores(config, dtype), batch <= MOST_SEQUENCES
    return [name for name in fitting if (tensor_cores if name in ON_TENSOR_CORES else few)]


def why_not(
    config: RNNConfig, batch: int, dtype: torch.dtype, device: torch.device, masked: bool
) -> str:
    """Why no kernel takes these layers; empty if one does."""
    if legal_strategies(config, batch, dtype, device, masked):
        return ""
    if isinstance(fitting := _fitting(config, dtype.itemsize, device), str):
        return fitting
    return (
        "its kernels take an LSTM or GRU in 16 or 32 bits, without a projection, norm, zoneout or "
        "recurrent dropout, at a width that fits the card. A single step, or a sequence in float32 "
        f"without TF32, may have at most {MOST_SEQUENCES} sequences, and the latter needs sm_90"
    )


def is_one_step(config: RNNConfig, input: Tensor, masks: Masks) -> bool:
    """Whether a time-major batch has a form that the cell kernel takes."""
    if config.single_step:
        return True
    return len(input) == 1 and masks.batch_sizes is None and masks.lengths is None


def has_cell(
    config: RNNConfig, batch: int, dtype: torch.dtype, device: torch.device, masked: bool
) -> bool:
    """Whether the cell kernel takes one step of these layers."""
    cell = config._replace(layers=1, bidirectional=False, single_step=True)
    return not why_not(cell, batch, dtype, device, masked)


def try_step(
    config: RNNConfig, input: Tensor, h0: Any, c0: Any, weights: Sequence[Any], reset: Any
) -> Result | None:
    """One step of a cell or of a stack of layers, without gradients.

    None for what it cannot read in place, and on a device that is not the current one.
    """
    if input.is_cuda and input.get_device() != cuda_device():
        return None
    step = cuda_extension.load()[0].step
    return step(config, input, h0, c0, tuple(weights), reset, None, _stream(input))  # type: ignore[no-any-return]


def _walk(
    layer: Hoisted,
    strategy: str,
    weights: Sequence[Tensor],
    reserve: Tensor | None,
    backward: bool,
    tokens: Sequence[Any],
    state: State,
    wanted: State,
) -> State:
    timeline = (layer.lengths, None) if layer.batch_sizes is None else layer.packed_timeline()
    h, c = (layer.new_state(layer.config.hidden_size) if flag else None for flag in wanted)
    walk, stream = cuda_extension.load()[0].walk, _stream(layer.x)
    call = (layer.config, _NUMBERS[strategy], backward, *layer.sizes)
    given = _Buffers._make((*tokens, *state, h, c, *timeline, layer.masks.reset, reserve))
    with _current(layer.x.device):
        if not (
            walk(*call, tuple(weights), given, stream)
            or walk(*call, tuple(map(dense, weights)), tuple(map(dense, given)), stream)
        ):
            raise RuntimeError(_DECLINED)
    return h, c


def forward(
    strategy: str,
    config: RNNConfig,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    masks: Masks,
    reserve: Tensor | None,
) -> Result:
    """Fills `reserve`, if there is one."""
    if strategy != "cell":
        layer = Hoisted(config, input, weights, masks)
        output, state = layer.new_output(), (h0, c0)
        tokens = (layer.input_gates(), None, output, None)
        return output, *_walk(
            layer, strategy, weights, reserve, False, tokens, state, (True, config.cell.has_c)
        )
    step, rest = cuda_extension.load()[0].step, (dense(masks.reset), reserve, _stream(input))
    with _current(input.device):
        result: Result | None = step(config, input, h0, c0, tuple(weights), *rest) or step(
            config, *map(dense, (input, h0, c0)), tuple(map(dense, weights)), *rest
        )
    if result is None:
        raise RuntimeError(_DECLINED)
    return result


def _loop_backward(
    layer: Hoisted,
    strategy: str,
    weights: Sequence[Tensor],
    reserve: Tensor,
    grads: Gradients,
    state: State,
    needs: State,
) -> tuple[State, Others]:
    tokens = (grads.x_gates, grads.h_gates, grads.output, grads.entered)
    dh, dc = _walk(layer, strategy, weights, reserve, True, tokens, state, needs)
    if strategy == "cell" and dh is not None:
        config, reset = layer.config, layer.masks.reset
        by_direction = [dh] if config.single_step else dh.unbind()
        for d, own in enumerate(by_direction):
            addmm(config, grads.h_gates[d], layer.weights[d].hh, own)
        if reset is not None:  # the reverse direction crosses no boundary
            by_direction[0].masked_fill_(reset.reshape(-1, 1), 0)
    return (dh, dc), Others()


def backward(
    strategy: str,
    config: RNNConfig,
    input: Tensor,
    weights: Sequence[Tensor],
    masks: Masks,
    reserve: Tensor,
    incoming: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of (output, h_n, c_n), the needed ones of (input, h0, c0, *weights)."""
    layer = Hoisted(config, input, weights, masks)
    loop = partial(_loop_backward, layer, strategy, weights, reserve)
    return layer.backward(loop, reserve, incoming, needs)

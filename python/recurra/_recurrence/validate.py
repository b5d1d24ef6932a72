"""Checks of a recurrent call's arguments. Exception types, and messages that tests of torch's
modules look for, are torch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra._core.checks import check_device, check_like, check_tensor
from recurra._core.modes import quiet_tracer
from recurra._recurrence.config import CELLS, RNN_RELU, RNN_TANH, RNNConfig, norm_count


def _name(config: RNNConfig) -> str:
    return config.cell.mode.partition("_")[0] + ("Cell" if config.single_step else "")


def split_state(hx: Any) -> tuple[Tensor | None, Tensor | None]:
    """An LSTM's hx as (h, c)."""
    if hx is None:
        return None, None
    try:
        h, c = hx
    except ValueError:
        raise RuntimeError(f"hx must hold two hidden states (h, c), got {len(hx)}") from None
    except TypeError:
        raise TypeError(f"hx must be a pair of tensors (h, c), got {type(hx).__name__}") from None
    if h is None or c is None:
        raise TypeError("hx must be a pair of tensors (h, c), but one is None")
    return h, c


def rnn_kind(nonlinearity: str, error: type[Exception] = ValueError) -> int:
    if nonlinearity == "tanh":
        return RNN_TANH
    if nonlinearity == "relu":
        return RNN_RELU
    raise error(f"Unknown nonlinearity: {nonlinearity}. Select from 'tanh' or 'relu'.")


def check_batch_sizes(batch_sizes: Tensor, input: Tensor) -> None:
    check_tensor("batch_sizes", batch_sizes)
    if batch_sizes.dim() != 1 or batch_sizes.dtype != torch.int64 or not batch_sizes.is_cpu:
        raise RuntimeError("batch_sizes must be a 1-D int64 tensor on the CPU")
    sizes = batch_sizes.tolist()
    if not sizes or sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
        raise RuntimeError("batch_sizes must be positive, non-increasing and not empty")
    if sum(sizes) != input.shape[0]:
        raise RuntimeError(
            f"batch_sizes add up to {sum(sizes)}, but the packed data has {input.shape[0]} rows"
        )


def check_order(name: str, indices: Tensor | None, batch: int, input: Tensor) -> None:
    """One of a PackedSequence's permutations."""
    if indices is None:
        return
    check_tensor(name, indices)
    if indices.shape != (batch,) or indices.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            f"{name} must hold {batch} integers, got {indices.dtype} {list(indices.shape)}"
        )
    check_device(name, indices, input)
    # On a GPU, looking would stall; index_select asserts the range there.
    if indices.is_cpu and sorted(indices.tolist()) != list(range(batch)):
        raise RuntimeError(f"{name} must be a permutation of 0 to {batch - 1}")


def _check_input(config: RNNConfig, input: Tensor, packed: bool) -> None:
    check_tensor("input", input)
    rank = input.dim()
    if packed and rank != 2:
        raise RuntimeError(f"input must have 2 dimensions, got {rank}")
    low = 1 if config.single_step else 2
    if rank not in (low, low + 1):
        raise ValueError(
            f"{_name(config)}: Expected input to be {low}D or {low + 1}D, got {rank}D instead"
        )
    width = input.shape[-1]
    if width != config.input_size:
        raise RuntimeError(
            f"input has inconsistent input_size: got {width} expected {config.input_size}"
            if config.single_step
            else "input.size(-1) must be equal to input_size. "
            f"Expected {config.input_size}, got {width}"
        )
    padded = not config.single_step and not packed
    if padded and input.shape[1 if config.batch_first and rank == 3 else 0] == 0:
        raise RuntimeError("input: Expected sequence length to be larger than 0 in RNN")


def _check_weights(config: RNNConfig, weights: Sequence[Tensor], input: Tensor) -> None:
    expected = config.weight_shapes()
    if len(weights) != len(expected):
        raise RuntimeError(f"weights must hold {len(expected)} tensors, got {len(weights)}")
    first = weights[0]
    if not config.single_step and isinstance(first, Tensor) and first.dtype != input.dtype:
        raise ValueError(
            f"RNN input dtype ({input.dtype}) does not match weight dtype ({first.dtype}). "
            f"Convert input: input.to({first.dtype}), or convert model: model.to({input.dtype})"
        )
    for (name, shape), weight in zip(expected, weights, strict=True):
        check_tensor(name, weight)
        if weight.shape != shape:
            raise RuntimeError(f"{name} must have shape {list(shape)}, got {list(weight.shape)}")
        check_like(name, weight, input)
    if not (input.is_floating_point() or input.is_complex()):
        raise RuntimeError(f"input must have a floating-point dtype, got {input.dtype}")


def _check_step_state(config: RNNConfig, index: int, state: Tensor, input: Tensor) -> None:
    name = f"hx[{index}]" if config.cell.has_c else "hidden"
    if state.dim() not in (1, 2):
        raise ValueError(
            f"{_name(config)}: Expected {name} to be 1D or 2D, got {state.dim()}D instead"
        )
    if state.dim() != input.dim():
        raise RuntimeError(f"For {input.dim()}-D input, {name} should also be {input.dim()}-D")
    if input.dim() == 2 and state.shape[0] != input.shape[0]:
        raise RuntimeError(
            f"Input batch size {input.shape[0]} doesn't match "
            f"hidden{index} batch size {state.shape[0]}"
        )
    if state.shape[-1] != config.hidden_size:
        raise RuntimeError(
            f"hidden{index} has inconsistent hidden_size: "
            f"got {state.shape[-1]}, expected {config.hidden_size}"
        )


def _check_sequence_state(config: RNNConfig, index: int, state: Tensor, batch: int | None) -> None:
    rank = 2 if batch is None else 3
    if state.dim() != rank:
        raise RuntimeError(
            f"For {'unbatched' if batch is None else 'batched'} {rank}-D input, "
            f"{'hx and cx' if config.cell.has_c else 'hx'} should also be {rank}-D "
            f"but got a {state.dim()}-D tensor"
        )
    stack, width = (
        config.layers * config.directions,
        config.hidden_size if index else config.state_size,
    )
    expected = (stack, width) if batch is None else (stack, batch, width)
    if state.shape != expected:
        name = f"hidden[{index}]" if config.cell.has_c else "hidden"
        raise RuntimeError(f"Expected {name} size {expected}, got {list(state.shape)}")


def check_call(
    config: RNNConfig,
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    batch_sizes: Tensor | None,
) -> None:
    """Checks a call as the user makes it: batch-first and unbatched input included."""
    quiet_tracer()
    _check_input(config, input, batch_sizes is not None)
    _check_weights(config, weights, input)
    batch = None
    if batch_sizes is not None:
        check_batch_sizes(batch_sizes, input)
        batch = int(batch_sizes[0])
    elif input.dim() == 3:
        batch = input.shape[0 if config.batch_first else 1]
    for index, state in enumerate((h0, c0)):
        if state is None:
            continue
        name = f"hx[{index}]" if config.cell.has_c else "hx"
        check_tensor(name, state)
        if config.single_step:
            _check_step_state(config, index, state, input)
        else:
            _check_sequence_state(config, index, state, batch)
        check_like(name, state, input)


def infer_sizes(
    kind: int,
    weights: Sequence[Tensor],
    bias: bool,
    count: int,
    single_step: bool = False,
    norm: int = 0,
) -> tuple[int, int, int]:
    """(input_size, hidden_size, proj_size) from the flat weights of `count` layers' directions."""
    quiet_tracer()
    each = 2 + 2 * bool(bias) + norm_count(kind, norm)
    projected = CELLS[kind].has_c and len(weights) == count * (each + 1)
    if len(weights) != count * (each + projected):
        raise RuntimeError(f"weights must hold {count * each} tensors, got {len(weights)}")
    for name, weight in (("weight_ih", weights[0]), ("weight_hh", weights[1])):
        if not isinstance(weight, Tensor) or weight.dim() != 2 or 0 in weight.shape:
            name += "" if single_step else "_l0"
            check_tensor(name, weight)
            raise RuntimeError(f"{name} must be a non-empty matrix, got {list(weight.shape)}")
    (gates, input_size), state_size = weights[0].shape, weights[1].shape[1]
    if projected:
        return input_size, max(gates // CELLS[kind].gates, 1), state_size
    return input_size, state_size, 0

"""Compiling the Triton kernels through their real launchers, without a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from recurra._check.attention_cases import AttentionCase
from recurra._check.mix_cases import MixCase
from recurra._spec import compute_dtype
from recurra._spec.recurrence import GRU, LSTM, RNN_RELU, RNN_TANH, Spec
from recurra._table import format_table
from recurra.kernels import attention, mix, recurrence
from recurra.kernels.launch import compile_only, resources

# What every supported card gives a block: sm_86 and sm_120 have the least.
SHARED_BYTES = 99 * 1024

# (layer, batch, dtype): each cell, dtype, tile size and half of a step, and widths of one.
LAYERS = (
    (Spec(LSTM, 64, 256, bidirectional=True), 8, torch.float32),
    (Spec(LSTM, 64, 768), 128, torch.bfloat16),
    (Spec(LSTM, 15, 50, proj_size=20, bias=False), 1, torch.float16),
    (Spec(LSTM, 128, 128, single_step=True), 1, torch.float32),
    (Spec(GRU, 64, 500, bidirectional=True), 80, torch.float16),
    (Spec(GRU, 3, 17), 2, torch.float64),
    (Spec(RNN_TANH, 1, 1), 1, torch.float32),
    (Spec(RNN_RELU, 32, 32, single_step=True), 256, torch.bfloat16),
)


def compile_layer(
    capability: int, spec: Spec, batch: int, dtype: torch.dtype, steps: int = 2
) -> list[Any]:
    """The kernels that inference and training launch."""
    x = torch.zeros(*[steps] * (not spec.single_step), batch, spec.input_size, dtype=dtype)
    weights = [torch.zeros(shape, dtype=dtype) for _, shape in spec.weight_shapes()]
    needs = [True, True, spec.cell.has_c] + [False] * len(weights)
    with compile_only(capability) as kernels:
        recurrence.forward(spec, x, None, None, weights, None, False)
        result, reserve = recurrence.forward(spec, x, None, None, weights, None, True)
        recurrence.backward(spec, x, weights, None, reserve, result, needs)
    return list(kernels)


# Each score, dtype and tile, one query and many, wide rows, split keys, and every option.
_EVERY_OPTION: dict[str, Any] = {"mask": "bk", "bias": "qk", "lengths": (9, 7), "causal": True}
_EVERY_OPTION |= {"window": 3, "centers": True, "dropout_p": 0.1}
ATTENTION = (
    (AttentionCase("additive", 48, 48, 512, 512, need_weights=False), torch.float32),
    (AttentionCase("additive", 9, 9, 128, 64, heads=4, **_EVERY_OPTION), torch.bfloat16),
    (AttentionCase("additive", 1, 600, 512, 2048, batch=1), torch.float16),
    (AttentionCase("dot", 99, 99, 64, 64, heads=8, window=64, need_weights=False), torch.bfloat16),
    (AttentionCase("dot", 50, 50, 1024, 1024, lengths=(50, 12)), torch.float32),
    (AttentionCase("dot", 1, 9, 1, 3, **_EVERY_OPTION), torch.float32),
    (AttentionCase("dot", 9, 9, 5, 3, mask="bk"), torch.float64),
)


def compile_attention(capability: int, case: AttentionCase, dtype: torch.dtype) -> list[Any]:
    """The kernels that training launches."""
    options, inputs = case.as_call(dtype)
    with compile_only(capability) as kernels:
        result, reserve = attention.forward(options, inputs, True, True)
        attention.backward(options, inputs, reserve, result, [t is not None for t in inputs[:6]])
    return list(kernels)


MIXES = (
    (MixCase(sources=21, outputs=6, shape=(2, 3, 512)), torch.float32),
    (MixCase(sources=3, outputs=32, shape=(2, 3, 7), norm="token"), torch.float16),
    (MixCase(sources=3, outputs=1, shape=(2, 3, 768), norm="batch", masked=True), torch.bfloat16),
)


def compile_mix(capability: int, case: MixCase, dtype: torch.dtype) -> list[Any]:
    """The kernels that training launches, with the first layer strided and in the compute dtype."""
    weights, first, *rest = case.arguments(dtype)
    weights = weights.to(compute_dtype(dtype))
    layers = [first.to(weights.dtype).transpose(0, 1).contiguous().transpose(0, 1), *rest]
    shared = (case.norm, layers, weights, case.mask())
    with compile_only(capability) as kernels:
        results, reserve = mix.forward(*shared, True)
        mix.backward(*shared, reserve, results, [x.new_empty(x.shape) for x in layers], True)
    return list(kernels)


def _jobs(capability: int) -> Iterator[tuple[str, torch.dtype, Callable[[], list[Any]]]]:
    for spec, batch, dtype in LAYERS:
        name = f"{spec.cell.mode}{' cell' * spec.single_step} {spec.hidden_size}, batch {batch}"
        yield name, dtype, partial(compile_layer, capability, spec, batch, dtype)
    for case, dtype in ATTENTION:
        name = f"{case.score} attention {case.width}{', one query' * (case.queries == 1)}"
        yield name, dtype, partial(compile_attention, capability, case, dtype)
    for mixed, dtype in MIXES:
        name = f"mix of {mixed.sources} to {mixed.outputs}, norm {mixed.norm}"
        yield name, dtype, partial(compile_mix, capability, mixed, dtype)


def report(capability: int) -> bool:
    """Prints each kernel's needs, and says whether all compile and fit."""
    rows, failures = [], []
    for name, dtype, compile_all in tqdm(list(_jobs(capability)), leave=False, disable=None):
        name += f", {str(dtype).removeprefix('torch.')}"
        try:
            kernels = compile_all()
        except Exception as error:
            failures.append(f"FAILED {name}: {error}")
            continue
        for use in map(resources, kernels):
            numbers = map(str, (use.registers, use.spilled_bytes, use.shared_bytes))
            rows.append([name, use.name, *numbers, "yes" if use.tensor_cores else "no"])
            if use.shared_bytes > SHARED_BYTES:
                failures.append(f"FAILED {name}: {use.name} needs too much shared memory")
    header = [f"sm_{capability}", "kernel", "registers", "spilled B", "shared B", "tensor cores"]
    print(format_table(header, rows, right=(2, 3, 4)), *failures, "", sep="\n")
    return not failures

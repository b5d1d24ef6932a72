"""Compiling the Triton kernels through their real launchers, without a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from recurra._cell import text
from recurra._cell.config import Operands
from recurra._cell.gpu import legal_strategies
from recurra._cell.op import ScanOp
from recurra._core.dtypes import compute_dtype
from recurra._core.routing import Route
from recurra._core.table import format_table
from recurra._recurrence.config import (
    GRU,
    JOINT,
    LSTM,
    PER_GATE,
    RNN_RELU,
    RNN_TANH,
    CellOptions,
    Masks,
    RNNConfig,
)
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.cell_cases import CellCase
from recurra._tools.oracle.mix_cases import MixCase
from recurra.kernels.attention import launchers as attention
from recurra.kernels.common.cards import typical_card
from recurra.kernels.common.launch import compile_only, resources
from recurra.kernels.mix import launchers as mix
from recurra.kernels.recurrence import launchers as recurrence


class LayerCase(NamedTuple):
    config: RNNConfig
    batch: int
    dtype: torch.dtype
    masks: tuple[str, ...] = ()  # the names of those that are given
    strategy: str | None = None  # None is each that is legal


_MASKS = ("lengths", "reset", "dropout_mask", "zoneout_mask")
# Each strategy, cell, dtype, option, tile size and stage of a step, and widths of one.
LAYERS = (
    LayerCase(RNNConfig(LSTM, 64, 256, bidirectional=True), 8, torch.float32),
    LayerCase(RNNConfig(LSTM, 64, 768), 128, torch.bfloat16, strategy="stepwise"),
    LayerCase(RNNConfig(LSTM, 64, 768), 16, torch.bfloat16, strategy="cooperative"),
    LayerCase(
        RNNConfig(LSTM, 15, 50, 20, bias=False, options=CellOptions(3.0, 3.0, JOINT)),
        1,
        torch.float16,
    ),
    LayerCase(
        RNNConfig(LSTM, 8, 64, options=CellOptions(3.0, zoneout=0.1)), 4, torch.bfloat16, _MASKS
    ),
    LayerCase(
        RNNConfig(LSTM, 8, 128, single_step=True, options=CellOptions(norm=PER_GATE)),
        1,
        torch.float32,
    ),
    LayerCase(
        RNNConfig(GRU, 64, 500, bidirectional=True),
        80,
        torch.float16,
        ("batch_sizes",),
        "cooperative",
    ),
    LayerCase(RNNConfig(GRU, 3, 17), 2, torch.float64, ("reset",)),
    LayerCase(RNNConfig(GRU, 3, 9), 2, torch.float64, strategy="resident"),
    LayerCase(RNNConfig(RNN_TANH, 1, 1), 1, torch.float32, strategy="resident"),
    LayerCase(RNNConfig(RNN_RELU, 32, 32, single_step=True), 256, torch.bfloat16),
)


def compile_layer(
    capability: int, layer: LayerCase, steps: int = 2, save: bool = True
) -> list[Any]:
    """The kernels that training launches, or without `save` inference."""
    config, batch, dtype, given, wanted = layer
    leading = (batch,) if config.single_step else (steps, batch)
    tokens = (steps * batch,) if "batch_sizes" in given else leading
    every = Masks(
        torch.full((steps,), batch),
        torch.full((batch,), steps),
        torch.zeros(leading, dtype=torch.bool),
        torch.zeros(config.state_shape(batch, config.state_size), dtype=compute_dtype(dtype)),
        torch.zeros(*tokens, config.zoned_size, dtype=torch.bool),
    )
    masks = Masks(**{name: getattr(every, name) for name in given})
    x = torch.zeros(*tokens, config.input_size, dtype=dtype)
    weights = [torch.zeros(shape, dtype=dtype) for _, shape in config.weight_shapes()]
    reserve = x.new_zeros(config.reserve_shape(x), dtype=compute_dtype(dtype)) if save else None
    needs = [False, True, config.cell.has_c] + [False] * len(weights)
    with compile_only(capability) as kernels:
        for name in recurrence.legal_strategies(config, batch, dtype, x.device):
            if wanted in (None, name):
                result = recurrence.forward(name, config, x, None, None, weights, masks, reserve)
                if save:
                    recurrence.backward(name, config, x, weights, masks, reserve, result, needs)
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
    (
        AttentionCase("dot", 9, 9, 64, 64, heads=2, group=2, offsets=(1, 2), causal=True),
        torch.float16,
    ),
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
    (MixCase(sources=200, outputs=40, shape=(2, 3, 16), norm="token"), torch.bfloat16),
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


# Each strategy with and without a product, and each kind of stage.
OWN_CELLS = (
    (
        CellCase("PlainLSTM", 8, 256, batch=16, lengths=(1,) * 16, resets=True),
        torch.bfloat16,
        "cooperative",
    ),
    (CellCase("PlainLSTM", 8, 20), torch.float32, "resident"),
    (CellCase("LIF", 512, 512), torch.float32, "resident"),
    (CellCase("DreamerGRU", 8, 512), torch.float16, "stepwise"),
    (CellCase("SLSTM", 8, 12), torch.float64, "stepwise"),
)


def compile_cell(
    capability: int, case: CellCase, dtype: torch.dtype, wanted: str | None = None
) -> list[Any]:
    """The kernels that training launches, with one strategy or with each that is legal."""
    program, wide = case.program(), compute_dtype(dtype)
    operands = Operands(
        [torch.zeros(case.batch, width, dtype=wide) for width in program.states],
        [torch.zeros(case.steps, case.batch, width, dtype=wide) for width in program.streams],
        [torch.zeros(1, width, dtype=wide) for width in program.fixed],
        [torch.zeros(shape, dtype=dtype) for shape in program.weights],
    )
    tensors = (*operands.flat(), torch.tensor(case.lengths) if case.lengths else None)
    op = ScanOp(text.write(program), False)
    with compile_only(capability) as kernels:
        for name in legal_strategies(program, case.batch, dtype, tensors[0].device):  # type: ignore[union-attr]
            if wanted in (None, name):
                route = Route("triton", strategy=name)
                results, reserve = op.forward(route, tensors, True)
                op.backward(route, tensors, reserve, results, [True] * len(tensors))
    return list(kernels)


# A name, a dtype, and what compiles the kernels.
Job = tuple[str, torch.dtype, Callable[[], list[Any]]]


def sample_jobs(capability: int) -> Iterator[Job]:
    """Some kernels of every kind."""
    for layer in LAYERS:
        config = layer.config
        name = config.cell.mode + " cell" * config.single_step
        name += f" {config.hidden_size}, batch {layer.batch}"
        yield (
            name + ", norm" * bool(config.options.norm),
            layer.dtype,
            partial(compile_layer, capability, layer),
        )
    for case, dtype in ATTENTION:
        name = f"{case.score} attention {case.width}{', one query' * (case.queries == 1)}"
        yield name, dtype, partial(compile_attention, capability, case, dtype)
    for mixed, dtype in MIXES:
        name = f"mix of {mixed.sources} to {mixed.outputs}, norm {mixed.norm}"
        yield name, dtype, partial(compile_mix, capability, mixed, dtype)
    for own, dtype, strategy in OWN_CELLS:
        yield (
            f"{own.cell} {own.width}, {strategy}",
            dtype,
            partial(compile_cell, capability, own, dtype, strategy),
        )


def report(capability: int, jobs: list[Job]) -> list[str]:
    """Prints each kernel's needs. Gives a line for each that fails to compile or to fit."""
    rows, failures = [], []
    for name, dtype, compile_all in tqdm(jobs, leave=False, disable=None):
        name += f", {str(dtype).removeprefix('torch.')}"
        try:
            kernels = compile_all()
        except Exception as error:
            failures.append(f"FAILED {name}: {error}")
            continue
        for use in map(resources, kernels):
            numbers = map(str, (use.registers, use.spilled_bytes, use.shared_bytes))
            rows.append([name, use.name, *numbers, "yes" if use.tensor_cores else "no"])
            if use.shared_bytes > typical_card(capability).shared_bytes:
                failures.append(f"FAILED {name}: {use.name} needs too much shared memory")
    header = [f"sm_{capability}", "kernel", "registers", "spilled B", "shared B", "tensor cores"]
    print(format_table(header, rows, right=(2, 3, 4)), *failures, "", sep="\n")
    return failures

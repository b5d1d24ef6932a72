"""Compiling the Triton kernels of each benchmark row, without a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from recurra._attention.config import AttentionConfig, Inputs, keeps_scores
from recurra._recurrence.config import LSTM, RNNConfig
from recurra._tools.benchmarks.attention import AttentionRow
from recurra._tools.benchmarks.decoder import DecoderRow
from recurra._tools.benchmarks.loops import LoopRow
from recurra._tools.benchmarks.mix import MixRow
from recurra._tools.benchmarks.recurrence import RecurrentRow
from recurra._tools.benchmarks.rows import ROWS
from recurra._tools.oracle.compiling import Job, LayerCase, compile_cell, compile_layer
from recurra.kernels.attention import launchers as attention
from recurra.kernels.common.launch import compile_only
from recurra.kernels.mix import launchers as mix


def _compile_layer_row(capability: int, row: RecurrentRow, dtype: torch.dtype) -> list[Any]:
    given = {
        "batch_sizes": row.ragged,
        "lengths": getattr(row, "lengths", 0),
        "reset": getattr(row, "resets", 0),
    }
    # The input's width is the business of torch's product alone.
    config = row.config()._replace(input_size=1, layers=1)
    layer = LayerCase(config, row.batch, dtype, tuple(name for name in given if given[name]))
    return compile_layer(capability, layer, save=row.train)


def _compile_loop_row(capability: int, row: LoopRow, dtype: torch.dtype) -> list[Any]:
    step = RecurrentRow("", "", row.module, row.width, row.width, 1, row.batch, True)
    return _compile_layer_row(capability, step, dtype)


def _compile_attention_row(capability: int, row: AttentionRow, dtype: torch.dtype) -> list[Any]:
    query, key = (
        torch.empty(1, row.heads, n, row.width, dtype=dtype) for n in (row.queries, row.steps)
    )
    weight = torch.empty(row.width, dtype=dtype) if row.score == "additive" else None
    inputs = Inputs(query, key, key, weight, key_lengths=torch.tensor([1]) if row.ragged else None)
    window = -1 if row.window is None else row.window
    options = AttentionConfig(window=window, need_weights=row.ragged or row.score == "module")
    keeps = keeps_scores(options, inputs, True)
    with compile_only(capability) as kernels:
        result, reserve = attention.forward(options, inputs, row.train, keeps)
        if row.train:
            attention.backward(
                options, inputs, reserve, (result[0], None), [t is not None for t in inputs[:6]]
            )
    return list(kernels)


def _compile_mix_row(capability: int, row: MixRow, dtype: torch.dtype) -> list[Any]:
    layers = [torch.empty(2, 2, row.width, dtype=dtype)] * row.sources
    shared = ("none", layers, torch.empty(row.sources, row.outputs), None)
    with compile_only(capability) as kernels:
        results, reserve = mix.forward(*shared, row.train)
        if row.train:
            mix.backward(
                *shared, reserve, results, [None if row.frozen else x for x in layers], True
            )
    return list(kernels)


def _compile_decoder_attention(
    capability: int, row: DecoderRow, dtype: torch.dtype, queries: int
) -> list[Any]:
    score = "dot" if row.like == "Luong" else "additive"
    own = AttentionRow("", "", score, 1, 1, queries, row.steps, row.width, True, ragged=True)
    return _compile_attention_row(capability, own, dtype)


def _compile_decoder_row(capability: int, row: DecoderRow, dtype: torch.dtype) -> list[Any]:
    """Its cell, and the attention of all steps at once, which gives the keys' gradients."""
    cell = compile_layer(
        capability, LayerCase(RNNConfig(LSTM, 1, row.width, single_step=True), row.batch, dtype)
    )
    return cell + _compile_decoder_attention(capability, row, dtype, row.steps)


def row_jobs(capability: int) -> Iterator[Job]:
    """A larger batch of attention or of the mix runs the same kernels."""
    others: dict[str, Any] = {"attention": _compile_attention_row, "mix": _compile_mix_row}
    others |= {"decoder": _compile_decoder_row, "loops": _compile_loop_row}
    others["cells"] = lambda capability, row, dtype: compile_cell(capability, row.case(), dtype)
    for row in (row for row in ROWS if not row.name.endswith("-x8")):
        for dtype in row.gpu_dtypes:
            compile_row = others.get(row.family, _compile_layer_row)
            name = f"{row.name}, {row.describe()}, {row.mode}"
            yield name, dtype, partial(compile_row, capability, row, dtype)
            if isinstance(row, DecoderRow):
                one = partial(_compile_decoder_attention, capability, row, dtype, 1)
                yield f"{name}, one query", dtype, one

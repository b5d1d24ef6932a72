"""Compiling the Triton kernels through their real launchers, without a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from recurra._bench.attention import AttentionRow
from recurra._bench.decoder import DecoderRow
from recurra._bench.mix import MixRow
from recurra._bench.recurrence import RecurrentRow
from recurra._bench.rows import ROWS
from recurra._check.attention_cases import AttentionCase
from recurra._check.mix_cases import MixCase
from recurra._spec import compute_dtype
from recurra._spec.attention import Inputs, Options
from recurra._spec.recurrence import GRU, JOINT, LSTM, PER_GATE, RNN_RELU, RNN_TANH, Extras, Spec
from recurra._spec.recurrence import Options as CellOptions
from recurra._table import format_table
from recurra.kernels import attention, mix, recurrence
from recurra.kernels.launch import compile_only, resources
from recurra.kernels.plans import typical_card
from recurra.ops.attention import keeps_scores


class Layer(NamedTuple):
    spec: Spec
    batch: int
    dtype: torch.dtype
    extras: tuple[str, ...] = ()  # the names of those that are given
    strategy: str | None = None  # None is each that is legal


_MASKS = ("lengths", "reset", "dropout_mask", "zoneout_mask")
# Each strategy, cell, dtype, option, tile size and stage of a step, and widths of one.
LAYERS = (
    Layer(Spec(LSTM, 64, 256, bidirectional=True), 8, torch.float32),
    Layer(Spec(LSTM, 64, 768), 128, torch.bfloat16, strategy="stepwise"),
    Layer(Spec(LSTM, 64, 768), 16, torch.bfloat16, strategy="cooperative"),
    Layer(
        Spec(LSTM, 15, 50, 20, bias=False, options=CellOptions(3.0, 3.0, JOINT)), 1, torch.float16
    ),
    Layer(Spec(LSTM, 8, 64, options=CellOptions(3.0, zoneout=0.1)), 4, torch.bfloat16, _MASKS),
    Layer(
        Spec(LSTM, 8, 128, single_step=True, options=CellOptions(norm=PER_GATE)), 1, torch.float32
    ),
    Layer(
        Spec(GRU, 64, 500, bidirectional=True), 80, torch.float16, ("batch_sizes",), "cooperative"
    ),
    Layer(Spec(GRU, 3, 17), 2, torch.float64, ("reset",)),
    Layer(Spec(GRU, 3, 9), 2, torch.float64, strategy="resident"),
    Layer(Spec(RNN_TANH, 1, 1), 1, torch.float32, strategy="resident"),
    Layer(Spec(RNN_RELU, 32, 32, single_step=True), 256, torch.bfloat16),
)


def compile_layer(capability: int, layer: Layer, steps: int = 2, save: bool = True) -> list[Any]:
    """The kernels that training launches, or without `save` inference."""
    spec, batch, dtype, given, wanted = layer
    leading = (batch,) if spec.single_step else (steps, batch)
    tokens = (steps * batch,) if "batch_sizes" in given else leading
    every = Extras(
        torch.full((steps,), batch),
        torch.full((batch,), steps),
        torch.zeros(leading, dtype=torch.bool),
        torch.zeros(spec.state_shape(batch, spec.state_size), dtype=compute_dtype(dtype)),
        torch.zeros(*tokens, spec.zoned_size, dtype=torch.bool),
    )
    extras = Extras(**{name: getattr(every, name) for name in given})
    x = torch.zeros(*tokens, spec.input_size, dtype=dtype)
    weights = [torch.zeros(shape, dtype=dtype) for _, shape in spec.weight_shapes()]
    reserve = x.new_zeros(spec.reserve_shape(x), dtype=compute_dtype(dtype)) if save else None
    needs = [False, True, spec.cell.has_c] + [False] * len(weights)
    with compile_only(capability) as kernels:
        for name in recurrence.legal_strategies(spec, batch, dtype, x.device):
            if wanted in (None, name):
                result = recurrence.forward(name, spec, x, None, None, weights, extras, reserve)
                if save:
                    recurrence.backward(name, spec, x, weights, extras, reserve, result, needs)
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


def _compile_layer_row(capability: int, row: RecurrentRow, dtype: torch.dtype) -> list[Any]:
    given = {
        "batch_sizes": row.ragged,
        "lengths": getattr(row, "lengths", 0),
        "reset": getattr(row, "resets", 0),
    }
    # The input's width is the business of torch's product alone.
    spec = row.spec()._replace(input_size=1, layers=1)
    layer = Layer(spec, row.batch, dtype, tuple(name for name in given if given[name]))
    return compile_layer(capability, layer, save=row.train)


def _compile_attention_row(capability: int, row: AttentionRow, dtype: torch.dtype) -> list[Any]:
    query, key = (
        torch.empty(1, row.heads, n, row.width, dtype=dtype) for n in (row.queries, row.steps)
    )
    weight = torch.empty(row.width, dtype=dtype) if row.score == "additive" else None
    inputs = Inputs(query, key, key, weight, key_lengths=torch.tensor([1]) if row.ragged else None)
    window = -1 if row.window is None else row.window
    options = Options(window=window, need_weights=row.ragged or row.score == "module")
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
        capability, Layer(Spec(LSTM, 1, row.width, single_step=True), row.batch, dtype)
    )
    return cell + _compile_decoder_attention(capability, row, dtype, row.steps)


_Job = tuple[str, torch.dtype, Callable[[], list[Any]]]


def _row_jobs(capability: int) -> Iterator[_Job]:
    """A larger batch of attention or of the mix runs the same kernels."""
    others: dict[str, Any] = {"attention": _compile_attention_row, "mix": _compile_mix_row}
    others["decoder"] = _compile_decoder_row
    for row in (row for row in ROWS if not row.name.endswith("-x8")):
        for dtype in row.gpu_dtypes:
            compile_row = others.get(row.family, _compile_layer_row)
            name = f"{row.name}, {row.describe()}, {row.mode}"
            yield name, dtype, partial(compile_row, capability, row, dtype)
            if isinstance(row, DecoderRow):
                one = partial(_compile_decoder_attention, capability, row, dtype, 1)
                yield f"{name}, one query", dtype, one


def _sample_jobs(capability: int) -> Iterator[_Job]:
    for layer in LAYERS:
        spec = layer.spec
        name = (
            f"{spec.cell.mode}{' cell' * spec.single_step} {spec.hidden_size}, batch {layer.batch}"
        )
        yield (
            name + ", norm" * bool(spec.options.norm),
            layer.dtype,
            partial(compile_layer, capability, layer),
        )
    for case, dtype in ATTENTION:
        name = f"{case.score} attention {case.width}{', one query' * (case.queries == 1)}"
        yield name, dtype, partial(compile_attention, capability, case, dtype)
    for mixed, dtype in MIXES:
        name = f"mix of {mixed.sources} to {mixed.outputs}, norm {mixed.norm}"
        yield name, dtype, partial(compile_mix, capability, mixed, dtype)


def report(capability: int, benchmarks: bool) -> bool:
    """Prints each kernel's needs, and says whether all compile and fit.

    The kernels are a sample of every kind, or with `benchmarks` those of each benchmark row.
    """
    rows, failures = [], []
    jobs = list((_row_jobs if benchmarks else _sample_jobs)(capability))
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
    return not failures

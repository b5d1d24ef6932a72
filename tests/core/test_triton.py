"""What only the Triton kernels need; the other files run them too."""

import pytest
import torch
from support import outcome, pair, python

import recurra
from recurra._core.routing import strategy
from recurra._recurrence.config import GRU, RNN_RELU, Masks, RNNConfig, uses_tf32
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.compare import Oracle
from recurra._tools.oracle.mix_cases import MixCase
from recurra._tools.oracle.recurrence_cases import Case

pytest.importorskip("triton")

from recurra.kernels.recurrence import plain_layer, strategies, tensors, tuning

ARCHITECTURES = ["sm_80", "sm_90", "sm_120"]
WITHOUT_PRODUCTS = ("one query", "mix", "norm", "join_splits", "cell_rows", "LIF")


def compiled_rows(architecture, *more):
    """The command fails if a kernel needs more shared memory than the card has."""
    command = ("-m", "recurra", "check", "--compile-for", architecture, *more)
    output = python(*command, seconds=3000 if more else 1200).stdout
    rows = [line for line in output.splitlines() if line.endswith(("yes", "no"))]
    for row in rows:
        has_products = not any(word in row for word in WITHOUT_PRODUCTS)
        assert row.endswith("yes") or not (has_products and "float16" in row), row
    return {row: int(row.split()[-3]) for row in rows}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_compile_and_fit(architecture):
    spills = compiled_rows(architecture)
    assert sum("_step" in row for row in spills) >= 20 and len(spills) >= 65
    assert sum("_sequence" in row for row in spills) >= 16
    for row, spilled in spills.items():
        # Attention's widest tiles fill the registers, and some assemblers spill a few.
        assert spilled <= (128 if "attention" in row else 0), row


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_of_every_benchmark_row_compile_and_fit(architecture):
    spills = compiled_rows(architecture, "--rows")
    # Two passes in two dtypes, for each plan. 16 units' weights take 96 of sm_120's 99 KiB.
    plans = 1 if architecture == "sm_120" else 2
    assert sum("flashrnn" in row and "_sequence" in row for row in spills) == 4 * plans
    assert architecture != "sm_90" or not {row for row in spills if spills[row]}


def packed_layer(steps, batch):
    return Case("LSTM", 64, 256, bidirectional=True, state=False, lengths=(steps,) * batch)


def attention(steps, batch):
    sizes = (steps + 15, steps + 1, 16, 16, batch)
    return AttentionCase("dot", *sizes, heads=2, mask="bk", lengths=(1,) * batch)


def mix(steps, batch):
    return MixCase(sources=2, shape=(batch + 1, steps + 1, 16), norm="token", masked=True)


@pytest.mark.parametrize(
    ("case", "name", "binaries"),
    [
        (packed_layer, "cooperative", 2),
        (packed_layer, "stepwise", 2),
        (attention, "", 3),
        (mix, "", 5),
    ],
)
def test_length_and_batch_do_not_recompile(gpu, card, case, name, binaries):
    card.executes, seen = False, []
    for steps, batch in [(2, 8), (1, 1), (15, 16), (16, 3), (33, 32)]:
        with strategy(name):
            outcome(*pair(case(steps, batch), "cuda", torch.bfloat16)[1:])
        seen.append({launch.kernel.hash for launch in card.launches})
    assert len(seen[0]) == binaries and seen[-1] == seen[0]


def test_the_memory_check_catches_a_stray_access(interpreter, monkeypatch):
    monkeypatch.setattr(plain_layer, "planned_mm", lambda *given: given[-1].new_empty(1))
    _, ours, arguments = pair(Case("GRU", bias=False))
    with pytest.raises(Exception, match="an access outside"):
        ours(*arguments)


def test_the_large_tiles(interpreter):
    case = Case("LSTM", 3, 33, steps=2, batch=65, proj_size=5)
    assert tuning.stage(RNNConfig(GRU, 3, 33), 65, torch.float16, True, True, True)[0].ROWS == 32
    assert Oracle.of(case, torch.float16).judge("triton").passed


@pytest.mark.parametrize("name", ["resident", "cooperative", "stepwise"])
def test_token_offsets_past_two_to_the_31(interpreter, name):
    """One step at the far end of buffers whose other pages are never touched."""
    tokens, config = 2**27 + 2, RNNConfig(RNN_RELU, 1, 16, bias=False)
    torch.use_deterministic_algorithms(False)  # it would fill them
    x_gates, output = (torch.empty(tokens, 16, dtype=torch.float16) for _ in range(2))
    x_gates[-1] = torch.arange(16.0) - 3
    weights, h = [torch.ones(16, 1).half(), torch.eye(16).half()], torch.ones(1, 1, 16).half()
    own = tensors.LayerTensors(
        config, torch.ones(1, 1).half(), weights, Masks(torch.tensor([1])), None
    )
    own.sizes = (1, 1, tokens)
    own.packed_timeline = lambda: (torch.tensor([1]), torch.tensor([tokens - 1]))
    loop = strategies.named(name, own)
    loop.bounds = ([tokens - 1], [1], [0], [0])
    loop.forward(x_gates, (h, None), output)
    assert torch.equal(output[-1], (x_gates[-1] + 1).relu())


@pytest.mark.parametrize("layers", ["tf32", "ieee"])
@pytest.mark.parametrize("matmul", ["tf32", "ieee"])
def test_tf32_follows_the_switch_of_the_stock_module(interpreter, layers, matmul):
    torch.backends.cudnn.rnn.fp32_precision = layers  # the fixture restores both
    torch.backends.cuda.matmul.fp32_precision = matmul
    for single, expected in [(False, layers), (True, matmul)]:
        config = RNNConfig(GRU, 5, 7, single_step=single)
        assert uses_tf32(config, torch.float32) == (expected == "tf32")
        # Three quarters of TF32's last place: kept whole, or rounded up, but never cut off.
        h, weights = torch.full((1, 1), 1 + 3 * 2**-12), [torch.zeros(1, 1), torch.ones(1, 1)]
        if single:
            found = recurra.functional.rnn_cell(h, h, *weights, nonlinearity="relu")
        else:
            found = recurra.functional.rnn(h, h, weights, nonlinearity="relu", bias=False)[1]
        assert found.item() == (1 + 2**-10 if expected == "tf32" else h.item())


def test_tf32_is_off_where_cudnn_would_not_use_it(interpreter, monkeypatch):
    torch.backends.cudnn.rnn.fp32_precision = "tf32"
    assert uses_tf32(RNNConfig(GRU, 5, 7), torch.float32)
    with monkeypatch.context() as patch:
        patch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert not uses_tf32(RNNConfig(GRU, 5, 7), torch.float32)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert not uses_tf32(RNNConfig(GRU, 5, 7), torch.float32)

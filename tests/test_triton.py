"""What only the Triton kernels need; the other files run them too."""

import json

import pytest
import torch
from support import SMALL, TESTS, assert_identical, assert_same, each_case, outcome, pair, python

import recurra
from recurra._check.cases import Case
from recurra._check.compare import Oracle
from recurra._spec.recurrence import GRU, RNN_RELU, Spec

pytest.importorskip("triton")

from recurra.kernels import cells, recurrence, stepwise, tuning


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
def test_the_kernels_compile_and_fit(architecture):
    output = python("-m", "recurra", "check", "--compile-for", architecture).stdout
    rows = [line for line in output.splitlines() if line.endswith(("yes", "no"))]
    assert sum("_step" in row for row in rows) >= 24 and len(rows) >= 55
    for row in rows:
        *_, spilled, _, tensor_cores = row.split()
        # Attention's widest tiles fill the registers, and some assemblers spill a few.
        assert int(spilled) <= (128 if "attention" in row else 0), row
        has_products = "one query" not in row and "mix" not in row
        assert tensor_cores == "yes" or not (has_products and "float16" in row), row


def test_length_and_batch_do_not_recompile():
    counts = json.loads(python(TESTS / "scripts" / "count_compilations.py").stdout)
    assert counts == {"recurrence": [3] * 5, "attention": [3] * 5, "mix": [4] * 5}


def test_the_memory_check_catches_a_stray_access(interpreter, monkeypatch):
    whole = recurrence._Layer.per_token
    monkeypatch.setattr(
        recurrence._Layer, "stacked", lambda self, name: whole(self, 1) if name == "hh" else None
    )
    _, ours, arguments = pair(Case("GRU", bias=False))
    with pytest.raises(Exception, match="an access outside"):
        ours(*arguments)


def test_the_large_tiles(interpreter):
    case = Case("LSTM", 3, 33, steps=2, batch=65, proj_size=5)
    assert tuning.step_constants(Spec(GRU, 3, 33), 65, torch.float16)["ROWS"] == 32
    assert Oracle.of(case, torch.float16).judge("triton").passed


def test_token_offsets_past_two_to_the_31(interpreter):
    """One step at the far end of buffers whose other pages are never touched."""
    tokens = 2**27 + 2
    torch.use_deterministic_algorithms(False)  # it would fill them
    x_gates, output = (torch.empty(tokens, 16, dtype=torch.float16) for _ in range(2))
    x_gates[-1] = torch.arange(16.0) - 3
    weight, h, h_n = torch.eye(16).half(), torch.ones(2, 16), torch.empty(16).half()
    stepwise.forward_step[(1, 1)](
        *(x_gates, weight, None, None, None, h, None, None, output, h_n, None),
        *(tokens, 1, 0, tokens - 1, 1, 0, 0),
        CELL=cells.FORWARD[RNN_RELU],
        GATES=1,
        SAVED=1,
        D=1,
        H=16,
        P=16,
        CELL_HALF=True,
        STATE_HALF=True,
        **tuning.step_constants(Spec(RNN_RELU, 1, 16), 1, torch.float16),
    )
    assert torch.equal(output[-1], (x_gates[-1] + 1).relu())


@pytest.mark.parametrize("layers", ["tf32", "ieee"])
@pytest.mark.parametrize("matmul", ["tf32", "ieee"])
def test_tf32_follows_the_switch_of_the_stock_module(interpreter, layers, matmul):
    torch.backends.cudnn.rnn.fp32_precision = layers  # the fixture restores both
    torch.backends.cuda.matmul.fp32_precision = matmul
    for step, expected in [(False, layers), (True, matmul)]:
        spec = Spec(GRU, 5, 7, single_step=step)
        assert tuning.step_constants(spec, 2, torch.float32)["PRECISION"] == expected
        # Three quarters of TF32's last place: kept whole, or rounded up, but never cut off.
        h, weights = torch.full((1, 1), 1 + 3 * 2**-12), [torch.zeros(1, 1), torch.ones(1, 1)]
        if step:
            found = recurra.functional.rnn_cell(h, h, *weights, nonlinearity="relu")
        else:
            found = recurra.functional.rnn(h, h, weights, nonlinearity="relu", bias=False)[1]
        assert found.item() == (1 + 2**-10 if expected == "tf32" else h.item())


def test_tf32_is_off_where_cudnn_would_not_use_it(interpreter, monkeypatch):
    torch.backends.cudnn.rnn.fp32_precision = "tf32"
    assert tuning.allows_tf32(Spec(GRU, 5, 7))
    with monkeypatch.context() as patch:
        patch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert not tuning.allows_tf32(Spec(GRU, 5, 7))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert not tuning.allows_tf32(Spec(GRU, 5, 7))


@each_case(SMALL[:2])
def test_a_second_stream_gives_the_same_bits(gpu, case):
    _, ours, arguments = pair(case, "cuda", torch.float32)
    expected = outcome(ours, arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        found = outcome(ours, arguments)
    torch.cuda.synchronize()
    assert_identical(found, expected)


def test_capture_in_a_cuda_graph(gpu):
    stock, ours, (x, state) = pair(SMALL[0], "cuda")
    with torch.no_grad():
        ours(x, state)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = ours(x, state)
        x.mul_(2)
        graph.replay()
        assert_same(found, stock(x, state))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one():
    stock, ours, arguments = pair(SMALL[0], "cuda:1")
    with recurra.backend("triton"):
        assert_same(outcome(ours, arguments), outcome(stock, arguments))

"""What only a card, or its stand-in, can show. test_autotune.py has the autotuner."""

import dataclasses
from contextlib import nullcontext

import pytest
import torch
from support import SMALL, assert_accurate, assert_identical, assert_same, oracle, outcome, pair

import recurra
from recurra._core import cuda_extension
from recurra._core.routing import strategy
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.decoder_cases import DecoderCase
from recurra._tools.oracle.mix_cases import MixCase
from recurra._tools.oracle.option_cases import OptionCase
from recurra._tools.oracle.recurrence_cases import Case
from recurra._tools.oracle.results import leaves, map_tensors

pytestmark = pytest.mark.gpu

# Each fills many multiprocessors for long enough that a race would show.
WORK = [
    (Case("GRU", 8, 64, 200, 40, bidirectional=True), "resident"),
    (Case("LSTM", 8, 500, 200, 150, bidirectional=True), "cooperative"),
    (Case("GRU", 8, 257, 200, 3, num_layers=2), "cooperative"),
    (Case("LSTM", 8, 300, 20, 70, proj_size=64), "stepwise"),
    (Case("LSTMCell", 8, 100, batch=9), "stepwise"),
    (AttentionCase("additive", 70, 90, 64, 32, heads=3), ""),
    (AttentionCase("dot", 300, 300, 64, 64, heads=3, window=20, need_weights=False), ""),
    (MixCase(sources=5, outputs=3, shape=(9, 50, 256), norm="token"), ""),
    (DecoderCase("bahdanau", hidden_size=100, steps=9, keys=30, batch=20), ""),
    (DecoderCase("luong", "general", "gru", 2, hidden_size=100, steps=9, batch=20), ""),
]
if torch.cuda.is_available() and cuda_extension.load()[0]:
    WORK.append((Case("GRUCell", 200, 300, batch=7), "cell"))
    WORK.append((Case("LSTM", 8, 750, 200, 37, bidirectional=True), "mma-grid"))
    WORK.append((OptionCase("GRU", 8, 130, 30, 19, resets=0.1), "mma-grid"))
    if torch.cuda.get_device_capability() == (9, 0):
        WORK.append((Case("GRU", 8, 500, 200, 75, bidirectional=True), "mma-cluster"))
        WORK.append((OptionCase("LSTM", 8, 130, 30, 19, resets=0.1), "mma-cluster"))
        WORK.append((Case("LSTM", 8, 500, 200, 20, bidirectional=True), "cluster"))
        WORK.append((OptionCase("GRU", 8, 130, 30, resets=0.1), "cluster"))
each_work = pytest.mark.parametrize(("case", "name"), WORK, ids=str, indirect=["case"])


def shortened(case, steps):
    return dataclasses.replace(case, steps=steps) if getattr(case, "steps", 0) > steps else case


@pytest.fixture
def is_real(pytestconfig):
    return not pytestconfig.getoption("--standin")


@pytest.fixture
def case(request, is_real):
    """The stand-in is slow, and sees a race at once."""
    return request.param if is_real else shortened(request.param, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@each_work
def test_wide_runs_are_accurate(gpu, case, name, dtype):
    """Shorter than the others, because the oracle runs on the CPU."""
    case = shortened(case, 12)
    with strategy(name):
        assert_accurate(
            oracle(case, dtype),
            gpu._replace(backend="cuda") if name in cuda_extension.STRATEGIES else gpu,
        )


@each_work
def test_repeated_runs_and_a_second_stream_give_the_same_bits(gpu, case, name, is_real):
    _, ours, arguments = pair(case, "cuda", torch.bfloat16)
    size, repeats = (4096, 10) if is_real else (1, 2)
    other, load = torch.cuda.Stream(), torch.ones(size, size, device="cuda")
    with strategy(name):
        expected = outcome(ours, arguments)
        for index in range(repeats):
            torch.cuda.synchronize()
            load @ load  # keeps the first stream busy, so that a launch on the wrong one shows
            with torch.cuda.stream(other) if index % 2 else nullcontext():
                found = outcome(ours, map_tensors(torch.clone, arguments))
            torch.cuda.synchronize()
            assert_identical(found, expected)


def assert_replays(call, tensors):
    """After the warm-up on a side stream that torch asks for."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = [t.detach() for t in call()]
    for _ in range(2):
        for tensor in tensors:
            tensor.data.copy_(tensor.data.roll(1, 0))
        graph.replay()
        assert_identical(found, [t.detach() for t in call()])


@each_work
def test_both_passes_replay_in_a_cuda_graph(gpu, case, name):
    _, ours, arguments = pair(case, "cuda", torch.bfloat16)
    with strategy(name):
        assert_replays(lambda: outcome(ours, arguments), leaves(arguments)[:1])


@pytest.mark.parametrize("name", ["resident", "cooperative", "stepwise"])
def test_a_graph_follows_its_lengths_and_resets(gpu, name):
    _, ours, (x, h) = pair(Case("GRU", 8, 64, 9, 3, bidirectional=True), "cuda", torch.bfloat16)
    lengths, reset = torch.tensor([9, 0, 4], device="cuda"), torch.rand(9, 3, device="cuda") < 0.3
    with strategy(name), torch.no_grad():
        assert_replays(lambda: ours(x, h, lengths=lengths, reset=reset), [lengths, reset])


def test_a_packed_batch_is_captured_on_the_stepwise_strategy(gpu):
    stock, ours, (x, h) = pair(Case("GRU", lengths=(3, 2, 2)), "cuda")
    with torch.no_grad():
        with strategy("stepwise"):
            ours(x, h)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = ours(x, h)
        graph.replay()
        assert_same(found, stock(x, h))


def test_a_call_never_waits_for_the_card(gpu):
    case = OptionCase("LSTM", 8, 300, bidirectional=True, resets=0.3)
    _, ours, (x, state) = pair(case, "cuda", torch.bfloat16)
    given = {"reset": ours.reset, "lengths": torch.tensor([3, 1], device="cuda")}
    ours.layer(x, state, **given)[0].sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours.layer(x, state, **given)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


def needs_memory(gigabytes):
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB on the card")


@pytest.mark.parametrize("name", ["resident", "cooperative", "stepwise"])
def test_recurrent_offsets_past_two_to_the_31(gpu, name):
    """The gates and the reserve have more numbers than that. The last sequences stand for all."""
    needs_memory(40)
    _, ours, _ = pair(Case("LSTM", 8, 64), "cuda", torch.float16)
    x = torch.randn(33, 2**18, 8, dtype=torch.float16, device="cuda", requires_grad=True)
    last = x[:, -16:].detach().requires_grad_()
    found = []
    with strategy(name):
        for own in (x, last):
            output = ours.requires_grad_(False)(own)[0][:, -16:]
            found.append(
                (output.clone(), torch.autograd.grad(output.sum(), own)[0][:, -16:].clone())
            )
    del x, output
    torch.cuda.empty_cache()
    torch.testing.assert_close(*found, rtol=0, atol=0.02)


def test_attention_and_mix_offsets_past_two_to_the_31(gpu):
    needs_memory(20)
    x = torch.randn(2**17 + 1, 256, 64, dtype=torch.float16, device="cuda")
    found = [recurra.functional.dot_attention(t[:, :2], t, t)[0][-1:] for t in (x, x[-1:])]
    torch.testing.assert_close(*found)
    mixed = recurra.functional.layer_mix([x, x], torch.tensor([1.5, 0.5], device="cuda"))
    assert torch.equal(mixed[-1], 2 * x[-1])
    del x, mixed
    torch.cuda.empty_cache()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one():
    stock, ours, arguments = pair(SMALL[0], "cuda:1")
    with recurra.backend("triton"):
        assert_same(outcome(ours, arguments), outcome(stock, arguments))

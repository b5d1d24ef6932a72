"""Results and gradients against float64, on every backend. The tables cover every family."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_accurate,
    assert_identical,
    assert_same,
    each_case,
    each_dtype,
    oracle,
    outcome,
    pair,
)

import recurra
from recurra._core.dtypes import KERNEL_DTYPES
from recurra._tools.check import CASES, LARGE_CASES
from recurra._tools.oracle.compare import Oracle
from recurra._tools.oracle.recurrence_cases import Case


@each_case(CASES + LARGE_CASES)
def test_the_reference_is_stock_torch(case):
    stock, ours, arguments = pair(case)
    with recurra.backend("reference"):
        assert_same(outcome(ours, arguments), outcome(stock, arguments))


@each_dtype
@each_case(CASES)
def test_cases(target, case, dtype):
    assert_accurate(oracle(case, dtype), target)


@each_dtype
@each_case(LARGE_CASES)
def test_large_cases(compiled_kernel, case, dtype):
    assert_accurate(oracle(case, dtype), compiled_kernel)


@pytest.mark.parametrize("threads", [1, 3, 8])
@each_case(LARGE_CASES)
def test_any_number_of_threads(case, threads):
    expected = oracle(case, torch.float32)
    _, ours, arguments = pair(case, dtype=torch.float32)
    torch.set_num_threads(threads)
    assert expected.judge("cpu").passed
    with recurra.backend("cpu"):
        assert_identical(outcome(ours, arguments), outcome(ours, arguments))


@st.composite
def cases(draw, widths, most):
    module = draw(st.sampled_from(["LSTM", "GRU", "RNN"] * 2 + ["LSTMCell", "GRUCell", "RNNCell"]))
    hidden, count = draw(widths), st.integers(1, most)
    options = {
        "batch": draw(st.none() | count | count),
        "bias": draw(st.booleans()),
        "state": draw(st.booleans()),
        "relu": module.startswith("RNN") and draw(st.booleans()),
        "seed": draw(st.integers(0, 999)),
    }
    if not module.endswith("Cell"):
        options |= {
            "steps": draw(count),
            "num_layers": draw(st.integers(1, 3 if most > 4 else 2)),
            "bidirectional": draw(st.booleans()),
            "batch_first": draw(st.booleans()),
            "proj_size": draw(st.just(0) | st.integers(0, hidden - 1)) if module == "LSTM" else 0,
            "lengths": draw(st.none() | st.lists(count, min_size=1, max_size=most).map(tuple)),
        }
    return Case(module, draw(widths), hidden, **options)


def test_any_options_match_stock_torch(target):
    slow = target.interpreted
    widths = st.integers(1, 20) if slow else st.integers(1, 70) | st.sampled_from([64, 129, 257])

    @settings(max_examples=20 if slow else 100)
    @given(cases(widths, 3 if slow else 20), st.sampled_from(KERNEL_DTYPES))
    def check(case, dtype):
        stock, ours, arguments = pair(case, target.device)
        assert_same(outcome(ours, arguments), outcome(stock, arguments))
        assert_accurate(Oracle.of(case, dtype), target)

    check()


def through_a_cell(x, nonlinearity):
    """The activation of each element, by way of a cell with an identity for its weights."""
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    return recurra.functional.rnn_cell(x, None, identity, 0 * identity, nonlinearity=nonlinearity)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_keep_their_relative_accuracy(kernel, dtype):
    sizes = torch.cat([torch.logspace(-30, 0, 256), torch.linspace(0, 20, 256)]).to(dtype)
    x = torch.cat([sizes, -sizes]).view(-1, 16).to(kernel.device)
    close = functools.partial(torch.testing.assert_close, rtol=6 * torch.finfo(dtype).eps, atol=0)
    close(through_a_cell(x, "tanh").double(), x.double().tanh())
    # With no input, a GRU's new h is sigmoid(z) times its old one.
    weight = torch.zeros(48, 16, dtype=dtype, device=x.device)
    weight[16:32] = torch.eye(16)
    found = recurra.functional.gru_cell(x, torch.ones_like(x), weight, 0 * weight)
    close(found.double(), x.double().sigmoid())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_number_is_read_and_rounded_as_torch_does(cpu_kernel, dtype):
    numbers = torch.arange(2**16).to(torch.uint16).view(dtype)[:, None]
    for factor in (1, -1, 1.5, 0.375):
        weight = torch.tensor([[factor]], dtype=dtype)
        found = recurra.functional.rnn_cell(numbers, None, weight, 0 * weight, nonlinearity="relu")
        exact = (numbers.float() * factor).relu()
        tiny = torch.finfo(torch.float32).tiny  # anything smaller may be flushed to zero
        normal = ~((exact > 0) & (exact.minimum(numbers.float().abs()) < tiny))
        torch.testing.assert_close(
            found[normal], exact.to(dtype)[normal], rtol=0, atol=0, equal_nan=True
        )


def test_state_is_float32_between_16_bit_steps(target):
    """In bfloat16, 256 + 1 is 256: a sum kept in that dtype would stall there."""
    lstm = recurra.nn.LSTM(1, 1, bias=False).to(target.device, torch.bfloat16)
    torch.nn.init.constant_(lstm.weight_ih_l0, 50)  # opens every gate, so each step adds 1 to c
    x = torch.ones(4, 1, dtype=torch.bfloat16, device=target.device)
    assert lstm(x, (x[:1], 256 * x[:1]))[1][1].item() == 260


def test_dropout_draws_the_masks_that_stock_torch_draws(target, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # it has a generator of its own
    stock, ours, arguments = pair(Case("GRU", num_layers=3, batch_first=True), target.device)
    stock.dropout = ours.dropout = 0.5
    found = []
    for module in (stock, ours):
        torch.manual_seed(1)
        found.append(outcome(module, arguments))
    assert_same(*found)
    with torch.no_grad():
        assert not torch.equal(ours(*arguments)[0], ours(*arguments)[0])
        assert_same(ours.eval()(*arguments), stock.eval()(*arguments))


@pytest.mark.parametrize("gate", ["tanh", "sigmoid"])
def test_a_saturating_gate_is_rounded_correctly(kernel, gate):
    """Its slope is 1 - tanh^2 or s (1 - s), where an error in the last place is a large one."""
    x = torch.linspace(5, 18, 300, device=kernel.device)[:, None]
    if gate == "tanh":
        x = torch.cat([x, -x]) / 2
        found = recurra.functional.rnn_cell(x, None, x.new_ones(1, 1), x.new_zeros(1, 1))
    else:  # with n = 0 and h = 1, a GRU gives its update gate
        weight = x.new_tensor([[0], [1], [0]])
        found = recurra.functional.gru_cell(x, torch.ones_like(x), weight, 0 * weight)
    error = (found - getattr(x.double(), gate)()).abs().max()
    assert error <= 0.6 * 2**-24

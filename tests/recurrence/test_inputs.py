"""Unusual but legal tensors."""

import dataclasses

import pytest
import torch
from support import SMALL, assert_identical, assert_same, each_case, outcome, pair
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra
from recurra._tools.oracle.recurrence_cases import Case
from recurra._tools.oracle.results import leaves, map_tensors

LAYOUTS = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda t: torch.stack([t, torch.full_like(t, torch.nan)], -1)[..., 0],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[..., :1].expand(t.shape),
    "expanded-rows": lambda t: t[:1].expand(t.shape),
    "negated": lambda t: torch.complex(t, t).conj().imag,
    "negated-dense": torch._neg_view,
}
PADDED = [case for case in SMALL if case.lengths is None]


@pytest.mark.parametrize("layout", LAYOUTS)
@each_case([SMALL[0], SMALL[1], SMALL[5]])
def test_any_layout_of_any_tensor(kernel, case, layout):
    stock, ours, arguments = pair(case, kernel.device)
    arrange = LAYOUTS[layout]
    arguments = map_tensors(lambda t: arrange(t.detach()).requires_grad_(), arguments)
    with torch.no_grad():
        assert_same(ours(*arguments), stock(*arguments))
    found = []
    for module in (ours, stock):
        for name, weight in list(module.named_parameters()):
            setattr(module, name, torch.nn.Parameter(arrange(weight.detach())))
        result = leaves(module(*arguments))
        incoming = [arrange(part.detach().sin()) for part in result]
        wanted = [*leaves(arguments), *module.parameters()]
        with torch.no_grad():
            inferred = module(*arguments)
        found.append((inferred, result, torch.autograd.grad(result, wanted, incoming)))
    assert_same(*found)


@each_case(PADDED)
def test_an_empty_batch(target, case):
    stock, ours, arguments = pair(dataclasses.replace(case, batch=0), target.device)
    found = outcome(ours, arguments)
    assert_identical(found, outcome(stock, arguments))
    assert not any(tensor.any() for tensor in found)
    with torch.no_grad():
        assert_identical(ours(*arguments), stock(*arguments))


@each_case([case for case in SMALL if not case.relu])
def test_huge_values_stay_finite(target, case):
    stock, ours, (x, state) = pair(case, target.device, torch.float32)
    x = map_tensors(lambda t: (t.detach().sign() * 1e30).requires_grad_(), x)
    found = outcome(ours, (x, state))
    assert all(tensor.isfinite().all() for tensor in found)
    torch.testing.assert_close(leaves(ours(x, state)), leaves(stock(x, state)))


@each_case(PADDED)
def test_nan_stays_in_its_own_row(target, case):
    _, ours, (x, state) = pair(dataclasses.replace(case, batch_first=False), target.device)
    clean = outcome(ours, (x, state))
    with torch.no_grad():
        x[..., 0, 0] = torch.nan
    dirty = outcome(ours, (x, state))
    per_row = 2 * len(leaves(state)) + (1 if case.is_cell else 2)
    assert dirty[0][..., 0, :].isnan().all()
    assert_identical(*([t[..., 1, :] for t in found[:per_row]] for found in (dirty, clean)))


def test_packed_states_are_in_the_callers_order(target):
    lengths = [2, 4, 1]
    _, lstm, (x, (h, c)) = pair(Case("LSTM", steps=4, batch=3, bidirectional=True), target.device)
    with torch.no_grad():
        for row, length in enumerate(lengths):
            x[length:, row] = torch.nan
    packed, (h_n, c_n) = lstm(pack_padded_sequence(x, lengths, enforce_sorted=False), (h, c))
    output, _ = pad_packed_sequence(packed)
    for row, length in enumerate(lengths):
        alone = lstm(x[:length, row], (h[:, row], c[:, row]))
        assert_same((output[:length, row], h_n[:, row], c_n[:, row]), alone)
    grads = torch.autograd.grad(output.sum(), [x, *lstm.parameters()])
    assert all(grad.isfinite().all() for grad in grads)


def test_a_batch_above_65535(compiled_kernel):
    stock, ours, arguments = pair(Case("GRU", 2, 3, 2, 66000), compiled_kernel.device)
    torch.testing.assert_close(outcome(ours, arguments), outcome(stock, arguments))


def test_offsets_past_two_to_the_31():
    """Only the pages that are touched take memory."""
    _, ours, (x, _) = pair(Case("LSTM", steps=2), dtype=torch.float16)
    far = torch.empty(2**31 + 64, dtype=x.dtype).as_strided(x.shape, (2**31 + 8, 5, 1))
    far.copy_(x.detach()).requires_grad_()
    with recurra.backend("cpu"):
        assert_identical(outcome(ours, (far, None)), outcome(ours, (x, None)))


@each_case([Case("LSTM", batch_first=True, bidirectional=True), Case("GRU", batch=None), SMALL[4]])
@pytest.mark.parametrize("grad", [False, True])
def test_results_are_fresh_tensors_with_the_strides_of_stock_torch(kernel, case, grad):
    stock, ours, arguments = pair(case, kernel.device)
    before = [t.clone() for t in leaves(arguments)]
    with torch.set_grad_enabled(grad):
        found, expected = leaves(ours(*arguments)), leaves(stock(*arguments))
    assert [t.stride() for t in found] == [t.stride() for t in expected]
    everything = found + leaves(arguments)
    assert len({t.untyped_storage().data_ptr() for t in everything}) == len(everything)
    assert_identical(arguments, before)


def test_inference_mode_and_another_default_device():
    stock, ours, arguments = pair(Case("LSTM", num_layers=2))
    expected = stock(*arguments)
    with recurra.backend("cpu"), torch.device("meta"):
        assert_same(ours(*arguments), expected)
        with torch.inference_mode():
            assert_same(ours(*map_tensors(torch.clone, arguments)), expected)

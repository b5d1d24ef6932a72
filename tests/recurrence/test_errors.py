"""Bad input raises torch's kind of exception, with the argument's name, before a kernel runs."""

import pytest
import torch
from support import python
from torch.nn import Parameter
from torch.nn.utils.rnn import PackedSequence

import recurra
from recurra import functional as F

z = torch.zeros
X, H = z(3, 2, 4), z(1, 2, 5)


def packed(sizes, rows=5, order=(None, None)):
    indices = (None if part is None else torch.tensor(part) for part in order)
    return PackedSequence._make([z(rows, 4), torch.as_tensor(sizes), *indices])


LIKE_TORCH = [
    ("LSTM", (z(4),), ValueError, "input to be 2D or 3D"),
    ("GRU", (z(1, 3, 2, 4),), ValueError, "input to be 2D or 3D"),
    ("LSTM", (z(3, 2, 6),), RuntimeError, r"input.size\(-1\)"),
    ("LSTM", (z(0, 2, 4),), RuntimeError, "sequence length"),
    ("GRU", (X.double(),), ValueError, "input dtype"),
    ("GRU", (X.long(),), ValueError, "input dtype"),
    ("GRU", (X, z(2, 5)), RuntimeError, "hx should also be 3-D"),
    ("GRU", (X[:, 0], H), RuntimeError, "hx should also be 2-D"),
    ("GRU", (X, z(1, 3, 5)), RuntimeError, "Expected hidden size"),
    ("RNN", (X, z(2, 2, 5)), RuntimeError, "Expected hidden size"),
    ("LSTM", (X, (H, z(1, 2, 6))), RuntimeError, r"hidden\[1\] size"),
    ("LSTM", (X, (H, H, H)), RuntimeError, "hx must hold two"),
    ("GRU", (X, H.double()), RuntimeError, "hx has dtype"),
    ("LSTMCell", (X,), ValueError, "input to be 1D or 2D"),
    ("LSTMCell", (z(2, 3),), RuntimeError, "input has inconsistent input_size"),
    ("LSTMCell", (X[0], (H[0], z(3, 5))), RuntimeError, "hidden1 batch size"),
    ("GRUCell", (X[0], H), ValueError, "hidden to be 1D or 2D"),
    ("GRUCell", (X[0], z(2, 6)), RuntimeError, "hidden0 has inconsistent"),
    ("RNNCell", (X[0].double(),), RuntimeError, "weight_ih has dtype"),
]
# Stock torch fails on these by accident, or not at all.
OURS = [
    ("LSTM", ([1.0],), TypeError, "input must be a Tensor"),
    ("LSTM", (None,), TypeError, "input must be a Tensor"),
    ("LSTM", (X, H), RuntimeError, "hx must hold two"),
    ("LSTM", (X, 1), TypeError, "hx must be a pair"),
    ("LSTM", (X, (H, None)), TypeError, "hx must be a pair"),
    ("GRU", (X, (H,)), TypeError, "hx must be a Tensor"),
    ("GRU", (X, H.to("meta")), RuntimeError, "hx is on device meta"),
    ("GRU", (X.to("meta"),), RuntimeError, "weight_ih_l0 is on device cpu"),
    ("GRU", (X.to_sparse(),), RuntimeError, "input must be a dense"),
    ("GRUCell", (X[0], z(5)), RuntimeError, "hidden should also be 2-D"),
    ("GRUCell", (packed([3, 2]),), TypeError, "input must be a Tensor"),
    ("LSTM", (packed([3, 3]),), RuntimeError, "batch_sizes add up to 6"),
    ("LSTM", (packed([2, 2]),), RuntimeError, "batch_sizes add up to 4"),
    ("LSTM", (packed([2, 3]),), RuntimeError, "batch_sizes must be positive, non-increasing"),
    ("LSTM", (packed([6, -1]),), RuntimeError, "batch_sizes must be positive"),
    ("LSTM", (packed(z(0).long(), 0),), RuntimeError, "batch_sizes must be positive"),
    ("LSTM", (packed([3.0, 2.0]),), RuntimeError, "batch_sizes must be a 1-D int64"),
    ("LSTM", (packed([[3, 2]]),), RuntimeError, "batch_sizes must be a 1-D int64"),
    ("LSTM", (packed([3, 2]), (H, H)), RuntimeError, r"hidden\[0\] size"),
    ("GRU", (packed([3, 2], 5, ([0, 1], [0, 1, 2])),), RuntimeError, "^sorted_indices must hold"),
    ("GRU", (packed([3, 2], 5, ([0, 1, 2], [0, 1, 7])),), RuntimeError, "unsorted_indices must"),
]


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
@pytest.mark.parametrize("grad", [False, True])
def test_bad_arguments(backend, grad):
    for name, arguments, kind, message in LIKE_TORCH + OURS:
        module = getattr(recurra.nn, name)(4, 5)
        forced = recurra.backend(backend)
        with forced, torch.set_grad_enabled(grad), pytest.raises(kind, match=message):
            module(*arguments)


@pytest.mark.parametrize(("name", "arguments", "kind", "message"), LIKE_TORCH)
def test_stock_torch_raises_the_same_kind(name, arguments, kind, message):
    with pytest.raises(kind):
        getattr(torch.nn, name)(4, 5)(*arguments)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "spoil", [lambda w: w[1:], lambda w: w[..., :-1], lambda w: w[None], torch.Tensor.half]
)
def test_every_weight_is_checked(grad, spoil):
    lstm = recurra.nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3)
    for module, x in [(lstm, X), (recurra.nn.GRUCell(4, 5), X[0])]:
        for name, weight in list(module.named_parameters()):
            setattr(module, name, Parameter(spoil(weight.detach()).contiguous()))
            error = pytest.raises((RuntimeError, ValueError), match=f"{name} |weight dtype")
            with torch.set_grad_enabled(grad), error:
                module(x)
            setattr(module, name, weight)


W = [z(15, 4), z(15, 5), z(15), z(15)]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: F.gru(X, None, W[:3]), RuntimeError, "weights must hold 4"),
        (lambda: F.gru(X, None, []), RuntimeError, "weights must hold 4"),
        (lambda: F.gru(X, None, W[0]), TypeError, "weights must be a sequence"),
        (lambda: F.gru(X, None, None), TypeError, "weights must be a sequence"),
        (lambda: F.gru(X, None, [W[2], *W[1:]]), RuntimeError, "weight_ih_l0 must be a non-empty"),
        (lambda: F.gru(X, None, [*W[:3], None]), TypeError, "bias_hh_l0 must be a Tensor"),
        (lambda: F.lstm(X, None, W), RuntimeError, "weight_ih_l0 must have shape"),
        (lambda: F.gru(X, None, W, num_layers=0), ValueError, "num_layers"),
        (lambda: F.gru(X, None, W, num_layers=1.0), TypeError, "num_layers"),
        (lambda: F.gru(X, None, W, dropout=1.5), ValueError, "dropout"),
        (lambda: F.gru(X, None, W, dropout=float("nan")), ValueError, "dropout"),
        (lambda: F.gru(X, None, W, bidirectional=2), TypeError, "bidirectional"),
        (lambda: F.gru(X.long(), None, [w.long() for w in W]), RuntimeError, "input must have a f"),
        (lambda: F.rnn(X, None, W, nonlinearity="gelu"), ValueError, "nonlinearity"),
        (lambda: F.gru_cell(X[0], None, None, W[1]), TypeError, "weight_ih must be a Tensor"),
        (lambda: F.gru_cell(X[0], None, *W[:2], 1.0), TypeError, "bias_ih must be a Tensor"),
        (lambda: F.gru_cell(X[0], None, *W[:2], None, z(3)), RuntimeError, "bias_hh must have"),
        (lambda: recurra.nn.RNNCell(4, 5, True, "gelu")(X[0]), RuntimeError, "nonlinearity"),
        (lambda: recurra.convert([]), TypeError, "model"),
        (lambda: recurra.revert(None), TypeError, "model"),
        (lambda: recurra.explain(print, X), TypeError, "model"),
    ],
)
def test_bad_calls(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("grad", [False, True])
def test_a_failed_allocation_is_an_exception(grad):
    lstm = recurra.nn.LSTM(4, 5)
    with torch.set_grad_enabled(grad), pytest.raises(RuntimeError, match="allocate"):
        lstm(z(1, 1, 4).expand(2**24, 2**24, 4))
    assert lstm(X)[0].shape == (3, 2, 5)


def test_failed_working_memory_is_an_exception():
    """The results are tiny, but a copy of the input would be larger than the address space."""
    wide = 2**26
    weights = [torch.empty(1, wide, dtype=torch.float16), z(1, 1).half()]
    x = z(1, 1).half().expand(2**24, wide)
    with torch.no_grad(), pytest.raises(RuntimeError, match="working buffers"):
        F.rnn_cell(x, None, *weights)


def test_an_unknown_instruction_set():
    run = python("-c", "import recurra", status=1, RECURRA_ISA="mmx")
    assert "RECURRA_ISA: 'mmx' is not an instruction set of this CPU: baseline" in run.stderr


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("offset", [0, 100])
def test_a_weight_whose_storage_was_freed(kernel, offset, grad):
    gru, flat = recurra.nn.GRU(4, 5).to(kernel.device), z(200, device=kernel.device)
    gru.weight_hh_l0.data = flat[offset : offset + 75].view(15, 5)
    pending = gru(X.to(kernel.device))[0].sum()
    flat.untyped_storage().resize_(0)
    with torch.set_grad_enabled(grad), pytest.raises(RuntimeError, match="storage of weight_hh_l0"):
        gru(X.to(kernel.device))
    with pytest.raises(RuntimeError, match="storage"):
        pending.backward()

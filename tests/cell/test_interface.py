"""The arguments of `Recurrent`, and what it does with wrong ones."""

import copy
import math
import pickle
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from looping import (
    Step,
    assert_like_the_loop,
    loop,
    numbers,
    parameter,
    sequence,
    simple,
    with_gradients,
)
from support import assert_accurate, assert_identical, assert_same, oracle, python, relaid
from torch import nn
from torch.nn import functional as F

import recurra
from recurra._tools.oracle.cell_cases import CellCase
from recurra._tools.oracle.published_cells import LIF, MGU, PlainLSTM
from recurra._tools.oracle.results import leaves
from recurra.nn import Recurrent

Pair = namedtuple("Pair", "fast slow")


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("converted", [False, True])
def test_torchs_cells_give_torchs_layers(kernel, kind, converted):
    stock, cell = getattr(nn, kind)(4, 5).double(), getattr(nn, f"{kind}Cell")(4, 5).double()
    cell.load_state_dict({name.removesuffix("_l0"): w for name, w in stock.state_dict().items()})
    layer = Recurrent(recurra.convert(cell) if converted else cell).to(kernel.device)
    x = numbers(3, 2, 4)
    output, state = stock(x)
    expected = with_gradients((output, [s[0] for s in leaves(state)]), stock, [x])
    found = with_gradients(layer(x.to(kernel.device)), cell, [x])
    assert_same([t.cpu() for t in found], expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_resets_are_those_of_the_built_in_layers(target, reverse):
    builtin = recurra.nn.GRU(4, 5, bidirectional=True, batch_first=True).double().to(target.device)
    cell = nn.GRUCell(4, 5).double().to(target.device)
    cell.load_state_dict(
        {n: getattr(builtin, f"{n}_l0{'_reverse' * reverse}") for n in cell.state_dict()}
    )
    x, h = numbers(4, 5, 4).to(target.device), numbers(2, 4, 5).to(target.device)
    options = {"lengths": [3, 0, 5, 4], "reset": torch.rand(4, 5, device=target.device) < 0.3}
    output, last = builtin(x, h, **options)
    expected = output.chunk(2, -1)[reverse], last[int(reverse)]
    assert_same(Recurrent(cell, True, reverse)(x, h[int(reverse)], **options), expected)


def test_nan_in_the_padding_reaches_nothing(target):
    """Nor does a padding of zeros, of which this cell takes the logarithm."""
    cell = simple(
        lambda m, x, h: ((x.log() * m.gain) @ m.w + h @ m.w).tanh(),
        w=parameter(4, 4),
        gain=parameter(4),
    )
    layer, lengths = Recurrent(cell).to(target.device), torch.tensor([0, 3, 1])
    x, h = (t.detach().abs().to(target.device).requires_grad_() for t in sequence())
    real = (torch.arange(3)[:, None] < lengths)[..., None].to(target.device)

    def run(fill):
        output, last = layer(x.where(real, fill), h, lengths=lengths)
        incoming = torch.ones_like(output).where(real, fill), torch.ones_like(last)
        return (
            output,
            last,
            *torch.autograd.grad((output, last), (x, h, *cell.parameters()), incoming),
        )

    expected = run(1.0)
    assert all(part.isfinite().all() for part in expected)
    assert_identical(run(math.nan), expected)
    assert_identical(run(0.0), expected)


def test_a_nan_stays_in_its_sequence(kernel):
    x, h = (t.detach().to(kernel.device) for t in sequence(batch=3))
    x[0, 1, 0] = math.nan
    output, _ = Recurrent(MGU(4, 4).double().to(kernel.device))(x, h)
    assert (
        output.isnan().all(2).all(0).tolist() == output.isnan().any(2).any(0).tolist() == [0, 1, 0]
    )


def test_nested_tuples_keep_their_types(cpu_kernel):
    def step(m, x, state):
        (a, (b,)), fast = x, state.fast
        new = Pair((fast * a + b[:, None]).tanh(), [state.slow[0] * 0.9 + fast.view(-1, 2, 2)])
        return [new.slow[0], (new.fast,)], new

    inputs, state = (numbers(3, 2, 4), (numbers(3, 2),)), Pair(numbers(2, 4), [numbers(2, 2, 2)])
    output, last = Recurrent(Step(step))(inputs, state)
    assert [type(output), type(output[1]), type(last), type(last.slow)] == [list, tuple, Pair, list]
    assert_same((output, last), loop(Step(step), inputs, state))


@pytest.mark.parametrize("batch", [1, 3, 4])
def test_context_may_have_the_batch_or_not(kernel, batch):
    """With a batch of 4, nothing but the cell's code tells them apart."""

    def step(m, x, h, row, each, matrix, scalar, memory, number, nothing):
        assert nothing is None
        seen = (memory * h[:, None]).sum(1)
        return (h @ matrix * row + x * each[:, None] + scalar * number + seen).tanh()

    context = numbers(4), numbers(batch), numbers(4, 4), numbers(), numbers(batch, 2, 4), 0.5, None
    if batch == 4:  # there are only so many guesses
        context = *context[:4], numbers(1, 2, 4), *context[5:]
    assert_like_the_loop(simple(step), *sequence(batch=batch), *context, device=kernel.device)


def test_context_in_a_linear_is_multiplied_once(kernel):
    cell = simple(
        lambda m, x, h, goal: m.linear(torch.cat([goal, h, x], 1)).tanh(), linear=nn.Linear(10, 4)
    )
    assert_like_the_loop(cell, *sequence(), numbers(3, 2), device=kernel.device)


def test_token_numbers_and_flags_as_inputs(cpu_kernel):
    def step(m, x, h):
        tokens, done = x
        return (m.embedding(tokens) + h * ~done[:, None] * (tokens != 2)[:, None]).tanh()

    inputs = torch.randint(5, (4, 3)), torch.rand(4, 3) < 0.5
    assert_like_the_loop(
        simple(step, embedding=nn.Embedding(5, 4, padding_idx=0)), inputs, numbers(3, 4)
    )


def test_spikes(kernel):
    assert_like_the_loop(LIF(130, 130).double(), *sequence(5, 3, 130), device=kernel.device)
    assert_accurate(oracle(CellCase("LIF", 12, lengths=(3, 1, 2)), torch.float32), kernel)


@pytest.mark.parametrize("frozen", ["inputs", "state", "gate", "all but one bias"])
def test_only_some_want_a_gradient(kernel, frozen):
    cell, (x, h) = MGU(4, 4).double(), sequence()
    for own in {"inputs": [x], "state": [h], "gate": [cell.gate]}.get(
        frozen, [x, h, cell.gate, cell.proposal.weight]
    ):
        own.requires_grad_(False)
    assert_like_the_loop(cell, x, h, device=kernel.device)


def test_what_reaches_no_result_has_no_gradient(cpu_kernel):
    """Zero would be another matter to an optimiser with weight decay."""
    cell = simple(
        lambda m, x, h: (h > m.limit) * x + (h @ m.w).detach(),
        limit=parameter(4),
        w=parameter(4, 4),
        unused=parameter(1),
    )
    assert_like_the_loop(cell, *sequence())


def test_a_state_that_the_loss_does_not_use_reaches_no_gradient(kernel):
    def step(m, x, state):
        h = (x + state[0] * m.w).tanh()
        return h, (h, state[1] + m.cost * (h - state[0]).square().sqrt())

    cell = Step(step, w=parameter(4), cost=parameter(4)).to(kernel.device)
    zeros = cell.w.new_zeros(3, 2, 4)
    Recurrent(cell)(zeros, (zeros[0], zeros[0]))[0].sum().backward()
    assert cell.w.grad.eq(0).all() and cell.cost.grad is None


def test_an_empty_sequence_hands_on_the_gradient_of_a_state_that_is_never_read(kernel):
    x, h = (t.to(kernel.device) for t in sequence(batch=2))
    layer = Recurrent(Step(lambda m, x, h: (x, x * 2)))
    assert torch.autograd.grad(layer(x, h, lengths=[3, 0])[1].sum(), h)[0][:, 0].tolist() == [0, 1]


def test_float64_work_in_a_float32_cell(kernel):
    cell = Step(lambda m, x, h, start: [h + (x.double() - start).float()] * 2)
    x = torch.arange(24).view(3, 2, 4).to(kernel.device) + 1_700_000_000
    arguments = x, x.new_zeros(2, 4, dtype=torch.float32), x[0].double()
    assert_identical(Recurrent(cell)(*arguments), loop(cell, *arguments))


def test_each_operation_rounds_as_torchs_does(kernel):
    def step(m, x, h):
        scaled = x * 10
        return (scaled.round(), scaled - scaled.floor(), x * x - h * h, h * 0.3 + x), h

    x = (torch.arange(32) / 10 + 0.05).view(1, 1, 32).to(kernel.device)
    cell = Step(lambda m, x, h: step(m, x + (h - h), h))
    assert_identical(Recurrent(cell)(x, x[0]), loop(cell, x, x[0]))


def test_any_layout_of_arguments_and_gradients(kernel):
    cell = simple(lambda m, x, h, w, c: (x + h @ w * c).tanh())
    given = [
        t.to(kernel.device) for t in (*sequence(), numbers(4, 4), numbers(3, 4), numbers(3, 3, 4))
    ]

    def run(*tensors):
        output, _ = Recurrent(cell)(*tensors[:4])
        return output, *torch.autograd.grad(output, given[:4], tensors[4])

    for others in zip(*map(relaid, given), strict=True):
        assert_same(run(*others), run(*given))
    ones = torch.ones_like(given[4])
    assert_same(run(*given[:4], ones[0, 0, 0].expand_as(ones)), run(*given[:4], ones))


def test_backward_twice_and_after_an_edit_of_the_output(kernel):
    cell, (x, h) = MGU(4, 4).double().to(kernel.device), (t.to(kernel.device) for t in sequence())
    expected = torch.autograd.grad((loop(cell, x, h)[0][0] * 2).sum(), [x, *cell.parameters()])
    total = Recurrent(cell)(x, h)[0].mul_(2).sum()
    for _ in range(2):
        assert_same(
            torch.autograd.grad(total, [x, *cell.parameters()], retain_graph=True), expected
        )


def test_a_long_sequence_goes_in_chunks(cpu_kernel, monkeypatch):
    monkeypatch.setattr("recurra._cell.cpu.CHUNK_BYTES", 1)
    monkeypatch.setattr("recurra._cell.passes._LEAST_CHUNK_TOKENS", 1)
    for cell in ("PlainLSTM", "SLiGRU", "CfC"):
        case = CellCase(cell, steps=7, lengths=(7, 2, 5), reverse=cell == "CfC")
        assert_accurate(oracle(case, torch.float64), cpu_kernel)


def test_an_empty_batch(cpu_kernel):
    cell = MGU(4, 4).double()
    output, last = Recurrent(cell)(*sequence(batch=0))
    assert output.shape == (3, 0, 4) and last.shape == (0, 4)
    assert not torch.autograd.grad(output.sum(), cell.gate.weight)[0].any()


def test_dropout_draws_a_mask_for_each_step_from_torchs_generator(kernel):
    layer = Recurrent(Step(lambda m, x, h: (m.drop(h * x), h), drop=nn.Dropout(0.25)))
    x = torch.ones(8, 4, 64, dtype=torch.float64, device=kernel.device, requires_grad=True)

    def run(seed):
        torch.manual_seed(seed)
        return layer(x, x[0].detach())[0]

    output = run(0)
    assert output.unique().tolist() == pytest.approx([0, 4 / 3])
    assert abs((output == 0).double().mean() - 0.25) < 0.04
    assert len(output.flatten(0, 1).unique(dim=0)) == 32
    assert output.equal(run(0)) and not output.equal(run(1))
    assert_same(torch.autograd.grad(output.sum(), x), output)
    layer.eval()
    assert run(0).eq(1).all()


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (torch.randn_like, 0, 1),
        (lambda h: torch.rand(h.shape, dtype=h.dtype), 0.5, 12**-0.5),
        (lambda h: torch.empty_like(h).normal_(2, 3), 2, 3),
        (lambda h: torch.empty_like(h).uniform_(-1, 5), 2, 3**0.5),
        (lambda h: torch.bernoulli(h + 0.2), 0.2, 0.4),
        (lambda h: F.dropout(h + 1, 0.5) * F.dropout(h + 1, 0.5), 1, 3**0.5),
    ],
)
def test_other_noise(cpu_kernel, draw, mean, deviation):
    output, _ = Recurrent(Step(lambda m, x, h: (draw(h), h)))(
        torch.zeros(50, 8), torch.zeros(8, 50)
    )
    assert abs(output.mean() - mean) < 0.03 * deviation and abs(output.std() / deviation - 1) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("make", [PlainLSTM, nn.RNNCell])
def test_autocast_gives_the_loops_dtypes(cpu_kernel, make, dtype):
    cell, (x, h) = make(4, 4), sequence(dtype=torch.float32)
    state, step = ((h, h), cell) if make is PlainLSTM else (h, lambda x, h: [cell(x, h)] * 2)
    truth = with_gradients(loop(step, x, state), cell, [x])
    with torch.autocast("cpu", dtype):
        results = Recurrent(cell)(x, state), loop(step, x, state)
    for ours, theirs, true in zip(
        *(with_gradients(own, cell, [x]) for own in results), truth, strict=True
    ):
        allowed = 3 * (theirs - true).abs().max() + 4 * torch.finfo(dtype).eps * true.abs().max()
        assert ours.dtype == theirs.dtype and (ours - true).abs().max() <= allowed


def test_copies_threads_and_inference_mode(cpu_kernel):
    layer, arguments = Recurrent(MGU(4, 4).double(), reverse=True), sequence()
    expected = layer(*arguments)
    assert list(layer.state_dict()) == [f"cell.{name}" for name in layer.cell.state_dict()]
    assert "reverse=True" in repr(layer)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_identical(other(*arguments), expected)
    with torch.inference_mode():
        assert_identical(copy.deepcopy(layer)(*arguments), expected)
    fresh = Recurrent(simple(lambda m, x, h: (h @ m.w + x).sin(), w=parameter(4, 4)))
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: fresh(*arguments), range(8)):
            assert_same(found, loop(fresh.cell, *arguments))


def test_explain_shows_the_stages_or_the_reason():
    model = nn.ModuleList(
        [
            Recurrent(MGU(3, 4)),
            Recurrent(nn.GRUCell(3, 4)),
            Recurrent(Step(lambda m, x, h: (h, h.cumsum(1)))),
        ]
    )
    model.forward = lambda *given: [layer(*given) for layer in model]
    with pytest.warns(RuntimeWarning):
        lines = recurra.explain(model, torch.ones(2, 2, 3), torch.ones(2, 4)).splitlines()[2:]
    assert len(lines) == 3 and lines[0].count("product 4>4") == 2 and "cpu kernel" in lines[0]
    assert "product 4>12" in lines[1] and "Python loop: aten.cumsum" in lines[2]


@pytest.mark.filterwarnings("error")
def test_a_single_step_goes_to_the_cell_unless_a_backend_is_forced():
    layer, arguments = Recurrent(MGU(4, 4).double()), sequence(1)
    assert "Python loop: a time loop gains nothing" in recurra.explain(layer, *arguments)
    with recurra.backend("cpu"):
        assert "cpu kernel" in recurra.explain(layer, *arguments)


def test_the_first_call_loads_no_compiler():
    code = """if True:
        import sys, torch, recurra
        recurra.nn.Recurrent(torch.nn.GRUCell(3, 4))(torch.randn(2, 2, 3))[0].sum().backward()
        print(sorted({"triton", "torch._dynamo", "sympy"} & set(sys.modules)))
    """
    assert python("-W", "error", "-c", code, PATH="").stdout.strip() == "[]"


X, H = torch.zeros(3, 2, 4), torch.zeros(2, 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize(
    ("step", "arguments", "options", "message"),
    [
        (None, (None, H), {}, "inputs must be a Tensor or a tuple of them, got NoneType"),
        (None, (X, None), {}, "state must be a Tensor"),
        (None, (X, (H, 1)), {}, r"state\[1\] must be a Tensor"),
        (None, ((), H), {}, "inputs must have at least one tensor"),
        (None, (X[:0], H), {}, "inputs must have at least one step"),
        (None, (X[0, 0], H), {}, "inputs must have axes for time and the batch"),
        (None, ((X, X[1:]), H), {}, r"inputs\[1\] must have the same length and batch"),
        (None, (X.to_sparse(), H), {}, "inputs must be a dense tensor"),
        (None, (X, H.to("meta")), {}, "state is on device meta"),
        (None, (nn.utils.rnn.pack_sequence([H]), H), {}, "inputs cannot be a PackedSequence"),
        (None, (X, torch.zeros(3, 4)), {}, "state must have the batch of 2"),
        (None, (X, H[:1]), {}, "state must have the batch of 2"),
        (None, (X, H), {"lengths": [1, 4]}, "lengths must lie between 0 and 3"),
        (None, (X, H), {"lengths": [1]}, r"lengths must have shape \[2\]"),
        (None, (X, H), {"reset": X[..., 0]}, "reset must have dtype torch.bool"),
        (None, (X, H), {"reset": H.bool()}, r"reset must have shape \[3, 2\]"),
        (lambda m, x, h: h, (X, H), {}, r"cell must return \(output, state\), got Tensor"),
        (lambda m, x, h: (None, h), (X, H), {}, "output must be a Tensor"),
        (lambda m, x, h: (h, (h, h)), (X, H), {}, "state has 1 tensors, but the cell returned 2"),
        (
            lambda m, x, s: (x, (s[0], x[:, :3])),
            (X, (H, H)),
            {},
            r"shape of state\[1\] from \[2, 4\] to \[2, 3\]",
        ),
        (
            lambda m, x, s: (x, (s[0].double(), x)),
            (X, (H, H)),
            {},
            r"dtype of state\[0\] from torch.float32 to torch.float64",
        ),
    ],
)
def test_a_wrong_call_names_its_fault(step, arguments, options, message, forced):
    layer = Recurrent(Step(step or (lambda m, x, h: (h, h + x))))
    context = recurra.backend("cpu") if forced else torch.enable_grad()
    with context, pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        layer(*arguments, **options)


@pytest.mark.filterwarnings("error")
def test_the_cells_own_errors_are_the_loops():
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(2x8 and 7x4\)"):
        Recurrent(MGU(3, 4))(X, H)
    with pytest.raises(RuntimeError, match="same dtype"):
        Recurrent(MGU(4, 4).double())(X, H)
    with pytest.raises(TypeError, match=r"cell must be a torch\.nn\.Module, got function"):
        Recurrent(lambda x, h: (h, h))
    with pytest.raises(TypeError, match="reverse"):
        Recurrent(MGU(4, 4), reverse="yes")

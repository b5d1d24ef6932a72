"""Training through a loop over a cell. Its weight gradients are one GEMM, which must not show."""

import copy
import gc
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from support import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import recurra
from recurra._recurrence import deferred
from recurra._tools.oracle.results import leaves, map_tensors

each_cell = pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
WIDTH = 33


@pytest.fixture(autouse=True)
def flushes(monkeypatch):
    """The number of tokens in each deferred GEMM. Each test must reach one."""
    counts, flush = [], deferred._Sum.flush
    monkeypatch.setattr(deferred._Sum, "flush", lambda own: (counts.append(own.used), flush(own)))
    yield counts
    assert counts


def looped(cell, x, state=None):
    outputs = []
    for step in x:
        state = cell(step, state)
        outputs.append(leaves(state)[0])
        state = state[1] if isinstance(cell, nn.RNNBase) else state
    return torch.stack(outputs), state


def loss(cell, x):
    return looped(cell, x)[0].sin().sum()


def gradients(cell):
    return [p.grad for p in cell.parameters() if p.grad is not None]


def compare(program, kind=nn.LSTMCell, shape=(6, 3), **options):
    """`program(cell, x)` gives the same with torch's cell and with recurra's."""
    stock = kind(WIDTH, WIDTH, **options).double()
    x = torch.randn(*shape, WIDTH, dtype=torch.float64)
    fused = recurra.convert(copy.deepcopy(stock))
    expected = program(stock, x.clone().requires_grad_())
    assert leaves(expected)
    assert_same(program(fused, x.clone().requires_grad_()), expected)


def plainly(cell, x):
    loss(cell, x).backward()
    return x.grad, gradients(cell)


@each_cell
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(5,), (6, 3), (40, 23)], ids=str)
def test_gradients(cpu_kernel, kind, shape, bias, flushes):
    compare(plainly, kind, shape, bias=bias)
    assert sum(flushes) == (shape[0] - 1) * (*shape, 1)[1] and len(flushes) <= 3


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"num_layers": 2}], ids=str)
def test_a_layer_on_short_pieces(cpu_kernel, kind, options):
    compare(plainly, kind, (4, 2, 3), **options)


def test_under_enable(flushes):
    cell, x = nn.GRUCell(WIDTH, WIDTH).double(), torch.randn(5, 2, WIDTH).double()
    expected = torch.autograd.grad(loss(cell, x), cell.parameters())
    with recurra.enable():
        assert_same(torch.autograd.grad(loss(cell, x), cell.parameters()), expected)


@pytest.mark.parametrize(
    "options", [{"layer_norm": "joint"}, {"layer_norm": "per_gate", "cell_clip": 0.3}], ids=str
)
def test_options(cpu_kernel, options):
    cell = recurra.nn.LSTMCell(WIDTH, WIDTH, zoneout=0.2, **options).double().eval()
    x = torch.randn(6, 3, WIDTH).double()

    def run():
        state, total = None, 0
        for step in x:
            state = cell(step, state, reset=step[:, 0] > 0.5)
            total = total + state[0].sin().sum()
        return torch.autograd.grad(total, list(cell.parameters()))

    with recurra.backend("reference"):
        expected = run()
    assert_same(run(), expected)


@each_cell
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_accuracy(cpu_kernel, kind, dtype):
    stock, x = kind(WIDTH, WIDTH).to(dtype), torch.randn(30, 16, WIDTH).to(dtype)
    cells = (copy.deepcopy(stock).double(), stock, recurra.convert(copy.deepcopy(stock)))
    found = [plainly(cell, x.to(cell.weight_ih.dtype))[1] for cell in cells]
    for truth, theirs, ours in zip(*found, strict=True):
        allowed = 3 * (theirs - truth).abs().max() + 4 * torch.finfo(dtype).eps * truth.abs().max()
        assert ours.dtype == dtype and (ours - truth).abs().max() <= allowed


def test_autocast(flushes):
    stock, x = nn.RNNCell(WIDTH, WIDTH), torch.randn(6, 3, WIDTH)
    fused, expected = recurra.convert(copy.deepcopy(stock)), plainly(stock, x)[1]
    with torch.autocast("cpu"):
        total = loss(fused, x)
    total.backward()
    for ours, truth in zip(gradients(fused), expected, strict=True):
        assert ours.dtype == torch.float32 and (ours - truth).norm() < 0.02 * truth.norm()


def test_hooks_see_each_whole_gradient_once():
    def program(cell, x):
        seen = {name: [] for name, _ in cell.named_parameters()}
        for name, p in cell.named_parameters():
            p.register_hook(lambda grad, own=seen[name]: (own.append(grad.clone()), -grad)[1])
            p.register_post_accumulate_grad_hook(lambda p, own=seen[name]: own.append(p.grad * 1))
        (loss(cell, x) + cell.weight_hh.square().sum()).backward()
        return list(seen.values())

    compare(program)


def test_a_weight_is_ready_before_the_layers_under_it():
    """DDP overlaps its communication with those."""
    cell, order = recurra.nn.GRUCell(WIDTH, WIDTH), []
    x = torch.randn(4, 2, WIDTH, requires_grad=True).sin()
    x.register_hook(lambda _: order.append("input"))
    cell.weight_ih.register_hook(lambda _: order.append("weight"))
    loss(cell, x).backward()
    assert order == ["weight", "input"]


def test_grad_gives_only_what_is_asked_for():
    def program(cell, x):
        total = loss(cell, x)
        asked = ([x], [cell.weight_hh], [cell.bias_ih, x], [*cell.parameters()])
        found = [torch.autograd.grad(total, own, retain_graph=True) for own in asked]
        total.backward(inputs=[cell.weight_ih])
        return found, gradients(cell)

    compare(program)


def test_graphs_that_overlap_in_time_stay_apart():
    def program(cell, x):
        first, (outputs, _), found = loss(cell, x), looped(cell, x.cos()), []
        for total in (outputs[2].sum(), first, outputs[4].sum()):
            found.append(torch.autograd.grad(total, cell.parameters(), retain_graph=True))
        return found

    compare(program)


def test_truncated_backpropagation_with_an_optimiser():
    def program(cell, x):
        optimiser, state = torch.optim.SGD(cell.parameters(), 0.01), None
        for piece in x.split(3):
            outputs, state = looped(cell, piece, map_tensors(torch.detach, state))
            optimiser.zero_grad()
            outputs.sum().backward()
            optimiser.step()
        return list(cell.parameters())

    compare(program, shape=(12, 2))


@pytest.mark.parametrize("name", ["weight_ih", "weight_hh", "bias_hh"])
def test_a_parameter_that_stops_training(name):
    def program(cell, x):
        before = loss(cell, x)
        before.backward(retain_graph=True)
        getattr(cell, name).requires_grad_(False)
        return plainly(cell, x)

    compare(program, nn.GRUCell)


def test_computed_and_tied_weights():
    def program(cell, x):
        cell.weight_hh = cell.weight_ih
        tied = torch.autograd.grad(loss(cell, x), cell.parameters())
        nn.utils.parametrizations.weight_norm(cell, "weight_hh")
        with nn.utils.parametrize.cached():
            return tied, plainly(cell, x)

    compare(program)


@pytest.mark.parametrize("cached", [nullcontext, nn.utils.parametrize.cached])
def test_a_computed_weight_may_get_the_id_of_an_earlier_one(cached):
    def program(cell, x):
        nn.utils.parametrizations.weight_norm(cell, "weight_hh")
        totals = []
        for _ in range(40):
            with cached():
                totals.append(loss(cell, x))
            totals[-1].backward()
        return gradients(cell)

    compare(program, nn.GRUCell, (4, 2))


def test_weights_that_are_swapped_while_an_old_graph_lives():
    def program(cell, x):
        old = loss(cell, x)
        old.backward()
        for parameter in cell.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().cos() / 9))
        return old, plainly(cell, x)

    compare(program)


@pytest.mark.filterwarnings("ignore")
def test_compiled_autograd():
    def program(cell, x):
        total = loss(cell, x)
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda: total.backward(), backend="eager")()
        torch._dynamo.reset()
        return plainly(cell, x)

    compare(program, nn.GRUCell, (4, 2))


def test_weights_that_change_dtype_while_an_old_graph_lives():
    def program(cell, x):
        old = loss(cell, x)
        cell.float().double()
        return old, plainly(cell, x), plainly(cell, x)

    compare(program)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def program(cell, x):
        h = x[0]
        for piece in x.split(4):
            h = checkpoint(lambda *own: looped(cell, *own)[1], piece, h, use_reentrant=reentrant)
        h.sum().backward()
        return x.grad, gradients(cell)

    compare(program, nn.GRUCell, (12, 2))


def test_double_backward():
    def program(cell, x):
        first = torch.autograd.grad(loss(cell, x), [x, *cell.parameters()], create_graph=True)
        sum(grad.square().sum() for grad in first).backward()
        return first, x.grad, gradients(cell)

    compare(program)


def test_a_backward_pass_that_fails_leaves_nothing_behind():
    def program(cell, x):
        outputs, state = looped(cell, x[:3])
        hook = state[0].register_hook(lambda _: 1 / 0)
        total = looped(cell, x[3:], state)[0].sum() + outputs.sum()
        with pytest.raises(ZeroDivisionError):
            total.backward(retain_graph=True)
        hook.remove()
        return torch.autograd.grad(total, cell.parameters())

    compare(program)


def test_threads_that_share_a_cell():
    def program(cell, x):
        found = {}

        def run(i):
            found[i] = torch.autograd.grad(loss(cell, x + i), list(cell.parameters()))

        threads = [threading.Thread(target=run, args=[i]) for i in range(4)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        return [found[i] for i in range(4)]

    compare(program, shape=(30, 2))


def test_an_edited_weight_is_noticed_and_a_dropped_cell_is_freed():
    cell, x = recurra.nn.LSTMCell(WIDTH, WIDTH), torch.randn(4, 2, WIDTH)
    plainly(cell, x)
    total, weight = loss(cell, x), weakref.ref(cell.weight_hh)
    cell.weight_hh.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
    del cell, total
    gc.collect()
    assert weight() is None

"""The strategies of the generated Triton kernels."""

import copy

import pytest
import torch
from looping import Step, assert_like_the_loop, numbers, parameter, sequence, simple
from support import assert_accurate, assert_identical, each_dtype, oracle, python
from torch import nn

import recurra
from recurra._cell.call import find_plan
from recurra._cell.op import ScanOp
from recurra._cell.validate import as_request
from recurra._core import routing
from recurra._core.autotune import measuring, store
from recurra._tools.oracle.cell_cases import CellCase
from recurra._tools.oracle.published_cells import LIF, MGU

CellTrial = pytest.importorskip("recurra._cell.gpu").CellTrial

RAGGED = {"lengths": (2, 0, 3), "resets": True}
PERSISTENT = {
    "lstm-resident": CellCase("PlainLSTM", 3, 9, **RAGGED),
    "lstm-cooperative": CellCase("PlainLSTM", 3, 19, reverse=True, **RAGGED),
    "spikes-resident": CellCase("LIF", 130, 130, **RAGGED),
}


@each_dtype
@pytest.mark.parametrize("name", PERSISTENT)
def test_each_persistent_strategy(triton_kernel, name, dtype):
    with routing.strategy(name.partition("-")[2]):
        assert_accurate(oracle(PERSISTENT[name], dtype), triton_kernel)


def two_gates(m, x, h, scale):
    keep, new = (h @ m.w + x[0].repeat(1, 2)).chunk(2, 1)
    return h * keep.sigmoid() + (new * x[1].exp()).tanh() * scale


@pytest.mark.parametrize("strategy", ["resident", "cooperative", "stepwise"])
@pytest.mark.parametrize("gates", [1, 2, 3])
def test_any_number_of_gates_and_several_tiles_of_sequences(triton_kernel, strategy, gates):
    width, batch = 10 if strategy == "resident" else 17, 70 if gates == 1 else 2
    x, h = sequence(2, batch, width)
    if gates == 1:
        cell, arguments = (
            simple(lambda m, x, h: (h.sin() @ m.w).tanh() + x, w=parameter(width, width)),
            (x, h),
        )
    elif gates == 2:
        cell, arguments = (
            simple(two_gates, w=parameter(width, 2 * width)),
            ((x, numbers(2, batch, 1).detach()), h, numbers(batch, width)),
        )
    else:
        cell, arguments = simple(lambda m, x, h: m.gru(x, h), gru=nn.GRUCell(width, width)), (x, h)
    with routing.strategy(strategy):
        assert_like_the_loop(cell, *arguments, device=triton_kernel.device)


def test_a_strategy_that_does_not_cover_a_cell_is_refused(triton_kernel):
    layer = recurra.nn.Recurrent(MGU(4, 4).double()).to(triton_kernel.device)
    with routing.strategy("resident"), pytest.raises(RuntimeError, match="does not cover it"):
        layer(*(t.to(triton_kernel.device) for t in sequence()))


def test_a_rearrangement_of_many_pieces(triton_kernel):
    cell = simple(lambda m, x, h: (h + x).view(-1, 2, 70).transpose(1, 2).flatten(1).sin())
    assert_like_the_loop(cell, *sequence(2, 2, 140), device=triton_kernel.device)


def test_rows_wider_than_a_program(triton_kernel):
    def step(m, x, h):
        heads = (h + x).view(-1, 3, 700)
        h = (heads / heads.norm(dim=2, keepdim=True)).flatten(1).flip(1) + h.mean(1, keepdim=True)
        return h, h

    assert_like_the_loop(Step(step), *sequence(2, 2, 2100), device=triton_kernel.device)


def _trial(cell, dtype, *arguments, reset=None):
    plan, _ = find_plan(as_request(cell, arguments, None, reset, False, False))
    needs = (True,) * len(plan.takes_gradient)
    trial = CellTrial(ScanOp, dtype, False, True, plan.source, "", 64, False, needs)
    tensors, _ = trial.sample(measuring.Numbers(torch.device("cpu"), dtype), 3, True)
    return trial, tensors, measuring.exact_results(trial, tensors)


def test_the_first_use_check_finds_a_wrong_weight_or_sequence():
    cell = simple(lambda m, x, h: (h @ m.w + x).relu(), w=parameter(32, 32))
    trial, tensors, truth = _trial(
        cell, torch.float32, *sequence(width=32), reset=torch.ones(3, 3).bool()
    )
    assert not trial.fault(tensors, [part.float() for part in truth], truth)
    transposed = [*tensors[:-2], tensors[-2].detach().mT.requires_grad_(), None]
    assert trial.fault(tensors, measuring.exact_results(trial, transposed)[:1] + truth[1:], truth)
    for wrong in (0, torch.nan):
        output = truth[0].detach().clone()
        output[:, -1] = wrong
        assert trial.fault(tensors, [output, *truth[1:]], truth)


def test_the_first_use_check_allows_for_a_cell_that_magnifies_rounding():
    cell = simple(lambda m, x, h: (30 * (h @ m.w + x)).sin() / (1 + h @ m.w), w=parameter(32, 32))
    trial, tensors, truth = _trial(cell, torch.bfloat16, *sequence(width=32))
    rounded = [t.detach().bfloat16().requires_grad_() for t in tensors[:-1]]
    found = measuring.exact_results(trial, [tensors[0] * 1.001, *rounded[1:], None])
    assert measuring._fault(trial, found, truth) and not trial.fault(tensors, found, truth)


@pytest.mark.gpu
@pytest.mark.standin
@pytest.mark.filterwarnings("error")
def test_the_first_use_check_accepts_a_cell_that_jumps_or_leaves_its_domain(monkeypatch):
    monkeypatch.setattr("recurra._cell.gpu.CellTrial.LONG", (4, 4))
    cell = simple(
        lambda m, x, h: (h - 0.5).sqrt() * 0 + m.spikes(x * 2, h)[1].abs() + 0.5, spikes=LIF(8, 8)
    )
    layer, (x, h) = recurra.nn.Recurrent(cell).cuda(), sequence(width=8)
    arguments = x.cuda(), (h.abs() + 1).cuda()
    assert "triton kernel" in recurra.explain(layer, *arguments)
    (record,) = (
        own
        for (trial, *_), own in store._known.items()
        if hasattr(trial, "digest") and trial.batch == 4 and '"sqrt"' in trial.source
    )
    assert all(isinstance(entry, list) and entry for entry in record.values())


@pytest.mark.parametrize(
    "make", [lambda: MGU(4, 5), lambda: LIF(5, 5)], ids=["stepwise", "resident"]
)
def test_a_new_length_or_batch_compiles_nothing(card, make, monkeypatch):
    monkeypatch.setenv("RECURRA_TUNE", "0")
    layer, counts = recurra.nn.Recurrent(make()).cuda(), []
    for steps, batch in ((3, 3), (1, 1), (16, 16), (4, 5)):
        x = torch.randn(steps, batch, 4 + isinstance(layer.cell, LIF), device="cuda")
        with recurra.backend("triton"):
            layer(x, torch.zeros(batch, 5, device="cuda"))[0].sum().backward()
        counts.append(len(card.compiled))
    assert card.launches and len(set(counts)) == 1


def test_every_function_compiles():
    """With NVIDIA's own sine and cosine, which the stand-in replaces."""
    code = """if True:
        import torch
        from recurra._cell.config import Operands, Timeline, extract
        from recurra._cell.graph import POINTWISE, Graph
        from recurra.kernels.cell.launchers import run_loop
        from recurra.kernels.common.launch import compile_only, resources

        graph = Graph()
        x, h = graph.add("stream", 4), graph.add("state", 4)
        for op, count in POINTWISE.items():
            h = graph.apply(op, *[h, x, x][:count])
        loop, _ = extract(graph, [h], {None: h}, {})
        with compile_only(90) as kernels:
            for zeros in (torch.zeros(1, 1, 4), torch.zeros(1, 1, 4).double()):
                operands = Operands([zeros[0]], [zeros], [], [])
                run_loop("stepwise", loop, Timeline(1, 1, False, None), operands, [zeros])
        print(*(resources(kernel).name for kernel in kernels))
    """
    assert python("-c", code).stdout.split() == ["cell_rows"] * 2


@pytest.mark.standin
def test_both_passes_of_a_cell_replay_in_a_cuda_graph(gpu):
    layer = recurra.nn.Recurrent(MGU(4, 5)).cuda()
    x, h = torch.randn(3, 3, 4, device="cuda"), torch.zeros(3, 5, device="cuda")
    lengths = torch.tensor([3, 1, 2], device="cuda")

    def passes(own):
        output, _ = own(x, h, lengths=lengths)
        return output.detach(), *torch.autograd.grad(output.sum(), list(own.parameters()))

    other, graph = copy.deepcopy(layer), torch.cuda.CUDAGraph()
    passes(other)
    with torch.cuda.graph(graph):
        found = passes(layer)
    x.mul_(2)
    lengths.copy_(torch.tensor([0, 3, 3]))
    graph.replay()
    assert_identical(found, passes(other))

"""Runs the CUDA C++ kernels on host threads, through the public API, against the reference.

Its arguments are the emulated extension, and the names of the checks to run.
"""

import copy
import importlib.util
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import BaseTorchDispatchMode

sys.path.insert(0, str(Path(__file__).parent.parent))

from support import assert_identical, leaves, map_tensors, outcome, pair, relaid

import recurra
from recurra._core import cuda_extension, plans, routing
from recurra._core.caches import forget_plans
from recurra._recurrence import cuda
from recurra._recurrence.config import LSTM, RNNConfig
from recurra._tools.oracle.compare import Oracle, without_tf32
from recurra._tools.oracle.cuda_cases import CELLS, DTYPES, LAYERS, MMA_LAYERS, STEPS, cases_for
from recurra._tools.oracle.recurrence_cases import Case

found = importlib.util.spec_from_file_location("recurra._core._cuda", sys.argv[1])
sys.modules[found.name] = importlib.util.module_from_spec(found)
found.loader.exec_module(sys.modules[found.name])
torch.set_num_threads(1)
torch.use_deterministic_algorithms(True)  # fills `empty` with NaN
CPU = torch.device("cpu")


def accurate(case, dtype=torch.float32, tf32=False):
    verdict = Oracle.of(case, dtype, tf32).judge("cuda")
    assert verdict.passed, (case, dtype, verdict)


def cells():
    for i, case in enumerate(CELLS):
        accurate(case, DTYPES[i % 3])


def one_step():
    """Training, and by layer. The cluster kernel still takes a step where it is forced to."""
    with routing.strategy("cell"):
        for i, case in enumerate(STEPS):
            accurate(case, DTYPES[i % 3])
    with routing.strategy("cluster"):
        accurate(STEPS[2])


@routing.strategy("cluster")
def layers():
    for i, case in enumerate(LAYERS):
        accurate(case, DTYPES[i % 3])
    accurate(LAYERS[2])


@routing.strategy("cluster")
def parked():
    """A small card, on which these put weights in shared memory."""
    os.environ["EMULATED_LIMITS"] = "32 3 99000"
    accurate(Case("LSTM", 2, 43, batch=1))
    accurate(Case("GRU", 2, 70, batch=1), torch.bfloat16)
    accurate(Case("LSTM", 2, 35, batch=1), torch.float16)
    del os.environ["EMULATED_LIMITS"]


def tensor_cores():
    """Without a cluster, three multiprocessors take the last two cases' groups in turns."""
    for shift, name in enumerate(cuda.ON_TENSOR_CORES):
        for i, case in enumerate(MMA_LAYERS):
            os.environ["EMULATED_LIMITS"] = f"512 8 99000 {6 if case.bidirectional else 3}"
            with routing.strategy(name):
                accurate(case, DTYPES[(i + shift) % 3], tf32=True)
    del os.environ["EMULATED_LIMITS"]


def isolation():
    """NaN stays in its sequence, though a product takes eight at once. Nor is padding read."""
    _, ours, (x, state) = pair(Case("LSTM", 3, 17, batch=3), dtype=torch.bfloat16)
    for name in cuda.ON_TENSOR_CORES:
        dirty = x.detach().clone()
        dirty[:, 1] = dirty[1:, 2] = torch.nan
        found = []
        for given in (x, dirty.requires_grad_()):
            with routing.strategy(name):
                output = ours(given, state, lengths=[3, 3, 1])[0]
                found.append([output, *torch.autograd.grad(output.sum(), given)])
        assert_identical(*([t[:, ::2] for t in own] for own in found))
        assert all(t[:, 1].isnan().all() for t in found[1])


def tf32_switched_off():
    """Between the passes. The backward pass then leaves the tensor cores."""
    _, ours, (x, state) = pair(Case("GRU", 3, 2), dtype=torch.float32)
    extension = cuda_extension.load()[0]
    with routing.strategy("mma-grid"):
        total = ours(x, state)[0].sum()
    expected = torch.autograd.grad(total, x, retain_graph=True)
    with without_tf32(), mock.patch.object(extension, "walk", None):
        torch.testing.assert_close(torch.autograd.grad(total, x), expected, rtol=0, atol=2e-3)


@routing.strategy("cluster")
def full():
    """Eight blocks of 512 threads."""
    accurate(Case("LSTM", 2, 256, steps=2, batch=1))
    accurate(Case("LSTM", 2, 512, steps=2, batch=1), torch.bfloat16)


@without_tf32()
def inputs():
    for case in (Case("LSTMCell", 3, 2), Case("GRU", 3, 2), Case("GRU", 3, 2, steps=1)):
        strategy = "cell" if case.is_cell or case.steps == 1 else "cluster"
        _, ours, (x, state) = pair(case, dtype=torch.float32)
        with recurra.backend("cuda"):
            assert f"cuda kernel ({strategy})" in recurra.explain(ours, x)
            expected = outcome(ours, (x, state))
            for other in relaid(x):
                torch.testing.assert_close(outcome(ours, (other, state)), expected)
            with BaseTorchDispatchMode():  # by way of the ops
                assert_identical(outcome(ours, (x, state)), expected)
            x.data[..., 0, :], x.data[..., 1, :] = torch.nan, 1e30
            result = ours(x, state)[0]
            assert result[..., 0, :].isnan().all() and result[..., 1, :].isfinite().all()

    _, ours, (x, _) = pair(Case("LSTM", 3, 2, bidirectional=True), dtype=torch.float32)
    with recurra.backend("cuda"):
        clean = outcome(ours, (x,), lambda _: ours(x, lengths=[1, 3])[0].sum())[3:]
        x.data[1:, 0] = torch.nan
        total = ours(x, lengths=[1, 3])[0].sum()
        assert_identical(torch.autograd.grad(total, [x, *ours.parameters()]), clean)


def refusals():
    def fitting(width, dtype):
        return cuda.legal_strategies(RNNConfig(LSTM, 1, width), 1, dtype, CPU)

    every = ["mma-cluster", "mma-grid", "cluster"]
    assert fitting(256, torch.float32) == fitting(512, torch.float16) == every
    assert fitting(257, torch.float32) == fitting(320, torch.float32) == every[1:]
    assert fitting(512, torch.float32) == fitting(1024, torch.float16) == ["mma-grid"]
    assert fitting(513, torch.float32) == fitting(1025, torch.float16) == []
    assert fitting(2**20, torch.float16) == []
    with without_tf32():
        assert fitting(256, torch.float32) == ["cluster"]
        assert [len(cases_for(name, CPU)) for name in cuda_extension.STRATEGIES] == [12, 8, 8, 6]
    assert cuda.legal_strategies(RNNConfig(LSTM, 1, 8), 2**20, torch.float16, CPU) == every[:2]
    x = torch.randn(2, 1, 3)
    with recurra.backend("cuda"), without_tf32():
        for module, given in [
            (recurra.nn.LSTM(3, 4, proj_size=2), x),
            (recurra.nn.LSTM(3, 4, layer_norm="joint"), x),
            (recurra.nn.GRU(3, 4, recurrent_dropout=0.5), x),
            (recurra.nn.GRU(3, 4).double(), x.double()),
            (recurra.nn.GRU(3, 4), x.expand(2, 33, 3)),
            (recurra.nn.RNNCell(3, 4), x[0]),
            (recurra.nn.ScalarMix(2), x),
        ]:
            with pytest.raises(RuntimeError, match=r'backend\("cuda"\) cannot run this call'):
                module(given)
        os.environ["EMULATED_LIMITS"] = "512 0 99000"  # before sm_90
        with pytest.raises(RuntimeError, match="needs sm_90"):
            recurra.nn.GRU(3, 5)(x)
        assert "(cell)" in recurra.explain(recurra.nn.GRU(3, 5), x[:1])
        os.environ["EMULATED_FAULT"] = "launch"
        with pytest.raises(RuntimeError, match="CUDA error"):
            recurra.nn.GRUCell(3, 5)(x[0])
        del os.environ["EMULATED_LIMITS"], os.environ["EMULATED_FAULT"]
    with routing.strategy("cell"):
        for given, masks in [(x, {}), (x[:1], {"lengths": [0]})]:
            with pytest.raises(RuntimeError, match="the cell strategy does not cover it"):
                recurra.nn.GRU(3, 4)(given, **masks)


@contextmanager
def as_on_a_card(fastest):
    """Candidates are checked. That of this backend or strategy then counts as the fastest."""
    from recurra._core.autotune import measuring, picking

    def seconds(_, route, *__):
        return 1.0 + (fastest not in (route.backend, route.strategy))

    forget_plans()
    torch.use_deterministic_algorithms(False)
    with pytest.MonkeyPatch.context() as patch, routing.no_fast_paths(), torch.no_grad():
        patch.setattr(routing, "usual_backend", lambda _: "triton")
        patch.setattr(picking, "is_measured_on", lambda _: True)
        patch.setattr(measuring, "seconds", seconds)
        yield patch
    torch.use_deterministic_algorithms(True)


@contextmanager
def only_known_plans():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routing, "choose", None)
        yield


@without_tf32()
def chosen():
    """They are checked and timed, and the next call takes the plan."""
    for width, (module, best) in enumerate(
        [("GRU", "cuda"), ("LSTMCell", "cuda"), ("GRUCell", "stock")], 2
    ):
        stock, ours, (x, state) = pair(Case(module, 3, width), dtype=torch.float32)
        with as_on_a_card(best):
            assert best in recurra.explain(ours, x, state)
            ours(x, state)
            with only_known_plans():
                torch.testing.assert_close(ours(x, state), stock(x, state))
            with pytest.raises(RuntimeError, match=r"batch size|hidden size"):
                ours(x, (state[0][:1], state[1]) if module == "LSTMCell" else state[..., :1, :])


@contextmanager
def cell_or_stock():
    """Triton's interpreter would take seconds to check each of its candidates."""
    from recurra._recurrence.gpu import RNNTrial

    def few(trial, device, candidates=RNNTrial.candidates):
        return [name for name in candidates(trial, device) if name in ("cell", "stock")]

    with as_on_a_card("cell") as patch:
        patch.setattr(RNNTrial, "candidates", few)
        yield patch


def assert_near_stock(found, stock, arguments):
    expected = copy.deepcopy(stock).double()(*map_tensors(torch.Tensor.double, arguments))
    torch.testing.assert_close(found, map_tensors(torch.Tensor.float, expected))


def streaming():
    """A stream's later steps take one plan, on the state that it was given back."""
    cases = (
        *STEPS,
        Case("LSTM", 3, 1, steps=1, batch=None, batch_first=True),
        Case("GRUCell", 3, 1, batch=None),
        CELLS[3],
    )
    for case in cases:
        stock, ours, (x, state) = pair(case, dtype=torch.float32)
        with cell_or_stock():
            first = ours(x, state)
            with only_known_plans():
                if state is None:
                    assert_identical(ours(x), first)
            x = torch.randn(*x.shape[:-1], 7)[..., : x.shape[-1]]  # with gaps between rows
            state = first if case.is_cell else first[1]
            ours(x, state)
            with only_known_plans():
                found = ours(x, state)
            assert_near_stock(found, stock, (x, state))
            storages = [part.untyped_storage().data_ptr() for part in leaves(found)]
            assert len(set(storages)) == len(storages)


def declined():
    """What only looks like a known step is validated, and runs as it should or raises."""
    stock, ours, (x, (h, c)) = pair(Case("LSTM", 3, 2, 1, 2, num_layers=2), dtype=torch.float32)
    reset = torch.tensor([[True, False]])
    with cell_or_stock():
        ours(x), ours(x, reset=reset)
        for other in relaid(x):
            assert_near_stock(ours(other, (h, c)), stock, (x, (h, c)))
        for other in relaid(h):
            assert_near_stock(ours(x, (other, c)), stock, (x, (h, c)))
        for state in [(h[:1], c), (h, c[:, :1]), (h[:, 0], c[:, 0]), (h, c.double())]:
            with pytest.raises(RuntimeError, match=r"hidden|hx"):
                ours(x, state)
        for other in (reset.t(), reset[0], reset.int(), [[True, False]]):
            with pytest.raises((RuntimeError, TypeError, ValueError), match="reset"):
                ours(x, reset=other)
        assert (
            cuda.try_step(
                RNNConfig(LSTM, 3, 2, layers=2), x.expand(2, 2, 3), h, c, ours._flat_weights, None
            )
            is None
        )

        ours.dropout = stock.dropout = 1.0
        assert_near_stock(ours(x, (h, c)), stock, (x, (h, c)))
        ours.dropout = stock.dropout = 0.0
        with torch.enable_grad():
            torch.testing.assert_close(outcome(ours, (x, (h, c))), outcome(stock, (x, (h, c))))
        ours.weight_hh_l1.data = torch.zeros(8, 3)
        with pytest.raises(RuntimeError, match="weight_hh_l1 must have shape"):
            ours(x)


def wrong_cell():
    """The check runs the native call that a stream would take."""
    stock, ours, arguments = pair(Case("GRU", 3, 5, 1, num_layers=2), dtype=torch.float32)
    try_step = cuda.try_step

    def layers_swapped(*arguments):
        output, h, c = try_step(*arguments)
        return output, h.flip(0), c

    with cell_or_stock() as patch:
        patch.setattr(cuda, "try_step", layers_swapped)
        with pytest.warns(RuntimeWarning, match="does not use its cell kernel"):
            assert_near_stock(ours(*arguments), stock, arguments)
        assert [route.backend for route in plans._routes.values()] == ["stock"]


@mock.patch.dict(os.environ, NVIDIA_TF32_OVERRIDE="0")  # export reads torch's older switch
def any_length():
    """One graph serves every length, and its op finds the kernel for each as it runs."""
    stock, ours, (x, state) = pair(Case("GRU", 3, 2, steps=5, batch=1), dtype=torch.float32)
    length = {0: torch.export.Dim("length", min=1)}
    with cell_or_stock():
        ours(x[:1], state)  # so that the plans are searched
    exported = torch.export.export(ours, (x, state), dynamic_shapes=(length, None)).module()
    compiled = torch.compile(ours, backend="aot_eager", dynamic=True, fullgraph=True)
    extension = cuda_extension.load()[0]
    with (
        recurra.backend("cuda"),
        mock.patch.object(extension, "step", wraps=extension.step) as step,
    ):
        for module in (exported, compiled):
            for steps_given in (5, 4, 1):
                given = (x.detach()[:steps_given].clone().requires_grad_(), state)
                step.reset_mock()
                # Dynamo itself compiles again for any size of 1.
                with torch._dynamo.config.patch(
                    allow_rnn=True, error_on_recompile=steps_given == 4
                ):
                    torch.testing.assert_close(outcome(module, given), outcome(stock, given))
                assert step.call_count == (steps_given == 1)


for name in sys.argv[2:]:
    globals()[name]()
    print(name)

"""Runs the CUDA C++ kernels on host threads, through the public API, against the reference.

Its arguments are the emulated extension, and the names of the checks to run.
"""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import BaseTorchDispatchMode

sys.path.insert(0, str(Path(__file__).parent.parent))

from support import assert_identical, outcome, pair, relaid

import recurra
from recurra._check.cases import Case
from recurra._check.compare import Oracle
from recurra._check.cuda_cases import CELLS, DTYPES, LAYERS
from recurra._spec.recurrence import GRU, LSTM, Spec
from recurra.native import cuda
from recurra.ops import routing, steps

found = importlib.util.spec_from_file_location("recurra.native._cuda", sys.argv[1])
sys.modules[found.name] = importlib.util.module_from_spec(found)
found.loader.exec_module(sys.modules[found.name])
torch.set_num_threads(1)
torch.use_deterministic_algorithms(True)  # fills `empty` with NaN
CPU = torch.device("cpu")


def accurate(case, dtype=torch.float32):
    verdict = Oracle.of(case, dtype).judge("cuda")
    assert verdict.passed, (case, dtype, verdict)


def cells():
    for i, case in enumerate(CELLS):
        accurate(case, DTYPES[i % 3])


def layers():
    for i, case in enumerate(LAYERS):
        accurate(case, DTYPES[i % 3])
    accurate(LAYERS[2])


def parked():
    """A small card, on which these put weights in shared memory."""
    os.environ["EMULATED_LIMITS"] = "32 3 99000"
    accurate(Case("LSTM", 2, 43, batch=1))
    accurate(Case("GRU", 2, 70, batch=1), torch.bfloat16)
    accurate(Case("LSTM", 2, 35, batch=1), torch.float16)
    del os.environ["EMULATED_LIMITS"]


def full():
    """Eight blocks of 512 threads."""
    accurate(Case("LSTM", 2, 256, steps=2, batch=1))
    accurate(Case("LSTM", 2, 512, steps=2, batch=1), torch.bfloat16)


def inputs():
    for case in (Case("LSTMCell", 3, 2), Case("GRU", 3, 2)):
        _, ours, (x, state) = pair(case, dtype=torch.float32)
        with recurra.backend("cuda"):
            assert f"cuda kernel ({'cell' if case.is_cell else 'cluster'})" in recurra.explain(
                ours, x
            )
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
    def fits(kind, width, dtype):
        return not cuda.why_not(Spec(kind, 1, width), 1, dtype, CPU, False)

    assert fits(LSTM, 320, torch.float32) and not fits(LSTM, 512, torch.float32)
    assert fits(LSTM, 512, torch.float16) and not fits(GRU, 2**20, torch.float16)
    x = torch.randn(2, 1, 3)
    with recurra.backend("cuda"):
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
        os.environ["EMULATED_FAULT"] = "launch"
        with pytest.raises(RuntimeError, match="CUDA error"):
            recurra.nn.GRUCell(3, 5)(x[0])
        del os.environ["EMULATED_LIMITS"], os.environ["EMULATED_FAULT"]


def chosen():
    """As on a card: they are checked and timed, and a step then takes the lean path."""
    from recurra.ops import recurrence
    from recurra.ops.choice import measuring, picking

    torch.use_deterministic_algorithms(False)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(routing, "usual_backend", lambda _: "triton")
        patch.setattr(recurrence, "try_forward", None)
        patch.setattr(picking, "is_measured_on", lambda _: True)
        for width, (module, best) in enumerate(
            [("GRU", "cuda"), ("LSTMCell", "cuda"), ("GRUCell", "stock")], 2
        ):
            patch.setattr(
                measuring, "seconds", lambda _, route, *__, b=best: 1.0 + (route.backend != b)
            )
            stock, ours, (x, state) = pair(Case(module, 3, width), dtype=torch.float32)
            assert best in recurra.explain(ours, x, state)
            with pytest.MonkeyPatch.context() as inner:
                if module != "GRU":
                    inner.setattr(recurrence, "_run", None)
                torch.testing.assert_close(ours(x, state), stock(x, state))
            with pytest.raises(RuntimeError, match=r"batch size|hidden size"):
                ours(x, (state[0][:1], state[1]) if module == "LSTMCell" else state[..., :1, :])
    assert len(steps.known) == 2


for name in sys.argv[2:]:
    globals()[name]()
    print(name)

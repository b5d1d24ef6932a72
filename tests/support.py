import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from recurra._core.dtypes import KERNEL_DTYPES
from recurra._tools.oracle.compare import Oracle
from recurra._tools.oracle.recurrence_cases import Case
from recurra._tools.oracle.results import leaves, map_tensors

TESTS = Path(__file__).parent
COMPILER = shlex.split(os.environ.get("CXX") or "c++")

# Small enough to run many times in the interpreter.
SMALL = [
    Case("LSTM", bidirectional=True),
    Case("LSTM", proj_size=3, lengths=(1, 3, 2)),
    Case("GRU", num_layers=2, batch_first=True),
    Case("RNN", relu=True),
    Case("LSTMCell"),
    Case("GRUCell"),
    Case("RNNCell"),
]


def each_case(cases=SMALL):
    return pytest.mark.parametrize("case", cases, ids=repr)


each_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=lambda d: str(d)[6:])


def pair(case, device="cpu", dtype=torch.float64):
    """The stock module, its fused twin, and arguments that want gradients."""
    stock = case.stock_module(dtype).to(device)
    arguments = map_tensors(lambda t: t.to(device).requires_grad_(), case.arguments(dtype))
    return stock, case.fused_module(stock).to(device), arguments


oracle = functools.cache(Oracle.of)


def assert_accurate(oracle, target):
    verdict = oracle.judge(target.backend, target.device)
    assert verdict.passed, verdict


def loss(result):
    return sum((part * part.detach().cos()).sum() for part in leaves(result))


def outcome(module, arguments, loss=loss):
    """The results, and the gradients of all that wants one."""
    result = module(*arguments)
    wanted = [t for t in (*leaves(arguments), *module.parameters()) if t.requires_grad]
    return *leaves(result), *torch.autograd.grad(loss(result), wanted, materialize_grads=True)


def relaid(tensor):
    """The same numbers transposed, with gaps at an odd address, and lazily negated."""
    axis = max(tensor.dim() - 2, min(tensor.dim() - 1, 1))
    yield tensor.transpose(0, axis).contiguous().transpose(0, axis)
    yield torch.stack([tensor, tensor], -1)[..., 1]
    if tensor.is_floating_point():
        yield torch.complex(tensor, -tensor).conj().imag


def assert_same(found, expected):
    """For float64."""
    torch.testing.assert_close(leaves(found), leaves(expected), rtol=1e-11, atol=1e-12)


def assert_identical(found, expected):
    torch.testing.assert_close(leaves(found), leaves(expected), rtol=0, atol=0)


def python(*arguments, status=0, seconds=600, **environment):
    """Runs a new interpreter, which compiles Triton kernels unless it is told otherwise."""
    variables = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | environment
    command = [sys.executable, *map(str, arguments)]
    run = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=seconds)
    assert run.returncode == status, run.stdout + run.stderr
    return run


def run_page(path):
    """Runs the Python blocks of a page of the manual, and gives the names that they define."""
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (TESTS.parent / path).read_text(), re.DOTALL):
        exec(block, names)
    return names

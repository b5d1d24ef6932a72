"""The CUDA C++ kernels: on host threads under sanitizers, as compiled, and on a card."""

import functools
import re
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from support import (
    COMPILER,
    TESTS,
    assert_identical,
    assert_same,
    each_case,
    map_tensors,
    oracle,
    pair,
    python,
)

import recurra
from recurra._core import cuda_extension, plans, routing
from recurra._core.caches import forget_plans
from recurra._recurrence import cuda
from recurra._tools.oracle import cuda_cases
from recurra._tools.oracle.recurrence_cases import Case

BUILD = runpy.run_path(str(TESTS.parent / "csrc" / "build.py"))
SANITIZERS = {"thread": "libtsan.so", "address,undefined": "libasan.so"}
ONE_STEP = cuda_cases.CELLS + cuda_cases.LARGE_CELLS + cuda_cases.STEPS + cuda_cases.LARGE_STEPS
built = pytest.mark.skipif(not BUILD["find_nvcc"](), reason="needs nvcc")


@functools.cache
def emulator(sanitize):
    import fcntl

    (folder := TESTS.parent / "build").mkdir(exist_ok=True)
    with (folder / f"{sanitize}.lock").open("w") as lock:  # between the test processes
        fcntl.flock(lock, fcntl.LOCK_EX)
        return BUILD["build"]("emulator", sanitize)


def emulate(sanitize, *checks, status=0, **environment):
    asked = (
        [*COMPILER, f"-print-file-name={name}"] for name in (SANITIZERS[sanitize], "libstdc++.so")
    )
    libraries = [subprocess.check_output(command, text=True).strip() for command in asked]
    if not Path(libraries[0]).is_file():
        pytest.skip(f"needs GCC's {SANITIZERS[sanitize]}")
    return python(
        *(TESTS / "scripts" / "emulated_cuda.py", emulator(sanitize), *checks),
        status=status,
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",  # Python's own
        TSAN_OPTIONS="halt_on_error=1",
        TRITON_INTERPRET="1",
        OMP_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
        **environment,
    )


@pytest.mark.parametrize("sanitize", SANITIZERS)
def test_the_emulated_kernels_match_the_reference(sanitize):
    checks = ["cells", "layers", "parked", "tensor_cores"]
    checks += ["one_step", "inputs", "refusals", "chosen"] * (sanitize != "thread")
    checks += ["isolation", "tf32_switched_off"] * (sanitize != "thread")
    assert emulate(sanitize, *checks).stdout.split() == checks


def test_one_step_of_a_layer_finds_the_emulated_cell_kernel():
    checks = ["streaming", "declined", "wrong_cell", "any_length"]
    assert emulate("address,undefined", *checks).stdout.split() == checks


@pytest.mark.slow
def test_a_whole_emulated_cluster():
    assert emulate("address,undefined", "full").stdout.split() == ["full"]


@pytest.mark.parametrize(
    ("barrier", "check", "place"),
    [
        ("block", "cells", "cell_forward"),
        ("cluster", "layers", "WeightTiles"),
        ("mailbox", "tensor_cores", "Slabs"),
    ],
)
def test_a_removed_barrier_is_caught(barrier, check, place):
    report = emulate("thread", check, status=66, EMULATED_FAULT=barrier).stderr
    assert re.search("ThreadSanitizer: (data race|heap-use-after-free)", report)
    assert place in report


@built
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_no_compiled_kernel_spills(architecture):
    tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    command = [tool, "-res-usage", "-arch", architecture, cuda_extension.load()[0].__file__]
    usage = re.findall(
        r"Function (\S+):\s+REG:(\d+) STACK:(\d+) .*LOCAL:(\d+)",
        subprocess.check_output(command, text=True),
    )
    assert len(usage) == 2 * 3 * 8  # cells, dtypes and kernels
    for name, registers, stack, local in usage:
        assert stack == local == "0", name
        assert (int(registers) > 16) == (architecture == "sm_90" or "cluster" not in name), name


@built
def test_without_a_driver_it_loads_silently_and_an_error_is_an_exception():
    code = """if True:
        import torch, recurra
        from recurra._recurrence.config import RNNConfig
        from recurra._core import cuda_extension
        try:
            cuda_extension.load()[0].covers(RNNConfig(0, 1, 1), 0, 4, 0)
        except RuntimeError as error:
            print(error)
    """
    run = python("-W", "error", "-c", code, CUDA_VISIBLE_DEVICES="")
    assert run.stdout.startswith("CUDA error: ") and not run.stderr
    assert b"libcudart.so" not in subprocess.check_output(
        ["ldd", cuda_extension.load()[0].__file__]
    )


def test_cpu_tensors_are_refused():
    with recurra.backend("cuda"), pytest.raises(RuntimeError, match=r"CUDA C\+\+ kernels"):
        recurra.nn.GRUCell(3, 4)(torch.randn(2, 3))


@pytest.mark.gpu
@built
@pytest.mark.parametrize("dtype", cuda_cases.DTYPES, ids=str)
@each_case(ONE_STEP + cuda_cases.LAYERS + cuda_cases.LARGE_LAYERS)
def test_on_a_card(case, dtype, monkeypatch):
    monkeypatch.setenv("RECURRA_TUNE", "0")
    if case not in ONE_STEP and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    with routing.strategy("cell" if case in ONE_STEP else "cluster"):
        verdict = oracle(case, dtype).judge("cuda", "cuda")
    assert verdict.passed, verdict


@pytest.mark.gpu
@built
@pytest.mark.parametrize("name", cuda.ON_TENSOR_CORES)
@pytest.mark.parametrize("dtype", cuda_cases.DTYPES, ids=str)
@each_case(cuda_cases.MMA_LAYERS + cuda_cases.LARGE_MMA_LAYERS)
def test_on_the_tensor_cores_of_a_card(case, dtype, name, monkeypatch):
    monkeypatch.setenv("RECURRA_TUNE", "0")
    if name == "mma-cluster" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    with routing.strategy(name):
        verdict = oracle(case, dtype, True).judge("cuda", "cuda")
    assert verdict.passed, verdict


@pytest.mark.gpu
@torch.no_grad()
def test_a_step_on_a_card_keeps_its_plan():
    stock, ours, arguments = pair(Case("LSTMCell", 128, 128), "cuda", torch.float32)
    for _ in range(2):
        torch.testing.assert_close(ours(*arguments), stock(*arguments))
    assert plans._routes
    assert_same(ours.double()(arguments[0].double()), stock.double()(arguments[0].double()))


@pytest.mark.gpu
@built
@each_case([*cuda_cases.LARGE_STEPS, Case("LSTM", 40, 64, 1, None, batch_first=True, state=False)])
@torch.no_grad()
def test_a_stream_on_a_card_takes_one_native_call_a_step(case, monkeypatch):
    if reason := cuda_extension.why_unavailable(torch.device("cuda")):
        pytest.skip(reason)
    monkeypatch.setenv("RECURRA_TUNE", "0")  # the fixed rule takes the cell kernel
    forget_plans()
    stock, ours, (x, state) = pair(case, "cuda", torch.float32)
    stock.double()
    true_state = map_tensors(torch.Tensor.double, state)
    for step in range(4):
        if step == 2:  # the first may have had no state
            monkeypatch.setattr(routing, "choose", None)
        (output, state), (truth, true_state) = ours(x, state), stock(x.double(), true_state)
        expected = map_tensors(torch.Tensor.float, (truth, true_state))
        torch.testing.assert_close((output, state), expected)
        output.zero_()  # the state is its own tensor

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = ours(x, state)
    x.neg_()
    graph.replay()
    assert_identical(replayed, ours(x, state))
    forget_plans()

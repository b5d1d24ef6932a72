"""TF32 follows the switch of the torch module that a call replaces."""

import ctypes
import itertools
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import COMPILER, TESTS, assert_identical, outcome, pair, relaid

import recurra
from recurra._core import precision
from recurra._recurrence import gemm
from recurra._recurrence.config import GRU, RNNConfig, uses_tf32
from recurra._tools.oracle.compare import without_tf32
from recurra._tools.oracle.recurrence_cases import Case

LAYER, CELL = RNNConfig(GRU, 5, 7), RNNConfig(GRU, 5, 7, single_step=True)
MODES = ["tf32", "ieee"]
# Float32 holds it. TF32 rounds it, up or down.
FINE = 1 + 3 * 2**-12
each_switch = pytest.mark.parametrize(("rnn", "matmul"), list(itertools.product(MODES, MODES)))
each_difference = pytest.mark.parametrize(("rnn", "matmul"), [MODES, MODES[::-1]])


@pytest.fixture(autouse=True)
def _restore_switches(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    with without_tf32():
        yield


def set_switches(rnn, matmul):
    torch.backends.cudnn.rnn.fp32_precision = rnn
    torch.backends.cuda.matmul.fp32_precision = matmul


def test_every_setting_has_its_own_key_and_torchs_answers(monkeypatch):
    settings, keys = list(itertools.product(MODES, MODES, [True, False], "01")), set()
    for rnn, matmul, cudnn, override in settings:
        set_switches(rnn, matmul)
        monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
        keys |= {precision.switches(), precision.switches()}
        for_cells = matmul == "tf32" and override == "1"
        for_layers = (rnn == "tf32" and override == "1") if cudnn else for_cells
        assert precision.matmul_allows_tf32() == for_cells
        assert uses_tf32(CELL, torch.float32) == for_cells
        assert uses_tf32(LAYER, torch.float32) == for_layers
        assert not uses_tf32(LAYER, torch.float64)
    assert len(keys) == len(settings)


def test_a_switch_that_is_inherited_is_seen():
    set_switches("none", "none")
    before = precision.switches()
    assert not uses_tf32(LAYER, torch.float32) and not uses_tf32(CELL, torch.float32)
    with torch.backends.flags(fp32_precision="tf32"):
        assert precision.switches() != before
        assert uses_tf32(LAYER, torch.float32) and uses_tf32(CELL, torch.float32)


class Handle(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("tf32", "products", "refuses")]


def cublas_headers():
    """A torch for CUDA brings them, and Triton the parts of the toolkit that they include."""
    if not (nvidia := find_spec("nvidia")) or not (triton := find_spec("triton")):
        return []
    folders = nvidia.submodule_search_locations
    found = [h.parent for f in folders for h in Path(f).glob("*/include/cublas_v2.h")]
    return found and [found[0], Path(triton.origin).parent / "backends" / "nvidia" / "include"]


@pytest.fixture(scope="module")
def fake_library(tmp_path_factory):
    output = tmp_path_factory.mktemp("cublas") / "fake.so"
    compiler = COMPILER
    headers = [f"-isystem{folder}" for folder in cublas_headers()]
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", *headers, *["-DREAL_HEADER"] * bool(headers)]
    subprocess.run(
        [*compiler, *flags, TESTS / "recurrence/fake_cublas.cpp", "-o", output], check=True
    )
    return ctypes.CDLL(str(output))


@pytest.fixture
def handle(fake_library, monkeypatch):
    """CPU tensors are on a device 1 that has the fake cuBLAS, while device 0 is current."""
    handle, current = Handle(), [0]

    def exchange_device(device):
        previous, current[0] = current[0], device
        return previous

    def current_handle():
        assert current == [1]
        handle.tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return ctypes.addressof(handle)

    cublas = gemm.Cublas(fake_library, 1)
    monkeypatch.setattr(gemm, "cublas_of", lambda _: cublas)
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange_device)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange_device)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentBlasHandle", current_handle, raising=False)
    yield handle
    assert current == [0]


def integers(*shape):
    """Their products are exact in any precision."""
    return torch.randint(-9, 10, shape).float()


def layouts(matrix):
    yield from (matrix, *relaid(matrix))
    yield torch.cat([matrix] * 3, 1).chunk(3, 1)[1]  # narrowed, as the reserve is
    yield torch.cat([matrix.t()] * 3, 1).chunk(3, 1)[1].t()
    yield matrix[:1].expand_as(matrix)
    yield matrix.as_strided(matrix.shape, (1, 1))
    yield torch._efficientzerotensor(matrix.shape)
    yield torch._neg_view(matrix)


@each_difference
@pytest.mark.parametrize("sizes", [(3, 4, 5), (1, 4, 5), (3, 1, 5), (3, 4, 1), (1, 1, 1)], ids=str)
def test_cublas_is_told_every_layout(handle, rnn, matmul, sizes):
    set_switches(rnn, matmul)
    rows, depth, columns = sizes
    pairs = list(
        itertools.product(layouts(integers(rows, depth)), layouts(integers(depth, columns)))
    )
    for a, b in pairs:
        expected = torch.mm(a.clone().double(), b.clone().double()).float()
        around = torch.full((rows + 2, columns + 2), torch.nan)
        assert_identical(gemm.mm(LAYER, a, b, around[1:-1, 1:-1]), expected)
        assert_identical(gemm.addmm(LAYER, a, b, around[1:-1, 1:-1]), 2 * expected)
        assert around.isfinite().sum() == rows * columns
    assert handle.products == 2 * len(pairs)


@each_switch
@pytest.mark.parametrize("product", [gemm.mm, gemm.addmm])
def test_cublas_is_called_only_where_the_switches_differ(handle, rnn, matmul, product):
    set_switches(rnn, matmul)
    a, b = torch.full((2, 1), FINE), torch.ones(1, 2)
    for config, dtype in [(CELL, torch.float32), (LAYER, torch.float64), (LAYER, torch.bfloat16)]:
        product(config, a.to(dtype), b.to(dtype), torch.zeros(2, 2, dtype=dtype))
    assert handle.products == 0
    found = product(LAYER, a, b, torch.zeros(2, 2))
    assert handle.products == (rnn != matmul)
    if rnn != matmul:
        assert (found == (1 + 2**-10 if rnn == "tf32" else FINE)).all()
        assert handle.tf32 == (matmul == "tf32")
    assert torch.backends.cuda.matmul.fp32_precision == matmul


def test_nvidias_override_leaves_the_product_to_torch(handle, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    for switches in (MODES, MODES[::-1]):
        set_switches(*switches)
        assert gemm.mm(LAYER, torch.full((1, 1), FINE), torch.ones(1, 1), torch.empty(1, 1)) == FINE
    assert handle.products == 0


@each_difference
def test_torch_takes_what_cublas_cannot(handle, rnn, matmul):
    set_switches(rnn, matmul)
    for rows, depth, columns in [(0, 2, 3), (2, 0, 3), (2, 3, 0)]:
        out = torch.full((rows, columns), torch.nan)
        gemm.mm(LAYER, torch.ones(rows, depth), torch.ones(depth, columns), out)
        assert_identical(out, torch.zeros(rows, columns))
    a, b = integers(2, 3), integers(3, 4)
    assert_identical(gemm.mm(LAYER, a, b, torch.empty(4, 2).t()), a @ b)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        gemm.mm(LAYER, a, b[:2], torch.empty(2, 4))
    assert handle.products == 0


def test_no_size_is_cut_to_32_bits():
    most = 2**31 - 1
    assert gemm._matrix((most, most), (most, 1)).leading == most
    assert gemm._matrix((1, 5), (2**40, 1)).leading == 5
    for shape, strides in [((2, 5), (most + 1, 1)), ((most + 1, 1), (1, 1))]:
        assert gemm._matrix(shape, strides) is None
        assert gemm._matrix(shape[::-1], strides[::-1]) is None


def test_an_error_of_cublas_is_raised_and_leaves_the_handle_as_it_was(handle):
    set_switches("tf32", "ieee")
    handle.refuses = True
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS_INVALID_VALUE"):
        gemm.mm(LAYER, integers(2, 2), integers(2, 2), torch.empty(2, 2))
    assert not handle.tf32


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")
def test_a_layers_products_all_reach_cublas(interpreter, handle):
    stock, ours, arguments = pair(
        Case("LSTM", proj_size=3, bidirectional=True), dtype=torch.float32
    )
    expected = outcome(stock, arguments)
    set_switches("ieee", "tf32")
    torch.testing.assert_close(outcome(ours, arguments), expected)
    assert handle.products == 2 * 5  # a direction's gates, and the gradients of x and 3 weights


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch for CUDA")
def test_torchs_own_cublas_is_found(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    cublas = gemm.cublas_of.__wrapped__(0)
    assert cublas.status_name(cublas.set_math_mode(None, 0)) == b"CUBLAS_STATUS_NOT_INITIALIZED"
    assert callable(torch._C._cuda_getCurrentBlasHandle)


@pytest.mark.gpu
@each_switch
def test_the_input_product_on_a_card(rnn, matmul):
    """With an identity for W_ih and no W_hh, the output is the input as that product read it."""
    if gemm.cublas_of(torch.zeros(1, device="cuda").get_device()) is None:
        pytest.skip("needs cuBLAS")
    set_switches(rnn, matmul)
    x = torch.full((8, 64, 256), FINE, device="cuda")
    weights = [torch.eye(256, device="cuda"), torch.zeros(256, 256, device="cuda")]

    def run():
        return recurra.functional.rnn(x, None, weights, nonlinearity="relu", bias=False)[0]

    with recurra.backend("triton"):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            eager = run()
        side.synchronize()
        with torch.cuda.graph(graph, stream=side):
            replayed = run()
    x *= 2
    graph.replay()
    assert ((eager == FINE) == (rnn == "ieee")).all() and (eager - FINE).abs().max() < 2**-10
    assert_identical(replayed, 2 * eager)
    if matmul == "ieee":  # torch's own products are as they were
        assert_identical(x @ weights[0], x)

"""The stand-in finds what docs/standin.md says that it finds, and behaves as a card would."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from standin import Unsupported
from support import assert_identical, outcome, pair

from recurra._core.routing import strategy
from recurra._tools.oracle.recurrence_cases import Case

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from standin.execution import Program  # noqa: E402

from recurra.kernels.recurrence import plain_layer  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]

RACED = Case("GRU", 2, 33, steps=4, batch=1)


def run_cooperatively():
    _, ours, arguments = pair(RACED, "cuda", torch.bfloat16)
    with strategy("cooperative"):
        return outcome(ours, arguments)


def edit_ptx(card, monkeypatch, name, pattern, replacement):
    """Of the kernel that has just been launched under that name."""
    (kernel,) = {launch.kernel for launch in card.launches if launch.name == name}
    text, count = re.subn(pattern, replacement, kernel.ptx_path.read_text())
    assert count
    monkeypatch.setattr(kernel, "program", Program(text))


def assert_found(card, what):
    findings = card.take_findings()
    assert any(what in finding for finding in findings), findings


each_pass = pytest.mark.parametrize("name", ["forward_sequence", "backward_sequence"])


def test_any_schedule_gives_the_same_bits(gpu, card):
    first, *others = (run_cooperatively() for _ in range(5))
    for other in others:
        assert_identical(other, first)
    # How often blocks had to poll depends on the order in which they ran.
    assert len({launch.counters.instructions for launch in card.launches[::2]}) > 1


@each_pass
@pytest.mark.parametrize("half", ["release", "acquire"])
def test_a_weakened_grid_barrier_is_caught_though_the_results_are_right(
    gpu, card, monkeypatch, name, half
):
    expected = run_cooperatively()
    edit_ptx(card, monkeypatch, name, rf"\.{half}\b", ".relaxed")
    assert_identical(run_cooperatively(), expected)
    assert_found(card, f"{name}: global read-after-write race between blocks")


@each_pass
def test_a_block_that_never_arrives_is_a_deadlock_and_no_hang(gpu, card, monkeypatch, name):
    run_cooperatively()
    edit_ptx(card, monkeypatch, name, r"(\.release\.[^;]*\],)[^;]*;", r"\1 0;")
    with pytest.raises(RuntimeError, match="launch failure"):
        run_cooperatively()
    assert_found(card, f"{name}: deadlock")


def test_a_stray_access_of_a_real_kernel_is_caught(gpu, card, monkeypatch):
    monkeypatch.setattr(plain_layer, "planned_mm", lambda *given: given[-1].new_empty(1))
    with pytest.raises(RuntimeError, match="launch failure"):
        run_cooperatively()
    assert_found(card, "forward_sequence: global access out of bounds")


@triton.jit(do_not_specialize=["shift"])
def copy(source, target, shift):
    """Each block copies 128 numbers, from `shift` further on."""
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(target + at, tl.load(source + at + shift))


def numbers(blocks=1, device="cuda"):
    return torch.arange(128.0 * blocks, device=device)


@pytest.mark.parametrize("shift", [-1, 1])
def test_one_number_past_either_end_is_a_stray_access(card, shift):
    with pytest.raises(RuntimeError):
        copy[(1,)](numbers(), numbers(), shift)
    assert_found(card, "global access out of bounds")


def test_a_live_tensor_that_is_no_argument_is_out_of_reach(card):
    source, target, other = numbers(), numbers(), -numbers()
    shift = (other.data_ptr() - source.data_ptr()) // 4
    copy[(1,)](source, other, shift)
    with pytest.raises(RuntimeError):
        copy[(1,)](source, target, shift)
    assert_found(card, "global access out of bounds")


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_pointer_to_another_device_is_refused(card, device):
    with pytest.raises(RuntimeError):
        copy[(1,)](numbers(device=device), numbers(), 0)
    assert_found(card, "parameter 0 points to no live tensor")


def test_warps_and_blocks_that_overwrite_each_others_input_race(card):
    x = numbers(3)
    copy[(1,)](x, x, 32)
    assert_found(card, "race between warps")
    copy[(2,)](x, x, 128)
    assert_found(card, "global write-after-read race between blocks")


def test_a_cooperative_grid_must_fit(card):
    x = numbers(133)
    copy[(132,)](x, x.clone(), 0, launch_cooperative_grid=True)
    with pytest.raises(RuntimeError, match="too many blocks"):
        copy[(133,)](x, x.clone(), 0, launch_cooperative_grid=True)
    assert_found(card, "cooperative grid of (133, 1, 1) is too large")


def test_a_launch_needs_its_own_context_and_stream(card):
    x, y, stream = numbers(), numbers(), torch.cuda.Stream(1)
    launch = copy[(1,)](x, y, 0)[(1, 1, 1)]
    with torch.cuda.device(1), pytest.raises(RuntimeError):
        launch(x, y, 0)
    assert_found(card, "another device's context")
    with pytest.raises(RuntimeError):
        launch(x, y, 0, stream=stream.cuda_stream)
    assert_found(card, "stream that is not its device's")


def test_each_thread_has_its_own_device_and_stream(card):
    def launch():
        copy[(1,)](numbers(), numbers(), 0)
        return torch.cuda.current_device()

    with torch.cuda.stream(stream := torch.cuda.Stream(1)), ThreadPoolExecutor(1) as pool:
        assert (launch(), pool.submit(launch).result()) == (1, 0)
    here, there = card.launches
    assert (here.stream, there.stream) == (stream.cuda_stream, 0)
    assert here.context != there.context and here.function != there.function
    assert {here.kernel, there.kernel} <= set(card.loaded)
    assert here.kernel.hash in {each.hash for each in card.compiled}


def test_a_launch_can_be_made_to_fail_once(card):
    card.fail_next_launch(after=1)
    copy[(1,)](numbers(), numbers(), 0)
    with pytest.raises(RuntimeError, match="too many resources"):
        copy[(1,)](numbers(), numbers(), 0)
    copy[(1,)](numbers(), numbers(), 0)
    assert len(card.launches) == 2


def test_a_graph_computes_nothing_until_it_is_replayed():
    x, total = numbers(), torch.zeros(128, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        copy[(1,)](2 * x, doubled := torch.empty_like(x), 0)
        total += doubled
        with pytest.raises(RuntimeError, match="capturing"):
            total.sum().item()
    assert not total.any() and doubled.isnan().all()
    graph.replay()
    x += 1
    graph.replay()
    assert torch.equal(total, 4 * numbers() + 2)


def test_tensors_keep_to_their_devices():
    x = torch.ones(3, requires_grad=True)
    y = x.to("cuda:1")
    (grad,) = torch.autograd.grad(y[1:].exp().sum(), y, retain_graph=True)
    y.sum().backward()
    devices = [str(t.device) for t in (x.grad, y, grad, y.new_ones(1), y.cuda(), y.cpu())]
    assert devices == ["cpu", "cuda:1", "cuda:1", "cuda:1", "cuda:0", "cpu"]
    for other in (x, x.cuda()):
        with pytest.raises(RuntimeError, match="same device"):
            y + other
    with pytest.raises(Unsupported):
        torch.cuda.mem_get_info()


def run_ptx(card, monkeypatch, body):
    """In place of `copy`'s, on four warps with 16 KiB of shared memory. %r1 is the thread."""
    x, y = numbers(), numbers()
    compiled = copy[(1,)](x, y, 0)
    text = f".entry copy()\n{{\nmov.u32 %r1, %tid.x;\n{body}\nret;\n}}"
    monkeypatch.setattr(card.launches[0].kernel, "program", Program(text))
    monkeypatch.setattr(compiled, "packed_metadata", (*compiled.packed_metadata[:2], 16 << 10))
    with card.counting() as launches:
        copy[(1,)](x, y, 0)
    return launches[0]


# Each thread stores a word, and then loads one that the next or last warp stored.
STORE = "shl.b32 %r2, %r1, 2; st.shared.b32 [%r2], %r1;"
LOAD = "xor.b32 %r3, %r2, 128; ld.shared.b32 %r4, [%r3];"
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%f1, %f2, %f3, %f4}, 0, 0, 0, 1, 1;"


@pytest.mark.parametrize(
    ("before", "guard", "after", "finding"),
    [
        (STORE, "bar.sync 0;", LOAD, "shared read-after-write race"),
        (f"{STORE} bar.sync 0; {LOAD}", "bar.sync 0;", "st.shared.b32 [%r2], -1;", "after-read"),
        (STORE, "fence.proxy.async;", f"bar.sync 0; {WGMMA}", "without fence.proxy.async"),
    ],
    ids=["read", "overwrite", "wgmma"],
)
def test_shared_memory_needs_its_barriers(card, monkeypatch, before, guard, after, finding):
    run_ptx(card, monkeypatch, before + guard + after)
    assert not card.findings
    run_ptx(card, monkeypatch, before + after)
    assert_found(card, finding)


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        ("ld.shared.b32 %r2, [global_smem+16384];", "shared access out of bounds"),
        ("ld.shared.v2.b32 {%r2, %r3}, [global_smem+4];", "misaligned shared access"),
        ("ld.param.b64 %rd1, [copy_param_0]; ld.global.b64 %rd2, [%rd1+4];", "misaligned global"),
        ("mov.b64 %rd1, 0; ld.global.b32 %r2, [%rd1];", "global access out of bounds"),
    ],
)
def test_bad_addresses(card, monkeypatch, body, finding):
    with pytest.raises(RuntimeError):
        run_ptx(card, monkeypatch, body)
    assert_found(card, finding)


@pytest.mark.parametrize(("stride", "passes"), [(0, 1), (4, 1), (8, 2), (128, 32), (124, 1)])
def test_bank_conflicts_are_counted(card, monkeypatch, stride, passes):
    launch = run_ptx(card, monkeypatch, f"mul.lo.s32 %r2, %r1, {stride}; ld.shared.b32 %r3, [%r2];")
    assert launch.counters.shared_passes == 4 * passes
    assert launch.counters.conflicts == 4 * (passes - 1)
    assert launch.passes_by_line == {4: 4 * passes}


@pytest.mark.parametrize("body", ["tanh.approx.f32 %f1, %f1;", "add.sat.s32 %r2, %r1, %r1;"])
def test_unknown_ptx_is_an_error(card, monkeypatch, body):
    with pytest.raises(NotImplementedError, match=body.split()[0]):
        run_ptx(card, monkeypatch, body)


def test_a_finding_fails_a_test_that_passes_otherwise(_standin, card):
    next(call := _standin.pytest_runtest_call())
    copy[(1,)](x := numbers(2), x, 32)
    with pytest.raises(pytest.fail.Exception, match=r"copy: global .* race between warps"):
        call.send(None)

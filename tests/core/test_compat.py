"""torch's private names: only _compat.py has them, and each does what recurra takes it to do."""

import ast
import inspect
from contextlib import nullcontext

import pytest
import torch
from support import TESTS
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import BaseTorchDispatchMode

from recurra import _compat

OBJECTS = (torch.ones(1), torch.nn.LSTM(1, 1), torch.nn.MultiheadAttention(1, 1))
MODULES = (torch, torch._C, torch.cuda, torch.cpu, torch.jit, torch.nn.functional, forward_ad)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(path, known):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and node.attr in known:
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{a.name}".strip(".") for a in node.names)
            yield from (n for n in names if n.startswith("torch") and "._" in n)


def test_no_other_file_has_one():
    owners = (*OBJECTS, *MODULES, torch.autograd.profiler)
    known = {name for owner in owners for name in dir(owner) if is_private(name)}
    files = [path for top in ("python", "kernels") for path in TESTS.parent.glob(f"{top}/**/*.py")]
    found = {path: names for path in files if (names := set(private_uses(path, known)))}
    assert {path.name for path in found} == {"_compat.py"}, found


def test_each_is_tried_here():
    source = inspect.getsource(inspect.getmodule(test_each_is_tried_here))
    body = ast.parse(inspect.getsource(_compat)).body
    names = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    names += [node.targets[0].id for node in body if isinstance(node, ast.Assign)]
    names += [node.target.id for node in body if isinstance(node, ast.AnnAssign)]
    assert len(names) > 20 and not [name for name in names if f"_compat.{name}" not in source]


def inside(context):
    def run(question):
        with context():
            return question()

    return run


def during(record):
    def run(question):
        answers = []
        record(lambda x: answers.append(question()) or x + 1)(torch.ones(2))
        return answers[0]

    return run


def deterministically(question):
    torch.use_deterministic_algorithms(True)
    try:
        return question()
    finally:
        torch.use_deterministic_algorithms(False)


QUESTIONS = {
    "transforms": (_compat.are_transforms_active, during(torch.vmap)),
    "dispatch mode": (_compat.dispatch_mode_count, inside(BaseTorchDispatchMode)),
    "dual level": (lambda: _compat.dual_level() >= 0, inside(forward_ad.dual_level)),
    "autocast": (_compat.is_any_autocast_enabled, inside(lambda: torch.autocast("cpu"))),
    "deterministic": (_compat.is_deterministic, deterministically),
    "function mode": (_compat.is_function_mode_enabled, inside(BaseTorchFunctionMode)),
    "trace": (_compat.is_jit_tracing, during(lambda f: lambda x: torch.jit.trace(f, x))),
    "profiler": (_compat.is_profiling, inside(torch.autograd.profiler.profile)),
    "pre-dispatch": (_compat.is_pre_dispatch, during(lambda f: make_fx(f, pre_dispatch=True))),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", QUESTIONS)
def test_a_mode_shows_only_while_it_is_on(name):
    question, switched_on = QUESTIONS[name]
    assert switched_on(question) and not inside(nullcontext)(question)


def test_switches_and_hardware(monkeypatch):
    for value in ("tf32", "ieee"):
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", value)
        monkeypatch.setattr(torch.backends.cudnn, "enabled", value == "tf32")
        assert _compat.fp32_precision("cuda", "rnn") == value
        assert _compat.is_cudnn_enabled() == (value == "tf32")
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    assert _compat.has_avx512_bfloat16() in (False, avx512)
    assert _compat.native_library().torch_parallel_for


def test_contexts():
    x = torch.ones(2, 2, requires_grad=True)
    with _compat.below_autograd():
        assert not (x + 1).requires_grad
    with torch.autocast("cpu"), _compat.disable_autocast():
        assert (x @ x).dtype == torch.float32
    with torch.autograd.profiler.profile() as profile, _compat.profiler_event("ours", [x]):
        pass
    assert "ours" in [event.name for event in profile.function_events]
    is_traced = _compat.disable_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    assert not torch.compile(lambda x: (x + 1, is_traced()), backend="eager")(x)[1]


def test_tensors():
    x = torch.ones(2)
    assert _compat.has_storage(x)
    torch.vmap(lambda row: pytest.fail() if _compat.has_storage(row) else row)(x)
    assert _compat.is_zero_tensor(torch._efficientzerotensor(2)) and not _compat.is_zero_tensor(x)
    assert str(_compat.optional_tensor_type()) == "Optional[Tensor]"

    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x.requires_grad_()
    assert torch.autograd.grad(_compat.plain_apply(Doubled)(x).sum(), x)[0].tolist() == [2, 2]


def test_an_ops_call_can_be_wrapped():
    library = torch.library.Library("recurra_test", "DEF")
    library.define("same(int number) -> int")
    _compat.wrap_call(op := torch.ops.recurra_test.same.default, lambda call, n: call(n) + 1)
    library.impl("same", lambda number: number, "CompositeExplicitAutograd")
    assert op(3) == 4


def test_modules():
    lstm, cell = torch.nn.LSTM(2, 3), torch.nn.GRUCell(2, 3)
    lstm.weight_hh_l0 = torch.nn.Parameter(torch.ones(12, 3))
    assert _compat.layer_weights(lstm)[1] is lstm.weight_hh_l0
    assert _compat.registered_parameter(cell, "bias_ih") is _compat.cell_weights(cell)[2]
    parametrize.register_parametrization(cell, "bias_ih", torch.nn.Tanh())
    assert _compat.registered_parameter(cell, "bias_ih") is None
    assert torch.equal(_compat.cell_weights(cell)[2], cell.bias_ih)
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        assert not _compat.has_hooks(cell)
        with getattr(cell, f"register_{kind}_hook")(print):
            assert _compat.has_hooks(cell)

    assert _compat.has_joint_projection(torch.nn.MultiheadAttention(2, 1))
    assert not _compat.has_joint_projection(torch.nn.MultiheadAttention(2, 1, kdim=3))
    with pytest.raises(AssertionError, match="key"):
        _compat.check_multihead_shapes(torch.ones(1, 1, 2), *[torch.ones(2)] * 2, None, None, 1)


@pytest.mark.gpu
@pytest.mark.standin
def test_cuda():
    assert _compat.cuda_device() == torch.cuda.current_device()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _compat.cuda_stream(0) == stream.cuda_stream


@pytest.mark.skipif(not torch.version.cuda or not torch.cuda.is_available(), reason="needs cuBLAS")
@pytest.mark.gpu
def test_cublas():
    previous = _compat.exchange_cuda_device(0)
    assert _compat.cublas_handle() == torch.cuda.current_blas_handle()
    _compat.restore_cuda_device(previous)
    assert torch.cuda.current_device() == previous

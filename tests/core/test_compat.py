"""torch's private names: only _compat.py has them, and each does what recurra takes it to do."""

import ast
import inspect
from contextlib import nullcontext

import pytest
import torch
from support import TESTS
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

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
    "flops": (_compat.is_counting_flops, inside(lambda: FlopCounterMode(display=False))),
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
    assert _compat.has_amx() in (False, avx512)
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


def test_an_aten_op_can_be_replaced_and_still_reached():
    op, x = torch.ops.aten.rnn_relu_cell.default, torch.ones(1, 1)
    library = torch.library.Library("aten", "IMPL")
    library.impl(op, lambda *given: -_compat.call_composite(op, *given), "AutogradCPU")
    assert _compat.variable_functions.rnn_relu_cell(x, x, x, x) == -2
    with torch._dispatch.python.enable_python_dispatcher():
        assert op(x, x, x, x) == -2
        _compat.destroy_library(library, [op])
        assert op(x, x, x, x) == 2


def test_dispatch_keys():
    for device in ("cpu", "meta"):
        keys = torch._C._dispatch_keys(torch.ones(1, device=device))
        below, is_dense = _compat.keys_below_backend_select(keys)
        assert is_dense == (device == "cpu") and "Autograd" not in str(below)


def opaque(x):
    return x + torch.compiler.is_dynamo_compiling()


@pytest.mark.filterwarnings("ignore")
def test_a_function_can_be_hidden_from_the_compilers():
    def calling(x):
        return opaque(x)

    _compat.stand_for_op(opaque, "aten::neg")
    assert torch.jit.script(calling)(torch.ones(())) == -1
    for callees in (False, True):
        torch._dynamo.reset()
        _compat.skip_frames(calling, callees)
        assert torch.compile(calling, backend="eager")(torch.ones(())) == 2 - callees


def test_lowering_is_told_from_other_tracing():
    seen = []
    library = torch.library.Library("recurra_lowering", "DEF")
    library.define("noting(Tensor x) -> Tensor")
    library.impl(
        "noting",
        lambda x: seen.append(_compat.is_lowering_to_core_aten()) or x + 1,
        "CompositeImplicitAutograd",
    )

    class Noting(torch.nn.Module):
        def forward(self, x):
            return torch.ops.recurra_lowering.noting(x)

    program = torch.export.export(Noting(), (torch.ones(1),))
    make_fx(Noting())(torch.ones(1))
    assert seen and not any(seen)
    program.run_decompositions()
    assert any(seen)


def test_torchs_modules_can_be_given_short_cuts():
    layer, cell, x = torch.nn.GRU(1, 1), torch.nn.GRUCell(1, 1), torch.ones(1, 1)
    table, weights, names = (vars(layer)[name] for name in _compat.MODULE_TABLES)
    assert table is _compat.parameters_of(layer) and table == dict(layer.named_parameters())
    assert (names, weights) == (list(table), list(table.values()))
    with _compat.offer_calls(torch.nn.GRUCell, lambda *given: given), torch.no_grad():
        assert cell(x, x)[0] is cell
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: "hooked"):
            assert cell(x, x) == "hooked"

    class Doubling(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    _compat.intercept_fx(Doubling, lambda module, usual, x: -usual(x))
    model = torch.nn.Sequential(Doubling())
    assert (model(x), torch.fx.symbolic_trace(model)(x)) == (2, -2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: prune.l1_unstructured(m, "weight", 0.5),
        torch.nn.utils.weight_norm,
        torch.nn.utils.spectral_norm,
        torch.nn.utils.parametrizations.weight_norm,
    ],
)
def test_a_computed_weight_can_become_a_parameter(wrap):
    module, x = wrap(torch.nn.Linear(3, 2)).eval(), torch.ones(3)
    expected = module(x)
    _compat.bake_weights(module)
    assert type(module) is torch.nn.Linear and set(module.state_dict()) == {"weight", "bias"}
    torch.testing.assert_close(module(x), expected)


def test_a_module_can_keep_state_of_its_own():
    class Keeping(_compat.WithOwnState, _compat.WithoutFlatWeights, torch.nn.GRU):
        def _own_move(self, convert):
            self.kept = convert(torch.ones(1))

        def _own_state(self):
            return {"kept": self.kept}

        def _own_load(self, state, prefix, missing, errors):
            self.kept = state.pop(prefix + "kept")
            missing.append("lost")

    layer, x = torch.nn.GRU(1, 1), torch.ones(1, 1).double()
    expected, layer.__class__ = layer.double()(x), Keeping
    assert layer._drop_flat_weights() == list(dict(layer.named_parameters()))
    state = layer.double().state_dict()
    assert state["kept"].dtype == torch.float64 and torch.equal(layer(x)[0], expected[0])
    assert tuple(layer.load_state_dict(state | {"kept": 7}, False)) == (["lost"], [])
    assert layer.kept == 7


def test_tensors_can_be_made_from_c_and_their_users_counted():
    codes, *addresses = _compat.tensor_makers([torch.float32, torch.float64])
    assert len(set(codes)) == 2 and all(addresses)
    storage = torch.UntypedStorage(8)
    alone, tensor = _compat.storage_users(storage), torch.empty(0).set_(storage)
    assert _compat.storage_users(storage) == alone + 1
    del tensor
    assert _compat.storage_users(storage) == alone


def test_a_node_can_see_and_steer_its_backward_pass():
    x, y = (torch.ones(1, requires_grad=True) for _ in range(2))
    early, late, unused, seen = x * 2, x * 3, y * 2, []

    def note(_):
        seen.append((_compat.will_run(late.grad_fn), _compat.will_run(unused.grad_fn)))
        seen.append(_compat.backward_pass_id() >= 0)
        _compat.after_backward_pass(lambda: seen.append("done"))

    early.register_hook(note)
    late.register_hook(lambda _: seen.append("late"))
    _compat.run_first(early.grad_fn)
    torch.autograd.grad(early + late + unused, x)
    assert seen == [(True, False), True, "late", "done"] and _compat.backward_pass_id() == -1


def test_subclasses_and_versions():
    from torch.nn.utils._expanded_weights import ExpandedWeight

    class Tagged(torch.Tensor):
        pass

    x = torch.ones(2)
    assert _compat.base_of(x) is None and _compat.base_of(x[0]) is x
    assert _compat.version_of(x) + 1 == _compat.version_of(x.add_(1))
    with _compat.disable_subclasses():
        assert type(x.as_subclass(Tagged) + 1) is torch.Tensor
    assert not _compat.has_expanded_weight([x])
    assert _compat.has_expanded_weight([x, ExpandedWeight(x.requires_grad_(), 1, "sum")])
    schema = getattr(torch.ops.aten, _compat.encoder_layer_op.__name__).default._schema
    assert [argument.name for argument in schema.arguments][18:] == ["mask", "mask_type"]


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

    cell.register_buffer("absent", None)
    assert _compat.buffers_of(cell) == {"absent": None}
    assert _compat.has_joint_projection(torch.nn.MultiheadAttention(2, 1))
    assert not _compat.has_joint_projection(torch.nn.MultiheadAttention(2, 1, kdim=3))
    with pytest.raises(AssertionError, match="key"):
        _compat.check_multihead_shapes(torch.ones(1, 1, 2), *[torch.ones(2)] * 2, None, None, 1)


def test_what_a_trace_of_a_cell_asks():
    x, seen = torch.ones(2), []

    class Watching(_compat.DispatchMode):
        def __torch_dispatch__(self, op, types, args, keywords=None):
            seen.append(_compat.written_arguments(op, args, keywords or {}))
            return op(*args, **keywords or {})

    with Watching():
        torch.add(x.neg_(), 1)
    assert seen == [[x], []] and not hasattr(Watching.__torch_dispatch__, "__wrapped__")
    assert (
        _compat.storage_identity(x)
        == _compat.storage_identity(x[1:])
        != _compat.storage_identity(x + 1)
    )
    assert {"cls", "args", "kwargs"} <= set(_compat.function_apply_code.co_varnames)

    linear = torch.nn.Linear(2, 2)
    tables, common = _compat.module_internals(linear)
    assert (
        list(map(list, tables)) == [["weight", "bias"], [], []]
        and common == _compat._MODULE_INTERNALS
    )
    assert vars(linear).keys() - common == {"training", "in_features", "out_features"}
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert "has a hook" in _compat.unfusable_module(linear)
    assert not _compat.unfusable_module(linear)


def test_a_constant_to_dynamo_with_a_guard_of_its_own():
    gains = [2]

    @_compat.constant_to_dynamo
    def gain():
        _compat.add_dynamo_guard(lambda seen=gains[0]: gains[0] == seen, "the same gain")
        return gains[0]

    compiled = torch.compile(lambda x: x * gain(), backend="eager", fullgraph=True)
    for gains[0] in (2, 3):
        assert compiled(torch.ones(())) == gains[0]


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

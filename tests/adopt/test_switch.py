"""enable, disable and the report."""

import copy
import io
import itertools
import os
import pickle
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import SMALL, TESTS, assert_identical, assert_same, each_case, outcome, python
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_structure
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import recurra
from recurra._adopt import switch, tally
from recurra._core import extension, routing
from recurra._recurrence import losses, stock
from recurra._tools.benchmarks.measure import measure
from recurra._tools.benchmarks.recurrence import RecurrentRow
from recurra._tools.oracle.compare import Oracle
from recurra._tools.oracle.recurrence_cases import Case
from recurra._tools.oracle.results import leaves, map_tensors

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:LSTM with proj")
KERNEL = f"cpu kernel ({extension.selected_instruction_set()})"
CASES = [
    *SMALL,
    Case("LSTM", num_layers=2, bias=False, batch_first=True),
    Case("GRU", bidirectional=True, lengths=(1, 3, 2)),
    Case("RNN", lengths=(2, 2, 1)),
    Case("RNNCell", relu=True, bias=False),
]


@pytest.fixture(autouse=True)
def _off_afterwards():
    yield
    recurra.disable()


def stock_and_arguments(case, dtype=torch.float64, device="cpu"):
    arguments = map_tensors(lambda t: t.to(device).requires_grad_(), case.arguments(dtype))
    return case.stock_module(dtype).to(device), arguments


def rows(on):
    return [" ".join(line.split()) for line in on.report().splitlines()[2:]]


def ran_on_kernel(on):
    return bool(rows(on)) and all(row.endswith(KERNEL) for row in rows(on))


def state_of_torch():
    tables = [torch._C._dispatch_dump_table(f"aten::{op.name}") for op in stock.OPS]
    classes = (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell, torch._VF)
    return tables, [dict(vars(kind)) for kind in classes]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.cell = nn.LSTM(3, 4, batch_first=True), nn.GRUCell(4, 2)

    def forward(self, x):
        return self.cell(self.layer(x)[0][:, -1])


@each_case(CASES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("way", ["shortcut", "dispatcher"])
def test_results_gradients_and_layout_are_torchs(case, mode, way):
    module, arguments = stock_and_arguments(case)

    def run():
        with mode():
            return outcome(module, arguments) if mode is torch.enable_grad else module(*arguments)

    expected = run()
    # Under a function mode, a call goes by way of the dispatcher.
    around = torch.device("cpu") if way == "dispatcher" else nullcontext()
    with recurra.enable() as on, recurra.backend("cpu"), around:
        found = [run(), run()][1]
    assert_same(found, expected)
    assert tree_structure(found) == tree_structure(expected)
    assert leaves(found)[0].stride() == leaves(expected)[0].stride()
    assert ran_on_kernel(on) and len(rows(on)) == 1 and " 2 " in rows(on)[0]


@pytest.mark.gpu
@pytest.mark.standin
@pytest.mark.parametrize("tuned", ["triton", "stock"])
def test_on_a_gpu(tuned, monkeypatch):
    from recurra._core.autotune import picking

    # The stand-in's own function mode would send the call to the dispatcher as a CPU's.
    monkeypatch.setattr("recurra._adopt.entries.has_torch_function", lambda _: False)
    monkeypatch.setenv("RECURRA_TUNE", "0")
    if tuned == "stock":
        monkeypatch.setattr(picking, "pick", lambda _, trial, *__: trial.route("stock", False))
    module, arguments = stock_and_arguments(Case("GRUCell"), torch.float32, "cuda")
    expected = outcome(module, arguments)
    forced = recurra.backend("triton") if tuned == "triton" else nullcontext()
    with recurra.enable() as on, forced:
        torch.testing.assert_close(outcome(module, arguments), expected, rtol=1e-3, atol=1e-3)
    assert "cuda:0" in rows(on)[0] and tuned in rows(on)[0]


def test_cuda_has_its_kernels_in_the_dispatcher():
    def has_kernels():
        pairs = itertools.product(stock.OPS, ("AutogradCUDA", "BackendSelect"))
        return {
            op.overload.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key))
            for op, key in pairs
        }

    with recurra.enable():
        assert has_kernels() == {True}
    assert has_kernels() == {False}


def test_dropout_between_layers_draws_torchs_masks():
    module, x = nn.GRU(3, 4, 3, dropout=0.5).double(), torch.randn(5, 2, 3).double()
    for grad in (False, True):
        found = []
        for around in (nullcontext, recurra.enable):
            torch.manual_seed(1)
            with around(), torch.set_grad_enabled(grad):
                found.append(module(x))
        assert_same(*found)


def test_subclasses_copies_and_direct_calls_are_reached():
    class Residual(nn.GRU):
        def forward(self, x):
            return x + super().forward(x)[0]

    module, x = Residual(3, 3), torch.randn(4, 2, 3)
    weights, h = list(module.parameters()), torch.zeros(1, 2, 3)
    calls = [
        lambda: copy.deepcopy(module)(x),
        lambda: torch.gru(x, h, weights, True, 1, 0.0, False, False, False),
        lambda: torch._VF.gru_cell(x[0], h[0], w_ih=weights[0], w_hh=weights[1]),
        lambda: torch.ops.aten.gru_cell(x[0], h[0], *weights),
    ]
    for call in calls:
        expected = call()
        with recurra.enable() as on:
            torch.testing.assert_close(call(), expected)
        assert ran_on_kernel(on)


def test_a_program_that_is_all_in_inference_mode_is_reached():
    with torch.inference_mode(), recurra.enable() as on:
        x = torch.randn(3, 3)
        torch.rnn_tanh_cell(x, x, x, x)
    assert ran_on_kernel(on)


def test_no_module_is_touched():
    model = Model()
    before = pickle.dumps(model)
    with recurra.enable():
        model(torch.randn(2, 5, 3))
        assert b"recurra" not in pickle.dumps(model) and len(pickle.dumps(model)) == len(before)


RECORDERS = {
    "script": lambda model, x: torch.jit.script(model),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.script(model)),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RECORDERS)
@pytest.mark.parametrize("made_under_it", [False, True])
def test_recorded_programs_run_on_recurra_and_do_not_need_it(name, made_under_it):
    class Fresh(Model):  # TorchScript compiles a class once
        pass

    model, x = Fresh().eval(), torch.randn(2, 5, 3)
    expected = model(x)
    with recurra.enable() if made_under_it else nullcontext():
        program = RECORDERS[name](model, x)
    with recurra.enable() as on:
        for _ in range(3):  # TorchScript optimises after two runs
            torch.testing.assert_close(program(x), expected)
    assert ran_on_kernel(on) and len(rows(on)) == (
        1 if name == "trace" else 2
    )  # it splits up a cell
    if isinstance(program, torch.jit.ScriptModule):
        torch.jit.save(program, file := io.BytesIO())
        assert "aten::lstm" in str(program.inlined_graph) and b"recurra::" not in file.getvalue()
        program = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_identical(program(x), expected)


@pytest.mark.filterwarnings("ignore")
def test_compilers_see_what_they_would_without_it():
    model, x = Model().eval(), torch.randn(2, 5, 3)

    def graphs():
        program, seen = torch.export.export(model, (x,)), []
        torch._dynamo.reset()

        def recording(graph, inputs):
            seen.append(graph.code)
            return make_boxed_func(graph)

        backend = aot_autograd(fw_compiler=recording)
        cell, y = (
            torch.compile(lambda y: model.cell(y), backend=backend, fullgraph=True),
            x[0, :4].T,
        )
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with mode():
                torch.testing.assert_close(cell(y), model.cell(y))
        assert len(seen) > 1
        return seen, program.graph_module.code, program.run_decompositions().graph_module.code

    expected = graphs()
    with recurra.enable():
        assert graphs() == expected
    assert graphs() == expected


@pytest.mark.filterwarnings("ignore")
def test_a_layer_that_dynamo_leaves_to_eager_runs_on_recurra():
    model, x = Model(), torch.randn(2, 5, 3)
    torch._dynamo.reset()
    with torch._dynamo.config.patch(allow_rnn=False), recurra.enable() as on:
        torch.compile(model, backend="aot_eager")(x)
    assert any(row.startswith("LSTM 3>4") and row.endswith(KERNEL) for row in rows(on))


class Tagged(torch.Tensor):
    pass


def with_tangent(module, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))[0]))


def counted(module, x):
    with FlopCounterMode(display=False) as counter:
        return module(x)[0], torch.tensor(counter.get_total_flops())


HANDOFFS = {
    "no kernel for torch.complex64": lambda m, x: m.to(torch.complex64)(x.to(torch.complex64)),
    "a torch.func transform": lambda m, x: torch.func.grad(lambda y: m(y)[0].sum())(x),
    "forward-mode": with_tangent,
    "dispatch mode": counted,
    "Tagged is a tensor subclass": lambda m, x: m(x.as_subclass(Tagged)),
    "it is empty": lambda m, x: m(x[:, :0]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reason", HANDOFFS)
def test_what_recurra_cannot_run_goes_to_torch(reason):
    module, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    expected = HANDOFFS[reason](module, x)
    with recurra.enable() as on:
        found = HANDOFFS[reason](module, x)
    assert_identical(found, expected)
    assert list(map(type, leaves(found))) == list(map(type, leaves(expected)))
    assert len(rows(on)) == 1 and "stock torch: " in rows(on)[0] and reason in rows(on)[0]


def test_a_forced_backend_raises_rather_than_hands_off():
    refusal = pytest.raises(RuntimeError, match="cannot run this call: Tagged")
    with recurra.enable(), recurra.backend("cpu"), refusal:
        nn.GRU(3, 4)(torch.randn(2, 3).as_subclass(Tagged))


def test_fake_and_meta_tensors_belong_to_torch():
    with recurra.enable():
        with torch._subclasses.FakeTensorMode():
            assert Model()(torch.randn(2, 5, 3)).shape == (2, 2)
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                assert Model().to("meta")(torch.randn(2, 5, 3, device="meta")).is_meta


def test_a_function_mode_still_sees_the_op():
    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), named=None):
            seen.append(function)
            return function(*arguments, **named or {})

    seen, cell, x = [], nn.GRUCell(3, 3), torch.randn(2, 3)
    with recurra.enable(), torch.no_grad(), Noting():
        cell(x, x)
    assert torch.gru_cell in seen


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("converted", [False, True])
def test_what_torch_runs_faster_goes_to_torch(grad, converted, monkeypatch):
    monkeypatch.setattr(losses, "HAS_AMX", True)
    for module, x, reason in [
        (nn.RNNCell(256, 256), torch.randn(128, 256), "its GEMM is faster"),
        (nn.LSTM(4, 128).bfloat16(), torch.randn(2, 16, 4).bfloat16(), "AMX"),
    ]:
        with torch.set_grad_enabled(grad):
            expected = module(x)
            with recurra.enable() as on:
                ours = recurra.convert(module) if converted else module
                assert_identical(ours(x), expected)
                assert converted or reason in on.report()
                assert reason in recurra.explain(ours, x)
                assert KERNEL in recurra.explain(ours, x[..., :3, :])
                with recurra.backend("cpu"):
                    assert kernel_runs(partial(ours, x))
                    with recurra.enable() as forced:
                        ours(x)
                    assert converted or ran_on_kernel(forced)


def answer(call):
    try:
        return [(part.dtype, part.shape) for part in leaves(call())]
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("grad", [False, True])
def test_errors_are_torchs(grad):
    x, h, c = torch.randn(2, 3), torch.randn(2, 4), torch.randn(2, 4)
    lstm, gru, layer = nn.LSTMCell(3, 4), nn.GRUCell(3, 4), nn.GRU(3, 4)
    weights, w = list(layer.parameters()), list(lstm.parameters())
    settings = (True, 1, 0.0, True, False, False)
    calls = [
        lambda: gru(x[:, :2], h),
        lambda: gru(x, h[:1]),
        lambda: gru(x, h[:, :3]),
        lambda: gru(x.double(), h),
        lambda: gru(x.long(), h),
        lambda: gru(x, (h, c)),
        lambda: lstm(x, (h, c, c)),
        lambda: lstm(x, (h, c[:, :2])),
        lambda: lstm(x, h),
        lambda: layer(x[:0, None]),
        lambda: layer(x[None], h[None].double()),
        lambda: torch._VF.lstm_cell(x, (h, None), *w),
        lambda: torch._VF.lstm_cell(x[0], (h[0], c[0]), *w),
        lambda: torch._VF.gru_cell(x, None, *weights),
        lambda: torch._VF.gru_cell(x, h, weights[0], "weight"),
        lambda: torch._VF.gru(x[None], h[None], weights[:3], *settings),
        lambda: torch._VF.gru(x[None], h[None], weights, 1, *settings[1:]),
        lambda: torch._VF.gru(x, h, weights, *settings),
    ]
    with torch.set_grad_enabled(grad):
        expected = [answer(call) for call in calls]
        with recurra.enable():
            assert [answer(call) for call in calls] == expected
    assert sum(isinstance(each, tuple) for each in expected) >= len(calls) - 2


@each_case(CASES)
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_the_dtypes_are_torchs(case, narrow):
    module, (x, state) = stock_and_arguments(case, torch.float32)
    fused = 0
    for dtypes in itertools.product([torch.float32, narrow], repeat=2):
        given = [
            map_tensors(lambda t, d=d: t.to(d), a) for a, d in zip((x, state), dtypes, strict=True)
        ]
        with torch.autocast("cpu", narrow):
            expected = answer(lambda given=given: module(*given))
            with recurra.enable() as on:
                found = answer(lambda given=given: module(*given))
            if isinstance(expected, list):
                assert found == expected
                with recurra.enable():
                    ours = module(*given)
                torch.testing.assert_close(leaves(ours), leaves(module(*given)), rtol=0, atol=0.05)
        fused += ran_on_kernel(on)
    assert fused


def test_torchs_own_samples_and_error_cases():
    pytest.importorskip("expecttest")
    assert "6 modules" in python(TESTS / "scripts" / "torch_samples.py", "enable").stdout


def test_hooks_and_replaced_weights_and_methods_keep_their_effect():
    x = torch.randn(2, 3)

    def shifted(cell):
        cell.forward = lambda *given: nn.GRUCell.forward(cell, *given) + 1

    changes = [
        lambda cell: cell.register_forward_hook(lambda module, given, result: result + 1),
        lambda cell: cell.register_forward_pre_hook(lambda module, given: (2 * given[0], given[1])),
        lambda cell: prune.l1_unstructured(cell, "weight_hh", 0.5),
        lambda cell: parametrizations.weight_norm(cell, "weight_ih"),
        shifted,
    ]
    for change in changes:
        change(cell := nn.GRUCell(3, 3))
        with torch.no_grad():
            expected = cell(x, x)
            with recurra.enable() as on:
                torch.testing.assert_close(cell(x, x), expected)
        assert ran_on_kernel(on)

    layer = nn.GRU(3, 3)
    other = {name: torch.randn_like(weight) for name, weight in layer.named_parameters()}
    x = (x[None], x[None])
    expected = [torch.func.functional_call(layer, other, x), layer(*x)]
    with recurra.enable(), torch.no_grad():
        torch.testing.assert_close(
            [torch.func.functional_call(layer, other, x), layer(*x)], expected
        )


@pytest.mark.parametrize(
    "parametrized", [parametrizations.weight_norm, parametrizations.spectral_norm]
)
def test_a_weight_that_was_assigned_and_then_parametrized_is_not_stale(parametrized):
    def trained():
        torch.manual_seed(0)
        layer = nn.GRU(4, 4).double()
        layer.weight_hh_l0 = nn.Parameter(torch.randn(12, 4).double())
        parametrized(layer, "weight_hh_l0")
        return [outcome(layer, [torch.randn(5, 2, 4).double()]) for _ in range(2)]

    expected = trained()
    with recurra.enable():
        assert_same(trained(), expected)


def test_checkpointing_and_double_backward():
    model, x = Model().double(), torch.randn(2, 3, 3).double().requires_grad_()

    def penalty():
        (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        total = grad.square().sum() + checkpoint(model, x, use_reentrant=False).sum()
        return torch.autograd.grad(total, list(model.parameters()))

    expected = penalty()
    with recurra.enable():
        assert_same(penalty(), expected)


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN, nn.GRUCell, nn.RNNCell])
def test_what_torch_does_not_save_may_be_edited_in_place(kind):
    is_cell = issubclass(kind, nn.RNNCellBase)
    module = (
        kind(3, 3).requires_grad_(False) if is_cell else kind(3, 3, batch_first=True)
    ).double()
    leaf = torch.randn(4, 2, 3).double().requires_grad_()

    def gradient():
        x, h = leaf + 1, leaf[0] + 1
        if is_cell:
            total = module(row := x[0].clone(), h).sum()
            row.zero_(), h.zero_()
        else:
            x += module(x)[0]
            total = x.sin().sum()
        return torch.autograd.grad(total, leaf)

    expected = gradient()
    with recurra.enable() as on:
        assert_same(gradient(), expected)
    assert ran_on_kernel(on)


def test_a_backward_pass_may_come_after_the_block():
    model, x = Model().double(), torch.randn(2, 3, 3).double().requires_grad_()
    with recurra.enable():
        output = model(x)
    assert_same(*(torch.autograd.grad(y.sum(), x) for y in (output, model(x))))


# The switch itself


def test_nesting_and_exceptions_leave_torch_as_it_was():
    before = state_of_torch()
    with pytest.raises(KeyError), recurra.enable():
        during = state_of_torch()
        with recurra.enable():
            pass
        assert state_of_torch() == during != before
        raise KeyError
    assert state_of_torch() == before

    recurra.enable()
    with recurra.enable() as inner:
        pass
    assert switch.is_on()
    with inner:  # again
        recurra.disable()
        assert state_of_torch() == before
        recurra.enable()
    assert switch.is_on()
    recurra.disable()
    recurra.disable()
    assert state_of_torch() == before


def test_disable_outlasts_a_pause():
    with recurra.enable():
        with switch.paused():
            recurra.disable()
        assert not switch.is_on()


def test_a_shortcut_that_was_kept_is_off_too():
    with recurra.enable():
        kept = torch._VF.gru_cell
    x, seen = torch.randn(2, 3), []
    with routing.observe(lambda *call: seen.append(call)):
        assert kept(x, x, *nn.GRUCell(3, 3).parameters()).shape == (2, 3) and not seen


def test_threads_and_forks():
    assert "as it was" in python(TESTS / "scripts" / "switch_under_load.py").stdout


def test_one_threads_block_does_not_end_anothers():
    first = recurra.enable()
    (thread := threading.Thread(target=lambda: recurra.enable().__exit__())).start()
    thread.join()
    assert switch.is_on()
    first.__exit__()
    assert not switch.is_on()


# What must stay stock


def kernel_runs(call):
    with torch.profiler.profile() as profile:
        call()
    return sum(event.name.startswith("recurra::") for event in profile.events())


def test_the_oracle_and_the_autotuners_candidate_are_stock_torch():
    case, x = Case("LSTM"), torch.randn(3, 2, 5)
    row = RecurrentRow("", "", "GRU", 5, 4, 3, 2)
    given = (row.config(), x, None, None, list(row.build().parameters()), stock.Masks())
    with recurra.enable() as on:
        assert not kernel_runs(lambda: Oracle.of(case, torch.float32))
        assert not kernel_runs(lambda: stock.forward(*given))
        assert not rows(on) and kernel_runs(lambda: row.build()(x)) and ran_on_kernel(on)


def test_the_benchmarks_peer_is_stock_torch(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "recurra._tools.timing._burst",
        lambda call, seconds: seen.append((kernel_runs(call) > 0, switch.is_on())) or [1.0] * 3,
    )
    row = RecurrentRow("", "", "GRU", 5, 4, 3, 2, peers=False)
    with recurra.enable():
        entry = measure(row, torch.device("cpu"), torch.float32, 0.01, False, False, enabled=True)
        assert switch.is_on()
    assert list(entry["ms"]) == ["recurra", "torch", "enabled"]
    assert seen[:3] == [(True, False), (False, False), (True, True)]


# The report


def test_the_report_has_each_shapes_calls_time_and_kernel(monkeypatch):
    clock = itertools.count()  # a millisecond for each reading
    monkeypatch.setattr("recurra._adopt.entries.perf_counter", lambda: next(clock) / 1e3)
    layer, x = nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), torch.randn(5, 2, 3)
    with recurra.enable() as outer, torch.no_grad():
        assert "no call" in outer.report()
        layer(x)
        with recurra.enable() as inner:
            layer(x), layer(x), layer(pack_padded_sequence(x, [5, 3]))
        layer(x)
    layer(x)
    name = "biLSTM 3>4 proj 2 x2"
    packed = f"{name} packed [8, 3] float32 cpu off 1 1.00 {KERNEL}"
    assert rows(inner) == [f"{name} [5, 2, 3] float32 cpu off 2 2.00 {KERNEL}", packed]
    assert rows(outer) == [f"{name} [5, 2, 3] float32 cpu off 4 4.00 {KERNEL}", packed]


def test_the_report_is_bounded(monkeypatch):
    monkeypatch.setattr(tally, "MOST_SHAPES", 3)
    layer = nn.GRU(1, 1)
    with recurra.enable() as on, torch.no_grad():
        for length in (*range(1, 9), 8):
            layer(torch.ones(length, 1))
    assert len(rows(on)) == 4 and any(row.startswith("(other shapes) 6 ") for row in rows(on))


def test_explain_knows_the_switch():
    model = Model()
    with recurra.enable():
        assert recurra.explain(model, torch.randn(2, 5, 3)).count(KERNEL) == 2
    assert not model.layer._forward_hooks and not model.cell._forward_pre_hooks


def test_without_the_extension_torch_runs_and_nothing_warns():
    code = """if True:
        import sys, torch
        sys.modules["recurra._core._cpu"] = None
        import recurra
        with recurra.enable() as on:
            torch.nn.GRU(3, 4)(torch.randn(5, 3))
        print(on.report(), sorted({"triton", "torch._dynamo"} & set(sys.modules)))
    """
    printed = python("-W", "error", "-c", code).stdout
    assert "stock torch: no CPU kernels" in printed and printed.endswith("[]" + os.linesep)

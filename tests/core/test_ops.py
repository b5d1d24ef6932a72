"""The registered ops, and tools that record or intercept calls."""

from contextlib import nullcontext

import pytest
import torch
from support import SMALL, assert_identical, assert_same, each_case, loss, outcome, pair
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import recurra
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.decoder_cases import DecoderCase
from recurra._tools.oracle.mix_cases import MixCase
from recurra._tools.oracle.option_cases import CASES as OPTIONS
from recurra._tools.oracle.option_cases import OptionCase
from recurra._tools.oracle.recurrence_cases import Case
from recurra._tools.oracle.results import leaves, map_tensors

OP, BACKWARD_OP = torch.ops.recurra.recurrent_layer, torch.ops.recurra.recurrent_layer_backward


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        if op.namespace == "recurra":
            self.calls.append((op, arguments))
        return op(*arguments, **named or {})


def recorded(case, device="cpu"):
    _, ours, arguments = pair(case, device)
    with Recorder() as recorder:
        outcome(ours, arguments)
    return recorder.calls[0], recorder.calls[-1]


@each_case()
def test_the_ops_give_what_eager_calls_give(kernel, case):
    _, ours, arguments = pair(case, kernel.device)
    with Recorder() as recorder:
        found = outcome(ours, arguments)
        with torch.no_grad():
            ours(*arguments)
    assert_identical(found, outcome(ours, arguments))
    name = "recurra::packed_layer" if case.lengths else "recurra::recurrent_layer"
    order = [own for own in (name, f"{name}_backward", name) for _ in range(case.num_layers)]
    assert [op.name() for op, _ in recorder.calls] == order


OTHERS = [
    AttentionCase("additive", heads=2, bias="qk", window=2, centers=True, dropout_p=0.2),
    AttentionCase("dot", keys=30, lengths=(30, 4), mask="qk", need_weights=False),
    MixCase(norm="token", masked=True),
    MixCase(outputs=1),
    DecoderCase("luong", heads=2, num_layers=2, steps=2, rnmt=True),
]


@each_case(OTHERS)
def test_the_other_ops_give_what_eager_calls_give(kernel, case):
    _, ours, arguments = pair(case, kernel.device)
    with Recorder() as recorder:
        found = outcome(ours, arguments)
    assert len(recorder.calls) == 2
    assert_identical(found, outcome(ours, arguments))


@each_case([SMALL[0], SMALL[1], Case("GRUCell", bias=False, state=False), *OPTIONS[:2], *OTHERS])
def test_opcheck(case):
    for op, arguments in recorded(case):
        wants = "backward" not in op.name()
        arguments = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, wants=wants: t.detach().requires_grad_(wants and t.is_floating_point()),
            arguments,
        )
        if op == OP.default and arguments[11] is not None:
            arguments[11].requires_grad_(False)  # the dropout mask
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_the_ops_check_their_own_arguments():
    (_, forward), (_, backward) = recorded(SMALL[0])
    (attend, attention), (mix, mixed) = recorded(OTHERS[0])[0], recorded(OTHERS[2])[0]

    def spoiled(arguments, index, value):
        return *arguments[:index], value, *arguments[index + 1 :]

    with torch.no_grad():
        for op, arguments, message in [
            (OP, spoiled(forward, 2, forward[2][:, :1]), r"hidden\[0\]"),
            (OP, spoiled(forward, 4, forward[4][:-1]), "weights must hold"),
            (OP, spoiled(forward, 6, "QRNN"), "cell must be"),
            (OP, spoiled(forward, 5, torch.tensor([2, 2, 2])), "batch_sizes belongs"),
            (OP, spoiled(forward, 9, torch.tensor([4, 1])), "lengths must lie"),
            (OP, spoiled(forward, 10, torch.ones(2, 2).bool()), "reset must have shape"),
            (OP, spoiled(forward, 11, torch.ones(2, 2, 7)), "dropout_mask must have dtype"),
            (OP, spoiled(forward, 11, torch.ones(1, requires_grad=True)), "dropout_mask has no"),
            (OP, spoiled(forward, 12, torch.ones(3, 2, 28).bool()), "zoneout_mask needs"),
            (OP, spoiled(forward, 13, -1.0), "cell_clip"),
            (attend, spoiled(attention, 2, attention[2][:1]), "query .* and key"),
            (attend, spoiled(attention, 6, attention[6].float()), "centers"),
            (attend, spoiled(attention, 9, None), "seed"),
            (mix, spoiled(mixed, 1, mixed[1][1:]), "is missing"),
            (mix, spoiled(mixed, 2, mixed[2].float()), "compute dtype"),
            (mix, spoiled(mixed, 4, "group"), "norm must be"),
            (BACKWARD_OP, spoiled(backward, 0, backward[0][:1]), "reserve"),
            (BACKWARD_OP, spoiled(backward, 1, [backward[1][0][1:], None, None]), r"incoming\[0\]"),
            (BACKWARD_OP, spoiled(backward, 2, [True]), "needs"),
        ]:
            with pytest.raises((RuntimeError, ValueError), match=message):
                op(*arguments)


@each_case([SMALL[2], SMALL[4]])
def test_a_graph_recorded_without_gradients_can_be_trained(case):
    stock, ours, arguments = pair(case)
    with torch.no_grad():
        graph = make_fx(ours)(*arguments)
    assert "recurra.recurrent_layer" in graph.code
    other = map_tensors(lambda t: (2 * t).detach().requires_grad_(), arguments)
    found = (torch.autograd.grad(loss(m(*other)), leaves(other)) for m in (graph, stock))
    assert_same(*found)


def test_fx_keeps_a_module_whole():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.cell = torch.nn.LSTM(3, 4), torch.nn.GRUCell(4, 2)
            self.cell.register_forward_hook(lambda module, inputs, result: 2 * result)

        def forward(self, x):
            output, (h, _) = self.lstm(x)
            return output, self.cell(h[0])

    model, x = Model().double(), torch.randn(5, 2, 3).double()
    expected = model(x)
    assert_same(torch.fx.symbolic_trace(recurra.convert(model))(x), expected)


def test_tracing_before_dispatch_sees_the_op():
    stock, ours, (x, _) = pair(SMALL[2])
    graph = make_fx(ours.requires_grad_(False), pre_dispatch=True)(x.detach())
    assert_same(graph(2 * x), stock(2 * x))


def test_forward_mode_through_captured_graphs():
    stock, ours, (x, _) = pair(SMALL[5])
    x, tangent = x.detach(), torch.randn_like(x)

    def derivative(module):
        return lambda at: torch.func.jvp(module, (at,), (tangent,))

    expected = derivative(stock)(x)
    torch._dynamo.reset()
    assert_same(torch.compile(derivative(ours), backend="aot_eager")(x), expected)
    assert_same(derivative(torch.export.export(ours, (x,)).module())(x), expected)


def test_a_compiled_model_under_explain():
    _, ours, (x, _) = pair(SMALL[5])
    torch._dynamo.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    compiled(x)
    assert "GRUCell  cpu kernel" in recurra.explain(compiled, x)


# With lengths, the CPU kernel's reserve has its tokens in another order than Triton's.
RESERVES = [OptionCase("GRU", 2, 3, padded_to=(1, 3)), OTHERS[1], OTHERS[2], DecoderCase("luong")]
BACKENDS = ["reference", "cpu", "triton"]


@pytest.mark.parametrize("offloaded", [False, True])
@each_case(RESERVES)
def test_a_compiled_backward_pass_is_right_under_any_backend(interpreter, case, offloaded):
    stock, ours, arguments = pair(case)
    wanted = leaves(arguments)
    expected = torch.autograd.grad(loss(stock(*arguments)), wanted)
    torch._dynamo.reset()
    compiled = torch.compile(ours, backend="aot_eager")
    copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    for forward, backward in zip(BACKENDS, ["cpu", "triton", "cpu"], strict=True):
        with recurra.backend(forward), copying if offloaded else nullcontext():
            total = loss(compiled(*arguments))
        with recurra.backend(backward):
            assert_same(torch.autograd.grad(total, wanted), expected)


@pytest.mark.parametrize("how", ["compiled", "forward in a mode", "backward in a mode"])
def test_a_captured_backward_pass_keeps_the_backend_of_its_forward(how):
    stock, ours, arguments = pair(RESERVES[0])
    torch._dynamo.reset()
    ours = torch.compile(ours, backend="aot_eager") if how == "compiled" else ours
    with recurra.backend("cpu"), Recorder() if how.startswith("forward") else nullcontext():
        total = loss(ours(*arguments))
    # This backend cannot run anything here.
    with recurra.backend("cuda"), Recorder() if how.startswith("backward") else nullcontext():
        found = torch.autograd.grad(total, arguments)
    assert_same(found, torch.autograd.grad(loss(stock(*arguments)), arguments))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@each_case([SMALL[0], SMALL[3]])
def test_autocast_runs_in_its_dtype(kernel, case, dtype):
    _, ours, arguments = pair(case, kernel.device, torch.float32)
    with torch.autocast(kernel.device, dtype):
        found = outcome(ours, arguments)
    expected = outcome(ours.to(dtype), map_tensors(lambda t: t.to(dtype), arguments))
    assert found[0].dtype == dtype and found[-1].dtype == torch.float32
    assert_identical([t.to(dtype) for t in found], expected)


@each_case(SMALL[4:])
def test_cpu_autocast_gives_a_cell_the_dtype_of_stock_torch(case):
    stock, ours, arguments = pair(case, dtype=torch.float32)
    with torch.autocast("cpu"):
        found, expected = (leaves(module(*arguments))[-1] for module in (ours, stock))
    assert found.dtype == expected.dtype
    if found.dtype == torch.float32:
        assert_identical(found, leaves(ours(*arguments))[-1])


def test_autocast_around_the_backward_pass_alone_changes_nothing(kernel):
    _, ours, (x, _) = pair(SMALL[0], kernel.device, torch.float32)
    total, wanted = loss(ours(x)), [x, *ours.parameters()]
    expected = torch.autograd.grad(total, wanted, retain_graph=True)
    with torch.autocast(kernel.device, torch.bfloat16):
        assert_identical(torch.autograd.grad(total, wanted), expected)

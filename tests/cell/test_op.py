"""The registered op, its program string, and graphs that hold it."""

import io
import json
import random
import zlib

import pytest
import torch
from looping import Step, loop, numbers, sequence, simple, with_gradients
from operations import Once, Surrogate
from support import assert_same, python
from torch import nn

import recurra
from recurra._cell import bytecode, lower, text
from recurra._core import extension
from recurra._tools.oracle.cell_cases import CellCase
from recurra._tools.oracle.published_cells import LIF, MGU
from recurra._tools.oracle.results import leaves
from recurra.nn import Recurrent


class Calls(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if target is torch.ops.recurra.scan.default:
            self.found = list(args)
        return super().call_function(target, args, kwargs)


def op_arguments(name):
    """(save, program, states, streams, fixed, weights, lengths, reverse)"""
    case = CellCase(name, 12, lengths=(3, 1, 2))
    layer, arguments = (
        case.fused_module(case.stock_module(torch.float64)),
        case.arguments(torch.float64),
    )
    calls = Calls(torch.export.export(layer, arguments).module())
    with torch.no_grad():
        calls.run(*arguments)
    return calls.found


def signed(fields):
    body = json.dumps(fields)
    return f"cell/1:{zlib.crc32(body.encode()):08x}:{body}"


@pytest.mark.parametrize("name", ["SLSTM", "LIF"])
def test_opcheck(name):
    _, program, *groups, lengths, reverse = op_arguments(name)
    groups = [[t.detach().clone().requires_grad_() for t in group] for group in groups]
    torch.library.opcheck(
        torch.ops.recurra.scan.default, (True, program, *groups, lengths, reverse)
    )


def test_a_damaged_string_is_refused():
    save, program, *rest = op_arguments("MGU")
    chance = random.Random(0)
    places = chance.sample(range(len(program)), 200)
    damaged = [
        program[:i] + chr(ord(program[i]) ^ 1 << chance.randrange(7)) + program[i + 1 :]
        for i in places
    ]
    for own in (
        "",
        "\ud800",
        program[:-1],
        program[:20],
        program + " ",
        signed([]),
        signed(None),
        *damaged,
    ):
        with pytest.raises(ValueError, match="damaged"):
            torch.ops.recurra.scan(save, own, *rest) if own.isascii() else text.read(own)
    with pytest.raises(ValueError, match="a later recurra wrote it"):
        torch.ops.recurra.scan(save, program.replace("cell/1", "cell/2"), *rest)


def _mutated(value, chance):
    if isinstance(value, list) and value and chance.random() < 0.93:
        at = chance.randrange(len(value))
        return [*value[:at], _mutated(value[at], chance), *value[at + 1 :]]
    near = [value + 1, value - 1, 0, -1, 1, 2 * value] * 3 if type(value) is int else []
    near += (
        ["add", "cat", "sum", "tanh", "product", "state", "result"] * 3
        if type(value) is str
        else []
    )
    return chance.choice([*near, None, [], 2**63, 1.5, "x", [value], True, {}])


@pytest.mark.parametrize("name", ["SLSTM", "LIF", "DreamerGRU"])
def test_a_wrong_program_with_a_right_checksum_is_refused_or_runs_as_it_says(name):
    _, program, *groups, _, reverse = op_arguments(name)
    fields, chance, ran = json.loads(program.split(":", 2)[2]), random.Random(0), 0
    groups = [[t.detach().requires_grad_() for t in group] for group in groups]

    def run(backend, source):
        with recurra.backend(backend):
            results = torch.ops.recurra.scan(True, source, *groups, None, reverse)[:-1]
            return *results, *torch.autograd.grad(
                sum(t.sum() for t in (*results, *leaves(groups))), leaves(groups)
            )

    for _ in range(1500):
        own = (
            [_mutated(fields[0], chance), *fields[1:]]
            if chance.random() < 0.8
            else _mutated(fields, chance)
        )
        try:
            found = run("cpu", signed(own))
        except (ValueError, RuntimeError) as error:
            assert "damaged" in str(error) or "must" in str(error)
        else:
            ran += 1
            # A mutant may be ill-conditioned. A stray access would be wrong in the first digit.
            if ran < 40:
                expected = run("reference", signed(own))
                torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-3, atol=1e-3)
    assert 10 < ran < 500


def test_tensors_that_do_not_fit_the_program_are_refused():
    arguments = op_arguments("DreamerGRU")
    for place, kind in enumerate(("states", "streams", "fixed", "weights"), 2):
        first, *others = arguments[place]
        for wrong in (
            [first[..., 1:], *others],
            [first.half(), *others],
            [first[0], *others],
            others,
        ):
            with pytest.raises((ValueError, RuntimeError), match=kind):
                torch.ops.recurra.scan(*arguments[:place], wrong, *arguments[place + 1 :])
    for wrong in (torch.tensor([1, 2]), torch.tensor([1, 2, 4]), torch.ones(3)):
        with pytest.raises((ValueError, RuntimeError), match="lengths"):
            torch.ops.recurra.scan(*arguments[:6], wrong, False)


def test_the_extension_checks_bytecode_for_itself():
    program = text.read(op_arguments("SLSTM")[1])
    code = bytecode.assemble(lower.forward(program, True).loop)
    extension.cpu.CellCode(code)
    for stage, lines in enumerate(code.stages):
        for number, line in enumerate(lines):
            faults = [
                line._replace(op="nothing"),
                line._replace(operands=[]),
                line._replace(to=line.to._replace(buffer=3)),
            ]
            for field in bytecode.Place._fields:
                for value in (-1, 1 << 20):
                    faults.append(line._replace(to=line.to._replace(**{field: value})))
                    faults.append(
                        line._replace(
                            operands=[p._replace(**{field: value}) for p in line.operands]
                        )
                    )
            faults += [line._replace(detail=(99, 100))] * (line.op in ("take", "product"))
            for fault in faults:
                stages = [*code.stages[:stage], [*lines[:number], fault], *code.stages[stage + 1 :]]
                with pytest.raises(ValueError, match="the cell's bytecode has"):
                    extension.cpu.CellCode(code._replace(stages=stages))
    assert not extension.cpu.scan(
        extension.cpu.CellCode(code), 1, 1, False, (torch.ones(1, 1, 1),), (), None
    )


def test_the_products_decline_tensors_that_do_not_fit():
    x, weight, y = torch.ones(5, 6), torch.ones(2, 4, 3), torch.ones(5, 8)
    assert extension.cpu.weight_gradient(y, x, total := torch.ones(2, 4, 3), True)
    assert extension.cpu.project(x, weight, torch.ones(1, 8), y)
    assert total.eq(6).all() and y.eq(4).all()

    def faults(t):
        return t[1:], t[..., 1:], t.double(), t[0], t.repeat_interleave(2, -1)[..., ::2]

    cases = [(bad, weight, y) for bad in faults(x)] + [(x, weight, bad) for bad in faults(y)]
    for left, matrix, right in cases + [(x, bad, y) for bad in faults(weight)[:-1]]:
        assert not extension.cpu.project(left, matrix, None, right)
        assert not extension.cpu.weight_gradient(right, left, matrix, False)
    assert not any(extension.cpu.project(x, weight, bad, y) for bad in faults(y))
    assert not extension.cpu.weight_gradient(y, x, faults(weight)[-1], False)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_cell_loads_without_its_source(strict, tmp_path):
    layer, time, batch = Recurrent(LIF(4, 4).double()), torch.export.Dim("T"), torch.export.Dim("B")
    program = torch.export.export(
        layer, sequence(), dynamic_shapes=({0: time, 1: batch}, {0: batch}), strict=strict
    )
    torch.export.save(program, tmp_path / "cell.pt2")
    arguments = sequence(7, 5)
    output = loop(layer.cell, *arguments)[0][0]
    torch.save(
        [arguments, output, torch.autograd.grad(output.sum(), arguments)], tmp_path / "data.pt"
    )
    code = f"""if True:
        import sys, torch, recurra
        arguments, *expected = torch.load({str(tmp_path / "data.pt")!r})
        with recurra.backend("cpu"):
            output = torch.export.load({str(tmp_path / "cell.pt2")!r}).module()(*arguments)[0]
        torch.testing.assert_close([output, torch.autograd.grad(output.sum(), arguments)], expected)
        print(any("published_cells" in name for name in sys.modules))
    """
    if strict:  # a new process takes seconds
        torch.export.save(program, file := io.BytesIO())
        assert_same(torch.export.load(io.BytesIO(file.getvalue())).module()(*arguments)[0], output)
    else:
        assert python("-c", code).stdout.strip() == "False"


def _compiled(layer, **options):
    graphs = []

    def backend(graph, example):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example)

    torch.compiler.reset()
    return torch.compile(layer, backend=backend, **options), graphs


def test_a_compiled_layer_follows_its_cells_attributes():
    cell = simple(
        lambda m, x, h: (m.linear(h) * m.gain + x * m.training).tanh(),
        linear=nn.Linear(4, 4),
        gain=0.5,
    )
    compiled, graphs = _compiled(Recurrent(cell), fullgraph=True, dynamic=True)
    changes = [
        {},
        {},
        {"gain": 2.0},
        {"gain": 3.0},
        {"training": False},
        {"linear": nn.Linear(4, 4).double()},
    ]
    for size, change in enumerate(changes, 5):
        for name, value in change.items():
            setattr(cell, name, value)
        arguments = sequence(2 * size + 1, size)
        with torch.profiler.profile() as profile:
            found = with_gradients(compiled(*arguments), cell, arguments)
        assert_same(found, with_gradients(loop(cell, *arguments), cell, arguments))
        assert "recurra::scan_backward" in {event.name for event in profile.events()}
        assert size != 6 or len(graphs) == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_layers_in_one_graph_each_follow_their_own_numbers(backend):
    layers = [Recurrent(simple(lambda m, x, h: h * m.gain + x, gain=gain)) for gain in (0.1, 0.2)]

    def both(*given):
        return [layer(*given) for layer in layers]

    torch.compiler.reset()
    compiled, arguments = torch.compile(both, backend=backend, fullgraph=True), sequence()
    for _ in range(4):
        assert_same(compiled(*arguments), [loop(layer.cell, *arguments) for layer in layers])
        layers[1].cell.gain *= 1.5
    layers.reverse()
    assert_same(compiled(*arguments), [loop(layer.cell, *arguments) for layer in layers])


@pytest.mark.parametrize("numbers", [(0.3, 0.7, 0.2), (1, 2, 3)])
def test_a_compiled_layer_follows_a_number_in_its_context(numbers):
    cell, arguments = simple(lambda m, x, h, gain: h * gain + x), sequence()
    compiled, _ = _compiled(Recurrent(cell), fullgraph=True)
    for gain in numbers:
        assert_same(compiled(*arguments, gain), loop(cell, *arguments, gain))


@pytest.mark.filterwarnings("error:recurra cannot fuse")
def test_a_converted_cell_is_fused_in_a_graph():
    layer, arguments = Recurrent(recurra.nn.GRUCell(4, 4, dtype=torch.float64)), sequence()
    assert "recurra.scan" in str(torch.export.export(layer, arguments).graph)
    recurra._core.caches.forget_plans()
    assert_same(_compiled(layer, fullgraph=True)[0](*arguments), layer(*arguments))


def test_a_compiled_layer_with_a_function_a_batch_size_and_dropout():
    cell = simple(lambda m, x, h: Surrogate.apply(h + x / x.shape[0], 2.0))
    compiled, _ = _compiled(Recurrent(cell), fullgraph=True)
    for batch in (2, 3):
        arguments = sequence(batch=batch)
        assert_same(
            *(
                with_gradients(run(*arguments), cell, arguments)
                for run in (compiled, lambda *a: loop(cell, *a))
            )
        )
    compiled, _ = _compiled(
        Recurrent(Step(lambda m, x, h: (torch.dropout(h * x, 0.5, True), h))), fullgraph=True
    )
    x = torch.ones(4, 2, 32, requires_grad=True)
    output = compiled(x, torch.ones(2, 32))[0]
    assert output.equal(torch.autograd.grad(output.sum(), x)[0]) and not output[0].equal(output[1])


def test_a_cell_that_cannot_be_fused_is_compiled_as_its_loop():
    cell, arguments = simple(lambda m, x, h: (h + x).cumsum(1)), sequence()
    with pytest.warns(RuntimeWarning, match="aten.cumsum"):
        assert_same(
            _compiled(Recurrent(cell), fullgraph=True)[0](*arguments), loop(cell, *arguments)
        )


@pytest.mark.parametrize(
    "make", [lambda: MGU(4, 4).double(), lambda: simple(lambda m, x, h: Surrogate.apply(h * x + h))]
)
def test_double_backward_is_the_loops(make):
    cell, arguments = make(), sequence()

    def second(run):
        wanted = [*arguments, *cell.parameters()]
        first = torch.autograd.grad(
            leaves(run(*arguments))[0].sin().sum(), wanted, create_graph=True
        )
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), wanted)

    assert_same(second(Recurrent(cell)), second(lambda *given: loop(cell, *given)))


def test_a_function_of_the_inputs_alone_keeps_its_gradient(cpu_kernel):
    cell = simple(lambda m, x, h, c: (h + Surrogate.apply(x * c) + Once.apply(c)).sin())
    arguments = (*sequence(), numbers(3, 4))
    assert_same(
        *(
            with_gradients(run(*arguments), cell, arguments)
            for run in (Recurrent(cell), lambda *a: loop(cell, *a))
        )
    )

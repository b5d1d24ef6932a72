"""Each operation, and random programs of them, against the Python loop in float64."""

import math
import random

import pytest
import torch
from looping import Step, assert_like_the_loop, numbers, parameter, sequence
from operations import OPERATIONS, UNARY, WEIGHTED

import recurra
from recurra._cell.formulas import FORMULAS
from recurra._cell.recorder import Recorder
from recurra._cell.rules import RULES
from recurra._tools.oracle.results import leaves

EVERY = {name: lambda m, x, y, f=f: f(x, y) for name, f in OPERATIONS.items()} | WEIGHTED
SHAPES = {"square": (6, 6), "tall": (12, 6), "blocks": (2, 3, 3), "small": (2, 2), "vector": (6,)}


def weighted(function):
    return Step(function, **{name: parameter(*shape) for name, shape in SHAPES.items()})


def around(operation):
    """It meets the state first, the state second, and no state at all."""

    def step(m, x, h):
        y = operation(m, h, x) + operation(m, x, h) + operation(m, x, x.cos())
        return y, y.sin()

    return weighted(step)


@pytest.mark.parametrize("name", EVERY)
def test_each_operation(name):
    with recurra.backend("cpu"):
        assert_like_the_loop(around(EVERY[name]), *sequence(width=6))


def test_the_table_has_every_operation(monkeypatch):
    seen, run = set(), Recorder.run

    def noting(self, op, *rest):
        seen.add(op.overloadpacket.__name__.removesuffix("_"))
        return run(self, op, *rest)

    monkeypatch.setattr(Recorder, "run", noting)
    for operation in EVERY.values():
        recurra.nn.Recurrent(around(operation))(*sequence(2, 1, 6))
    # Other spellings, and those with tests of their own.
    aliases = {"sgn", "norm", "addmv", "_index_put_impl", "embedding", "hardsigmoid"}
    assert {n for n in {*FORMULAS, *RULES} - seen - aliases if "logical" not in n} == set()


def random_cell(seed, size):
    """Its operations follow one another through the whole table as the seed rises."""
    chance, names = random.Random(seed), sorted(EVERY)
    random.Random(0).shuffle(names)
    lines = [
        (names[(seed * size + i) % len(names)], *chance.sample(range(3 + i), 2))
        for i in range(size)
    ]
    ends = chance.sample(range(1, 3 + size), 2)

    def step(m, x, state):
        values = [x, *state]
        for name, first, second in lines:
            values.append(EVERY[name](m, values[first], values[second]).sin())
        return (values[-1], sum(values[3:])), tuple(values[end] for end in ends)

    return weighted(step)


def _arguments(steps, batch):
    return numbers(steps, batch, 6), (numbers(batch, 6), numbers(batch, 6))


def test_random_programs_on_the_cpu(cpu_kernel):
    for seed in range(60):
        assert_like_the_loop(
            random_cell(seed, 2 + seed % 11), *_arguments(1 + seed % 4, 1 + seed % 19)
        )


@pytest.mark.parametrize("seed", range(math.ceil(len(EVERY) / 10)))
def test_random_programs_on_triton(triton_kernel, seed):
    cell = random_cell(seed, 10)
    assert_like_the_loop(cell, *_arguments(2, 2), device=triton_kernel.device)


def test_a_cell_of_scalars_and_one_of_matrices(kernel):
    scalar = Step(lambda m, x, h: (h > 0, h * m.decay + x), decay=parameter())
    assert_like_the_loop(scalar, numbers(3, 2), numbers(2), device=kernel.device)
    outer = Step(
        lambda m, x, h: ((h * x[:, None]).sum(2), 0.9 * h + x[:, :, None] * x[:, None].sin())
    )
    assert_like_the_loop(outer, numbers(3, 2, 4), numbers(2, 4, 4), device=kernel.device)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, s: (s[0], (s[1], s[0])),
        lambda m, x, s: (x, (x, s[1])),
        lambda m, x, s: (s[0] * s[1], (s[0] + x, s[0] * s[1])),
        lambda m, x, s: ((s[1], s[1]), (s[0].roll(1, 1) + x, torch.zeros_like(x))),
        lambda m, x, s: (s[0], (s[1] @ m.square, s[0] @ m.square)),
        lambda m, x, s: (s[0], (s[0] * s[0][:, :1], (s[1] * m.vector).tanh())),
    ],
    ids=["swap", "delay", "old", "same", "products", "no input"],
)
def test_states_are_updated_together(kernel, step):
    assert_like_the_loop(weighted(step), *_arguments(3, 2), device=kernel.device)


CORNERS = [0.0, -0.0, 0.5, 1, 1.5, 2.5, 3, 6, 4 / 3]
FAR = [1e-30, 1e-7, 1e-3, 17, 20.5, 44, 80, 88.5, 89, 200, 710, 5999, 1e4, 1e9, 1e30]


def _unary_results(names, x, run):
    """The result and the gradient of each."""
    states = tuple(x.clone()[None].requires_grad_() for _ in names)
    cell = Step(lambda m, _, hs: (tuple(UNARY[n](h) for n, h in zip(names, hs, strict=True)), hs))
    outputs = [y.view(-1) for y in leaves(run(cell, x.new_zeros(1, 1, 1), states)[0])]
    ends = [y for y in outputs if y.requires_grad]
    grads = torch.autograd.grad(
        ends, states, list(map(torch.ones_like, ends)), materialize_grads=True
    )
    return [y.detach().cpu().double() for y in outputs], [g[0].cpu().double() for g in grads]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_at_their_corners_and_over_their_range(kernel, dtype):
    finite = torch.cat([torch.tensor(CORNERS + FAR), torch.rand(200) * 8]).to(dtype)
    x = torch.cat([finite, -finite, torch.tensor([math.inf, -math.inf, math.nan])])
    # torch's own float64 gradients of these two are too inexact to be the truth for float64.
    inexact = ("hardsigmoid", "gelu by tanh") if dtype == torch.float64 else ()
    names = [name for name in UNARY if name not in inexact]
    limits = torch.finfo(dtype)
    found = _unary_results(names, x.to(kernel.device), lambda c, *a: recurra.nn.Recurrent(c)(*a))
    stock = _unary_results(names, x, lambda cell, x, hs: cell(x[0], hs))
    truth = _unary_results(names, x.double(), lambda cell, x, hs: cell(x[0], hs))
    faults = []
    for part, kind in enumerate(("result", "gradient")):
        for name, ours, theirs, true in zip(
            names, found[part], stock[part], truth[part], strict=True
        ):
            # A few ulps: of 1, where terms near 1 cancel. Subnormal numbers are flushed to
            # zero, also before they are multiplied by x.
            exact = kind == "result" and not any(
                word in name for word in ("gelu", "shrink", "hard", "sin", "cos", "tan")
            )
            scale = true.abs() + (x.abs().clamp(1, 1e3) * limits.tiny / limits.eps if exact else 1)
            allowed = 3 * (theirs - true).abs() + 8 * limits.eps * scale
            same = (
                (ours == theirs)
                | (ours.isnan() & theirs.isnan())
                | ((ours - true).abs() <= allowed)
            )
            # Where torch's own result or gradient is not a number, any gradient will do.
            excused = ~(stock[0][names.index(name)].isfinite() & theirs.isfinite() & x.isfinite())
            wrong = ~(same | (excused if kind == "gradient" else x.isinf() & theirs.isnan()))
            faults += [(name, kind, x[wrong][:4], ours[wrong][:4], theirs[wrong][:4])] * bool(
                wrong.any()
            )
    assert not faults, "\n".join(map(str, faults))


def test_a_stabiliser_may_start_at_minus_infinity(kernel):
    from recurra._tools.oracle.published_cells import SLSTM

    zeros = torch.zeros(2, 8, dtype=torch.float64)
    state = zeros, zeros, zeros, zeros - math.inf
    x = (30 * numbers(4, 2, 3)).detach().requires_grad_()
    assert_like_the_loop(SLSTM(3, 8).double(), x, state, device=kernel.device)


def test_a_norm_of_zeros_has_torchs_gradient(kernel):
    cell = Step(lambda m, x, h: (h.norm(dim=1) + h.std(1), h + x))
    h = torch.zeros(2, 4, dtype=torch.float64, requires_grad=True)
    assert_like_the_loop(cell, numbers(2, 2, 4), h, device=kernel.device)

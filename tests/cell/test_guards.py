"""A trace holds only as long as what it baked in, and what cannot be fused is still right."""

import collections
import copy
import dataclasses
import functools
import os
import random
import re
import time
import types

import numpy as np
import pytest
import torch
from looping import (
    Step,
    assert_like_the_loop,
    loop,
    numbers,
    parameter,
    sequence,
    simple,
    with_gradients,
)
from operations import Once
from support import assert_same
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune

import recurra
from recurra._cell.trace import Tracer
from recurra._tools.oracle.published_cells import MGU
from recurra.nn import Recurrent

GAIN, TABLE, SETTINGS = 0.5, torch.ones(4, dtype=torch.float64), types.ModuleType("settings")
SETTINGS.__file__, SETTINGS.gain = __file__, 0.5
LOG = []


@pytest.fixture
def traces(monkeypatch):
    found, trace = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda self: found.append(self.batch) or trace(self))
    return found


def helper(h):
    return h * GAIN


@dataclasses.dataclass
class Config:
    gain: float = 0.5


class Scaled(nn.Module):
    factor = 0.5

    def __init__(self):
        super().__init__()
        self.gain, self.config, self.table = 0.5, Config(), {"gains": [0.5, np.float64(0.5)]}
        self.activation, self.linear = functools.partial(F.elu, alpha=0.5), nn.Linear(4, 4)
        self.plain, self.array = TABLE.clone(), np.full(4, 0.5)
        self.register_buffer("buffer", TABLE.clone())

    @property
    def twice(self):
        return 2 * self.factor

    def forward(self, x, h):
        gain = self.gain * self.config.gain * self.twice * sum(self.table["gains"]) * SETTINGS.gain
        gain *= float(os.environ.get("CELL_GAIN", 1))
        h = self.activation(self.linear(helper(h)) * gain + x) * TABLE * self.buffer * self.plain
        return h * torch.tensor(self.array), h if self.training else -h


CHANGES = {
    "attribute": lambda m, p: p.setattr(m, "gain", 0.7),
    "to an integer": lambda m, p: p.setattr(m, "gain", 2),
    "configuration": lambda m, p: p.setattr(m.config, "gain", 0.7),
    "item": lambda m, p: m.table["gains"].append(0.1),
    "NumPy number": lambda m, p: m.table["gains"].__setitem__(1, np.float64(2)),
    "array": lambda m, p: m.array.fill(2),
    "class attribute": lambda m, p: p.setattr(Scaled, "factor", 0.7),
    "global": lambda m, p: p.setitem(globals(), "GAIN", 0.7),
    "global tensor": lambda m, p: p.setitem(globals(), "TABLE", TABLE * 2),
    "global function": lambda m, p: p.setitem(globals(), "helper", torch.sin),
    "another module's global": lambda m, p: p.setattr(SETTINGS, "gain", 0.7),
    "environment": lambda m, p: p.setenv("CELL_GAIN", "2"),
    "partial": lambda m, p: p.setattr(m, "activation", functools.partial(F.elu, alpha=2.0)),
    "training": lambda m, p: m.eval(),
    "submodule": lambda m, p: setattr(m, "linear", nn.Tanh()),
    "no bias": lambda m, p: setattr(m.linear, "bias", None),
    "forward": lambda m, p: setattr(m.linear, "forward", torch.cos),
    "parametrized": lambda m, p: parametrizations.weight_norm(m.linear),
    "frozen": lambda m, p: m.linear.bias.requires_grad_(False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name, monkeypatch):
    layer, arguments = Recurrent(Scaled().double()), sequence()
    with recurra.backend("cpu"):
        assert_like_the_loop(layer.cell, *arguments, layer=layer)
        CHANGES[name](layer.cell, monkeypatch)
        assert_like_the_loop(layer.cell, *arguments, layer=layer)


def test_a_closure_and_a_number_in_the_context_are_seen(cpu_kernel):
    gain = 0.5
    cell = simple(lambda m, x, h, more: h * gain + x * more)
    for gain, more in ((0.5, 1.0), (0.7, 1.0), (0.7, 2.0)):  # noqa: B007
        assert_like_the_loop(cell, *sequence(), more)


def test_new_sizes_values_and_copies_need_no_new_trace(cpu_kernel, traces):
    cell = Scaled().double()
    for steps, batch in ((3, 3), (1, 1), (7, 4), (2, 11)):
        assert_like_the_loop(cell, *sequence(steps, batch))
        cell = copy.deepcopy(cell)
        cell.linear.weight.data.mul_(0.9)
        cell.linear.bias, cell.plain, cell.buffer = parameter(4), cell.plain * 2, cell.buffer / 3
    assert len(traces) == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, h: h + x / x.shape[0],
        lambda m, x, h: h + x / len(x),
        lambda m, x, h: h + x * (h.numel() > 20),
        lambda m, x, h: h + x if x.size(0) > 5 else h - x,
        lambda m, x, h: h + x if h.flatten().shape[0] != 4 else h - x,
        lambda m, x, h: h + x * sum(1 for _ in range(h.shape[0])),
        lambda m, x, h: h + x * x.squeeze().dim(),
        lambda m, x, h: h + x * len(x.unbind()) / x.shape.numel(),
        lambda m, x, h: torch.cat([part * (i + 1) for i, part in enumerate(x.split(40))][:1]) + h,
    ],
)
def test_a_step_that_uses_the_batch_size_is_traced_for_each(cpu_kernel, step):
    for batch in (3, 1, 6):
        assert_like_the_loop(simple(step), *sequence(batch=batch))


def test_a_step_that_only_shapes_with_the_batch_size_is_traced_once(cpu_kernel, traces):
    def step(m, x, h):
        assert x.shape[0] == h.size(0) and x.shape == h.shape
        return (h.view(h.shape[0], 2, 2) + torch.ones(x.size(0), 2, 1)).reshape(x.shape) * x

    for batch in (3, 1, 6):
        assert_like_the_loop(simple(step), *sequence(batch=batch))
    assert len(traces) == 1


def counting(m, x, h):
    m.count += 1
    return h + x * (m.count > 2)


def keeping(m, x, h):
    m.last = h
    return h + x


def listing(m, x, h):
    m.seen.append(1)
    return h + x * len(m.seen)


def logging(m, x, h):
    LOG.append(h)
    return h + x


def catching(m, x, h):
    try:
        return h.cumsum(1)
    except Exception:
        return h


def hooked(m, x, h):
    h = h + x
    h.register_hook(lambda grad: grad * 2)
    return h


def hidden(m, x, h):
    h = h + x
    h.data.clamp_(-1, 1)
    return h


def delayed(m, x, h):
    m.line.append(x.detach())
    return h + x + m.line[-1]


@dataclasses.dataclass(slots=True)
class Clock:
    ticks: int = 0


def ticking(m, x, h):
    m.clock.ticks += 1
    return h + x * (m.clock.ticks > 2)


def with_hook():
    linear = nn.Linear(4, 4)
    linear.register_forward_hook(lambda module, x, y: y * 2)
    return linear


def inner(m, x, h):
    return m.inner(h + x).tanh()


HERE = r" at .*test_guards\.py:\d+ "
UNFUSABLE = {
    "operation": (lambda m, x, h: (h + x).sort(1)[0], {}, f"aten.sort{HERE}has no fused form"),
    "caught": (catching, {}, f"aten.cumsum{HERE}"),
    "branch": (
        lambda m, x, h: h + x if h[:, 0].sum(0) > 0 else h - x,
        {},
        f"aten.sum{HERE}mixes the sequences",
    ),
    "item": (lambda m, x, h: h * m.w.item() + x, {"w": parameter()}, f"{HERE}makes Python depend"),
    "tolist": (lambda m, x, h: h + x * m.w.tolist()[0], {"w": parameter(2)}, f"tolist{HERE}"),
    "selection": (lambda m, x, h: h + x[x > 0].sum(), {}, f"aten.index{HERE}"),
    "mean of the batch": (lambda m, x, h: h + x - h.mean(0), {}, f"aten.mean{HERE}mixes"),
    "another sequence": (lambda m, x, h: h.roll(1, 0) + x, {}, f"aten.add{HERE}mixes"),
    "reordered": (
        lambda m, x, h: (h + x).flip(0),
        {},
        "its output does not have the batch on its first axis",
    ),
    "position": (lambda m, x, h: h + x * torch.arange(len(x))[:, None], {}, f"aten.mul{HERE}mixes"),
    "two activations": (lambda m, x, h: (h @ x.T @ x).tanh(), {}, f"aten.mm{HERE}multiplies two"),
    "batch norm": (inner, {"inner": nn.BatchNorm1d(4)}, HERE),
    "buffer": (
        lambda m, x, h: h + x + m.b.add_(1),
        {"b": torch.ones(4)},
        f"aten.add_{HERE}changes",
    ),
    "counter": (counting, {"count": 0}, r"changes cell\.count"),
    "kept": (keeping, {}, r"changes cell\.last"),
    "list": (listing, {"seen": []}, r"changes cell\.seen"),
    "module hook": (
        inner,
        {"inner": with_hook()},
        r"cell\.inner has a hook \(at .*test_guards\.py:\d+\)",
    ),
    "pruned": (inner, {}, r"cell\.inner has a hook"),
    "tensor hook": (hooked, {}, f"register_hook{HERE}"),
    "history": (lambda m, x, h: h + x * x.requires_grad, {}, f"requires_grad{HERE}"),
    "delay line": (delayed, {"line": collections.deque([0, 0], 2)}, r"changes cell\.line"),
    "slots": (ticking, {"clock": Clock()}, r"changes cell\.clock\.ticks"),
    "iterator": (
        lambda m, x, h: h + x * next(m.gains),
        {"gains": iter(range(99))},
        r"cell\.gains is an iterator",
    ),
    "own generator": (
        lambda m, x, h: h + x * m.rng.normal(),
        {"rng": np.random.default_rng(0)},
        r"cell\.rng is an",
    ),
    "clipped weight": (
        lambda m, x, h: x + h @ Once.apply(m.w),
        {"w": parameter(4, 4)},
        f"Once{HERE}.*not linear",
    ),
    "behind autograd": (hidden, {}, f"aten.clamp_{HERE}.*unseen by autograd"),
    "script": (inner, {"inner": torch.jit.script(nn.Tanh())}, "TorchScript"),
    "Python's generator": (
        lambda m, x, h: h + x * (random.random() < 2),
        {},
        "from Python or NumPy",
    ),
    "clock": (
        lambda m, x, h: h + x * (1 + time.perf_counter() % 1 * 1e-9),
        {},
        "the same at every step",
    ),
    "shared noise": (lambda m, x, h: h + x + torch.rand(4), {}, f"aten.rand{HERE}"),
    "rounding": (lambda m, x, h: (h + x).half().double(), {}, f"{HERE}rounds to torch.float16"),
    "integers": (lambda m, x, h: x + (3 * h).long(), {}, f"{HERE}computes with integers"),
    "complex": (lambda m, x, h: torch.complex(h, x).abs(), {}, f"aten.complex{HERE}"),
    "feedback": (
        lambda m, x, h: x + m.e((h[:, 0] > 0).long()),
        {"e": nn.Embedding(2, 4)},
        "aten.embedding",
    ),
    "large": (
        lambda m, x, h: functools.reduce(lambda a, _: a.sin(), range(1100), h + x),
        {},
        f"aten.sin{HERE}.*past 1000",
    ),
    "many values": (
        lambda m, x, h: h + x * m.big[1],
        {"big": list(range(20000))},
        "cell.big holds too many",
    ),
}


@pytest.mark.parametrize("name", UNFUSABLE)
def test_what_cannot_be_fused_runs_as_the_loop_with_one_warning(name):
    step, attributes, message = UNFUSABLE[name]
    ours, theirs = (
        simple(step, **(attributes if name == "script" else copy.deepcopy(attributes)))
        for _ in range(2)
    )
    for cell in (ours, theirs) if name == "pruned" else ():
        torch.manual_seed(0)
        cell.inner = prune.l1_unstructured(nn.Linear(4, 4).double(), "weight", 0.5)
    layer, arguments = Recurrent(ours), sequence()
    with pytest.warns(RuntimeWarning, match="cannot fuse Step") as caught:
        for _ in range(2):
            torch.manual_seed(1)
            found = with_gradients(layer(*arguments), ours, arguments)
            torch.manual_seed(1)
            torch.testing.assert_close(
                found, with_gradients(loop(theirs, *arguments), theirs, arguments)
            )
    assert len(caught) == 1 and re.search(message, str(caught[0].message))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    with recurra.backend("cpu"), pytest.raises(RuntimeError, match=message):
        layer(*arguments)


class Counted(nn.Module):
    calls = 0

    def forward(self, x, h):
        Counted.calls += 1
        return h, h + x


def test_what_a_step_changes_outside_its_cell_is_what_the_loop_changes():
    LOG.clear()
    Counted.calls, steps, given = 0, 0, []

    def closed(m, x, h):
        nonlocal steps
        steps += 1
        return h + x

    cells = (
        simple(logging),
        Counted(),
        simple(closed),
        simple(lambda m, x, h, own: own.append(1) or h + x),
    )
    for cell, context in zip(cells, ([], [], [], [given]), strict=True):
        with pytest.warns(RuntimeWarning, match="it changes"):
            Recurrent(cell)(*sequence(), *context)
    assert [h.shape for h in LOG] == [(3, 4)] * 3 and Counted.calls == steps == len(given) == 3


@pytest.mark.filterwarnings("ignore:recurra cannot fuse")
def test_no_stand_in_stays_in_a_cache():
    table, lower = {}, functools.lru_cache(lambda m: m.w.tril())

    def step(m, x, h):
        if "upper" not in table:
            table["upper"] = m.w.triu()
        return h @ table["upper"] + x

    cells = simple(step), simple(lambda m, x, h: h @ lower(m) + x)
    for cell, part in zip(cells, (torch.triu, torch.tril), strict=True):
        cell.w, (x, h) = parameter(4, 4).detach(), sequence(2)
        expected = (h @ part(cell.w) + x[0]) @ part(cell.w) + x[1]
        for _ in range(2):
            assert_same(Recurrent(cell)(x, h)[1], expected)


class Annealed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * GAIN


def test_what_a_backward_pass_reads_is_guarded(cpu_kernel, monkeypatch):
    cell = simple(lambda m, x, h: Annealed.apply(h + x))
    for gain in (0.5, 0.7):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_like_the_loop(cell, *sequence())


@dataclasses.dataclass(slots=True)
class Slotted(Clock):
    more: int = 0


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda n: collections.UserDict(a=n), lambda c: c["a"]),
        (lambda n: collections.ChainMap({}, {"a": n}), lambda c: c["a"]),
        (lambda n: types.MappingProxyType({"a": n}), lambda c: c["a"]),
        (lambda n: collections.deque([n]), lambda c: c[0]),
        (Config, lambda c: dataclasses.astuple(c)[0]),
        (Slotted, lambda c: c.ticks),
    ],
)
def test_cells_that_differ_in_a_setting_have_their_own_plans(cpu_kernel, make, read):
    for number in (1, 2):
        assert_like_the_loop(
            simple(lambda m, x, h: h + x * read(m.own), own=make(number)), *sequence()
        )


def test_a_hook_that_comes_later_is_run():
    layer, arguments, calls = Recurrent(MGU(4, 4).double()), sequence(), []
    layer(*arguments)
    with (
        layer.cell.gate.register_forward_hook(lambda *_: calls.append(1)),
        pytest.warns(RuntimeWarning),
    ):
        layer(*arguments)
    with recurra.backend("cpu"):
        layer(*arguments)
    assert len(calls) == 3


def test_the_cache_of_parametrizations_is_left_alone():
    cell, arguments = simple(inner, inner=parametrizations.weight_norm(nn.Linear(4, 4))), sequence()
    with parametrize.cached(), pytest.warns(RuntimeWarning, match="cached"):
        found = Recurrent(cell)(*arguments)
    assert_same(found, loop(cell, *arguments))


@pytest.mark.filterwarnings("ignore:recurra cannot fuse")
def test_a_step_that_asks_for_the_gradient_mode():
    cell, arguments = simple(lambda m, x, h: h + x * torch.is_grad_enabled()), sequence()
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            assert_same(Recurrent(cell)(*arguments), loop(cell, *arguments))


@pytest.mark.parametrize(
    "state", [(numbers(1, 3, 4),), (torch.zeros(3, dtype=torch.long), numbers(3, 4)), ()]
)
def test_other_states_run_as_the_loop(state):
    cell, x = (
        Step(lambda m, x, state: (x.sin(), tuple(part + 1 for part in state))),
        numbers(2, 3, 4),
    )
    with pytest.warns(RuntimeWarning, match="state|integers"):
        assert_same(Recurrent(cell)(x, state), loop(cell, x, state))


def test_a_trace_leaves_torchs_generator_alone(cpu_kernel):
    layer, arguments, found = Recurrent(simple(lambda m, x, h: F.dropout(h) + x)), sequence(), []
    for _ in range(2):
        torch.manual_seed(0)
        found.append(layer(*arguments))
    assert_same(*found)

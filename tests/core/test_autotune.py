"""Autotuning. The interpreter stands in for a card, under a scripted clock."""

import json
import threading
import warnings
from pathlib import Path

import pytest
import torch
from support import SMALL, assert_same, each_case, loss, outcome, pair
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils.checkpoint import checkpoint

import recurra
from recurra._core import routing
from recurra._core.caches import forget_plans
from recurra._tools.oracle.attention_cases import AttentionCase
from recurra._tools.oracle.decoder_cases import DecoderCase
from recurra._tools.oracle.mix_cases import MixCase
from recurra._tools.oracle.option_cases import CASES as OPTIONS
from recurra._tools.oracle.recurrence_cases import Case
from recurra._tools.oracle.results import leaves

pytest.importorskip("triton")

from recurra._attention import gpu as attention
from recurra._core.autotune import measuring, notice, picking, store
from recurra._decoder import gpu as decoder
from recurra._mix import gpu as mix
from recurra._recurrence import gpu as recurrence
from recurra.kernels.recurrence import launchers as kernels

GRU = Case("GRU", 2, 9, steps=2, batch=1)


class Tuner:
    """`costs` has each candidate's seconds for a call, and for a unit of work."""

    def __init__(self, device):
        self.device, self.costs, self.timed, self.routes = device, {}, [], []

    def seconds(self, trial, route, tensors, work):
        name = route.strategy or route.backend
        self.timed.append(name)
        fixed, slope = self.costs.get(name, (9.0, 9.0))
        return fixed + slope * work

    def ran(self, module, *arguments, **named):
        module(*arguments, **named)
        return self.routes[-1].strategy or self.routes[-1].backend

    def forget(self):
        """As a new process would."""
        store._known.clear()
        forget_plans()
        picking._transient.clear()
        picking._warned.clear()
        self.timed.clear()


@pytest.fixture
def tuner(triton_kernel, monkeypatch, tmp_path, no_fast_paths):
    tuner = Tuner(triton_kernel.device)
    tuner.forget()
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(picking, "is_measured_on", lambda device: True)
    monkeypatch.setattr(routing, "usual_backend", lambda like: "triton")
    monkeypatch.setattr(measuring, "seconds", tuner.seconds)
    monkeypatch.setattr(decoder, "_KEYS", 4)
    monkeypatch.setattr("recurra.kernels.attention.tuning._LEAST_TILES", 1)
    for trial in (
        recurrence.RNNTrial,
        attention.AttentionTrial,
        mix.MixTrial,
        decoder.DecoderTrial,
    ):
        monkeypatch.setattr(trial, "SHORT", 2)
        monkeypatch.setattr(trial, "LONG", (4, 4))
    torch.use_deterministic_algorithms(False)
    with routing._using(routing._Settings(observer=lambda _, route: tuner.routes.append(route))):
        yield tuner
    tuner.forget()


@pytest.fixture
def gru(tuner, monkeypatch):
    """Each of its strategies is taken to have a chance."""
    monkeypatch.setattr(kernels, "outclassed", lambda *_: [])
    _, ours, (x, _) = pair(GRU, tuner.device)
    with torch.no_grad():
        yield ours, x


def test_the_fastest_is_kept_for_each_length_without_measuring_again(tuner, gru):
    tuner.costs = {"stock": (1.0, 3.0), "cooperative": (9.0, 1.0)}
    module, x = gru
    assert tuner.ran(module, x) == "stock"
    assert tuner.timed == [
        n for n in ("resident", "cooperative", "stock", "stepwise") for _ in "ab"
    ]
    assert tuner.ran(module, x.repeat(3, 1, 1)) == "cooperative"
    assert "stock torch: it is faster on this card" in recurra.explain(module, x)
    assert len(tuner.timed) == 8
    with recurra.backend("triton"):
        assert tuner.ran(module, x) == "cooperative"


def test_the_first_calls_length_does_not_hide_the_slope(tuner, gru, monkeypatch):
    """Up to 100 steps both are bound by the host, and the one that loses there wins beyond."""
    monkeypatch.setattr(recurrence.RNNTrial, "LONG", (32, 512))
    monkeypatch.setattr(kernels, "legal_strategies", lambda *_: ["stepwise"])
    hosts, slopes = {"stock": 300, "stepwise": 400}, {"stock": 3, "stepwise": 1}

    def seconds(trial, route, tensors, work):
        name = route.strategy or route.backend
        return float(max(hosts[name], slopes[name] * work))

    monkeypatch.setattr(measuring, "seconds", seconds)
    module, x = gru
    assert tuner.ran(module, x) == "stock"
    monkeypatch.setattr(kernels, "forward", lambda *_: (None, None, None))
    for steps, name in [(60, "stock"), (300, "stepwise"), (5000, "stepwise")]:
        assert tuner.ran(module, x[:1].expand(steps, -1, -1)) == name


def test_a_candidate_that_cannot_win_is_measured_only_when_it_is_needed(tuner, tmp_path):
    tuner.costs = {"stepwise": (0.0, 0.0), "stock": (1.0, 0.0)}
    _, ours, (x, _) = pair(GRU, tuner.device)
    with torch.no_grad():
        with recurra.backend("triton"):
            assert tuner.ran(ours, x) == "resident" and set(tuner.timed) == {"resident"}
        assert tuner.ran(ours, x) == "stock"
    assert tuner.timed == ["resident", "resident", "stock", "stock"]
    (path,) = tmp_path.glob("choices/*")
    assert list(json.loads(path.read_text())["record"]) == ["resident", "stock"]


@pytest.mark.filterwarnings("ignore:recurra does not use")
def test_a_fault_that_shows_only_without_a_first_state_is_found(tuner, monkeypatch):
    right, tuner.costs = kernels.forward, {"resident": (0.0, 0.0), "stepwise": (1.0, 0.0)}

    def forward(strategy, config, input, h0, *rest):
        if strategy == "resident" and h0 is None:
            h0 = input.new_ones(1, input.shape[1], config.hidden_size)
        return right(strategy, config, input, h0, *rest)

    monkeypatch.setattr(kernels, "forward", forward)
    _, ours, arguments = pair(GRU, tuner.device)
    with torch.no_grad():
        assert tuner.ran(ours, *arguments) == "stepwise"


def test_slow_tuning_is_announced_once_while_it_lasts(tuner, gru, monkeypatch, capsys):
    said, say, (module, x) = threading.Event(), notice._say, gru
    monkeypatch.setattr(notice, "_say", lambda: (say(), said.set()))
    monkeypatch.setattr(notice, "_patience", 3600.0)
    module(x)
    assert capsys.readouterr().err == "" and notice._patience < 3600

    monkeypatch.setattr(notice, "_patience", 0.0)
    monkeypatch.setattr(measuring, "seconds", lambda *_: float(said.wait()))
    for batch in (2, 3):
        module(x.expand(-1, batch, -1))
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and "recurra is tuning" in err
    assert len(store._known) == 3


def test_a_batch_bucket_and_training_are_classes_of_their_own(tuner, gru, monkeypatch):
    monkeypatch.setattr(kernels, "legal_strategies", lambda *_: ["stepwise"])
    module, x = gru
    for batch, train, classes in [(3, False, 1), (4, False, 1), (5, False, 2), (5, True, 3)]:
        with torch.set_grad_enabled(train):
            module(x.expand(-1, batch, -1))
        assert len(store._known) == classes


def test_another_process_reads_the_choice_unless_versions_differ(tuner, gru, monkeypatch, tmp_path):
    tuner.costs = {"stepwise": (1.0, 0.0)}
    assert tuner.ran(*gru) == "stepwise"
    assert len(list(tmp_path.glob("choices/*"))) == 1
    tuner.forget()
    assert tuner.ran(*gru) == "stepwise" and not tuner.timed
    tuner.forget()
    monkeypatch.setattr(store, "describe", lambda device: "another card")
    assert tuner.ran(*gru) == "stepwise" and tuner.timed


def test_a_damaged_or_unwritable_cache_is_harmless(tuner, monkeypatch, tmp_path):
    trial, device, record = "a class", torch.device(tuner.device), {"a": [[1, 0.5]], "b": "wrong"}
    store.keep(trial, device, record, True)
    (path,) = tmp_path.glob("choices/*")
    good = path.read_bytes()
    spoiled = [{}, [], {"a": [1.0]}, {"a": [[1, "x"]]}, {"a": [[1, float("nan")]]}, {"a": None}]
    texts = [
        b"",
        good[:-9],
        b"\xff\xfe\0",
        b"[]",
        b"null",
        b"[" * 10**5,
        good.replace(b"class", b"x"),
    ]
    texts += [json.dumps(json.loads(good) | {"record": own}).encode() for own in spoiled]
    for text in [*texts, good]:
        tuner.forget()
        path.write_bytes(text)
        assert store.recall(trial, device) == (record if text == good else None)
    path.unlink()
    path.mkdir()
    for folder in (tmp_path, __file__):
        tuner.forget()
        monkeypatch.setenv("RECURRA_CACHE_DIR", str(folder))
        assert store.recall(trial, device) is None
        store.keep(trial, device, record, True)
        assert store.recall(trial, device) == record
    assert list(tmp_path.glob("choices/*")) == [path]


@pytest.mark.parametrize("fault", ["wrong", "uncompilable"])
def test_a_faulty_strategy_is_dropped_with_one_warning(tuner, monkeypatch, tmp_path, fault):
    right, tuner.costs = kernels.backward, {"resident": (0.0, 0.0), "stepwise": (1.0, 0.0)}

    def backward(strategy, *arguments):
        if strategy == "resident" and fault == "uncompilable":
            raise RuntimeError("ptxas has failed")
        return [
            g if g is None or strategy != "resident" else g * 1.01
            for g in right(strategy, *arguments)
        ]

    monkeypatch.setattr(kernels, "backward", backward)
    stock, ours, arguments = pair(GRU, tuner.device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(outcome(ours, arguments), outcome(stock, arguments))
    (warning,) = (str(w.message) for w in caught if "recurra" in str(w.message))
    assert "resident" in warning and ("differs" if fault == "wrong" else "ptxas") in warning
    assert tuner.routes[-1].strategy == "stepwise"
    # A compiler that is missing today may be there tomorrow.
    assert any(tmp_path.glob("choices/*")) == (fault == "wrong")


@pytest.mark.filterwarnings("ignore:recurra does not use")
@pytest.mark.parametrize("compiled", [False, True])
def test_the_reference_runs_where_no_kernel_is_right(tuner, monkeypatch, compiled):
    monkeypatch.setattr(measuring, "_fault", lambda *_: "it is wrong")
    stock, ours, arguments = pair(AttentionCase("additive"), tuner.device)
    if compiled:
        torch._dynamo.reset()
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_same(outcome(ours, arguments), outcome(stock, arguments))
    with recurra.backend("triton"), pytest.raises(RuntimeError, match="it is wrong"):
        ours(*arguments)


@pytest.mark.parametrize("why", ["capture", "deterministic", "switched off"])
def test_the_fixed_rule_measures_nothing(tuner, gru, monkeypatch, why):
    tuner.costs = {"stock": (0.0, 0.0)}
    if why == "capture":
        monkeypatch.setattr(picking, "is_capturing", lambda device: True)
    elif why == "deterministic":
        torch.use_deterministic_algorithms(True, warn_only=True)
    else:
        monkeypatch.setenv("RECURRA_TUNE", "0")
    assert tuner.ran(*gru) == "resident" and not store._known


def test_a_capture_keeps_what_its_warm_up_chose(tuner, gru, monkeypatch):
    tuner.costs = {"cooperative": (0.0, 0.0)}
    packed = torch.nn.utils.rnn.pack_sequence([gru[1][:, 0]])
    assert tuner.ran(*gru) == tuner.ran(gru[0], packed) == "cooperative"
    monkeypatch.setattr(picking, "is_capturing", lambda device: True)
    assert (tuner.ran(*gru), tuner.ran(gru[0], packed)) == ("cooperative", "stepwise")


OTHERS = [
    (OPTIONS[0], "resident"),
    (OPTIONS[1], "stepwise"),
    (Case("RNN", relu=True, num_layers=2, lengths=(2, 1)), "resident"),
    (AttentionCase("additive", bias="qk", window=2, centers=True, dropout_p=0.2), "triton"),
    (AttentionCase("dot", lengths=(2, 1), mask="bk"), "reference"),
    (AttentionCase("dot", 3, 20, 8, 8, need_weights=False), "sdpa"),
    (MixCase(norm="token", masked=True), "triton"),
]


@pytest.mark.filterwarnings("error:recurra")
@pytest.mark.parametrize(("case", "name"), OTHERS, ids=str)
def test_every_family_is_checked_and_timed_unseen(tuner, case, name):
    """The random state, autocast and a checkpoint's count of saved tensors stay as they were."""
    tuner.costs = {name: (0.0, 0.0)}
    _, ours, arguments = pair(case, tuner.device, torch.bfloat16)
    generator = (
        torch.default_generator if tuner.device == "cpu" else torch.cuda.default_generators[0]
    )
    states = []
    for _ in range(2):
        torch.manual_seed(0)
        with torch.autocast(tuner.device, torch.bfloat16):
            loss(checkpoint(ours, *arguments, use_reentrant=False)).backward()
        states.append(generator.get_state())
    assert torch.equal(*states)
    assert (tuner.routes[0].strategy or tuner.routes[0].backend) == name
    (record,) = store._known.values()
    assert all(isinstance(entry, list) for entry in record.values())


def test_threads_measure_a_class_once(tuner, gru):
    tuner.costs = {"stock": (0.0, 0.0)}
    threads = [threading.Thread(target=torch.no_grad()(gru[0]), args=gru[1:]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(tuner.timed) == 8


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@each_case([*SMALL, Case("LSTM", num_layers=2, state=False)])
def test_stock_torch_keeps_recurras_promises(tuner, monkeypatch, case):
    """Backward in evaluation, double backward, and dropout from torch's generator."""
    monkeypatch.setattr(recurrence, "autotune", lambda *_: measuring.TORCH["stock"])
    _, ours, arguments = pair(case, tuner.device)
    ours.dropout, found = 0.5, []

    def penalty(result):
        (grad,) = torch.autograd.grad(loss(result), leaves(arguments)[0], create_graph=True)
        return grad.square().sum()

    for forced in (None, "reference"):
        with routing._using(routing._settings.get()._replace(forced=forced)):
            torch.manual_seed(0)
            found.append(
                [
                    outcome(ours.train(), arguments),
                    outcome(ours.eval(), arguments),
                    outcome(ours, arguments, penalty),
                ]
            )
    assert tuner.routes[0].backend == "stock"
    assert_same(*found)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:recurra")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@each_case(
    [Case("LSTM", 16, 128, 50, 8), Case("GRUCell", 16, 64), *(case for case, _ in OTHERS[4:])]
)
def test_on_a_real_clock_no_kernel_is_dropped(case, dtype):
    """Whatever the times are."""
    store._known.clear()
    _, ours, arguments = pair(case, "cuda", dtype)
    outcome(ours, arguments)
    (record,) = store._known.values()
    assert record and all(entry and isinstance(entry, list) for entry in record.values()), record


def test_an_op_that_trains_keeps_a_kernel_whose_reserve_its_backward_pass_can_read(tuner):
    tuner.costs = {"reference": (0.0, 0.0)}
    stock, ours, arguments = pair(DecoderCase("luong", steps=2), tuner.device)
    assert tuner.ran(ours, *arguments) == "reference" and "triton" in tuner.timed
    with BaseTorchDispatchMode():
        total = loss(ours(*arguments))
        torch.use_deterministic_algorithms(True, warn_only=True)  # which has a rule of its own
        found = torch.autograd.grad(total, arguments)
    assert_same(found, torch.autograd.grad(loss(stock(*arguments)), arguments))


def test_an_edit_of_any_kernel_makes_a_new_record(monkeypatch):
    sources = store._kernel_sources()
    describe, read = store.describe.__wrapped__, Path.read_bytes
    found = {describe(torch.device("cpu"))}
    edited = [next(p for p in sources if p.parent.name == own) for own in ("common", "mix")]
    for path in edited:
        monkeypatch.setattr(Path, "read_bytes", lambda p, path=path: read(p) + b"#" * (p == path))
        found.add(describe(torch.device("cpu")))
    assert len(found) == 3

"""Under autocast a weight is cast once for a block, as in torch."""

import threading
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import recurra
from recurra._core.casts import cast_weights

NARROW = torch.bfloat16


def autocast(**options):
    return torch.autocast("cpu", NARROW, **options)


def saved_bytes(run):
    sizes = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in sizes.values())


def size_of(module):
    return sum(weight.nbytes for weight in module.parameters())


def steps(module, inputs):
    state = None
    for x in inputs:
        is_cell = isinstance(module, torch.nn.RNNCellBase)
        state = module(x, state) if is_cell else module(x[None], state)[1]
    return state[0].float().sum()


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell", "LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("how", ["convert", "enable"])
def test_a_loop_saves_one_copy_of_the_weights(name, how):
    module, inputs = getattr(torch.nn, name)(256, 256), torch.randn(30, 1, 256, dtype=NARROW)
    around = recurra.enable() if how == "enable" else torch.enable_grad()
    module = recurra.convert(module) if how == "convert" else module
    with around, autocast(), recurra.backend("cpu"):
        assert size_of(module) / 2 < saved_bytes(lambda: steps(module, inputs)) < size_of(module)


def test_a_stepping_decoder_saves_no_more_than_in_float32():
    attention = recurra.nn.LocationSensitiveAttention(128, 16, attn_dim=16)
    decoder = recurra.nn.AttentionDecoder(16, 128, attention)
    given = torch.randn(2, 20, 16), torch.randn(2, 5, 16)
    with autocast():
        narrow = saved_bytes(lambda: decoder(*given))
    assert narrow <= saved_bytes(lambda: decoder(*given))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_cast_lives_as_long_as_torchs_own(mode):
    weight = torch.nn.Parameter(torch.ones(2))

    def cast():
        return cast_weights([weight], NARROW)[0]

    with mode():
        with autocast():
            first = weakref.ref(cast())
            with autocast():
                assert cast() is first()
            assert cast() is first()
            torch.clear_autocast_cache()
            assert first() is None
            second = weakref.ref(cast())
        assert second() is None
        with autocast(cache_enabled=False):
            assert cast() is not cast()


def test_an_edit_of_a_weight_shows():
    cell, x = recurra.nn.RNNCell(2, 2, bias=False, nonlinearity="relu"), torch.ones(1, 2)
    torch.nn.init.ones_(cell.weight_ih)
    with autocast():
        kept = cell(x)  # its graph holds the cast
        with torch.no_grad():
            cell.weight_ih.mul_(2)
        assert (kept.max(), cell(x).max()) == (2, 4)
    cell.weight_ih.data.mul_(2)
    with autocast():
        assert cell(x).max() == 8


def test_a_cast_without_gradients_is_not_used_with_them():
    cell, x = recurra.nn.GRUCell(2, 2), torch.ones(1, 2)
    with autocast():
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                cell(x)
        cell(x).sum().backward()
    assert cell.weight_ih.grad.any()


def test_each_thread_has_its_own_block():
    weight, found = torch.nn.Parameter(torch.ones(2)), []

    def cast():
        with autocast():
            found.extend(cast_weights([weight], NARROW))

    with autocast():
        cast()
        (thread := threading.Thread(target=cast)).start()
        thread.join()
    assert found[0] is not found[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_steps_get_the_same_gradients(reentrant):
    cell, inputs = recurra.nn.GRUCell(4, 4), torch.randn(3, 2, 4, requires_grad=True)
    found = []
    for run in (steps, lambda *given: checkpoint(steps, *given, use_reentrant=reentrant)):
        cell.zero_grad()
        with autocast():
            total = run(cell, inputs)
        total.backward()
        found.append([weight.grad for weight in cell.parameters()])
    torch.testing.assert_close(*found, rtol=0, atol=0)

"""Memory that is used again is never still somebody's, and stays within its bound."""

import copy
import weakref

import pytest
import torch
from support import assert_identical, python

import recurra
from recurra._core import memory
from recurra.functional import layer_mix

SIZE, LIKE = memory.LEAST_BYTES, torch.empty(0, dtype=torch.uint8)


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(memory, "pool", memory.Pool(8 * SIZE))
    memory.new_empty(LIKE, [SIZE])  # a size is kept from its second request
    return memory.pool


def new(size=SIZE):
    return memory.new_empty(LIKE, [size])


def test_a_size_that_recurs_gets_its_memory_again(pool):
    assert not pool.total
    address, decoys = new().data_ptr(), [LIKE.new_empty(SIZE) for _ in range(4)]
    assert new().data_ptr() == address not in [decoy.data_ptr() for decoy in decoys]
    new(SIZE - 1), new(SIZE - 1)
    assert pool.total == SIZE


@pytest.mark.parametrize(
    "hold",
    [
        lambda t: t,
        lambda t: t[1:].view(torch.int8),
        torch.Tensor.detach,
        torch.Tensor.numpy,
        torch.Tensor.untyped_storage,
        torch.utils.dlpack.to_dlpack,
        lambda t: t.view(torch.float32) * torch.ones(1, requires_grad=True),
    ],
    ids=["tensor", "view", "detached", "numpy", "storage", "dlpack", "saved"],
)
def test_memory_that_is_held_is_not_handed_out(pool, hold):
    tensor = new()
    address, held = tensor.data_ptr(), hold(tensor)
    del tensor
    assert new().data_ptr() != address and held is not None


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.share_memory_, lambda t: t.untyped_storage().resize_(0), torch.Tensor.numpy],
    ids=["shared", "freed", "numpy"],
)
def test_memory_that_its_user_changed_is_dropped(pool, change):
    change(new())
    storage = new().untyped_storage()
    assert storage.nbytes() == SIZE and storage.resizable() and not storage.is_shared()
    assert pool.total == SIZE


def test_it_is_dropped_even_if_its_size_never_recurs(pool):
    storage = weakref.ref(new().share_memory_().untyped_storage())
    for size in range(SIZE + 1, SIZE + 4):
        new(size)
    assert storage() is None and pool.total == 0


def test_the_bound_holds_and_old_sizes_make_room(pool):
    held = [new() for _ in range(12)]
    assert pool.total == 8 * SIZE and len({t.data_ptr() for t in held}) == 12
    for size in (3 * SIZE, 3 * SIZE, 9 * SIZE, 9 * SIZE):
        new(size)
    assert pool.total == 3 * SIZE


def test_a_result_is_like_any_tensor(pool):
    tensor = new().fill_(7)
    assert tensor._base is None and tensor.storage_offset() == 0 and tensor._version <= 2
    assert_identical(copy.deepcopy(tensor), tensor)
    with torch.inference_mode():
        assert new().is_inference()
    assert not new().is_inference()


def mixed():
    layers = [torch.randn(64, 1024, requires_grad=True) for _ in range(3)]
    return layer_mix(layers, torch.randn(3, 2)), layers


def recurred():
    x = torch.randn(64, 8, 64, requires_grad=True)
    return recurra.nn.GRU(64, 64)(x)[:1], [x]


def attended():
    x = torch.randn(8, 64, 64, requires_grad=True)
    return recurra.functional.additive_attention(x, x, x, torch.randn(64))[:1], [x]


def scanned():
    x = torch.randn(64, 8, 64, requires_grad=True)
    return recurra.nn.Recurrent(torch.nn.RNNCell(64, 64))(x)[:1], [x]


@pytest.mark.parametrize("call", [mixed, recurred, attended, scanned])
def test_every_family_reuses_memory_and_leaves_earlier_results_alone(call, monkeypatch):
    def run(seed):
        torch.manual_seed(seed)
        with recurra.backend("cpu"):
            outputs, wanted = call()
            grads = torch.autograd.grad(sum(t.square().sum() for t in outputs), wanted)
        return [t.detach() for t in (*outputs, *grads)]

    monkeypatch.setattr(memory, "pool", memory.Pool(0))
    expected = [run(seed) for seed in range(3)]
    monkeypatch.setattr(memory, "pool", memory.Pool(1 << 28))
    run(3), run(4)
    total = memory.pool.total
    run(5)
    assert memory.pool.total == total > 0
    assert_identical([run(seed) for seed in range(3)], expected)


def test_the_bound_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("RECURRA_KEEP_MB", "0")
    assert memory._limit() == 0
    stderr = python("-c", "import recurra", status=1, RECURRA_KEEP_MB="1 GB").stderr
    assert "RECURRA_KEEP_MB must be a whole number" in stderr

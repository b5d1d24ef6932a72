"""The recipes of docs/long-sequences.md, each against its paper's formula, pair by pair."""

import math
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from flexing import B, H, learned, tensors
from support import assert_same, loss, run_page

import recurra
from recurra.functional import flex_attention

N, D = 24, 4


@cache
def _page():
    return SimpleNamespace(**run_page("docs/long-sequences.md"))


@pytest.fixture
def page():
    found = _page()
    with recurra.backend("cpu"):
        yield found


def by_pairs(query, key, value, keys_of=None, term=None):
    """`keys_of(b, h, i)` lists a query's keys, and `term(b, h, i, j)` is added to a score."""
    rows = []
    for b, h, i in torch.cartesian_prod(*map(torch.arange, query.shape[:3])).tolist():
        own = list(keys_of(b, h, i) if keys_of else range(key.shape[2]))
        scores = key[b, h, own] @ query[b, h, i] / math.sqrt(D)
        if term:
            scores = scores + torch.stack([term(b, h, i, j) for j in own])
        rows.append(scores.softmax(0) @ value[b, h, own])
    return torch.stack(rows).view(query.shape)


def assert_alike(found, expected, wanted):
    assert_same(*([own, *torch.autograd.grad(loss(own), wanted)] for own in (found, expected)))


def test_longformer(page):
    given, chosen = tensors(N, N), [{0, 7}, {23}]
    is_global = torch.tensor([[i in own for i in range(N)] for own in chosen])

    def keys_of(b, h, i):
        return range(N) if i in chosen[b] else {*range(max(i - 3, 0), min(i + 4, N)), *chosen[b]}

    assert_alike(
        page.masked(*given, page.longformer(3, is_global)), by_pairs(*given, keys_of), given
    )


def test_big_bird(page):
    given, drawn = tensors(N, N), torch.randint(8, (H, 8))

    def keys_of(b, h, i):
        row = i // 3
        seen = {0, row - 1, row, row + 1, int(drawn[h, row])} if row else range(8)
        return [3 * block + k for block in seen if 0 <= block < 8 for k in range(3)]

    mask_mod = page.big_bird(3, torch.nn.functional.one_hot(drawn, 8).bool())
    assert_alike(page.masked(*given, mask_mod), by_pairs(*given, keys_of), given)


def test_the_sparse_transformer_and_a_dilated_window(page):
    given = tensors(N, N)

    def fixed(b, h, i):
        start = i - i % 6
        return [*range(start, i + 1), *range(4, start, 6), *range(5, start, 6)]

    assert_alike(page.masked(*given, page.sparse_transformer(6, 2)), by_pairs(*given, fixed), given)
    strided = by_pairs(*given, lambda b, h, i: range(i, -1, -4))
    assert_alike(page.dilated(*given, 4, causal=True), strided, given)
    near = by_pairs(*given, lambda b, h, i: [j for j in range(i - 6, i + 7, 3) if 0 <= j < N])
    assert_alike(page.dilated(*given, 3, window=2), near, given)


def test_alibi(page):
    given = tensors(N, N, heads=4)
    expected = by_pairs(*given, None, lambda b, h, i, j: torch.tensor(-abs(i - j) / 4 ** (h + 1)))
    assert_alike(flex_attention(*given, page.alibi(4)), expected, given)


def test_t5(page):
    """With 12 buckets up to a distance of 20, those that are not exact begin at 3, 6 and 11."""
    given, table = tensors(N, N), learned(12, H)

    def term(b, h, i, j):
        return table[sum(abs(j - i) >= edge for edge in (1, 2, 3, 6, 11)) + 6 * (j > i), h]

    assert_alike(
        flex_attention(*given, page.t5(table, 20)), by_pairs(*given, None, term), [*given, table]
    )


def test_etc(page):
    given, vectors = tensors(N, N), learned(7, D)

    def term(b, h, i, j):
        return given[0][b, h, i] @ vectors[max(-3, min(3, j - i)) + 3] / math.sqrt(D)

    found = flex_attention(*given, page.etc(given[0], vectors))
    assert_alike(found, by_pairs(*given, None, term), [*given, vectors])


@pytest.mark.parametrize("stream", [None, "content", "query"])
def test_transformer_xl_and_xlnet(page, stream):
    length, cached = 9, 5
    given = query, key, _ = tensors(length, cached + length)
    nearest = 1 - length if stream else 0
    positions, u, v = learned(H, cached + length - nearest, D), learned(H, 1, D), learned(H, 1, D)
    orders = [torch.randperm(length).tolist() if stream else range(length) for _ in range(B)]

    def keys_of(b, h, i):
        earlier = orders[b][: orders[b].index(i) + (stream != "query")]
        return [*range(cached), *(cached + j for j in earlier)]

    def term(b, h, i, j):
        r = positions[h, cached + i - j - nearest]
        return (query[b, h, i] @ r + u[h, 0] @ key[b, h, j] + v[h, 0] @ r) / math.sqrt(D)

    mask_mod = stream and page.xlnet(torch.tensor(orders).argsort(), cached, stream == "content")
    found = page.transformer_xl(*given, positions, u, v, mask_mod, nearest)
    assert_alike(found, by_pairs(*given, keys_of, term), [*given, positions, u, v])


def test_reformer(page):
    (shared, _, value), buckets = tensors(N, N), torch.randint(4, (2, B, H, N))

    def keys_of(b, h, i):
        return [j for own in buckets[:, b, h] for j in range(i) if own[j] == own[i]] or [i]

    expected = by_pairs(shared, shared / shared.norm(dim=-1, keepdim=True), value, keys_of)
    assert_alike(page.reformer(shared, value, buckets), expected, [shared, value])


def test_linformer(page):
    (query, key, value), e, f = tensors(N, N), learned(5, N), learned(5, N)
    projected = [torch.einsum("rn,bhnd->bhrd", *pair) for pair in ((e, key), (f, value))]
    wanted = [query, key, value, e, f]
    assert_alike(page.linformer(*wanted), by_pairs(query, *projected), wanted)


def test_performer(page):
    given = query, key, value = tensors(N, N)
    weights = (query.exp() @ key.exp().mT).tril()
    parts = [t.split([13, 11], 2) for t in (query.exp(), key.exp(), value)]
    first, state = page.performer(*(own[0] for own in parts), chunk=5)
    second, _ = page.performer(*(own[1] for own in parts), state, chunk=5)
    assert_alike(torch.cat([first, second], 2), weights @ value / weights.sum(-1, True), given)

"""What the tests of flex attention share."""

import torch
from support import assert_same
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from recurra._tools.oracle.flex_cases import dense_attention
from recurra.functional import flex_attention

B, H, Q, K = 2, 3, 37, 45


def tensors(queries=Q, keys=K, heads=H, key_heads=None, width=4, dtype=torch.float64, device="cpu"):
    shapes = [(B, heads, queries, width), *[(B, key_heads or heads, keys, width)] * 2]
    return [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]


def learned(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def blocks(mask_mod, queries=Q, keys=K, size=16, heads=H, device="cpu"):
    return mask_mod and create_block_mask(mask_mod, B, heads, queries, keys, device, size)


def all_partial(mask_mod, queries=Q, keys=K):
    """One block, made without calling the function."""
    one = torch.ones(1, 1, 1, dtype=torch.int32)
    options = {"BLOCK_SIZE": 128, "mask_mod": mask_mod, "seq_lengths": (queries, keys)}
    return BlockMask.from_kv_blocks(one, one[None] - 1, **options)


def with_gradients(results, wanted):
    context, log_sums = results
    loss = (context * context.detach().cos()).sum() + log_sums.nan_to_num(neginf=0).sin().sum()
    return *results, *torch.autograd.grad(loss, wanted, materialize_grads=True)


def ours(given, block_mask=None, score_mod=None, **options):
    return flex_attention(*given, score_mod, block_mask, None, True, True, **options)


def assert_dense(mask_mod, score_mod, captured=(), given=None, size=16):
    given = given or tensors()
    block_mask = blocks(mask_mod, given[0].shape[2], given[1].shape[2], size, given[0].shape[1])
    wanted = [*given, *captured]
    expected = with_gradients(dense_attention(*given, mask_mod, score_mod), wanted)
    assert_same(with_gradients(ours(given, block_mask, score_mod), wanted), expected)


def causal(b, h, i, j):
    return j <= i

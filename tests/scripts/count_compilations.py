"""Prints how many different kernels have been compiled after each length and batch."""

import json

import torch

from recurra._check.attention_cases import AttentionCase
from recurra._check.compiling import LAYERS, compile_attention, compile_layer, compile_mix
from recurra._check.mix_cases import MixCase


def attention(steps, batch):
    sizes = (steps + 15, steps + 1, 16, 16, batch)
    case = AttentionCase("dot", *sizes, heads=2, mask="bk", lengths=(1,) * batch)
    return compile_attention(90, case, torch.float16)


def mix(steps, batch):
    case = MixCase(sources=2, shape=(batch + 1, steps + 1, 16), norm="token", masked=True)
    return compile_mix(90, case, torch.float32)


def recurrence(steps, batch):
    return compile_layer(90, LAYERS[0]._replace(batch=batch, extras=("batch_sizes",)), steps)


counts = {}
for family in (recurrence, attention, mix):
    seen, counts[family.__name__] = set(), []
    for steps, batch in [(2, 8), (1, 1), (15, 16), (16, 3), (33, 32)]:
        seen |= {kernel.hash for kernel in family(steps, batch)}
        counts[family.__name__].append(len(seen))
print(json.dumps(counts))

"""Prints how many different kernels have been compiled after each length and batch."""

import torch

from recurra._check.compiling import LAYERS, compile_layer

spec, seen, counts = LAYERS[0][0], set(), []
for steps, batch in [(2, 8), (1, 1), (16, 16), (17, 3), (33, 32)]:
    seen |= {kernel.hash for kernel in compile_layer(90, spec, batch, torch.float32, steps)}
    counts.append(len(seen))
print(counts)

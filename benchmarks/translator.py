"""Trains the example's recurrent translator beside the same model in plain torch, batch by batch.

It takes the arguments of examples/translate.py, and prints both speeds and how far the losses part.
"""

from __future__ import annotations

import copy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra
from recurra._tools.oracle.decoder_cases import eager_loop

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import translate
from translation import data


def make_plain(model: Any) -> None:
    """With torch's LSTM on a packed batch, and a decoder loop that projects its keys once."""

    def encode_layer(index: int, x: Tensor, lengths: Tensor) -> Any:
        packed = pack_padded_sequence(x, lengths.cpu(), True, False)
        return model.dropout(
            pad_packed_sequence(model.encoder[index](packed)[0], True)[0].contiguous()
        )

    def decode(x: Tensor, memory: Any, state: Any) -> Any:
        start = (state.h, torch.zeros_like(state.h))
        outputs, weights, _, _ = eager_loop(model.decoder, x, memory.values, memory.lengths, *start)
        return outputs, None, weights

    recurra.revert(model)
    model.encode_layer, model.decoder.forward = encode_layer, decode
    model.decoder.prepare = lambda x, lengths: recurra.nn.PreparedMemory(x, x, lengths, None)


def main() -> None:
    options = translate.parse(None)
    if options.architecture not in ("bahdanau", "luong") or options.transparent:
        sys.exit("--architecture must be bahdanau or luong, without --transparent")
    count, options.steps = options.steps or 300, None
    train = translate.read(options)[0]
    languages, fused = translate.set_up(options, train)
    plain = copy.deepcopy(fused)
    make_plain(plain.model)

    seconds, tokens = [0.0, 0.0], 0
    losses: list[list[float]] = [[], []]
    for step, pairs in enumerate(data.shuffled_batches(train, options.batch, 0)[:count]):
        batch = languages.batch(pairs, options.device)
        tokens += int((batch.target != data.PAD).sum())
        for i, trainer in enumerate((fused, plain)):
            torch.manual_seed(step)
            began = time.perf_counter()
            losses[i].append(trainer.update(batch)[0])
            seconds[i] += time.perf_counter() - began
    for name, taken, own in zip(("recurra", "torch"), seconds, losses, strict=True):
        last = statistics.fmean(own[-20:])
        print(f"{name:8} {tokens / taken:6.0f} tokens/s, loss from {own[0]:.4f} to {last:.4f}")
    gap = max(abs(a - b) for a, b in zip(*losses, strict=True))
    print(f"{seconds[1] / seconds[0]:.2f}x; in {len(own)} steps the losses part by {gap:.1e}")


if __name__ == "__main__":
    main()

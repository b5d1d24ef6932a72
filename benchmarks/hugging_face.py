"""Times whole transformers models on the CPU, with attn_implementation "recurra" against "sdpa".

The models have their published shapes and random weights, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

import recurra.transformers  # noqa: F401
from recurra._core.table import format_table


class Row(NamedTuple):
    model: str
    batch: int
    length: int
    mode: str = "infer"  # or "train", with dropout; or "generate", of 16 tokens
    padded: bool = False  # the last sequence, by a half


ROWS = (
    Row("modernbert", 1, 4096),
    Row("bert", 8, 128),
    Row("bert", 2, 512, padded=True),
    Row("bert", 2, 512, "train", True),
    Row("gpt2", 1, 1024),
    Row("gpt2", 2, 512, padded=True),
    Row("gpt2", 1, 32, "generate"),
    Row("t5", 2, 256, padded=True),
    Row("t5", 2, 256, "train", True),
)
_FEWEST_PAIRS = 4


def _call(row: Row, model: Any, implementation: str) -> Callable[[], Any]:
    tokens = torch.randint(5, 1000, (row.batch, row.length), generator=torch.manual_seed(0))
    given = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    given["attention_mask"][-1, row.length // 2 :] = not row.padded
    given |= {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    # Both share one set of weights. T5's stacks have configurations of their own.
    configs = {id(m.config): m.config for m in model.modules() if hasattr(m, "config")}

    def call() -> Any:
        for config in configs.values():
            config._attn_implementation = implementation
        if row.mode == "generate":
            return model.generate(**given, min_new_tokens=16, max_new_tokens=16, pad_token_id=0)
        with torch.set_grad_enabled(row.mode == "train"):
            output = model(**given).last_hidden_state
        return output.sum().backward() if row.mode == "train" else output

    return call


def _pairs(calls: dict[str, Callable[[], Any]], seconds: float) -> dict[str, list[float]]:
    """A call takes about as long as the machine's speed holds, so single calls alternate. Each
    side goes first in every other pair."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    end = time.perf_counter() + seconds
    while len(times["sdpa"]) < _FEWEST_PAIRS or time.perf_counter() < end:
        for name in (*calls, *reversed(calls)):
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
    return times


def _line(row: Row, seconds: float) -> list[str]:
    kind = transformers.AutoModelForCausalLM if row.mode == "generate" else transformers.AutoModel
    model = kind.from_config(transformers.AutoConfig.for_model(row.model))
    call = partial(_call, row, model.train(row.mode == "train"))
    times = _pairs({name: call(name) for name in ("recurra", "sdpa")}, seconds)
    ratio = statistics.median(sdpa / ours for ours, sdpa in zip(*times.values(), strict=True))
    shown = [*(f"{statistics.median(own):.3g}" for own in times.values()), f"{ratio:.2f}x"]
    return [row.model, str(row.batch), f"{row.length}{', padded' * row.padded}", row.mode, *shown]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=re.compile, default="", metavar="REGEX")
    parser.add_argument("--seconds", type=float, default=40, help="for each row (default: 40)")
    options = parser.parse_args()
    lines = [_line(row, options.seconds) for row in ROWS if options.models.match(row.model)]
    header = ["model", "B", "tokens", "mode", "recurra s", "sdpa s", "speed-up"]
    print(format_table(header, lines, right=(1, 4, 5, 6)))


if __name__ == "__main__":
    main()

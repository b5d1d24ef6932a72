"""Converts Resemblyzer's pretrained speaker encoder, and prints its agreement and speed-up.

    pip install --no-deps resemblyzer
    python examples/speaker_encoder.py

The weights are Resemblyzer's (Resemble AI, Apache 2.0). Only that file of its package is read, so
its audio libraries are not needed. The input is random spectra, which cost what real ones do.
"""

import copy
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import recurra


class SpeakerEncoder(nn.Module):
    """Mel spectra (batch, frames, 40) to voice embeddings of unit length."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(40, 256, num_layers=3, batch_first=True)
        self.linear = nn.Linear(256, 256)

    def forward(self, mels: Tensor) -> Tensor:
        _, (h, _) = self.lstm(mels)
        return nn.functional.normalize(self.linear(h[-1]).relu())


def pretrained() -> SpeakerEncoder:
    package = importlib.util.find_spec("resemblyzer")
    if package is None or package.origin is None:
        sys.exit("The weights are missing: pip install --no-deps resemblyzer")
    path = Path(package.origin).with_name("pretrained.pt")
    saved = torch.load(path, map_location="cpu", weights_only=True)["model_state"]
    model = SpeakerEncoder()
    model.load_state_dict({name: saved[name] for name in model.state_dict()})
    return model


def embed(model: nn.Module, mels: Tensor) -> Tensor:
    with torch.no_grad():
        embeddings: Tensor = model(mels)
    return embeddings


def gradient(model: nn.Module, mels: Tensor) -> Tensor:
    grads = torch.autograd.grad(model(mels).sum(), list(model.parameters()))
    return torch.cat([grad.flatten() for grad in grads])


def compare(task: Callable[..., Tensor], models: list[nn.Module], mels: Tensor) -> str:
    expected, found = (task(model, mels) for model in models)
    difference = (found - expected).norm() / expected.norm()
    times: list[list[float]] = [[], []]
    end = time.perf_counter() + 3
    while time.perf_counter() < end:
        for model, taken in zip(models, times, strict=True):
            start = time.perf_counter()
            task(model, mels)
            taken.append(1e3 * (time.perf_counter() - start))
    before, after = map(statistics.median, times)
    return f"{difference:12.1e}{before:10.2f}{after:12.2f}{before / after:9.2f}x"


def main() -> None:
    stock = pretrained()
    fused = recurra.convert(copy.deepcopy(stock))

    torch.manual_seed(0)
    mels = 0.02 * torch.randn(8, 160, 40).square()  # 160 frames are 1.6 seconds
    print(recurra.explain(fused, mels), end="\n\n")
    print(f"{'':26}  difference  torch ms  recurra ms  speed-up")
    for name, task, batch in [
        ("one frame", embed, mels[:1, :1]),
        ("one utterance", embed, mels[:1]),
        ("eight utterances", embed, mels),
        ("gradients of eight", gradient, mels),
    ]:
        print(f"{name:26}{compare(task, [stock, fused], batch)}")


if __name__ == "__main__":
    main()

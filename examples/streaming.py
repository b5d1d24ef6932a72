"""Streams speech through Resemblyzer's frozen speaker encoder, beside ONNX Runtime.

    pip install librosa onnx onnxruntime
    pip install --no-deps resemblyzer pyannote.audio
    python examples/streaming.py [AUDIO] [--frames N]

The default recording is the conversation in pyannote.audio's package (CNRS, MIT licence). The first
third of the audio is the sample for `freeze`, and the rest is streamed.
"""

import argparse
import importlib.metadata
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from speaker_encoder import pretrained
from torch import Tensor, nn

import recurra

RATE, HOP, WINDOW = 16000, 160, 160  # a frame is 10 ms, and the model was trained on 160 of them
Step = Callable[..., Any]


class Streamer(nn.Module):
    """Some more frames and the state, to the voice's embedding so far and the new state."""

    def __init__(self) -> None:
        super().__init__()
        encoder = pretrained()
        self.lstm, self.linear = encoder.lstm, encoder.linear

    def forward(self, mels: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, (h, c) = self.lstm(mels, (h, c))
        return self.linear(h[-1]).relu_(), h, c


def conversation() -> Path:
    try:
        package = importlib.metadata.distribution("pyannote.audio")
    except importlib.metadata.PackageNotFoundError:
        sys.exit("Name an audio file, or get the default: pip install --no-deps pyannote.audio")
    return Path(str(package.locate_file("pyannote/audio/sample/sample.wav")))


def spectra(path: Path) -> Tensor:
    """(frames, 40), as Resemblyzer makes them: the mel bands' power, at -30 dBFS."""
    audio, _ = librosa.load(path, sr=RATE)
    audio = audio * 10**-1.5 / max(float(np.linalg.norm(audio)), 1e-9) * len(audio) ** 0.5
    mels = librosa.feature.melspectrogram(y=audio, sr=RATE, n_fft=400, hop_length=HOP, n_mels=40)
    return torch.tensor(mels.T, dtype=torch.float32).contiguous()


def start(batch: int = 1) -> tuple[Tensor, Tensor]:
    return torch.zeros(3, batch, 256), torch.zeros(3, batch, 256)


def onnx_steps(model: Streamer, mels: Tensor) -> dict[str, Step]:
    """The whole model, exported by torch and quantised by ONNX Runtime's own tool."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()

    def step(path: Path) -> Step:
        session = onnxruntime.InferenceSession(path, options)
        return lambda x, h, c: session.run(None, {"x": x, "h": h, "c": c})

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain, small = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(model, (mels, *start()), plain, input_names=["x", "h", "c"], dynamo=False)
        quantize_dynamic(plain, small)
        return {"ONNX Runtime float32": step(plain), "ONNX Runtime int8": step(small)}


def stream(step: Step, window: Tensor, frames: int, times: list[float], numpy: bool) -> Tensor:
    """Gives the last embedding, and notes each call's time."""
    given: list[Any] = [*start(), *window[None].split(frames, 1)]
    h, c, *pieces = [part.numpy() for part in given] if numpy else given
    for piece in pieces:
        begin = time.perf_counter()
        embedding, h, c = step(piece, h, c)
        times.append(time.perf_counter() - begin)
    return torch.as_tensor(embedding)


@torch.inference_mode()
def compare(steps: dict[str, Step], windows: Tensor, frames: int) -> None:
    """They take turns, a window each. The first is the truth."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    found: dict[str, list[Tensor]] = {name: [] for name in steps}
    for window in windows:
        for name, step in steps.items():
            time.sleep(0.05)  # until the last one's threads have stopped spinning
            found[name].append(stream(step, window, frames, times[name], "ONNX" in name))
    truth = torch.cat(next(iter(found.values())))
    print(f"{len(windows) * WINDOW / 100:.1f} s of audio, {10 * frames} ms a call")
    print(f"{'':22}median us  99th percentile  worst cosine")
    for name in steps:
        median, slow = 1e6 * np.percentile(times[name], [50, 99])
        cosine = torch.cosine_similarity(torch.cat(found[name]), truth).min()
        print(f"{name:22}{median:9.0f}{slow:17.0f}{cosine:14.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", nargs="?", type=Path, help="speech, at least 5 seconds of it")
    parser.add_argument(
        "--frames", type=int, default=1, choices=[1, 2, 4, 8, 16, 32], help="a call"
    )
    options = parser.parse_args()
    try:
        mels = spectra(options.audio or conversation())
    except Exception as error:  # each of librosa's decoders has errors of its own
        parser.error(f"cannot read {options.audio} as audio: {error!r}")
    if len(mels) < 3 * WINDOW:
        parser.error(f"{options.audio} is shorter than 5 seconds")
    windows = mels.unfold(0, WINDOW, WINDOW).transpose(1, 2).contiguous()
    sample, rest = windows.tensor_split([len(windows) // 3])

    model = Streamer().eval()
    steps: dict[str, Step] = {"torch": model}
    for precision in ("float32", "int16", "int8"):
        frozen = recurra.freeze(model, precision, sample=(sample, *start(len(sample))))
        steps[f"recurra {precision}"] = frozen
    print(recurra.explain(frozen, rest[:1], *start()), end="\n\n")
    compare(steps | onnx_steps(model, rest[:1, : options.frames]), rest, options.frames)


if __name__ == "__main__":
    main()

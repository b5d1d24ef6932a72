"""Silero VAD's pretrained TorchScript model, on four seconds of a warbling tone."""

from importlib.util import find_spec
from pathlib import Path

import torch
from timed import finish

model = torch.jit.load(Path(find_spec("silero_vad").origin).parent / "data" / "silero_vad.jit")
seconds = torch.arange(125 * 512) / 16000
audio = sum((k * (900 * seconds + 30 * (9 * seconds).sin())).sin() / k for k in range(1, 20))


@torch.no_grad()
def probabilities():
    model.reset_states()
    return [model(chunk, 16000) for chunk in (0.1 * audio * (5 * seconds).sin().relu()).split(512)]


finish(probabilities)

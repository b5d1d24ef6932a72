"""Models from their makers' own packages, converted. Run with `make test-models`.

Only Resemblyzer ships its weights. The others have random ones, which cost the same.
"""

import copy
import sys
from pathlib import Path

import pytest
import torch

import recurra

sys.path.insert(0, str(Path(__file__).parent.parent))

from support import run_page

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("without_audio_libraries"),
]


def compare(report, name, stock, run, converted=None):
    converted = converted or recurra.convert(copy.deepcopy(stock))
    with recurra.backend("cpu"), torch.profiler.profile() as profile:
        found = run(converted)
    ops = {event.name for event in profile.events()}
    assert "recurra::recurrent_layer" in ops and "aten::lstm" not in ops
    expected = run(stock)
    assert expected.std() > 0 and (found - expected).norm() < 1e-4 * expected.norm()
    report(name, lambda: run(stock), lambda: run(converted))


@torch.no_grad()
def test_resemblyzer(report):
    from resemblyzer import VoiceEncoder

    model, mels = VoiceEncoder("cpu", verbose=False), 0.02 * torch.randn(1, 160, 40).square()
    compare(report, "Resemblyzer, a 1.6 s utterance", model, lambda own: own(mels))


@torch.no_grad()
def test_open_unmix(report):
    from openunmix import umxhq_spec

    model, spectra = umxhq_spec(["vocals"], pretrained=False)["vocals"], torch.rand(1, 2, 2049, 255)
    compare(report, "Open-Unmix, 6 s of one target", model.eval(), lambda own: own(spectra))


@torch.no_grad()
def test_encodec(report):
    from transformers import EncodecConfig, EncodecModel

    model, audio = EncodecModel(EncodecConfig()).eval(), torch.randn(1, 1, 4 * 24000)
    name = "EnCodec, 4 s through encoder and decoder"
    compare(report, name, model, lambda own: own.decoder(own.encoder(audio)))


def test_recurrent_ppo(report):
    from sb3_contrib import RecurrentPPO
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    agent = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_steps=64, batch_size=64, device="cpu")
    observations, actions = torch.randn(8 * 128, 4), torch.randint(2, (8 * 128,))
    starts = (torch.rand(8 * 128) < 0.02).float()
    states = RNNStates(*((torch.randn(1, 8, 256), torch.randn(1, 8, 256)) for _ in range(2)))

    def update(policy):
        parts = policy.evaluate_actions(observations, actions, states, starts)
        grads = torch.autograd.grad(sum(part.mean() for part in parts), list(policy.parameters()))
        return torch.cat([grad.flatten() for grad in grads])

    @torch.no_grad()
    def act(policy):
        return policy(observations[:8], states, starts[:8], deterministic=True)[1]

    stock = copy.deepcopy(agent.policy)
    compare(report, "sb3-contrib, acting in 8 environments", stock, act)
    compare(report, "sb3-contrib, gradients of 8 x 128 steps", stock, update)
    run_page("docs/recipes.md")["speed_up"](agent.policy)
    compare(report, "the same, with the recipe", stock, update, agent.policy)
    before = agent.policy.lstm_actor.weight_hh_l0.clone()
    agent.learn(128)
    assert not torch.equal(agent.policy.lstm_actor.weight_hh_l0, before)


@torch.no_grad()
def test_torchaudios_rnnt_weights_load(report):
    from torchaudio.models import emformer_rnnt_base

    theirs = emformer_rnnt_base(100).predictor.lstm_layers[0]
    for weight in theirs.parameters():
        weight += 0.01 * torch.randn_like(weight)
    ours = run_page("docs/recipes.md")["from_torchaudio"](theirs.state_dict())
    x = torch.randn(20, 8, 512)
    compare(report, "torchaudio, an RNN-T predictor layer", theirs, lambda m: m(x, None)[0], ours)

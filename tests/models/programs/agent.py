"""A RecurrentPPO agent that has been saved and loaded, which rebuilds its policy."""

import io

import torch
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from timed import finish

RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu").save(file := io.BytesIO())
policy = RecurrentPPO.load(io.BytesIO(file.getvalue()), device="cpu").policy
torch.manual_seed(0)
observations, actions = torch.randn(8 * 128, 4), torch.randint(2, (8 * 128,))
starts = (torch.rand(8 * 128) < 0.02).float()
states = RNNStates(*((torch.randn(1, 8, 256), torch.randn(1, 8, 256)) for _ in range(2)))


def gradients():
    parts = policy.evaluate_actions(observations, actions, states, starts)
    return torch.autograd.grad(sum(part.mean() for part in parts), list(policy.parameters()))


finish(gradients)

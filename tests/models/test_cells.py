"""Cells from their makers' own packages, unedited, under `Recurrent`."""

import pytest
import torch
from torch import nn

import recurra
from recurra._tools.oracle.cell_cases import python_loop
from recurra._tools.oracle.results import leaves

pytestmark = pytest.mark.usefixtures("without_audio_libraries")
T, B = 100, 16


class Adapter(nn.Module):
    """For a cell whose arguments or results are in another order."""

    def __init__(self, cell, step):
        super().__init__()
        self.cell, self.step = cell, step

    def forward(self, x, state):
        return self.step(self.cell, x, state)


def ncps_cfc():
    from ncps.torch import CfCCell

    cell = Adapter(CfCCell(16, 64), lambda cell, timed, h: cell(timed[0], h, timed[1]))
    return cell, (torch.randn(T, B, 16), torch.rand(T, B, 1)), torch.zeros(B, 64)


def ncps_ltc():
    from ncps.torch import LTCCell
    from ncps.wirings import AutoNCP

    cell = LTCCell(AutoNCP(24, 4), 8, implicit_param_constraints=True)
    return cell, torch.randn(T, B, 8), torch.zeros(B, 24)


def torchrl_gru():
    from torchrl.modules import GRUCell

    cell = Adapter(GRUCell(64, 128), lambda cell, x, h: [cell(x, h)] * 2)
    return cell, torch.randn(T, B, 64), torch.zeros(B, 128)


def speechbrain_lstm():
    """Its state has the layers first."""
    from speechbrain.nnet.RNN import LSTMCell

    def step(cell, x, state):
        h, state = cell(x, [part.transpose(0, 1) for part in state])
        return h, [part.transpose(0, 1) for part in state]

    cell = Adapter(LSTMCell(128, input_size=40, num_layers=2), step)
    return cell, torch.randn(T, B, 40), [torch.zeros(B, 2, 128)] * 2


def norse_lif():
    from norse.torch import LIFRecurrentCell, LIFState

    state = LIFState(*[torch.zeros(B, 128)] * 3)
    return LIFRecurrentCell(64, 128), (torch.rand(T, B, 64) < 0.3).float(), state


CELLS = {
    "ncps, CfCCell 16>64": ncps_cfc,
    "ncps, LTCCell of 24 neurons": ncps_ltc,
    "TorchRL, GRUCell 64>128": torchrl_gru,
    "SpeechBrain, LSTMCell 40>128 x2": speechbrain_lstm,
    "Norse, LIFRecurrentCell 64>128": norse_lif,
}


def passes(run, cell, *arguments):
    results = leaves(run(*arguments))
    wanted = [own for own in cell.parameters() if own.requires_grad]
    return *results, *torch.autograd.grad(results[0].sin().sum(), wanted, materialize_grads=True)


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_is_fused_and_gives_its_loops_results(name, report):
    cell, *arguments = CELLS[name]()
    layer = recurra.nn.Recurrent(cell)

    def stock():
        return passes(lambda *given: python_loop(cell, *given), cell, *arguments)

    with recurra.backend("cpu"):
        for ours, theirs in zip(passes(layer, cell, *arguments), stock(), strict=True):
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    assert stock()[0].std() > 0
    report(name, stock, lambda: passes(layer, cell, *arguments))


def test_a_neuron_that_keeps_its_state_in_attributes_runs_as_its_loop():
    from snntorch import Leaky

    cell, x, voltage = Leaky(0.9, learn_beta=True), torch.rand(9, 3, 5), torch.zeros(3, 5)
    with pytest.warns(RuntimeWarning, match="cannot fuse Leaky"):
        found = passes(recurra.nn.Recurrent(cell), cell, x, voltage)
    torch.testing.assert_close(cell.mem, found[1])
    torch.testing.assert_close(
        found, passes(lambda *given: python_loop(cell, *given), cell, x, voltage)
    )

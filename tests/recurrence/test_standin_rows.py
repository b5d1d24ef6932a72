"""The benchmark's recurrent rows on the stand-in: their own widths, batches and H100 grids, for a
few steps, against stock torch in float64. Rows with options have a loop of stock ops instead."""

import pytest
import torch

from recurra._tools.benchmarks import options, recurrence
from recurra._tools.benchmarks.contenders import ragged_lengths
from recurra._tools.oracle.compare import Oracle
from recurra._tools.oracle.option_cases import OptionCase
from recurra._tools.oracle.recurrence_cases import Case
from recurra._tools.oracle.results import evaluate

# A cooperative kernel alternates between two buffers, so the third step is the first to reuse one.
STEPS = 3
# The dtype that runs, and the one whose errors in stock torch set the tolerance. The benchmark's
# float32 is TF32, which has the mantissa of float16.
PRECISIONS = {"tf32": (torch.float32, torch.float16), "bfloat16": (torch.bfloat16, torch.bfloat16)}
IN_CI = {
    ("vad-step", "tf32"),
    ("hydrology", "tf32"),
    ("policy", "tf32"),
    ("tagger", "bfloat16"),
    ("flashrnn-768", "bfloat16"),
}


def case_of(row):
    steps = min(row.steps, STEPS)
    lengths = tuple(ragged_lengths(steps, row.batch))
    shape = (row.module, row.input_size, row.hidden_size, steps, row.batch, row.layers)
    more = {"bidirectional": row.bidirectional, "proj_size": row.proj_size, "state": steps == 1}
    if row.family == "recurrence":
        return Case(*shape, lengths=lengths if row.ragged else None, **more)
    padded_to = lengths[::-1] if row.lengths else None
    # At the row's own rate, so few tokens might have no reset.
    resets = 0.2 if row.resets else 0
    return OptionCase(*shape, padded_to=padded_to, resets=resets, **row.settings(), **more)


def each_row():
    for row in (*recurrence.ROWS, *options.ROWS):
        for precision in PRECISIONS:
            marks = () if (row.name, precision) in IN_CI else pytest.mark.slow
            yield pytest.param(
                row, precision, id=f"{row.name}-{row.module}-{precision}", marks=marks
            )


@pytest.mark.parametrize(("row", "precision"), list(each_row()))
def test_a_row_matches_float64(gpu, card, row, precision):
    case, (dtype, like) = case_of(row), PRECISIONS[precision]
    stock, arguments = case.stock_module(like), case.arguments(like)
    oracle, truth = Oracle.of(case, like), evaluate(stock, arguments, torch.float64)
    assert not card.launches

    # The fixture restores both. The first is torch's default, and a cell follows the second.
    torch.backends.cudnn.rnn.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
    with card.counting():
        found = evaluate(oracle.module, arguments, dtype, "cuda")
    assert found.keys() == truth.keys()
    for name, true in truth.items():
        assert (found[name].cpu() - true).abs().max() <= oracle.allowed[name], name
    multiplied = {launch.name.split("_")[0] for launch in card.launches if launch.counters.mma}
    assert multiplied >= {"forward", "backward"}
    # In the layout that Triton 3.8 gives an unguided tile, three passes in four are bank conflicts.
    for launch in (launch for launch in card.launches if launch.cooperative):
        assert 3 * launch.counters.conflicts <= launch.counters.shared_passes, launch.name

"""pytorch-forecasting's RecurrentNetwork, whose LSTM is a subclass of torch's."""

import numpy as np
import pandas as pd
import torch
from pytorch_forecasting import RecurrentNetwork, TimeSeriesDataSet
from timed import finish

torch.manual_seed(0)
times, series = np.meshgrid(np.arange(240), np.arange(32))
frame = pd.DataFrame({"time": times.ravel(), "series": series.ravel()})
frame["value"] = np.sin(frame.time / (3 + frame.series)) + 0.1 * frame.series
data = TimeSeriesDataSet(
    frame,
    time_idx="time",
    target="value",
    group_ids=["series"],
    max_encoder_length=168,
    max_prediction_length=24,
    time_varying_unknown_reals=["value"],
)
batch, (target, _) = next(iter(data.to_dataloader(train=True, batch_size=64)))
model = RecurrentNetwork.from_dataset(data, hidden_size=64, rnn_layers=2)


def gradients():
    torch.manual_seed(0)
    loss = model.loss(model(batch)["prediction"], target)
    return torch.autograd.grad(loss, list(model.parameters()))


finish(gradients)

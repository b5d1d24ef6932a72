"""Runs a layer in forked data-loader workers, after the parent has used its threads."""

import torch
from torch.utils.data import DataLoader

import recurra

torch.set_num_threads(2)
lstm = recurra.nn.LSTM(64, 256).requires_grad_(False)
inputs = torch.randn(4, 50, 64)
with recurra.backend("cpu"):
    expected = [lstm(x)[0] for x in inputs]
    loader = DataLoader(
        inputs,
        collate_fn=lambda batch: lstm(batch[0])[0],
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    found = list(loader)
torch.testing.assert_close(found, expected)
print(len(found), "batches agree")

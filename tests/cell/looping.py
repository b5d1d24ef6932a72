"""The Python loop, and ways to compare `Recurrent` with it."""

import torch
from torch import nn

import recurra
from recurra._tools.oracle.results import leaves, map_tensors


class Step(nn.Module):
    """`function(self, x, state, *context)` as a cell, with these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *arguments):
        return self.function(self, *arguments)


def simple(function, **attributes):
    """A cell in float64 whose output is its state, `function(self, x, h, *context)`."""
    return Step(lambda *arguments: (function(*arguments),) * 2, **attributes).double()


def parameter(*shape):
    return nn.Parameter(torch.randn(shape, dtype=torch.float64) / 2)


def numbers(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def sequence(steps=3, batch=3, width=4, dtype=torch.float64):
    return numbers(steps, batch, width, dtype=dtype), numbers(batch, width, dtype=dtype)


def loop(cell, inputs, state, *context):
    outputs = []
    for t in range(len(leaves(inputs)[0])):
        output, state = cell(map_tensors(lambda x, t=t: x[t], inputs), state, *context)
        outputs.append(leaves(output))
    return [torch.stack(parts) for parts in zip(*outputs, strict=True)], state


def with_gradients(results, cell, arguments):
    """A gradient that does not exist stays None."""
    results, generator = leaves(results), torch.Generator().manual_seed(0)
    ends = [part for part in results if part.requires_grad]
    incoming = [torch.randn(part.shape, generator=generator).to(part) for part in ends]
    tensors = [t for own in arguments if isinstance(own, torch.Tensor | tuple) for t in leaves(own)]
    wanted = [t for t in (*tensors, *cell.parameters()) if t.requires_grad]
    return [*results, *torch.autograd.grad(ends, wanted, incoming, allow_unused=True)]


def assert_like_the_loop(cell, *arguments, layer=None, device="cpu"):
    """In float64: the results, with and without autograd, and all gradients."""
    expected = with_gradients(loop(cell, *arguments), cell, arguments)
    layer = (layer or recurra.nn.Recurrent(cell)).to(device)
    moved = [
        map_tensors(lambda t: t.to(device), a) if isinstance(a, torch.Tensor | tuple) else a
        for a in arguments
    ]
    found = with_gradients(layer(*moved), cell, moved)
    with torch.no_grad():
        inferred = leaves(layer(*moved))
    close = {"rtol": 1e-9, "atol": 1e-10, "check_device": False}
    torch.testing.assert_close(found, expected, **close)
    torch.testing.assert_close(inferred, expected[: len(inferred)], **close)

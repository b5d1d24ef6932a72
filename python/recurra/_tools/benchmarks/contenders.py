"""What every family's rows and workloads offer: calls to time, for recurra and each peer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from recurra._adopt.sample import relative_error
from recurra._tools.oracle.results import leaves

RECURRA, TORCH, COMPILED, ONNX_RUNTIME = "recurra", "torch", "compiled", "onnxruntime"
JAX = "jax"
# Not a peer, but a measure of the memory's speed: it copies as many bytes as recurra must move.
COPY = "copy"
# Nor is this: recurra without the row's option, packed where the row has lengths, or its built-in
# layer for a user's cell or loop.
PLAIN = "plain"
# Nor this: torch's own module under `recurra.enable`.
ENABLED = "enabled"
# For inference on the CPU: the module under `recurra.freeze`, by precision, and the peer of int8.
FROZEN = {"frozen": "float32", "int16": "int16", "int8": "int8"}
ONNX_INT8 = "onnxruntime-int8"
# These round their weights, so their errors are reported. One of recurra's above this is a fault.
ROUNDED, _ROUNDED_AGREEMENT = ("int16", "int8", ONNX_INT8), 0.25

# Contenders may differ by this share of a tensor's largest value, or else the row is an error.
_AGREEMENT = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 3e-2, torch.bfloat16: 2e-1}
_TF32_AGREEMENT = 2e-2


class DisagreementError(Exception):
    """A contender's results are not torch's, so its time would mean nothing."""


class Contender(NamedTuple):
    call: Callable[[], Any]
    # Turns what `call` returned into tensors that are the same for every contender.
    results: Callable[[Any], list[Tensor]] = leaves
    # Gives the context in which to call it.
    around: Callable[[], AbstractContextManager[Any]] = nullcontext


class Row:
    """The base of a frozen dataclass for each family."""

    family: ClassVar[str]
    name: str
    like: str
    steps: int
    batch: int
    train: bool  # forward and backward, with the input's gradient
    gpu_only: bool = False
    cpu_only: ClassVar[bool] = False

    @property
    def gpu_dtypes(self) -> tuple[torch.dtype, ...]:
        """Those of a full report on a GPU."""
        if self.cpu_only:
            return ()
        return torch.float16 if self.like == "FlashRNN" else torch.float32, torch.bfloat16

    @property
    def mode(self) -> str:
        return "train" if self.train else "infer"

    def describe(self) -> str:
        raise NotImplementedError

    def stretched(self, factor: int) -> Row:
        raise NotImplementedError

    def tiny(self) -> Row:
        """A row that runs the same code in next to no memory."""
        raise NotImplementedError

    def workload(self, device: torch.device, dtype: torch.dtype) -> Workload:
        raise NotImplementedError


def ragged_lengths(longest: int, batch: int) -> list[int]:
    """Spread evenly from the longest down to a quarter of it."""
    return [round(n) for n in torch.linspace(longest, max(longest // 4, 1), batch).tolist()]


class Workload:
    """A row's random weights and data, which every contender shares."""

    def __init__(self, row: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.row, self.device, self.dtype = row, device, dtype
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.set_up()

    def set_up(self) -> None:
        raise NotImplementedError

    def names(self) -> list[str]:
        """Of the contenders that can run the row here."""
        raise NotImplementedError

    def contender(self, name: str) -> Contender:
        """Call it with gradients enabled only if the row trains."""
        raise NotImplementedError

    def random(self, *shape: int, spread: float = 1.0) -> Tensor:
        return (torch.randn(shape) * spread).to(self.device, self.dtype)

    def passes(
        self, forward: Callable[[], Any], wanted: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> Contender:
        """`forward` and, if the row trains, the backward pass from its first results."""
        if not self.row.train:
            return Contender(forward)

        def train() -> Sequence[Tensor]:
            outputs = leaves(forward())[: len(incoming)]
            return outputs[0].detach(), *torch.autograd.grad(outputs, wanted, incoming)

        return Contender(train)

    def check(self, contenders: Mapping[str, Contender]) -> dict[str, float]:
        """Gives the errors of those that round their weights."""
        expected, errors = contenders[TORCH].results(contenders[TORCH].call()), {}
        for name, contender in contenders.items():
            if name not in (TORCH, COPY, PLAIN):
                with contender.around():
                    found = contender.results(contender.call())
                if name not in ROUNDED:
                    check_agreement(name, found, expected)
                    continue
                errors[name] = relative_error(_laid_out_as(expected, found), expected)
                if name != ONNX_INT8 and not errors[name] <= _ROUNDED_AGREEMENT:
                    raise DisagreementError(f"{name} differs from torch by {errors[name]:.1e}")
        return errors


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For one shape. Dynamo stops compiling a function that it has seen with many."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _laid_out_as(expected: Sequence[Tensor], found: Sequence[Tensor]) -> list[Tensor]:
    parts = torch.cat([part.flatten() for part in found]).split([e.numel() for e in expected])
    return [part.view(like.shape) for part, like in zip(parts, expected, strict=True)]


def check_agreement(name: str, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    like = expected[0]
    limit = _TF32_AGREEMENT if like.is_cuda and like.dtype == torch.float32 else None
    limit = max(limit or _AGREEMENT[like.dtype], _AGREEMENT[found[0].dtype])
    for ours, theirs in zip(_laid_out_as(expected, found), expected, strict=True):
        difference = (ours - theirs).detach().abs().max()
        error = float(difference / theirs.detach().abs().max().clamp(1e-3))
        if not error <= limit:
            raise DisagreementError(f"{name} differs from torch by {error:.1e}")

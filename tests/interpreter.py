"""Triton's interpreter, with a check of every address, a right bfloat16, and cooperative launches
whose programs take turns."""

import functools
import inspect
import itertools
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from schedules import Schedule
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from recurra.kernels.common import launch as launching
from recurra.kernels.common.operands import Strided


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(handle):
    rounded = torch.from_numpy(np.array(handle.data)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _spans(argument):
    """The addresses of each tensor in it, and in a table of addresses. One that comes without its
    strides must be contiguous."""
    if isinstance(argument, Strided):
        yield _span(argument.data)
    elif isinstance(argument, tuple):
        for part in argument:
            yield from _spans(part)
    elif isinstance(argument, torch.Tensor):
        assert argument.is_contiguous()
        yield argument.data_ptr(), argument.data_ptr() + argument.nbytes
        targets = getattr(argument.untyped_storage(), "targets", ())
        yield from (_span(tensor) for tensor in targets if tensor is not None)


@contextmanager
def checked_interpreter():
    schedule = Schedule(lambda program: interpreter.interpreter_builder.set_grid_idx(*program, 0))
    atomic = InterpreterBuilder.create_atomic_rmw
    spans, patched, patch_language = [], set(), interpreter._patch_lang
    launch, dot, cast = (
        GridExecutor.__call__,
        InterpreterBuilder.create_dot,
        InterpreterBuilder.cast_impl,
    )
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def watched_launch(self, *arguments, **named):
        patched.clear()
        spans[:] = np.array([*_spans((*arguments, *named.values()))], np.uint64).T[..., None]
        assert 0 < self.grid[0] < 2**31 and all(0 < size <= 65535 for size in self.grid[1:])
        if named.get("launch_cooperative_grid"):
            assert np.prod(self.grid) <= launching.INTERPRETER.processors
            self.fn = all_at_once(self.fn, self.grid)
        return launch(self, *arguments, **named)

    def all_at_once(kernel, grid):
        """The interpreter calls this for each program in turn, and the first call runs them all."""
        waiting = list(itertools.product(*map(range, grid)))

        def program(**arguments):
            with np.errstate(all="ignore"):
                kernel(**arguments)

        @functools.wraps(kernel)
        def run(**arguments):
            if waiting:
                schedule.run(waiting, functools.partial(program, **arguments))
            waiting.clear()

        run.__signature__ = inspect.signature(kernel)
        return run

    # The interpreter would redo this at every call of a device function, for most of its time.
    def patch_once(function):
        if (own := function.__module__.startswith("triton")) not in patched:
            patched.add(own)
            return patch_language(inspect.unwrap(function))

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        begins, ends = spans
        inside = ((begins <= used) & (used + size <= ends)).any(0)
        assert inside.all(), "an access outside the kernel's arguments"

    def watched_load(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def watched_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def watched_atomic(self, operation, pointers, value, mask, *rest):
        check(pointers, mask)
        if value.data.any():
            schedule.arrive()
        else:
            schedule.wait()
        return atomic(self, operation, pointers, value, mask, *rest)

    # The interpreter multiplies bfloat16's bits as integers, and truncates where a GPU rounds.
    def widened_dot(self, a, b, *rest):
        return dot(self, _widen(a), _widen(b), *rest)

    def rounded_cast(self, source, wanted):
        if (source.dtype.scalar, wanted.scalar) == (tl.float32, tl.bfloat16):
            return _narrow(source)
        return cast(self, _widen(source) if wanted.scalar == tl.float32 else source, wanted)

    builder = patch.multiple(
        InterpreterBuilder,
        create_masked_load=watched_load,
        create_masked_store=watched_store,
        create_atomic_rmw=watched_atomic,
        create_dot=widened_dot,
        cast_impl=rounded_cast,
    )
    launches = patch.object(GridExecutor, "__call__", watched_launch)
    language = patch.object(interpreter, "_patch_lang", patch_once)
    # It would also compute a test for overflow with each integer operation, and then ignore it.
    options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    quick = patch.object(interpreter.interpreter_builder, "options", options)
    card = patch.object(launching, "INTERPRETER", launching.INTERPRETER._replace(concurrent=True))
    with builder, launches, language, quick, card, np.errstate(all="ignore"):
        yield

"""What happens at a launch, and the record of it that tests read."""

import ctypes
import functools
import math
import random
import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from . import driver, execution, memory, ptx, streams
from .driver import Error


class Compilation(NamedTuple):
    name: str
    hash: str
    from_disk: bool  # Triton's cache had it
    thread: str


@dataclass(eq=False)
class Kernel:
    """One that has been loaded into a context."""

    name: str
    hash: str
    function: int  # the driver's handle
    context: int
    ptx_path: Path

    @functools.cached_property
    def parameters(self):
        return ptx.parameters(self.ptx_path.read_text())

    @functools.cached_property
    def program(self):
        return execution.Program(self.ptx_path.read_text())


@dataclass
class Launch:
    name: str
    function: int
    stream: int
    context: int | None  # the one that was current
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    cooperative: bool
    arguments: list[int]  # each parameter's bits
    kernel: Kernel
    # Once it has been executed:
    counters: execution.Counters | None = None
    passes_by_line: Counter | None = None


class _Refused(Exception):
    def __init__(self, error, why):
        super().__init__(why)
        self.error = error


class Card:
    def __init__(self, executes):
        self._executes_by_default = executes
        self.compiled: list[Compilation] = []
        self.loaded: list[Kernel] = []
        self.launches: list[Launch] = []
        self.findings: list[str] = []
        self._kernels, self._counts_traffic = {}, False
        self.reset()

    def reset(self):
        """Forgets launches and findings, and starts the same sequence of schedules again."""
        self.executes = self._executes_by_default
        self.launches.clear()
        self.findings.clear()
        self._failure, self._seeds = None, random.Random(0)

    def take_findings(self):
        """For a test that expects some: those that it has taken do not fail it."""
        taken, self.findings[:] = self.findings[:], []
        return taken

    def fail_next_launch(self, error=Error.LAUNCH_OUT_OF_RESOURCES, after=0):
        """The driver gives this error, once `after` more launches have succeeded."""
        self._failure = (len(self.launches) + after, error)

    @contextmanager
    def counting(self):
        """Meanwhile memory traffic is counted too. The list is given the block's launches."""
        first, launches, self._counts_traffic = len(self.launches), [], True
        try:
            yield launches
        finally:
            self._counts_traffic = False
            launches += self.launches[first:]

    def on_compile(self, *, metadata, cache_hit, **_):
        thread = threading.current_thread().name
        self.compiled.append(Compilation(metadata["name"], metadata["hash"], cache_hit, thread))

    def on_load(self, module, function, name, files, hash):
        context = driver.Function.from_address(function).context
        self._kernels[function] = Kernel(name, hash, function, context, Path(files[f"{name}.ptx"]))
        self.loaded.append(self._kernels[function])

    def on_launch(self, request):
        """Gives the driver's error code. It is called from C, which no exception can cross."""
        if self._failure and self._failure[0] <= len(self.launches):
            (_, error), self._failure = self._failure, None
            return error
        try:
            launch = self._read(request)
            self.launches.append(launch)
            _check(launch)
            storages = _storages(launch)
            if graph := streams.by_handle(launch.stream).capture:
                graph.record(functools.partial(self._execute, launch, storages), storages)
            return self._execute(launch, storages)
        except _Refused as refusal:
            self.findings.append(f"{launch.name}: {refusal}")
            return refusal.error
        except BaseException:
            self.findings.append(traceback.format_exc())
            return Error.LAUNCH_FAILED

    def _read(self, request):
        kernel = self._kernels[request.function]
        arguments = [
            int.from_bytes(ctypes.string_at(request.parameters[position], size), "little")
            for position, (size, _) in enumerate(kernel.parameters)
        ]
        where = (request.function, request.stream or 0, driver.current_context())
        sizes = (tuple(request.grid), request.threads, request.shared_bytes)
        return Launch(kernel.name, *where, *sizes, request.cooperative, arguments, kernel)

    def _execute(self, launch, storages):
        if not self.executes:
            return 0
        spans, seed = [memory.span(each) for each in storages], self._seeds.getrandbits(32)
        outcome = launch.kernel.program.run(launch, spans, seed, self._counts_traffic)
        launch.counters, launch.passes_by_line = outcome.counters, outcome.passes_by_line
        path = launch.kernel.ptx_path
        self.findings += (f"{launch.name}: {finding}, in {path}" for finding in outcome.findings)
        return 0 if outcome.finished else Error.LAUNCH_FAILED


def _check(launch):
    """What the driver checks."""
    if not driver.Function.from_address(launch.function).loaded:
        raise _Refused(Error.INVALID_HANDLE, "launched after it was unloaded")
    if launch.context is None:
        raise _Refused(Error.INVALID_CONTEXT, "launched by a thread that has no context")
    if (launch.context - launch.kernel.context) % driver.DEVICES:
        raise _Refused(Error.INVALID_HANDLE, "launched in another device's context")
    stream = streams.by_handle(launch.stream)
    if stream is None or stream.device_index != driver.current_device():
        raise _Refused(Error.INVALID_HANDLE, "launched on a stream that is not its device's")
    limits = (2**31 - 1, 65535, 65535)
    if not all(0 < size <= limit for size, limit in zip(launch.grid, limits, strict=True)):
        raise _Refused(Error.INVALID_VALUE, f"no card takes a grid of {launch.grid}")
    if not 0 < launch.threads <= 1024 or launch.shared_bytes > driver.SHARED_BYTES:
        raise _Refused(Error.INVALID_VALUE, "a block is too large")
    # Whether two blocks fit one multiprocessor depends on registers, of which PTX says nothing.
    if launch.cooperative and math.prod(launch.grid) > driver.PROCESSORS:
        why = f"a cooperative grid of {launch.grid} is too large"
        raise _Refused(Error.COOPERATIVE_LAUNCH_TOO_LARGE, why)


def _storages(launch):
    """Those that its pointers point into, and those in a table of addresses among them."""
    find, found = memory.finder(driver.current_device()), []
    for position, parameter in enumerate(launch.kernel.parameters):
        if parameter.is_pointer and (address := launch.arguments[position]):
            if (storage := find(address)) is None:
                why = f"parameter {position} points to no live tensor on its device"
                raise _Refused(Error.INVALID_VALUE, why)
            targets = memory.tensors_in(getattr(storage, "targets", ()))
            found += [storage, *map(memory.storage_of, targets)]
    return found

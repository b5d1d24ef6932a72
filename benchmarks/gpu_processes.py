"""The processes of gpu_report.py. Each has a log and a time limit, and ends with its children."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
Outcome = dict[str, Any]  # its "status" is "passed", "skipped", "timed out" or "failed"


def worst(statuses: Sequence[str]) -> str:
    return min(statuses, key=["failed", "timed out", "skipped", "passed"].index, default="passed")


class Process:
    def __init__(self, command: Sequence[str], log: Path, environment: dict[str, str]) -> None:
        self.log, self.fell_silent = log, False
        with log.open("wb") as file:
            self.popen = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def output(self, characters: int = 3000) -> str:
        """The end of it."""
        return self.log.read_text(errors="replace").replace(str(ROOT), ".")[-characters:]

    def stop(self) -> None:
        """An interrupt comes first, which ninja passes on to its compilers."""
        for sent, patience in ((signal.SIGINT, 2), (signal.SIGKILL, 10)):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self.popen.pid, sent)
                self.popen.wait(patience)

    def finish(self, end: float) -> Outcome:
        """Waits until `end` at most. The outcome has the end of the output, unless it passed."""
        try:
            code = self.popen.wait(max(end - time.monotonic(), 0))
            status = "passed" if code == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            self.stop()
        return {"status": status} | ({} if status == "passed" else {"output": self.output()})

    def follow(self, lines: Path, end: float, patience: float) -> Iterator[Any]:
        """Each line of JSON that it appends to a file, until it ends or is silent for too long."""
        count, heard, running = 0, time.monotonic(), True
        try:
            while running:
                time.sleep(0.1)
                new = lines.read_text().split("\n")[count:-1]
                if new:
                    count, heard = count + len(new), time.monotonic()
                    yield from map(json.loads, new)
                running = self.popen.poll() is None and time.monotonic() < end
                if running and time.monotonic() > heard + patience:
                    running, self.fell_silent = False, True
            yield from map(json.loads, lines.read_text().split("\n")[count:-1])
        finally:
            self.stop()


def finish_all(processes: Sequence[Process], end: float) -> list[Outcome]:
    try:
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(max(end - time.monotonic(), 0))
    finally:
        # Each may take seconds to end, so all are told at once.
        late = [process for process in processes if process.popen.poll() is None]
        for process in late:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.popen.pid, signal.SIGKILL)
    outcomes = [process.finish(end) for process in processes]
    return [
        outcome | {"status": "timed out"} if process in late else outcome
        for process, outcome in zip(processes, outcomes, strict=True)
    ]

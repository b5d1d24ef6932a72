"""Builds recurra with this Python's own torch, times it beside cuDNN, and tests it on the GPU.

It needs no network. The most valuable parts come first, each in processes of its own, and the
report is written as it grows. A second run with --resume does what the first left undone.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gpu_build
import gpu_summary
from gpu_processes import ROOT, Outcome, Process, finish_all, worst

HERE = ROOT / "benchmarks"
# The usual parts in their order, and each one's largest share of the whole time.
SHARES = {"headline": 0.6, "tests": 1.0, "sanitizer": 0.25, "compile": 0.4, "time": 1.0}
# On request only. The rest of the suite compiles a kernel for each of hundreds of shapes.
SWEEP, ALL_TESTS = "sweep", "all-tests"
# The parts that measure row by row, and where in the report their entries go.
SECTIONS = {"headline": "headline", "time": "rows", SWEEP: SWEEP}
TESTS = (
    "test_gpu.py or test_cuda.py or test_strategies.py or test_plans.py or test_launcher.py"
    " or test_generated.py or test_cache.py or test_flex.py or real_clock"
    " or (test_cases and (float32 or bfloat16))"
)
REHEARSED_TESTS = "test_cases and interpreter and float32 and GRUCell"
# In a row. A kernel that hangs is a candidate of most rows, and the tests must get their turn.
_MOST_HANGS = 2
_NO_TESTS_LEFT = 5  # pytest's exit status


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, options.work.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.began = time.monotonic()
        self.end = self.began + 60 * options.minutes
        self.workers = 1 if options.rehearse else max(min(len(os.sched_getaffinity(0)) - 2, 14), 1)
        self.report: dict[str, Any] = {"parts": {}, **{name: {} for name in SECTIONS.values()}}
        if options.resume and options.output.exists():
            self.report |= json.loads(options.output.read_text())
        self.keys: dict[str, list[str]] = {}  # of each part in SECTIONS
        self.started: list[Process] = []
        self.builds: dict[str, Process] = {}
        self.site = self.folder / "site"
        path = [] if options.installed else [str(self.site)]
        path += [str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
        }
        self.environment.pop("TRITON_INTERPRET", None)
        self.worker = [sys.executable, str(HERE / "gpu_worker.py")]
        if options.rehearse:
            self.environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
            self.worker.append("--rehearse")

    def save(self) -> None:
        draft = self.options.output.with_suffix(".partial")
        draft.write_text(json.dumps(self.report, indent=1) + "\n")
        draft.replace(self.options.output)

    def start(self, command: Sequence[str], log: str, **more: str) -> Process:
        self.started.append(Process(command, self.folder / f"{log}.log", self.environment | more))
        return self.started[-1]

    def close(self) -> None:
        for process in self.started:
            if process.popen.poll() is None:
                process.stop()

    def new_file(self, name: str, text: str = "") -> Path:
        path: Path = self.folder / name
        path.write_text(text)
        return path

    def new_cache(self, name: str) -> dict[str, str]:
        """The autotuner must not recall what it measured beside other processes."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return {"RECURRA_CACHE_DIR": str(self.folder / name)}

    def begin(self) -> Outcome:
        """Starts the builds, and meanwhile asks what the card and the rows are."""
        self.report["builds"] = {}
        if not self.options.installed:
            gpu_build.copy_python(self.site)
            for name in gpu_build.EXTENSIONS:
                command = [sys.executable, gpu_build.__file__, name, str(self.site)]
                self.builds[name] = self.start(command, f"build-{name}")
        found = self.new_file("machine.json")
        outcome = self.start([*self.worker, "describe", str(found)], "describe").finish(self.end)
        if outcome["status"] == "passed":
            described = json.loads(found.read_text())
            self.keys = described.pop("keys")
            if self.report.get("machine", described["machine"]) != described["machine"]:
                sys.exit(f"--resume: {self.options.output} is from another card or other versions")
            if self.report.get("defaults") != described["defaults"]:
                self.report[SWEEP] = {}  # its gains are over other defaults
            self.report |= described
        return outcome

    def need(self, *extensions: str) -> None:
        """Waits for their builds. The parts run without one that fails, as recurra does."""
        for name in extensions:
            if process := self.builds.pop(name, None):
                outcome = process.finish(self.end)
                if process.popen.returncode == gpu_build.NO_TOOLCHAIN:
                    outcome["status"] = "skipped"
                self.report["builds"][name] = outcome
                self.announce(f"build of _{name}", outcome)

    def announce(self, title: str, outcome: Outcome) -> None:
        outcome["ended_at"] = round(time.monotonic() - self.began)
        self.save()
        print(f"{title}: {outcome['status']}, {outcome['ended_at']} s after the start")
        print(outcome.get("output", ""), end="", flush=True)

    def wanted(self, part: str) -> list[str]:
        return [key for key in self.keys[part] if re.search(self.options.rows, key)]

    def waiting(self, part: str) -> list[str]:
        """Those that have failed come after those that were never tried."""
        entries = self.report[SECTIONS[part]]
        keys = [key for key in self.wanted(part) if "error" in entries.get(key, ["error"])]
        return sorted(keys, key=entries.__contains__)

    def warm(self, part: str, end: float, **more: str) -> Outcome:
        """Fills Triton's and Inductor's caches on all cores. Whatever it times is discarded."""
        self.need(gpu_build.LAUNCHER)  # without it, Triton compiles a launcher for each kernel
        keys = self.waiting(part)
        more |= self.new_cache("discarded")
        more |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        processes = [
            self.start([*self.worker, "warm", part, *keys[i :: self.workers]], f"warm-{i}", **more)
            for i in range(min(self.workers, len(keys)))
        ]
        faults = (own for own in finish_all(processes, end) if own["status"] != "passed")
        return next(faults, {"status": "passed"})

    def measure(self, part: str, end: float, **more: str) -> Outcome:
        """One row at a time on the card. One that crashes or hangs costs that row alone."""
        self.need(gpu_build.LAUNCHER, gpu_build.CUDA)
        keys, entries = self.waiting(part), self.report[SECTIONS[part]]
        more |= self.new_cache("choices")
        hangs = 0
        while keys and hangs < _MOST_HANGS and time.monotonic() < end:
            lines = self.new_file("rows.jsonl")
            process = self.start([*self.worker, "measure", part, str(lines), *keys], part, **more)
            for entry in process.follow(lines, end, self.options.row_seconds):
                entries[keys.pop(0)], hangs = entry, 0
                self.save()
            if keys and time.monotonic() < end:
                entries[keys.pop(0)] = {"error": f"crashed or hung: {process.output()}"}
                hangs += process.fell_silent
        faults = [key for key, entry in entries.items() if "error" in entry]
        status = "timed out" if keys and hangs < _MOST_HANGS else "failed" if faults else "passed"
        return {"status": status, "failed": faults, "left": len(keys)}

    def headline(self, end: float) -> Outcome:
        """What the first step leaves, the second compiles. Neither needs the CPU kernels."""
        self.warm("headline", min(end, time.monotonic() + self.options.row_seconds))
        outcome = self.measure("headline", end)
        self.report["geometric_means"] = gpu_summary.headline_means(self.report["headline"])
        self.show("headline")
        return outcome

    def compile(self, end: float) -> Outcome:
        self.need(gpu_build.CUDA)
        return self.warm("time", end)

    def time(self, end: float) -> Outcome:
        self.need(gpu_build.CPU)  # the compilers would take cores from the peers' compilers
        return self.measure("time", end)

    def sweep(self, end: float) -> Outcome:
        """Each candidate is forced, so the autotuner has nothing to decide."""
        now = time.monotonic()
        self.warm(SWEEP, now + (end - now) / 2, RECURRA_TUNE="0")
        outcome = self.measure(SWEEP, end, RECURRA_TUNE="0")
        self.save()
        paths = (str(self.options.output.resolve()), str(self.options.defaults.resolve()))
        process = self.start([*self.worker, "conclude", *paths], "conclude")
        concluded = process.finish(time.monotonic() + self.options.row_seconds)
        status = worst([outcome["status"], concluded["status"]])
        return outcome | {"status": status, "output": process.output(6000)}

    def tests(self, end: float, name: str = "tests") -> Outcome:
        """A resumed run leaves out those that have passed."""
        self.need(*gpu_build.EXTENSIONS)
        chosen = ["-m", "gpu", *(["-k", TESTS] if name == "tests" else [])]
        chosen += ["-n", str(self.workers), "--dist", "worksteal"]
        if self.options.rehearse:
            chosen = ["tests/test_accuracy.py", "-k", REHEARSED_TESTS]
        return self.pytest(name, chosen, end)

    def pytest(self, name: str, chosen: Sequence[str], end: float) -> Outcome:
        done: dict[str, str] = self.report["parts"].get(name, {}).get("done", {})
        lines = self.new_file("outcomes.jsonl")
        files = [f"--outcomes={lines}", f"--done={self.new_file('done.json', json.dumps([*done]))}"]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "gpu_outcomes"]
        process = self.start([*command, *files, *chosen], name, OMP_NUM_THREADS="2")
        running: set[str] = set()
        failed: dict[str, str] = {}
        for test, outcome, message in process.follow(lines, end, 2 * self.options.row_seconds):
            running = running | {test} if outcome == "started" else running - {test}
            if outcome == "failed":
                failed.setdefault(test, message.replace(str(ROOT), "."))
                done.pop(test, None)
            elif outcome != "started":
                done[test] = outcome
        status = "failed"
        if process.popen.returncode in (0, _NO_TESTS_LEFT) and done:
            status = "passed"
        elif time.monotonic() < end:
            failed |= dict.fromkeys(sorted(running), "crashed or hung")
        elif not failed:
            status = "timed out"
        counts = {kind: [*done.values()].count(kind) for kind in ("passed", "skipped")}
        more = {} if status == "passed" else {"done": done, "output": process.output()}
        return {"status": status, **counts, "failed": failed, **more}

    def sanitizer(self, end: float) -> Outcome:
        self.need(gpu_build.LAUNCHER, gpu_build.CUDA)
        if self.options.rehearse:
            return self.start([*self.worker, "exercise"], "sanitizer").finish(end)
        tool = shutil.which("compute-sanitizer") or shutil.which(
            "/usr/local/cuda/bin/compute-sanitizer"
        )
        if not tool:
            return {"status": "skipped", "output": "compute-sanitizer is not installed\n"}
        # Without torch's allocator, each tensor is an allocation whose bounds the tool knows.
        variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "RECURRA_TUNE": "0"}
        names, command = (
            ("memcheck", "racecheck"),
            ["--error-exitcode", "1", *self.worker, "exercise"],
        )
        processes = [self.start([tool, "--tool", n, *command], n, **variables) for n in names]
        tools = dict(zip(names, finish_all(processes, end), strict=True))
        for outcome in tools.values():
            if "not supported" in outcome.get("output", ""):
                outcome["status"] = "skipped"
        return {"status": worst([own["status"] for own in tools.values()]), **tools}

    def part(self, name: str) -> str:
        began, earlier = time.monotonic(), self.report["parts"].get(name, {})
        # Those that go row by row may have other rows to do this time.
        if earlier.get("status") == "passed" and name not in (*SECTIONS, "compile"):
            return "passed"
        if began >= self.end:
            idle = name in SECTIONS and not self.waiting(name)
            return "passed" if idle else "timed out"
        end = min(self.end, began + 60 * self.options.minutes * SHARES.get(name, 1.0))
        if len(self.options.parts) == 1:
            end = self.end
        outcome = self.tests(end, name) if name == ALL_TESTS else getattr(self, name)(end)
        outcome["seconds"] = round(time.monotonic() - began)
        self.report["parts"][name] = outcome
        self.announce(name, outcome)
        return str(outcome["status"])

    def show(self, part: str) -> None:
        if entries := self.report[SECTIONS[part]]:
            if self.report["machine"]["rehearsal"]:
                print("A rehearsal on the interpreter: these times say nothing of a GPU.")
            if part == "headline":
                print(gpu_summary.headline(entries, len(self.keys[part])), flush=True)
            else:
                print(gpu_summary.rows(entries), flush=True)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add, usual = parser.add_argument, list(SHARES)
    add("--parts", nargs="+", choices=[*usual, SWEEP, ALL_TESTS], default=usual, help="to run")
    add("--rows", default="", metavar="REGEX", help="time only these, such as 'denoise.*bfloat16'")
    add("--resume", action="store_true", help="keep what has passed in the report, and do the rest")
    add("--minutes", type=float, default=7.7, help="for everything (default: %(default)s)")
    add("--row-seconds", type=float, default=90, help="after which a row has hung (default: 90)")
    add("--output", type=Path, help="the report (default: benchmarks/results/gpu.json)")
    add("--work", type=Path, default=ROOT / "build" / "gpu-report", help="the folder for logs")
    add("--installed", action="store_true", help="build nothing: use the recurra that is installed")
    add("--rehearse", action="store_true", help="on Triton's interpreter, at tiny sizes")
    options = parser.parse_args(arguments)
    usual_output = ROOT / "benchmarks" / "results" / "gpu.json"
    options.output = options.output or (
        options.work / "rehearsal.json" if options.rehearse else usual_output
    )
    try:
        re.compile(options.rows)
        options.defaults = options.output.with_name(f"{options.output.stem}-defaults.json")
        options.output.parent.mkdir(parents=True, exist_ok=True)
        if options.resume and options.output.exists():
            json.loads(options.output.read_text())["parts"].keys()
    except re.error as error:
        parser.error(f"--rows: {error}")
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"--output: cannot use {options.output}: {error}")
    if not (options.minutes > 0 and options.row_seconds > 0):
        parser.error("--minutes and --row-seconds must be positive")
    return options


def _report(run: Run) -> int:
    # Until there is a card to report on, an earlier report stays as it is.
    options, outcome = run.options, run.begin()
    if outcome["status"] != "passed":
        print(f"start: {outcome['status']}\n{outcome['output']}", file=sys.stderr)
        return 1
    measured = [part for part in options.parts if part in SECTIONS] or ["time"]
    if not any(map(run.wanted, measured)):
        example = run.keys[measured[0]][0]
        sys.exit(f"--rows: none matches {options.rows!r}; they are like {example!r}")
    statuses = {name: run.part(name) for name in options.parts}
    if "time" in options.parts:
        run.show("time")
    if "headline" in options.parts[:-1]:  # again, since the end of the output is what gets read
        run.show("headline")
    statuses.pop("compile", None)  # what it left, the timing compiles
    statuses |= {f"build of _{name}": own["status"] for name, own in run.report["builds"].items()}
    print("; ".join(f"{name}: {status}" for name, status in statuses.items()))
    if "timed out" in statuses.values():
        print("To do the rest, run it again with --resume.")
    return 0 if set(statuses.values()) <= {"passed", "skipped"} else 1


def main(arguments: Sequence[str] | None = None) -> int:
    run = Run(parse(arguments))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    try:
        return _report(run)
    finally:
        run.close()


if __name__ == "__main__":
    sys.exit(main())

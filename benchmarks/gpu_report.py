"""Builds recurra with this Python's own torch, tests it on the GPU, and times it. Needs no network.

Each part runs in processes of its own under a time limit, and the report is written as it grows. A
second run with --resume does what the first left undone.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
WORKER = [sys.executable, str(ROOT / "benchmarks" / "gpu_worker.py")]
# Each part's largest share of the whole time. What one leaves goes to the timing, which is last.
SHARES = {"tests": 0.3, "sanitizer": 0.1, "compile": 0.22, "time": 1.0}
# On request only: the rest of the suite compiles a kernel for each of hundreds of shapes.
ALL_TESTS = "all-tests"
TESTS = (
    "test_gpu.py or test_cuda.py or test_strategies.py or real_clock"
    " or (test_cases and (float32 or bfloat16))"
)
REHEARSED_TESTS = "test_cases and interpreter and float32 and GRUCell"


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, options.work.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.end = time.monotonic() + 60 * options.minutes
        self.workers = 1 if options.rehearse else max(min((os.cpu_count() or 1) - 2, 14), 1)
        self.report: dict[str, Any] = {"parts": {}, "rows": {}}
        if options.resume and options.output.exists():
            self.report = json.loads(options.output.read_text())
        path = [str(self.folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
        }
        self.environment.pop("TRITON_INTERPRET", None)
        self.worker = WORKER
        if options.rehearse:
            self.environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
            self.worker = [*WORKER, "--rehearse"]

    def save(self) -> None:
        draft = self.options.output.with_suffix(".partial")
        draft.write_text(json.dumps(self.report, indent=1) + "\n")
        draft.replace(self.options.output)

    def start(self, command: Sequence[str], log: str, **more: str) -> subprocess.Popen[bytes]:
        with (self.folder / f"{log}.log").open("wb") as file:
            return subprocess.Popen(
                command,
                cwd=ROOT,
                env=self.environment | more,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def call(self, command: Sequence[str], log: str, end: float, **more: str) -> dict[str, Any]:
        """Gives the outcome, with the end of the output unless it passed."""
        process = self.start(command, log, **more)
        try:
            status = "passed" if process.wait(max(end - time.monotonic(), 0)) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            stop(process)
        return {"status": status} | (
            {} if status == "passed" else {"output": self.output(log)[-3000:]}
        )

    def output(self, log: str) -> str:
        path: Path = self.folder / f"{log}.log"
        return path.read_text(errors="replace").replace(str(ROOT), ".")

    def build(self, end: float) -> dict[str, Any]:
        shutil.rmtree(self.folder / "site", ignore_errors=True)
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            *offline,
            "--target",
            str(self.folder / "site"),
            ".",
        ]
        outcome = self.call(command, "build", end)
        if outcome["status"] == "passed":
            found = self.folder / "machine.json"
            outcome = self.call([*self.worker, "describe", str(found)], "describe", end)
        if outcome["status"] == "passed":
            described = json.loads(found.read_text())
            if self.report.get("machine", described["machine"]) != described["machine"]:
                sys.exit(f"--resume: {self.options.output} is from another card or other versions")
            self.report |= described
        return outcome

    def tests(self, end: float, name: str = "tests") -> dict[str, Any]:
        chosen = ["-m", "gpu", *(["-k", TESTS] if name == "tests" else [])]
        if self.options.rehearse:
            chosen = ["tests/test_accuracy.py", "-k", REHEARSED_TESTS]
        else:
            chosen += ["-n", str(self.workers)]
        results = self.folder / f"{name}.xml"
        results.unlink(missing_ok=True)
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            f"--junitxml={results}",
            *chosen,
        ]
        outcome = self.call(command, name, end, OMP_NUM_THREADS="2")
        with contextlib.suppress(OSError, ElementTree.ParseError):
            cases = list(ElementTree.parse(results).iter("testcase"))
            faults = {
                case.get("name"): fault.get("message", "")[:300]
                for case in cases
                for fault in (*case.findall("failure"), *case.findall("error"))
            }
            skipped = sum(case.find("skipped") is not None for case in cases)
            outcome |= {
                "passed": len(cases) - skipped - len(faults),
                "skipped": skipped,
                "failed": faults,
            }
        return outcome

    def sanitizer(self, end: float) -> dict[str, Any]:
        if self.options.rehearse:
            return self.call([*self.worker, "exercise"], "sanitizer", end)
        tool = shutil.which("compute-sanitizer") or shutil.which(
            "/usr/local/cuda/bin/compute-sanitizer"
        )
        if not tool:
            return {"status": "skipped", "output": "compute-sanitizer is not installed"}

        def check(name: str) -> dict[str, Any]:
            command = [tool, "--tool", name, "--error-exitcode", "1", *self.worker, "exercise"]
            # Without torch's allocator, each tensor is an allocation whose bounds the tool knows.
            outcome = self.call(
                command, name, end, PYTORCH_NO_CUDA_MEMORY_CACHING="1", RECURRA_TUNE="0"
            )
            return (
                outcome | {"status": "skipped"}
                if "not supported" in outcome.get("output", "")
                else outcome
            )

        with ThreadPoolExecutor() as pool:
            tools = dict(
                zip(names := ("memcheck", "racecheck"), pool.map(check, names), strict=True)
            )
        order = ["failed", "timed out", "skipped", "passed"]
        return {"status": min((own["status"] for own in tools.values()), key=order.index), **tools}

    def waiting_rows(self) -> list[str]:
        wanted = re.compile(self.options.rows)
        done = {key for key, entry in self.report["rows"].items() if "error" not in entry}
        return [key for key in self.report["keys"] if wanted.search(key) and key not in done]

    def compile(self, end: float) -> dict[str, Any]:
        """Fills Triton's and Inductor's caches on all cores. This part's times are not kept."""
        keys, caches = self.waiting_rows(), self.folder / "discarded"
        shutil.rmtree(caches, ignore_errors=True)

        def warm(index: int) -> dict[str, Any]:
            command = [*self.worker, "warm", *keys[index :: self.workers]]
            own = {"RECURRA_CACHE_DIR": str(caches), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
            return self.call(command, f"compile-{index}", end, OMP_NUM_THREADS="1", **own)

        with ThreadPoolExecutor(self.workers) as pool:
            outcomes = list(pool.map(warm, range(min(self.workers, len(keys)))))
        return next((own for own in outcomes if own["status"] != "passed"), {"status": "passed"})

    def time(self, end: float) -> dict[str, Any]:
        """A row that crashes or hangs its process costs that row alone."""
        keys, lines, caches = (
            self.waiting_rows(),
            self.folder / "rows.jsonl",
            self.folder / "choices",
        )
        shutil.rmtree(caches, ignore_errors=True)
        while keys and time.monotonic() < end:
            lines.write_text("")
            process = self.start(
                [*self.worker, "time", str(lines), *keys], "time", RECURRA_CACHE_DIR=str(caches)
            )
            count, heard, running = 0, time.monotonic(), True
            try:
                while running:
                    time.sleep(0.2)
                    running = process.poll() is None and time.monotonic() < min(
                        end, heard + self.options.row_seconds
                    )
                    for line in lines.read_text().split("\n")[count:-1]:
                        self.report["rows"][keys.pop(0)] = json.loads(line)
                        count, heard = count + 1, time.monotonic()
                        self.save()
            finally:
                stop(process)
            if keys and time.monotonic() < end:
                self.report["rows"][keys.pop(0)] = {
                    "error": f"crashed or hung: {self.output('time')[-1000:]}"
                }
        faults = [key for key, entry in self.report["rows"].items() if "error" in entry]
        status = "timed out" if keys else "failed" if faults else "passed"
        return {"status": status, "failed": faults, "left": len(keys)}

    def part(self, name: str) -> str:
        began = time.monotonic()
        end = min(self.end, began + 60 * self.options.minutes * SHARES.get(name, 1.0))
        if len(self.options.parts) == 1:
            end = self.end
        outcome = self.tests(end, name) if name == ALL_TESTS else getattr(self, name)(end)
        outcome["seconds"] = round(time.monotonic() - began)
        self.report["parts"][name] = outcome
        self.save()
        print(f"{name}: {outcome['status']} in {outcome['seconds']} s", flush=True)
        print(outcome.get("output", ""), end="", flush=True)
        return str(outcome["status"])


def stop(process: subprocess.Popen[bytes]) -> None:
    """With all that it started. After an interrupt, pytest still writes its results."""
    for sent, patience in ((signal.SIGINT, 4), (signal.SIGKILL, 10)):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, sent)
            process.wait(patience)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add, usual = parser.add_argument, list(SHARES)
    add("--parts", nargs="+", choices=[*usual, ALL_TESTS], default=usual, help="after the build")
    add("--rows", default="", metavar="REGEX", help="time only these, such as 'denoise.*bfloat16'")
    add("--resume", action="store_true", help="keep what has passed in the report, and do the rest")
    add("--minutes", type=float, default=7.7, help="for everything (default: %(default)s)")
    add("--row-seconds", type=float, default=90, help="after which a row has hung (default: 90)")
    add("--output", type=Path, help="the report (default: benchmarks/results/gpu.json)")
    add("--work", type=Path, default=ROOT / "build" / "gpu-report", help="the folder for logs")
    add("--rehearse", action="store_true", help="on Triton's interpreter, at tiny sizes")
    options = parser.parse_args(arguments)
    usual_output = ROOT / "benchmarks" / "results" / "gpu.json"
    options.output = options.output or (
        options.work / "rehearsal.json" if options.rehearse else usual_output
    )
    try:
        re.compile(options.rows)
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


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    run = Run(options)
    # Until there is a card to report on, an earlier report stays as it is.
    outcome = run.build(run.end)
    if outcome["status"] != "passed":
        print(f"build: {outcome['status']}\n{outcome['output']}", file=sys.stderr)
        return 1
    if not any(re.search(options.rows, key) for key in run.report["keys"]):
        sys.exit(f"--rows: none matches {options.rows!r}; they are like {run.report['keys'][0]!r}")
    statuses = {}
    for name in options.parts:
        status = run.report["parts"].get(name, {}).get("status")
        statuses[name] = (
            status if status == "passed" and name not in ("compile", "time") else run.part(name)
        )
    subprocess.run([*run.worker, "show", str(options.output)], env=run.environment, check=False)
    statuses.pop("compile", None)  # what it left, the timing compiles
    if "timed out" in statuses.values():
        print("To do the rest, run it again with --resume.")
    return 0 if set(statuses.values()) <= {"passed", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())

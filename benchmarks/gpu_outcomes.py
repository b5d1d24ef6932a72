"""A pytest plugin, with which gpu_report.py can stop the tests at any time and resume them."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="gets a line of JSON for each start and end")
    parser.addoption("--done", type=Path, help="a JSON list of the tests to leave out")


def pytest_configure(config: pytest.Config) -> None:
    in_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(_Worker() if in_worker else _Log(config.option.outcomes))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    done = set(json.loads(config.option.done.read_text()))
    items[:] = [item for item in items if item.nodeid not in done]


class _Log:
    def __init__(self, path: Path) -> None:
        self.path = path

    def _write(self, test: str, outcome: str, message: str = "") -> None:
        with self.path.open("a") as file:
            file.write(json.dumps([test, outcome, message]) + "\n")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "started")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._write(report.nodeid, "failed", report.longreprtext[-600:])
        elif report.skipped or report.when == "call":
            self._write(report.nodeid, report.outcome)


class _Worker:
    def pytest_runtest_logfinish(self) -> None:
        """After a fault on the card, every later test here would fail. xdist starts another."""
        torch = sys.modules.get("torch")
        try:
            if torch and torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)

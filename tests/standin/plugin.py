"""`pytest --standin`. tests/conftest.py registers it."""

import re

import pytest

from . import Unsupported, install
from .selection import NEED_A_REAL_CARD, SAMPLE


class Plugin:
    def __init__(self, ptxas):
        self.card = install(ptxas=ptxas)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config, items):
        def matching(pattern):
            found = [item for item in items if re.search(pattern, item.nodeid)]
            if not found and config.args_source is config.ArgsSource.TESTPATHS:
                raise pytest.UsageError(f"tests/standin/selection.py: no test matches {pattern}")
            return found

        for pattern in SAMPLE:
            for item in matching(pattern):
                item.add_marker("standin")
        for pattern, reason in NEED_A_REAL_CARD.items():
            for item in matching(pattern):
                item.add_marker(pytest.mark.skip(reason=reason))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        self.card.reset()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        """A finding fails the test even if an error that it caused was caught."""
        try:
            return (yield)
        except Unsupported as lack:
            pytest.skip(str(lack))
        finally:
            if findings := self.card.take_findings():
                pytest.fail("\n".join(["The stand-in found:", *dict.fromkeys(findings)]))

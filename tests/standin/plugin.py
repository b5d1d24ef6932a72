"""`pytest --standin`. tests/conftest.py registers it."""

import pytest

import standin


class Plugin:
    def __init__(self, ptxas):
        self.card = standin.install(ptxas=ptxas)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        self.card.reset()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        """A finding fails the test even if an error that it caused was caught."""
        try:
            return (yield)
        except standin.Unsupported as lack:
            pytest.skip(str(lack))
        finally:
            if findings := self.card.take_findings():
                pytest.fail("\n".join(["The stand-in found:", *dict.fromkeys(findings)]))

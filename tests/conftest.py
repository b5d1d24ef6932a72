import os
from contextlib import ExitStack
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

import recurra
from recurra._core import extension, routing
from recurra._core.caches import forget_plans
from recurra._tools.oracle.compare import without_tf32

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if extension.cpu is None:
    raise RuntimeError(f"the tests need the CPU kernels, but {extension.why_missing}")


class Target(NamedTuple):
    backend: str
    device: str = "cpu"
    instruction_set: str | None = None

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"


CPU = [pytest.param(Target("cpu", "cpu", name), id=name) for name in extension.instruction_sets()]
FROZEN = [
    pytest.param(Target("cpu", "cpu", name), id=name)
    for name in extension.instruction_sets(frozen=True)
]
INTERPRETER = pytest.param(Target("triton"), id="interpreter")
GPU = pytest.param(Target("triton", "cuda"), id="gpu", marks=pytest.mark.gpu)
REFERENCE = pytest.param(Target("reference"), id="reference")


def pytest_addoption(parser):
    parser.addoption("--standin", action="store_true", help="run GPU tests on the stand-in")
    parser.addoption("--standin-ptxas", action="store_true", help="and assemble their kernels too")


def pytest_configure(config):
    if config.getoption("--standin", False):
        if not find_spec("triton"):
            pytest.exit("the stand-in needs Triton", returncode=0)
        from standin.plugin import Plugin

        config.pluginmanager.register(Plugin(config.getoption("--standin-ptxas")), "standin")
    elif not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "_standin" in getattr(item, "fixturenames", ()):
            item.add_marker("standin")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, or --standin")


@pytest.fixture
def _standin(request):
    return request.config.pluginmanager.get_plugin("standin") or pytest.skip("needs --standin")


@pytest.fixture
def card(_standin):
    """The stand-in's record of compilations, launches and findings."""
    return _standin.card


@pytest.fixture
def no_fast_paths():
    with routing.no_fast_paths():
        yield


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Times taken beside other tests must not be remembered for the user."""
    os.environ["RECURRA_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seed_and_threads():
    torch.manual_seed(0)
    forget_plans()
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def _forcing(*targets):
    @pytest.fixture(params=targets)
    def fixture(request):
        target = request.param
        if target.interpreted and (torch.cuda.is_available() or not find_spec("triton")):
            pytest.skip("no Triton interpreter")
        with ExitStack() as stack:
            stack.enter_context(recurra.backend(target.backend))
            stack.enter_context(without_tf32())
            if target.instruction_set:
                stack.enter_context(extension.instruction_set(target.instruction_set))
            if target.interpreted:
                from interpreter import checked_interpreter

                stack.enter_context(checked_interpreter())
            # In this mode `empty` is filled with NaN, so a result that is not written shows.
            torch.use_deterministic_algorithms(True, warn_only=True)
            stack.callback(torch.use_deterministic_algorithms, False)
            yield target

    return fixture


# Each forces its backend for the whole test, so that no fallback can pass for a kernel.
target = _forcing(REFERENCE, *CPU, INTERPRETER, GPU)
kernel = _forcing(*CPU, INTERPRETER, GPU)
compiled_kernel = _forcing(*CPU, GPU)
cpu_kernel = _forcing(*CPU)
frozen_kernel = _forcing(*FROZEN)
interpreter = _forcing(INTERPRETER)
triton_kernel = _forcing(INTERPRETER, GPU)
gpu = _forcing(GPU)

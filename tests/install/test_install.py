"""The ways to install, each used from outside the checkout. Run with `make test-install`.

The wheel that is built here stays in dist/.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
USE = """
import sys, torch, recurra, recurra.kernels
assert recurra.__file__.startswith(sys.argv[1]) and recurra.kernels.__file__.startswith(sys.argv[1])
lstm, x = torch.nn.LSTM(3, 4), torch.randn(5, 2, 3)
expected = lstm(x)
torch.testing.assert_close(recurra.convert(lstm)(x), expected)
print(recurra.explain(lstm, x))
"""
# With --strict, mypy also fails on an `ignore` that meets no error.
TYPED = """
from typing_extensions import assert_type
import torch, recurra
lstm, x = recurra.nn.LSTM(3, 4, cell_clip=3.0), torch.randn(5, 2, 3)
assert_type(recurra.convert(torch.nn.GRU(3, 4)), torch.nn.GRU)
assert_type(lstm.forward(x, lengths=[5, 2])[0], torch.Tensor)
assert_type(recurra.functional.dot_attention(x, x, x)[0], torch.Tensor)
recurra.nn.LSTM(3, 4, zoneout="much")  # type: ignore[arg-type]
"""
# For a quick build: it does not optimise, and knows no AVX2, so only the baseline is built.
QUICK_COMPILER = """#!/bin/sh
case "$*" in *-mavx2*) exit 1 ;; *) exec c++ "$@" -O0 ;; esac
"""


def run(*command, cwd, **variables):
    environment = os.environ | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def only_from(site):
    """With -S, the checkout's own editable install cannot stand in for this one."""
    return os.pathsep.join([str(site), sysconfig.get_path("purelib")])


def install_and_use(folder, *source, **variables):
    site = folder / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", site]
    run(*pip, *source, cwd=folder, **variables)
    assert (site / "bin" / "recurra").exists() and (site / "recurra" / "py.typed").exists()
    assert (site / "recurra" / "kernels" / "defaults.json").exists()
    assert not (site / "kernels").exists()
    return run(sys.executable, "-S", "-c", USE, site, cwd=folder, PYTHONPATH=only_from(site))


@pytest.fixture
def checkout(tmp_path):
    """A repository with the files of this one, and a space in its name."""
    copy = tmp_path / "a checkout"
    files = run("git", "ls-files", "-co", "--exclude-standard", "-z", cwd=ROOT).stdout
    for name in filter(lambda name: (ROOT / name).is_file(), files.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", "-A", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "copy", cwd=copy)
    return copy


@pytest.fixture
def quickly(tmp_path):
    (compiler := tmp_path / "quick-c++").write_text(QUICK_COMPILER)
    compiler.chmod(0o755)
    return {"CXX": str(compiler), "NVCC": ""}


def test_the_manylinux_wheel(tmp_path):
    """It is built offline and in place, where most of it has been compiled."""
    run("make", "wheel", f"VENV={sys.prefix}", cwd=ROOT)
    (wheel,) = ROOT.glob("dist/*.whl")
    assert "manylinux" in wheel.name
    assert "cpu kernel" in install_and_use(tmp_path, wheel).stdout
    assert list(tmp_path.glob("site/*.dist-info/**/dlpack/LICENSE"))

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    no_compiler = {"PATH": str(tmp_path), "CXX": "", "PYTHONPATH": only_from(tmp_path / "site")}
    done = run(sys.executable, "-S", "-c", example, cwd=tmp_path, **no_compiler)
    assert "cpu kernel" in done.stdout and not done.stderr

    assert list(tmp_path.glob("site/recurra/_core/_driver*"))
    assert list(tmp_path.glob("site/recurra/_core/_cuda*")) or not shutil.which("nvcc")

    (tmp_path / "user.py").write_text(TYPED)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", ROOT / "build" / "mypy-user"]
    run(*mypy, "user.py", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))


def test_an_sdist_without_nvcc(checkout, tmp_path, quickly):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, cwd=checkout)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("csrc/cuda/launch.cu") for name in archive.getnames())
    done = install_and_use(tmp_path, sdist, **quickly)
    assert "cpu kernel" in done.stdout and not done.stderr
    assert list(tmp_path.glob("site/recurra/_core/_driver*"))
    assert not list(tmp_path.glob("site/recurra/_core/_cuda*"))


def test_a_git_url_without_a_compiler(checkout, tmp_path):
    plain = checkout.rename(tmp_path / "repository")
    done = install_and_use(tmp_path, f"git+{plain.as_uri()}", CXX="no-such-compiler")
    assert "reference: no CPU kernels" in done.stdout
    assert done.stderr.count("RuntimeWarning") == 1

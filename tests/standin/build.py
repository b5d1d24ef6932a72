"""Compiles the stand-in's two libraries when they are first needed, into build/standin."""

import hashlib
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

_HERE = Path(__file__).parent
_BUILT = _HERE.parents[1] / "build" / "standin"
_COMPILER = [
    os.environ.get("CXX", "c++"),
    *("-std=c++20", "-O2", "-march=native", "-fPIC", "-Wall", "-Wextra", "-Werror"),
]


def _library(name, files, flags):
    """`files` are all that it depends on. The folder's name follows them, and the machine."""
    macros = subprocess.check_output([*_COMPILER, "-dM", "-E", "-xc++", os.devnull])
    digest = hashlib.sha256(macros + repr((_COMPILER, flags)).encode())
    for file in files:
        digest.update(file.read_bytes())
    folder = _BUILT / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / name).exists():
            # As one unit they compile sooner, and the memory checks are inlined.
            text = "".join(f'#include "{file}"\n' for file in files if file.suffix == ".cpp")
            command = [*_COMPILER, *flags, "-shared", f"-Wl,-soname,{name}", "-xc++", "-"]
            subprocess.run([*command, "-o", folder / "partial"], input=text.encode(), check=True)
            (folder / "partial").rename(folder / name)
    return folder / name


def driver():
    headers = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "include"
    return _library("libcuda.so.1", [_HERE / "libcuda.cpp"], ["-isystem", str(headers)])


def executor():
    files = sorted((_HERE / "executor").iterdir())
    flags = ["-ftree-vectorize", "-fvect-cost-model=dynamic", "-fno-semantic-interposition"]
    # The kernel alone says what is fused, and how it is rounded.
    flags += ["-ffp-contract=off", "-frounding-math", "-fno-math-errno"]
    return _library("executor.so", files, flags)

"""Runs CMake and Ninja on a part of csrc, with the headers of this Python.

setup.py builds the extensions with it. Run as a script, it builds and runs the C++ tests.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CSRC = Path(__file__).resolve().parent
# Each is the module recurra._core._NAME.
EXTENSIONS = {
    "driver": "C++ launcher of Triton kernels",
    "cuda": "CUDA C++ kernels",
    "cpu": "CPU kernels",
}
# CMake reads these only when it first configures a folder.
_VARIABLES = ("CXX", "CXXFLAGS", "LDFLAGS", "CUDAFLAGS")


class ToolchainError(Exception):
    """This machine cannot compile the part. An error in recurra's own source is not one."""


def _tool(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    if found is None:  # possible only without build isolation
        raise ToolchainError(f"{name} was not found: pip install {name}")
    return found


def find_nvcc() -> str | None:
    """NVCC names it, or if empty says that there is none."""
    if "NVCC" in os.environ:
        return ";".join(shlex.split(os.environ["NVCC"])) or None
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("nvcc") or shutil.which("nvcc", path=home / "bin")


def _python_includes() -> str:
    """With pybind11's own headers or, in an offline build without that package, torch's copy."""
    for package in ("pybind11", "torch"):
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            return f"{sysconfig.get_path('include')};{Path(spec.origin).parent / 'include'}"
    raise ToolchainError("pybind11 is not installed")


def _configure(folder: Path, settings: dict[str, str]) -> None:
    command = [_tool("cmake"), "-G", "Ninja", "-S", str(CSRC), "-B", str(folder)]
    command += [f"-D{name}={value}" for name, value in settings.items()]
    stamp, wanted = folder / "configured", repr([command, *map(os.environ.get, _VARIABLES)])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(folder, ignore_errors=True)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ToolchainError(done.stderr.strip())
    stamp.write_text(wanted)


def build(part: str, sanitize: str = "") -> Path:
    """Gives the file that was built. CMakeLists.txt lists the parts."""
    kind = sanitize.replace(",", "-") or sys.implementation.cache_tag
    folder = CSRC.parent / "build" / f"{part}-{kind}"
    output = "tests" if part == "tests" else f"_{part}{sysconfig.get_config_var('EXT_SUFFIX')}"
    settings = {"PART": part, "OUTPUT": output, "SANITIZE": sanitize}
    settings |= {"CMAKE_MAKE_PROGRAM": _tool("ninja"), "CMAKE_BUILD_TYPE": ""}
    if part != "tests":
        settings["PYTHON_INCLUDES"] = _python_includes()
    if part == "cuda":
        if not (nvcc := find_nvcc()):
            raise ToolchainError("nvcc was not found")
        settings["CMAKE_CUDA_COMPILER"] = nvcc
    _configure(folder, settings)
    subprocess.run([_tool("cmake"), "--build", folder], check=True)
    return folder / output


def main() -> int:
    parser = argparse.ArgumentParser(description="Build and run the C++ tests.")
    parser.add_argument("--sanitize", default="address,undefined", help="as for -fsanitize")
    parser.add_argument("--emulator", default="", help="runs a cross-compiled binary")
    options = parser.parse_args()
    tests = build("tests", options.sanitize)
    return subprocess.run([*shlex.split(options.emulator), tests]).returncode


if __name__ == "__main__":
    sys.exit(main())

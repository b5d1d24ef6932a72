"""Builds csrc with ninja and without torch.

setup.py calls `build_extension`, `build_launcher` and `build_cuda_extension`. Run as a script, this
builds and runs the C++ tests.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

CSRC = Path(__file__).resolve().parent

SHARED_SOURCES = [
    "dispatch.cpp",
    "attention/plan.cpp",
    "core/scratch.cpp",
    "core/threads.cpp",
    "recurrence/padding.cpp",
    "recurrence/plan.cpp",
    "recurrence/stack.cpp",
]
FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", f"-I{CSRC}"]
WARNINGS = ["-Wall", "-Wextra", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# Later cards compile the PTX of sm_90 when it is loaded.
ARCHITECTURES = [
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]

CUDA_PROBE = "#include <stdexcept>\ncudaLaunchConfig_t config;\n__global__ void kernel() {}\n"
PROBE = """
#include <Python.h>
#include <sys/mman.h>
#include <optional>
typedef float Floats __attribute__((vector_size(16)));
std::optional<float> first(Floats a) { return (a > 0 ? a : -a)[0]; }
"""
BF16_PROBE = 'bool has() { return __builtin_cpu_supports("avx512bf16"); }'


class Command(NamedTuple):
    """One compiler run."""

    output: Path
    inputs: list[Path]
    arguments: list[str]


class ToolchainError(Exception):
    """This machine cannot compile the extension."""


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def user_flags() -> list[str]:
    return shlex.split(os.environ.get("CXXFLAGS", ""))


def compiles(source: str, flags: Sequence[str]) -> subprocess.CompletedProcess[str]:
    command = [*compiler(), "-std=c++17", *flags, "-S", "-o", os.devnull, "-x", "c++", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True)


def targets_x86() -> bool:
    run = subprocess.run([*compiler(), "-dumpmachine"], capture_output=True, text=True, check=True)
    return run.stdout.startswith(("x86_64", "amd64"))


def sources_in(folder: str) -> list[str]:
    return sorted(f"{folder}/{path.name}" for path in (CSRC / folder).glob("*.cpp"))


def runs_here(macro: str) -> bool:
    probe = f"#ifndef {macro}\n#error\n#endif"
    return compiles(probe, ["-march=native"]).returncode == 0


def compile_command(folder: Path, source: str, start: Sequence[str], name: str = "") -> Command:
    output = folder / f"{(name or source).replace('/', '_')}.o"
    arguments = ["-MMD", "-MF", f"{output}.d", "-c", str(CSRC / source), "-o", str(output)]
    return Command(output, [CSRC / source], [*start, *arguments])


def compile_commands(
    folder: Path,
    sources: Sequence[str],
    flags: Sequence[str],
    *,
    wide: bool = False,
    pairs: bool = True,
) -> list[Command]:
    """The objects of one binary, in the order in which they must be linked.

    A linker keeps the first copy of an inline function, so wider instruction sets come last.
    `wide` puts AVX-512's shapes on baseline instructions in its place. Without `pairs`, its
    bfloat16 version is left out.
    """
    sets: dict[str, list[str]] = {"baseline": []}
    flags = [*FLAGS, *WARNINGS, *flags, *user_flags()]
    if wide:
        sets["wide"] = ["-DRECURRA_WIDE"]
        flags.append("-DRECURRA_WITH_WIDE")
    if targets_x86():
        sets["avx2"] = AVX2
        flags.append("-DRECURRA_WITH_AVX2")
    if targets_x86() and not wide:
        sets["avx512"] = AVX512
        flags.append("-DRECURRA_WITH_AVX512")
        if pairs and compiles(BF16_PROBE, ["-mavx512bf16"]).returncode == 0:
            sets["avx512bf16"] = [*AVX512, "-mavx512bf16", "-DRECURRA_PAIRS"]
            flags.append("-DRECURRA_WITH_BF16")

    cxx = [*compiler(), *flags]
    plain = [compile_command(folder, source, cxx) for source in [*SHARED_SOURCES, *sources]]
    return plain + [
        compile_command(folder, "kernels.cpp", [*cxx, f"-DRECURRA_ISA={name}", *extra], name)
        for name, extra in sets.items()
    ]


def find_ninja() -> str | None:
    beside_python = sysconfig.get_path("scripts")
    return shutil.which("ninja") or shutil.which("ninja", path=beside_python)


def compile_and_link(
    folder: Path, objects: list[Command], flags: list[str], output: Path, linker: Sequence[str] = ()
) -> None:
    inputs = [command.output for command in objects]
    if not linker:
        linker, flags = (
            compiler(),
            [*flags, *shlex.split(os.environ.get("LDFLAGS", "")), "-pthread"],
        )
    link = [*linker, *map(str, inputs), *flags, "-o", str(output)]
    commands = [*objects, Command(output, inputs, link)]
    folder.mkdir(parents=True, exist_ok=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    ninja = find_ninja()
    if ninja is None:  # possible only without build isolation
        for command in commands:
            subprocess.run(command.arguments, check=True)
        return

    def escape(path: Path) -> str:
        return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    lines = ["rule run", "  command = $line", "  description = $out"]
    for command in commands:
        lines.append(f"build {escape(command.output)}: run {' '.join(map(escape, command.inputs))}")
        lines.append(f"  line = {shlex.join(command.arguments).replace('$', '$$')}")
        if command.output != output:
            lines.append(f"  depfile = {escape(command.output)}.d")
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    subprocess.run([ninja, "-C", str(folder)], check=True)


def pybind11_headers() -> Path:
    """pybind11's own headers or, in an offline build without that package, torch's copy."""
    for package in ("pybind11", "torch"):
        spec = importlib.util.find_spec(package)
        if spec and spec.origin:
            include = Path(spec.origin).parent / "include"
            if (include / "pybind11").is_dir():
                return include
    raise ToolchainError("pybind11 is not installed")


def python_includes() -> list[str]:
    return ["-isystem", sysconfig.get_path("include"), "-isystem", str(pybind11_headers())]


def checked_includes() -> list[str]:
    """Raises ToolchainError if the tools are missing. An error in our own source is fatal."""
    includes = python_includes()
    try:
        compiles(PROBE, includes).check_returncode()
    except OSError as error:
        raise ToolchainError(f"no C++ compiler: {error}") from error
    except subprocess.CalledProcessError as error:
        raise ToolchainError(f"GCC or Clang and Python.h are needed: {error.stderr}") from error
    return includes


def build_extension(folder: Path, output: Path) -> None:
    includes, folder = checked_includes(), folder.resolve()
    sources = sources_in("python")
    objects = compile_commands(folder, sources, ["-O2", "-DNDEBUG", *includes])
    darwin = ["-undefined", "dynamic_lookup"] if platform.system() == "Darwin" else []
    compile_and_link(folder, objects, ["-shared", *darwin], output.resolve())


def build_launcher(folder: Path, output: Path) -> None:
    """It finds the CUDA driver when it first launches, so building it needs no toolkit."""
    if platform.system() != "Linux":
        raise ToolchainError("Triton runs on Linux only")
    cxx = [*compiler(), *FLAGS, *WARNINGS, "-O2", "-DNDEBUG", *checked_includes(), *user_flags()]
    objects = [compile_command(folder.resolve(), name, cxx) for name in sources_in("launch")]
    compile_and_link(folder.resolve(), objects, ["-shared", "-ldl"], output.resolve())


def find_nvcc() -> list[str]:
    """NVCC names it, or if empty says that there is none."""
    if "NVCC" in os.environ:
        return shlex.split(os.environ["NVCC"])
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    found = shutil.which("nvcc") or shutil.which("nvcc", path=home / "bin")
    return [found] if found else []


def cuda_binding(folder: Path, flags: Sequence[str]) -> list[Command]:
    cxx = [*compiler(), *FLAGS, *WARNINGS, *flags, *python_includes(), *user_flags()]
    return [compile_command(folder, name, cxx) for name in ("cuda/module.cpp", "python/tensor.cpp")]


def build_cuda_extension(folder: Path, output: Path) -> None:
    """Raises ToolchainError without an nvcc that works with this compiler and knows clusters."""
    if not (nvcc := find_nvcc()):
        raise ToolchainError("nvcc was not found")
    (folder := folder.resolve()).mkdir(parents=True, exist_ok=True)
    nvcc += ["-ccbin", compiler()[-1], "-std=c++17", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    link = [*nvcc, "-shared", "-cudart=static", *ARCHITECTURES]
    probe = folder / "probe.cu"
    if not (passed := folder / "probed").exists() or passed.read_text() != str(link):
        probe.write_text(CUDA_PROBE)
        try:
            command = [*link, str(probe), "-o", str(folder / "probe.so")]
            subprocess.run(command, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise ToolchainError(
                f"nvcc does not work: {getattr(error, 'stderr', error)}"
            ) from error
        passed.write_text(str(link))
    nvcc += ["-O2", "--expt-relaxed-constexpr", f"-I{CSRC}", *ARCHITECTURES]
    nvcc += ["-Werror=all-warnings"] * ("-Werror" in user_flags())
    objects = [
        compile_command(folder, "cuda/launch.cu", nvcc),
        *cuda_binding(folder, ["-O2", "-DNDEBUG"]),
    ]
    # The runtime's symbols stay private, so that they never meet those of torch's own.
    compile_and_link(folder, objects, ["-Xlinker=--exclude-libs=ALL"], output.resolve(), link)


def build_emulator(folder: Path, sanitize: str) -> Path:
    """The CUDA extension on host threads, for the tests."""
    flags = ["-O1", "-g1", f"-fsanitize={sanitize}", "-fno-sanitize-recover=all"]
    own = ["-DRECURRA_EMULATED", "-fno-strict-aliasing", "-Wno-tsan", "-x", "c++"]
    cxx = [*compiler(), *FLAGS, *WARNINGS, *flags, *user_flags(), *own]
    objects = [compile_command(folder, "cuda/launch.cu", cxx), *cuda_binding(folder, ["-O0"])]
    compile_and_link(folder, objects, ["-shared", flags[2]], folder / "_cuda.so")
    return folder / "_cuda.so"


def main() -> int:
    parser = argparse.ArgumentParser(description="Build and run the C++ tests.")
    parser.add_argument("--sanitize", default="address,undefined", help="as for -fsanitize")
    parser.add_argument("--emulator", default="", help="runs a cross-compiled binary")
    options = parser.parse_args()
    folder = CSRC.parent / "build" / f"tests-{options.sanitize or 'plain'}"
    sanitize = [f"-fsanitize={options.sanitize}"] if options.sanitize else []
    # Optimising instrumented kernels takes far longer than it saves in running them.
    flags = ["-O0", "-g1", "-Werror", "-DRECURRA_CHECK_MEMORY", "-fno-sanitize-recover=all"]
    sources = sources_in("tests")
    wide, pairs = not runs_here("__AVX512VL__"), runs_here("__AVX512BF16__")
    objects = compile_commands(folder, sources, [*flags, *sanitize], wide=wide, pairs=pairs)
    compile_and_link(folder, objects, sanitize, folder / "tests")
    return subprocess.run([*shlex.split(options.emulator), str(folder / "tests")]).returncode


if __name__ == "__main__":
    sys.exit(main())

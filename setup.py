"""Adds the C++ and CUDA extensions to the package that pyproject.toml describes."""

import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BUILD = runpy.run_path(str(Path(__file__).parent / "csrc" / "build.py"))


# For each extension: its builder, and what it is called in a message.
KINDS = {
    "recurra.native._cpu": ("build_extension", "CPU kernels"),
    "recurra.kernels._driver": ("build_launcher", "C++ launcher of Triton kernels"),
    "recurra.native._cuda": ("build_cuda_extension", "CUDA C++ kernels"),
}


class BuildWithNinja(build_ext):
    """Without a toolchain the package installs anyway, and runs on its other backends."""

    def build_extensions(self) -> None:
        built = []
        for extension in self.extensions:
            builder, title = KINDS[extension.name]
            folder = (
                Path("build") / f"{extension.name.split('._')[1]}-{sys.implementation.cache_tag}"
            )
            output = Path(self.get_ext_fullpath(extension.name))
            try:
                BUILD[builder](folder, output)
            except BUILD["ToolchainError"] as error:
                self.warn(f"recurra's {title} could not be built: {error}")
                output.unlink(missing_ok=True)
                break  # each needs all that the one before it does
            built.append(extension)
        self.extensions = built


setup(
    ext_modules=[Extension(name, sources=[]) for name in KINDS],
    cmdclass={"build_ext": BuildWithNinja},
)

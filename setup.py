"""Adds the C++ extension to the package that pyproject.toml describes."""

import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BUILD = runpy.run_path(str(Path(__file__).parent / "csrc" / "build.py"))


class BuildWithNinja(build_ext):
    """Without a toolchain the package installs anyway, and runs on its reference."""

    def build_extensions(self) -> None:
        (extension,) = self.extensions
        folder = Path("build") / f"cpu-{sys.implementation.cache_tag}"
        try:
            BUILD["build_extension"](folder, Path(self.get_ext_fullpath(extension.name)))
        except BUILD["ToolchainError"] as error:
            self.warn(f"recurra's CPU kernels are not built: {error}")
            self.extensions = []


setup(
    ext_modules=[Extension("recurra.native._cpu", sources=[])],
    cmdclass={"build_ext": BuildWithNinja},
)

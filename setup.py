"""Adds the C++ and CUDA extensions to the package that pyproject.toml describes."""

import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BUILD = runpy.run_path(str(Path(__file__).parent / "csrc" / "build.py"))
PARTS = {f"recurra._core._{part}": part for part in BUILD["EXTENSIONS"]}


class BuildWithCMake(build_ext):
    """Without a toolchain the package installs anyway, and runs on its other backends."""

    def build_extension(self, extension: Extension) -> bool:
        part, output = PARTS[extension.name], Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)
        try:
            shutil.copy2(BUILD["build"](part), output)
        except BUILD["ToolchainError"] as error:
            self.warn(f"recurra's {BUILD['EXTENSIONS'][part]} could not be built: {error}")
        return output.exists()

    def build_extensions(self) -> None:
        with ThreadPoolExecutor() as pool:
            built = list(pool.map(self.build_extension, self.extensions))
        self.extensions = [own for own, done in zip(self.extensions, built, strict=True) if done]


setup(
    ext_modules=[Extension(name, sources=[]) for name in PARTS],
    cmdclass={"build_ext": BuildWithCMake},
)

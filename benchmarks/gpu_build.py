"""Installs recurra into a folder piece by piece, so that work can begin before all is built.

The Python files are copied at once. As a script, `gpu_build.py NAME SITE` builds one extension.
"""

from __future__ import annotations

import runpy
import shutil
import sys
from pathlib import Path

from gpu_processes import ROOT

LAUNCHER, CUDA, CPU = "driver", "cuda", "cpu"
EXTENSIONS = (LAUNCHER, CUDA, CPU)
NO_TOOLCHAIN = 3  # an exit status


def copy_python(site: Path) -> None:
    shutil.rmtree(site, ignore_errors=True)
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "python" / "recurra", site / "recurra", ignore=built)
    shutil.copytree(ROOT / "kernels", site / "recurra" / "kernels", ignore=built)


def main(name: str, site: Path) -> int:
    build = runpy.run_path(str(ROOT / "csrc" / "build.py"))
    try:
        draft = Path(shutil.copy(build["build"](name), site))
    except build["ToolchainError"] as error:
        print(error)
        return NO_TOOLCHAIN
    draft.replace(site / "recurra" / "_core" / draft.name)  # nobody may import half a file
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))

"""Run a Python program with torch's recurrent modules on recurra's kernels."""

from __future__ import annotations

import argparse
import atexit
import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any

from recurra._adopt.switch import Switch, enable

# What the interpreter itself calls for -m. The public forms restore `__main__` when they return,
# under the program's threads and exit handlers.
_run_as_main: Any = vars(runpy)["_run_module_as_main"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--report] (SCRIPT | -m MODULE) [ARG ...]"
    parser.epilog = "All that follows the script or the module is the program's."
    parser.add_argument("script", nargs="?", metavar="SCRIPT", help="a file, folder or zip archive")
    parser.add_argument(
        "-m", dest="module", metavar="MODULE", help="run a module, as python -m does"
    )
    parser.add_argument(
        "--report", action="store_true", help="at exit, print what ran each shape to standard error"
    )


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The command's own arguments, and the program's, which argparse must not see."""
    for index, argument in enumerate(arguments):
        if argument == "--" or argument.startswith("-m") or not argument.startswith("-"):
            end = index + (2 if argument in ("-m", "--") else 1)
            return list(arguments[:end]), list(arguments[end:])
    return list(arguments), []


def _report(switch: Switch, process: int) -> None:
    if os.getpid() == process:  # a forked child has its parent's counts too
        sys.stdout.flush()
        print(switch.report(), file=sys.stderr)


def _search_first(folder: str, always: bool = False) -> None:
    """In place of the folder that Python put there for recurra."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _start(script: str | None, module: str | None) -> None:
    main: Any = ModuleType("__main__")
    main.__builtins__, main.__annotations__ = builtins, {}
    sys.modules["__main__"] = main
    if script is None:
        _search_first(os.getcwd())
        _run_as_main(module)
        return
    path = os.path.abspath(script)
    if pkgutil.get_importer(path):
        _search_first(path, always=True)
        _run_as_main("__main__", alter_argv=False)
        return
    _search_first(os.path.dirname(os.path.realpath(path)))
    if path.endswith(".pyc"):
        main.__loader__ = SourcelessFileLoader("__main__", path)
        code = main.__loader__.get_code("__main__")
    else:
        main.__loader__ = SourceFileLoader("__main__", path)
        code = compile(main.__loader__.get_data(path), path, "exec", dont_inherit=True)
    main.__file__, main.__cached__ = path, None
    exec(code, vars(main))


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    script, module = options.script, options.module
    if script is None and module is None:
        parser.error("give a script, or -m and a module")
    if script is not None and not os.access(script, os.R_OK):
        problem = "cannot be read" if os.path.exists(script) else "does not exist"
        parser.error(f"{script} {problem}")
    switch = enable()
    if options.report:
        atexit.register(_report, switch, os.getpid())
    sys.argv = ["-m" if script is None else script, *options.program_arguments]
    try:
        _start(script, module)
    except SystemExit:
        raise
    except BaseException as error:
        # Shown without the frames of this file. The interpreter then sets the exit status.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.excepthook = lambda *_: None
        raise
    return 0

"""The `recurra` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

import recurra
from recurra._tools import run


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    runs, theirs = arguments[:1] == ["run"], list[str]()
    if runs:
        arguments[1:], theirs = run.split(arguments[1:])
    parser = argparse.ArgumentParser(prog="recurra", description="Fused kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"recurra {recurra.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    # The user's program does not wait for the other commands' imports.
    names = ("run",) if runs else ("bench", "check", "run")
    modules = {name: importlib.import_module(f"recurra._tools.{name}") for name in names}
    for name, module in modules.items():
        # Without abbreviations, a new flag cannot break a script.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
    options = parser.parse_args(arguments, argparse.Namespace(program_arguments=theirs))
    try:
        return int(modules[options.command].run(options, commands.choices[options.command]))
    except KeyboardInterrupt:
        if runs:
            raise
        return 130

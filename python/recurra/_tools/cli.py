"""The `recurra` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import recurra
from recurra._tools import bench, check


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="recurra", description="Fused kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"recurra {recurra.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {"bench": bench, "check": check}
    for name, module in modules.items():
        # Without abbreviations, a new flag cannot break a script.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return int(modules[options.command].run(options, commands.choices[options.command]))
    except KeyboardInterrupt:
        return 130

"""Imports go one way, and importing recurra does little."""

import ast
import re
from importlib.util import resolve_name

import pytest
from support import TESTS, python

ROOT = TESTS.parent
PACKAGE = ROOT / "python" / "recurra"
BACKENDS = {"reference", "native", "kernels"}


def parts_imported_by(folder):
    found = set()
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                base = resolve_name(name, f"recurra.{folder.name}")
                found |= {f"{base}.{alias.name}" for alias in node.names}
    assert found, folder
    return {f"{name}.".split(".")[1] for name in found if name.split(".")[0] == "recurra"}


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        (PACKAGE / "nn", {"ops"}),
        (PACKAGE / "ops", BACKENDS),
        (PACKAGE / "reference", set()),
        (PACKAGE / "native", set()),
        (ROOT / "kernels", set()),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_imports_go_one_way(folder, allowed):
    assert parts_imported_by(folder) <= allowed | {folder.name, "_spec"}


def test_csrc_includes_no_torch_header():
    sources = [*ROOT.glob("csrc/**/*.h"), *ROOT.glob("csrc/**/*.c[pu]*")]
    assert sources
    assert not [p for p in sources if re.search(r'#include [<"](torch|ATen|c10)/', p.read_text())]


def test_using_recurra_on_a_cpu_loads_neither_triton_nor_dynamo():
    code = """if True:
        import sys, torch, recurra
        recurra.nn.LSTM(3, 4)(torch.randn(2, 3))[0].sum().backward()
        print(sorted({"triton", "torch._dynamo"} & set(sys.modules)))
    """
    assert python("-W", "error", "-c", code).stdout.strip() == "[]"


def test_the_instruction_set_can_be_overridden():
    code = "import recurra, torch; print(recurra.explain(recurra.nn.GRU(1, 1), torch.ones(1, 1)))"
    assert "cpu kernel (baseline)" in python("-c", code, RECURRA_ISA="baseline").stdout

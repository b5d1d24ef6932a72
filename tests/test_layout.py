"""Imports go one way, every call takes one path, and importing recurra does little."""

import ast
import re
import traceback
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
import torch
from support import TESTS, python
from zoo import Model, each_model, inputs

from recurra._core import routing
from recurra._core.op import Op

ROOT = TESTS.parent
FAMILIES = ("recurrence", "attention", "decoder", "mix", "cell", "flex")


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    parts = parts[1:] if parts[0] == "python" else ("recurra", *parts)
    return ".".join(parts).removesuffix(".__init__")


SOURCES = {module_name(p): p for top in ("python", "kernels") for p in ROOT.glob(f"{top}/**/*.py")}


def imported_by(name):
    """recurra's modules that it imports, at the top or inside a function."""
    path, found = SOURCES[name], set()
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            found |= {n if (n := f"{base}.{a.name}") in SOURCES else base for a in node.names}
    return found & SOURCES.keys()


IMPORTS = {name: imported_by(name) for name in SOURCES}

CORE = ["_compat", "_core"]
OWN = {family: [f"_{family}", f"kernels.{family}", "kernels.common"] for family in FAMILIES}
OWN["recurrence"] += OWN["cell"]
OWN["flex"] += OWN["cell"] + OWN["attention"]
OWN["decoder"] += OWN["recurrence"] + OWN["attention"]
PUBLIC = [*CORE, *(f"_{family}" for family in FAMILIES)]
# What each part may import, beside itself.
ALLOWED = {
    "_compat": [],
    "_core": CORE,
    "kernels.common": CORE,
    **{f"{top}{f}": CORE + OWN[f] for f in FAMILIES for top in ("_", "kernels.")},
    "nn": PUBLIC,
    "functional": PUBLIC,
    "transformers": [*PUBLIC, "functional"],
    "_adopt": [*PUBLIC, "nn"],
}


def is_in(name, parts):
    return any(f"{name}.".startswith(f"recurra.{part}.") for part in parts)


@pytest.mark.parametrize("part", ALLOWED)
def test_imports_go_one_way(part):
    own = [name for name in SOURCES if is_in(name, [part])]
    assert own or part == "kernels.flex"  # on a GPU, that is torch's
    pairs = [(name, other) for name in own for other in IMPORTS[name]]
    assert not [pair for pair in pairs if not is_in(pair[1], [part, *ALLOWED[part]])]


def test_every_part_has_its_place():
    rest = {name for name in SOURCES if not is_in(name, [*ALLOWED, "_tools"])}
    assert rest == {"recurra", "recurra.__main__", "recurra.kernels"}


def test_the_oracle_does_not_import_the_benchmarks_or_a_reference():
    used = set().union(*(IMPORTS[name] for name in SOURCES if is_in(name, ["_tools.oracle"])))
    assert not [name for name in used if "benchmarks" in name or name.endswith("reference")]


def test_no_import_is_part_of_a_cycle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(SOURCES)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_same_files(family):
    for name in ("config", "validate", "reference", "op", "cpu", "gpu"):
        assert f"recurra._{family}.{name}" in SOURCES


@each_model()
@pytest.mark.parametrize("exported", [False, True])
def test_every_kernel_is_reached_through_the_dispatcher(name, exported, monkeypatch, no_fast_paths):
    model, arguments, callers = Model(name), inputs(), []
    model = torch.export.export(model, arguments).module() if exported else model

    def watched(route):
        frames = traceback.walk_stack(None)
        callers.append(
            {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in frames}
        )
        raise InterruptedError

    monkeypatch.setattr(Op, "backend", staticmethod(watched))
    with routing.backend("cpu"), pytest.raises(InterruptedError):
        model(*arguments)
    assert ("recurra._core.dispatch", "run") in callers[0]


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

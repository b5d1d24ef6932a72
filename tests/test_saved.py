"""What users saved with a release opens in every later one.

Each folder in tests/saved was written once, by `write` or `write_frozen`, and never changes.
"""

import pytest
import torch
from support import TESTS, assert_same
from zoo import MODELS, Model, inputs

import recurra

OPS = ["recurrent_layer", "packed_layer", "attention", "layer_mix", "attention_decoder", "scan"]
OPS += ["flex_attention"]
# The models in each folder's program.
EXPORTED = {
    "0.1.0": ("options", "LSTMCell", "luong", "scalar-mix", "decoder"),
    "cell-1": ("recurrent", "gru-norm"),
    "flex-1": ("flex",),
}
FROZEN = (
    "LSTM",
    "GRU",
    "RNN",
    "LSTMCell",
    "GRUCell",
    "RNNCell",
    "options",
    "gru-norm",
    "recurrent",
)
FOLDERS = sorted(TESTS.glob("saved/*"))
each_release = pytest.mark.parametrize(
    "folder", [p for p in FOLDERS if not p.name.startswith("frozen")], ids=lambda p: p.name
)


def schema(name):
    return str(getattr(torch.ops.recurra, name).default._schema)


def write(folder, names=MODELS):
    """Run it with the oldest torch, which cannot read what later ones export."""
    folder.mkdir(parents=True)
    models, arguments = {name: Model(name) for name in names}, inputs()
    with torch.no_grad():
        saved = {name: (m.parts, m.state_dict(), m(*arguments)) for name, m in models.items()}
    torch.save([arguments, saved], folder / "modules.pt")
    model = Model(*EXPORTED[folder.name])
    model.parts = torch.nn.ModuleList(models[name].parts[0] for name in EXPORTED[folder.name])
    program = torch.export.export(model, arguments)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(program, folder / "program.pt2")
    (folder / "ops.txt").write_text("".join(schema(name) + "\n" for name in OPS))


def write_frozen(folder):
    folder.mkdir(parents=True)
    arguments, saved = inputs(dtype=torch.float32), {}
    for precision in ("float32", "int16", "int8"):
        model = Model(*FROZEN, dtype=torch.float32)
        model.parts[1] = recurra.revert(model.parts[1])  # one of torch's classes too
        model = recurra.freeze(model, precision, arguments, torch.inf)
        with torch.no_grad():
            saved[precision] = model.parts, model.state_dict(), model(*arguments)
    torch.save([arguments, saved], folder / "modules.pt")


@pytest.mark.parametrize("folder", sorted(TESTS.glob("saved/frozen*")), ids=lambda p: p.name)
@pytest.mark.parametrize(
    ("precision", "allowed"), [("float32", 2e-6), ("int16", 2e-4), ("int8", 1e-2)]
)
def test_frozen_modules(folder, precision, allowed):
    """On another processor, an activation may round to the next integer."""
    arguments, saved = torch.load(folder / "modules.pt", weights_only=False)
    parts, state, expected = saved[precision]
    unpickled, loaded = Model(*FROZEN), recurra.freeze(Model(*FROZEN, dtype=torch.float32))
    unpickled.parts = parts
    loaded.load_state_dict(state)
    for model in (unpickled, loaded):
        torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)
        for found, wanted in zip(model(*arguments), expected, strict=True):
            assert (found - wanted).norm() <= allowed * wanted.norm()


@each_release
def test_pickled_modules_and_state_dicts(folder):
    arguments, saved = torch.load(folder / "modules.pt", weights_only=False)
    for name, (parts, state, expected) in saved.items():
        unpickled, loaded = Model(name), Model(name)
        unpickled.parts = parts
        loaded.load_state_dict(state)
        assert_same(unpickled(*arguments), expected)
        assert_same(loaded(*arguments), expected)


@each_release
@pytest.mark.filterwarnings("ignore")
def test_an_exported_program(folder):
    arguments, saved = torch.load(folder / "modules.pt", weights_only=False)
    found = torch.export.load(folder / "program.pt2").module()(*arguments)
    assert_same(found, [saved[name][2] for name in EXPORTED[folder.name]])


@each_release
def test_the_ops_still_take_their_old_arguments(folder):
    for old in map(torch._C.parse_schema, (folder / "ops.txt").read_text().splitlines()):
        assert torch._C.parse_schema(schema(old.name.split("::")[1])).is_backward_compatible_with(
            old
        )

"""`recurra run`, beside the same program under plain Python."""

import signal
import zipfile

import pytest
from support import python

from recurra._tools import run
from recurra._tools.cli import main

PROGRAM = """
import atexit, pickle, sys
import neighbour

class Mine:
    pass

names = ("__name__", "__file__", "__package__", "__doc__", "__cached__")
print(sys.argv, sys.path[0], [globals()[name] for name in names], __spec__ and __spec__.name, "é")
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine()))).__name__))
"""
ARGUMENTS = ["--report", "-m", "x", "--", "-h", "--ver", ""]


def both(*arguments, status=0):
    plain, ours = (
        python(*way, *arguments, status=status) for way in ([], ["-m", "recurra", "run"])
    )
    assert (ours.stdout, ours.stderr) == (plain.stdout, plain.stderr)
    return ours


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my app").mkdir()
    for place in (tmp_path, tmp_path / "my app"):
        (place / "neighbour.py").touch()
    return tmp_path


@pytest.mark.parametrize("form", ["script", "module", "archive"])
def test_the_program_sees_what_it_would_under_python(folder, form):
    # As Windows saves it.
    source = PROGRAM.replace("\n", "\r\n").encode("utf-8-sig")
    for path in ("my app/main.py", "tool.py"):
        (folder / path).write_bytes(source)
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.writestr("__main__.py", source)
        archive.writestr("neighbour.py", "")
    start = {"script": ["my app/main.py"], "module": ["-m", "tool"], "archive": ["app.zip"]}[form]
    printed = both(*start, *ARGUMENTS).stdout
    assert str(ARGUMENTS)[1:] in printed and printed.endswith("Mine\n")


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("# coding: latin-1\nraise SystemExit('é')", 1),
        ("import sys; sys.exit(7)", 7),
        ("def f():\n    raise KeyError('x') from OSError()\nf()", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("x = (", 1),
    ],
)
def test_the_exit_status_and_the_traceback_are_the_programs(folder, source, status):
    (folder / "main.py").write_bytes(source.encode("latin-1"))
    assert "recurra" not in both("main.py", status=status).stderr


def test_the_report_comes_last_even_after_a_failure(folder):
    (folder / "main.py").write_text(
        "import torch\nprint(torch.nn.GRU(3, 4)(torch.ones(5, 2, 3))[1].shape)\nraise SystemExit(3)"
    )
    ran = python("-m", "recurra", "run", "--report", "main.py", status=3)
    assert ran.stdout == "torch.Size([1, 2, 4])\n"
    assert "GRU 3>4  [5, 2, 3]" in ran.stderr and "cpu kernel" in ran.stderr


@pytest.mark.parametrize(
    ("arguments", "own"),
    [
        (["--report", "a.py", "--report"], 2),
        (["-m", "a", "-m", "b"], 2),
        (["-ma", "b"], 1),
        (["--", "-a.py", "b"], 2),
        (["--report"], 1),
    ],
)
def test_all_after_the_program_is_the_programs(arguments, own):
    assert run.split(arguments) == (arguments[:own], arguments[own:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "give a script"), (["gone.py"], "gone.py does not exist"), (["--rep", "a"], "--rep")],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err

"""All the Python data that a trace may have baked in, as a key; and the tensors among that data.

The walk starts at the cell. It takes every attribute of a module, and every item of a container.
Of classes, globals and other objects it takes what the cell's code names.
"""

from __future__ import annotations

import dis
import os
import random
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from numbers import Number
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from recurra._cell.config import NeverFusable
from recurra._compat import module_internals, unfusable_module

ATOMS = frozenset(
    (type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, range, type(...))
)
# The walk runs on every call.
_MOST_ITEMS, _SMALL = 10_000, 64
_TOO_MANY = "holds too many Python values to check them on every call"
_PACKAGES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, np.__file__))
_PACKAGES += (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen")
_CALLABLES = (FunctionType, MethodType, partial, property, staticmethod, classmethod)
_SOURCES = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
# The methods that torch calls.
_CALLED = ("forward", "backward", "setup_context", "__call__")


class TooMany(NeverFusable):
    """The walk would not end soon."""


@cache
def is_library(path: str) -> bool:
    """Whether a file is torch's, NumPy's, recurra's or Python's own."""
    standard = path.startswith(sysconfig.get_path("stdlib")) and "-packages" not in path
    return standard or path.startswith(_PACKAGES)


@cache
def _own_classes(kind: Any) -> list[type]:
    libraries = ("torch", "builtins", "typing", "abc", "collections", "logging", "numpy")
    return [c for c in kind.__mro__ if str(c.__module__).partition(".")[0] not in libraries]


def _codes(code: CodeType) -> list[CodeType]:
    inner = (own for const in code.co_consts if type(const) is CodeType for own in _codes(const))
    return [code, *inner]


class Reach:
    """The user's code that cells of one class are known to run, and the names in it."""

    def __init__(self) -> None:
        self.codes: frozenset[CodeType] = frozenset()
        self.names: frozenset[str] = frozenset()

    def add(self, code: CodeType) -> None:
        if code not in self.codes and not is_library(code.co_filename):
            codes = _codes(code)
            strings = (c for own in codes for c in own.co_consts if type(c) is str)  # for getattr
            self.names |= {*strings, *(name for own in codes for name in own.co_names)}
            self.codes |= {*codes}


class _Identity:
    """It keeps the object alive, so that no other gets its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class Snapshot:
    """The last four methods show a subclass whatever can change."""

    def __init__(self, cell: Module, reach: Reach) -> None:
        self.key: list[Any] = []
        self.tensors: list[Tensor] = []
        self.reach = reach
        self._seen: dict[int, tuple[int, Any]] = {}
        self._visit(cell, "cell")

    def _visit(self, value: Any, name: str) -> None:
        kind, key = type(value), self.key
        if kind in ATOMS:
            key += kind, value
        elif kind is float:
            key.append(value.hex())
        elif id(value) in self._seen:
            key.append(self._seen[id(value)][0])
        elif len(key) > _MOST_ITEMS:
            raise TooMany(f"{name} {_TOO_MANY}")
        else:
            self._seen[id(value)] = len(key), value
            key.append(kind)
            self._open(value, name)

    def _open(self, value: Any, name: str) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            # A tracer's parameters are of another type, and share their plan.
            self.key[-1] = value.layout, value.shape, value.dtype, value.requires_grad
            self._named(value, name, plain=True)
        elif isinstance(value, Module):
            self._module(value, name)
        elif isinstance(value, type):
            self.key.append(value)
            for own in _own_classes(value):
                self._named(own, own.__name__)
        elif isinstance(value, Number | Enum | slice):
            self.key.append(repr(value))
            self._visit(type(value), name)
        elif isinstance(value, np.ndarray):
            self.key += value.shape, value.dtype, value.tobytes()
            self.on_container(value, name)
        elif isinstance(value, _CALLABLES):
            self._callable(value, name)
        elif isinstance(value, ModuleType):
            self.key.append(value)
            if not is_library(vars(value).get("__file__") or "<frozen"):
                self._named(value, value.__name__)
            elif value is os and self.reach.names & {"environ", "getenv"}:
                self.key += (
                    os.environ.get(own) for own in sorted(self.reach.names & {*os.environ})
                )
        elif isinstance(value, _SOURCES) and name.rpartition(".")[2] in self.reach.names:
            raise NeverFusable(f"{name} is an iterator or a generator of random numbers")
        elif isinstance(value, Mapping | Sequence | Set):
            self._collection(value, name)
        else:
            self._object(value, name)

    def _module(self, module: Module, name: str) -> None:
        if fault := unfusable_module(module):
            raise NeverFusable(f"{name} {fault}")
        tables, skipped = module_internals(module)
        for table in (*tables, vars(module)):
            self.on_container(table, name)
            for own, value in table.items():
                if own not in skipped:
                    self.key.append(own)
                    self._visit(value, f"{name}.{own}")
        self._visit(type(module), name)

    def _collection(self, items: Any, name: str) -> None:
        if len(items) > _MOST_ITEMS:
            raise TooMany(f"{name} {_TOO_MANY}")
        self.key.append(len(items))
        self.on_container(items, name)
        for item in (*items, *items.values()) if isinstance(items, Mapping) else tuple(items):
            self._visit(item, name)
        if _own_classes(items.__class__):
            self._named(items, name)
            self._visit(type(items), name)

    def _object(self, value: Any, name: str) -> None:
        kind: Any = type(value)
        if kind.__module__.partition(".")[0] in ("torch", "logging") or not fields_of(value):
            self.key.append(_Identity(value) if not _own_classes(kind) else None)
        else:
            self._named(value, name, plain=True)
        self.on_object(value)
        self._visit(getattr(value, "__wrapped__", None) if callable(value) else None, name)
        self._visit(kind, name)

    def _named(self, holder: Any, name: str, plain: bool = False) -> None:
        """Its fields that the cell's code names or runs. With `plain`, its small ones too: a
        library may read those on the cell's behalf."""
        names, codes = self.reach.names, self.reach.codes
        self.on_fields(holder, name)
        for own, value in tuple(fields_of(holder).items()):
            function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
            ran = type(function) is FunctionType and function.__code__ in codes
            if ran or own in names or own in _CALLED or (plain and _is_small(value)):
                self.key.append(own)
                self._visit(value, f"{name}.{own}")

    def _callable(self, function: Any, name: str) -> None:
        if not isinstance(function, FunctionType):
            for own in ("__func__", "__self__", "func", "args", "keywords", "fget"):
                self._visit(getattr(function, own, None), name)
            return
        code = function.__code__
        self.key.append(code)
        self.on_function(function)
        self._visit(vars(function).get("__wrapped__"), name)
        if code in self.reach.codes or is_library(code.co_filename):
            self._visit(function.__defaults__, name)
            self._visit(function.__kwdefaults__, name)
        if code in self.reach.codes:
            self._named(function, name)
            for own, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self.on_fields(cell, own)
                self._visit(fields_of(cell).get("cell_contents"), own)
            read, imported = _outer_names(code)
            for table, names in ((function.__globals__, read), (sys.modules, imported)):
                for own in names:
                    if own in table:
                        self._visit(table[own], own)

    def on_container(self, items: Any, name: str) -> None:
        pass

    def on_fields(self, holder: Any, name: str) -> None:
        pass

    def on_function(self, function: FunctionType) -> None:
        pass

    def on_object(self, value: Any) -> None:
        pass


def _is_small(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return len(value) <= _SMALL and all(
            type(part) in ATOMS or isinstance(part, Number) for part in parts
        )
    return type(value) in ATOMS or isinstance(value, Number | Enum)


@cache
def _slots(kind: type) -> list[str]:
    if kind is CellType:
        return ["cell_contents"]
    members = (item for own in _own_classes(kind) for item in vars(own).items())
    return [name for name, value in members if type(value) is MemberDescriptorType]


def fields_of(holder: Any) -> Mapping[str, Any]:
    """Its `__dict__` and its slots."""
    kind: Any = type(holder)
    found: Any = getattr(holder, "__dict__", {})
    found = dict(found) if _slots(kind) else found
    for name in _slots(kind):
        with suppress(AttributeError, ValueError):  # it has not been assigned
            found[name] = getattr(holder, name)
    return found  # type: ignore[no-any-return]


@cache
def _outer_names(code: CodeType) -> tuple[tuple[str, ...], ...]:
    """The globals that it uses, and the modules that it imports."""
    lines = [line for own in _codes(code) for line in dis.get_instructions(own)]
    return tuple(
        tuple(dict.fromkeys(line.argval for line in lines if line.opname.endswith(ending)))
        for ending in ("_GLOBAL", "IMPORT_NAME")
    )


def globals_of(function: FunctionType) -> dict[str, Any]:
    own = function.__globals__
    return {name: own[name] for name in _outer_names(function.__code__)[0] if name in own}

"""What has been measured: in memory, and in a file for each card, set of versions and shape class.

Other defaults make other kernels, so they have measurements of their own. The files are a cache.
One that is missing, damaged or cannot be written costs a measurement.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Hashable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from recurra._core import cuda_extension, launcher

# For each candidate, what is wrong with it, or its [work, seconds] at lengths that rise.
Record = dict[str, str | list[list[float]]]

_known: dict[tuple[Hashable, torch.device, str], Record] = {}
# Stands for the default tiles that are in force. The kernels set it.
defaults_digest = ""


def folder() -> Path:
    if own := os.environ.get("RECURRA_CACHE_DIR"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "recurra"


def _kernel_sources() -> list[Path]:
    """The Triton kernels, and the products that surround the recurrent ones."""
    kernels: Any = find_spec("recurra.kernels")
    folders = (Path(kernels.origin).parent, Path(__file__).parents[2] / "_recurrence")
    return [path for own in folders for path in sorted(own.rglob("*.py"))]


@cache
def describe(device: torch.device) -> str:
    """The kernels' source stands in for recurra's version."""
    import triton

    source = hashlib.sha256()
    for path in _kernel_sources():
        source.update(path.read_bytes())
    for extension in filter(None, (cuda_extension.load()[0], launcher.native)):
        source.update(Path(extension.__file__).read_bytes())
    card = "no card"
    if device.type == "cuda":
        own = torch.cuda.get_device_properties(device)
        card = (
            f"{own.name} ({own.multi_processor_count} SMs), cuDNN {torch.backends.cudnn.version()}"
        )
    return (
        f"{card}, torch {torch.__version__}, Triton {triton.__version__}, {source.hexdigest()[:16]}"
    )


def _place(trial: Hashable, device: torch.device) -> tuple[Path, str]:
    key = f"{describe(device)}, defaults {defaults_digest}: {trial!r}"
    return folder() / "choices" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json", key


def _is_point(point: Any) -> bool:
    is_pair = isinstance(point, list) and len(point) == 2
    return is_pair and all(isinstance(n, int | float) and math.isfinite(n) for n in point)


def _is_entry(entry: Any) -> bool:
    return all(map(_is_point, entry)) if isinstance(entry, list) else isinstance(entry, str)


def recall(trial: Hashable, device: torch.device) -> Record | None:
    record = _known.get((trial, device, defaults_digest))
    if record is None:
        path, key = _place(trial, device)
        with contextlib.suppress(
            OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError
        ):
            saved = json.loads(path.read_bytes())
            if (
                saved["key"] == key
                and saved["record"]
                and all(map(_is_entry, saved["record"].values()))
            ):
                record = _known[trial, device, defaults_digest] = saved["record"]
    return record


def keep(trial: Hashable, device: torch.device, record: Record, on_disk: bool) -> None:
    _known[trial, device, defaults_digest] = record
    if not on_disk:
        return
    path, key = _place(trial, device)
    with contextlib.suppress(OSError, ValueError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as own:
            (draft := Path(own) / path.name).write_text(json.dumps({"key": key, "record": record}))
            draft.replace(path)

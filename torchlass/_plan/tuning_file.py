"""The JSON file in which `tune` keeps its winners."""

import contextlib
import json
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from filelock import FileLock

from .._spec.config import Choice, Config, parse_choice
from .._spec.dtypes import DTYPES
from .._spec.problem import Problem
from .._spec.retired import RETIRED_FAMILIES, successor
from .candidates import is_on_menu

# Entries of earlier versions lack some fields. `earlier_keys` finds them.
VERSION = 3

# By GPU model and problem. Configs stay text here, so that saving keeps what this release skips.
Entries = dict[tuple[str, Problem], str]


def _decode(gpu: str, entry: dict[str, Any]) -> tuple[tuple[str, Problem], str]:
    fields = dict(entry)
    config, dtype = fields.pop("config"), fields.pop("dtype")
    if dtype not in DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}")
    problem = Problem(DTYPES.index(dtype), **fields)
    for name, kind in Problem.__annotations__.items():
        if type(getattr(problem, name)) is not kind:
            raise ValueError(f"{name} is {getattr(problem, name)!r}, not of type {kind.__name__}")
    parse_choice(config)
    return (gpu, problem), config


def _encode(problem: Problem, config: str) -> dict[str, Any]:
    fields = problem._asdict()
    del fields["dtype_index"]
    return {"dtype": problem.dtype, **fields, "config": config}


def _read(path: Path) -> Entries:
    content = path.read_bytes() if path.exists() else b""
    if not content.strip():
        return {}
    try:
        document = json.loads(content)
        version = document["version"]
        if version in range(1, VERSION + 1):
            return dict(
                _decode(gpu, entry)
                for gpu, entries in document["gpus"].items()
                for entry in entries
            )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(
            f"torchlass: the tuning file {path} is damaged ({cause}); mend it, or delete it "
            "to tune again"
        ) from error
    raise ValueError(
        f"torchlass: the tuning file {path} has version {version!r}, but this release reads "
        f"versions 1 to {VERSION}"
    )


def load(path: Path) -> dict[tuple[str, Problem], Choice]:
    winners = {}
    for key, text in _read(path).items():
        # No launch can ask for these, so nothing is lost.
        if key[1].family in RETIRED_FAMILIES:
            continue
        choice = parse_choice(text)
        if isinstance(choice, Config) and not is_on_menu(choice):
            choice = successor(choice) or choice
        if not isinstance(choice, Config) or is_on_menu(choice):
            winners[key] = choice
        else:
            warnings.warn(
                f"torchlass: skipping '{text}' in {path}, since that kernel no longer exists",
                stacklevel=4,
            )
    return winners


def _replace(path: Path, text: str) -> None:
    """The rename keeps readers safe. Those who could read or write the file still can."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(text)
        if path.exists():
            with contextlib.suppress(PermissionError):
                os.chown(draft, -1, path.stat().st_gid)
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save(path: Path, winners: dict[tuple[str, Problem], Choice]) -> None:
    """Adds to the file. The lock, which any user may take, keeps other ranks' entries."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{path.name}.lock"), mode=0o666):
            entries = _read(path) | {key: str(config) for key, config in winners.items()}
            gpus: dict[str, list[dict[str, Any]]] = {}
            for (gpu, problem), config in sorted(entries.items()):
                gpus.setdefault(gpu, []).append(_encode(problem, config))
            _replace(path, json.dumps({"version": VERSION, "gpus": gpus}, indent=1) + "\n")
    except OSError as error:
        raise type(error)(
            f"torchlass: new winners cannot be saved in the tuning file {path} ({error}); give "
            "tune a path in a folder that you may write to"
        ) from error

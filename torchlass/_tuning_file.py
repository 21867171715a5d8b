"""The JSON file in which `tune` keeps its winners."""

import json
import warnings
from pathlib import Path
from typing import Any

from filelock import FileLock

from ._candidates import is_on_menu
from ._config import Config, parse_config
from ._menu import DTYPES
from ._problem import Problem

VERSION = 1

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
    parse_config(config)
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
        if version == VERSION:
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
        f"version {VERSION}"
    )


def load(path: Path) -> dict[tuple[str, Problem], Config]:
    winners = {}
    for key, text in _read(path).items():
        config = parse_config(text)
        if is_on_menu(config):
            winners[key] = config
        else:
            warnings.warn(
                f"torchlass: skipping '{text}' in {path}, since that kernel no longer exists",
                stacklevel=4,
            )
    return winners


def save(path: Path, winners: dict[tuple[str, Problem], Config]) -> None:
    """Adds to the file. The lock keeps other ranks' entries, and the rename keeps readers safe."""
    with FileLock(path.with_name(f"{path.name}.lock")):
        entries = _read(path) | {key: str(config) for key, config in winners.items()}
        gpus: dict[str, list[dict[str, Any]]] = {}
        for (gpu, problem), config in sorted(entries.items()):
            gpus.setdefault(gpu, []).append(_encode(problem, config))
        draft = path.with_name(f"{path.name}.tmp")
        draft.write_text(json.dumps({"version": VERSION, "gpus": gpus}, indent=1) + "\n")
        draft.replace(path)

"""Opt-in tuning: time the candidates for the shapes seen, and keep the winners."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from .._runtime import record
from .._runtime.native import binding
from .._spec.config import Config
from .._spec.families import CUSTOM_PREFIX, FAMILIES
from .._spec.problem import Device, Problem
from .._spec.retired import earlier_keys
from . import cost_model, tuning_file
from .candidates import refusal
from .contest import entrants, run_contest
from .timing import QueueStopwatch

CONFIGS_PER_KERNEL = 6
CONFIGS = 60

# By GPU model and problem. They stay in force after `tune` ends.
_winners: dict[tuple[str, Problem], Config] = {}


def _key_of(problem: Problem, device: Device) -> tuple[str, Problem]:
    """An older file's winner holds too, unless its kernel is no longer built for this problem."""
    keys = [(device.name, key) for key in (problem, *earlier_keys(problem))]
    return next((key for key in keys if _has_winner(key, problem, device)), keys[0])


def _has_winner(key: tuple[str, Problem], problem: Problem, device: Device) -> bool:
    return key in _winners and refusal(_winners[key], problem, device) is None


class _Tuner:
    def __init__(self, file: Path | None) -> None:
        self._file = file
        self.seen: set[tuple[str, Problem]] = set()
        self.postponed: set[tuple[int, Problem, Device]] = set()
        self._lock = threading.Lock()
        self._progress: tqdm | None = None

    def see(self, index: int, problem: Problem, device: Device) -> None:
        with self._lock, torch.cuda.device(index):
            key = _key_of(problem, device)
            self.seen.add(key)
            if _has_winner(key, problem, device):
                return
            if torch.cuda.is_current_stream_capturing():
                self.postponed.add((index, problem, device))
            else:
                _winners[key] = self._time(problem, device)

    def _time(self, problem: Problem, device: Device) -> Config:
        if self._progress is None:
            if self._file:
                # A file that cannot be written says so now, and not after all the timing.
                tuning_file.save(self._file, {})
            self._progress = tqdm(desc="torchlass: tuning", unit=" shapes")
        self._progress.set_postfix(m=problem.m, n=problem.n, k=problem.k)
        configs = entrants(cost_model.ranked(problem, device), CONFIGS_PER_KERNEL, CONFIGS)
        with record.paused():
            laps = run_contest(problem, configs, QueueStopwatch())
        self._progress.update()
        return configs[laps.index(min(laps))]

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()


_tuners: list[_Tuner] = []


def tuned_config(index: int, problem: Problem, device: Device) -> Config | None:
    # A stand-in cannot know how the groups will fall, or how a weight is packed.
    if FAMILIES[problem.family].ragged or FAMILIES[problem.family].is_packed:
        return None
    # A user's Epilogue has the activation's tiles, and takes its winners.
    timed = problem
    if problem.family.startswith(CUSTOM_PREFIX):
        sources, outputs = min(problem.sources, 1), 1 + (problem.outputs > 1)
        timed = problem._replace(
            family="activation", activation="silu", sources=sources, outputs=outputs
        )
    for tuner in _tuners:
        tuner.see(index, timed, device)
    config = _winners.get(_key_of(timed, device))
    return config if config and refusal(config, problem, device) is None else None


def _plan_afresh() -> None:
    if binding is not None:
        binding.clear_plans()


@contextlib.contextmanager
def tune(path: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Times the candidates for each new shape in the block, and uses the winners from then on.

    A shape first seen during graph capture is timed when the block ends.

    Args:
        path: A JSON file whose winners are loaded first, and to which new ones are added. Several
            ranks and several GPU models can share it.
    """
    file = None if path is None else Path(path).expanduser().resolve()
    stored = {}
    if file:
        stored = tuning_file.load(file)
        _winners.update(stored)
    tuner = _Tuner(file)
    _tuners.append(tuner)
    _plan_afresh()
    try:
        yield
        for postponed in list(tuner.postponed):
            tuner.see(*postponed)
    finally:
        _tuners.remove(tuner)
        tuner.close()
        _plan_afresh()
        new = {key: _winners[key] for key in tuner.seen if _winners.get(key) != stored.get(key)}
        if file and new:
            tuning_file.save(file, new)

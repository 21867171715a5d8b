"""Opt-in tuning: time the candidates for the shapes seen, and keep the winners."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from .._runtime import flags, record
from .._runtime.native import plan_afresh
from .._spec.config import TORCH, Choice, Config
from .._spec.families import CUSTOM_PREFIX, FAMILIES
from .._spec.problem import Device, Problem
from .._spec.retired import earlier_keys
from . import cost_model, to_torch, tuning_file
from .candidates import refusal
from .contest import entrants, run_contest
from .timing import QueueStopwatch

CONFIGS_PER_KERNEL = 6
CONFIGS = 60

# By GPU model and problem. They stay in force after `tune` ends.
_winners: dict[tuple[str, Problem], Choice] = {}


def _can_run(choice: Choice, problem: Problem, device: Device) -> bool:
    if isinstance(choice, Config):
        return refusal(choice, problem, device) is None
    return to_torch.refusal(problem, device) is None


def _key_of(problem: Problem, device: Device) -> tuple[str, Problem]:
    """An older file's winner holds too, unless its kernel is no longer built for this problem."""
    keys = [(device.name, key) for key in (problem, *earlier_keys(problem))]
    return next((key for key in keys if _has_winner(key, problem, device)), keys[0])


def _has_winner(key: tuple[str, Problem], problem: Problem, device: Device) -> bool:
    return key in _winners and _can_run(_winners[key], problem, device)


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

    def _time(self, problem: Problem, device: Device) -> Choice:
        if self._progress is None:
            if self._file:
                # A file that cannot be written says so now, and not after all the timing.
                tuning_file.save(self._file, {})
            self._progress = tqdm(desc="torchlass: tuning", unit=" shapes")
        self._progress.set_postfix(m=problem.m, n=problem.n, k=problem.k)
        ranked = cost_model.ranked(problem, device)
        choices: list[Choice] = [*entrants(ranked, CONFIGS_PER_KERNEL, CONFIGS)]
        if _can_run(TORCH, problem, device) and not flags.current.strict:
            choices.append(TORCH)
        with record.paused():
            laps = run_contest(problem, choices, QueueStopwatch())
        self._progress.update()
        return choices[laps.index(min(laps))]

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()


_tuners: list[_Tuner] = []


def _as_timed(problem: Problem) -> Problem | None:
    # A stand-in cannot know how the groups will fall, or how a weight is packed.
    if FAMILIES[problem.family].ragged or FAMILIES[problem.family].is_packed:
        return None
    if not problem.family.startswith(CUSTOM_PREFIX):
        return problem
    # A user's Epilogue has the activation's tiles, and takes its winners.
    sources, outputs = min(problem.sources, 1), 1 + (problem.outputs > 1)
    return problem._replace(
        family="activation", activation="silu", sources=sources, outputs=outputs
    )


def winner_of(problem: Problem, device: Device) -> Choice | None:
    timed = _as_timed(problem)
    winner = _winners.get(_key_of(timed, device)) if timed else None
    return winner if winner and _can_run(winner, problem, device) else None


def tuned_config(index: int, problem: Problem, device: Device) -> Choice | None:
    """Its winner. Inside `tune`, a problem that has none is timed first."""
    if timed := _as_timed(problem):
        for tuner in _tuners:
            tuner.see(index, timed, device)
    return winner_of(problem, device)


@contextlib.contextmanager
def tune(path: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Times the candidates for each new shape in the block, and uses the winners from then on.

    Off Hopper, torch's GEMM takes part too, unless `strict` is set.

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
    plan_afresh()
    try:
        yield
        for postponed in list(tuner.postponed):
            tuner.see(*postponed)
    finally:
        _tuners.remove(tuner)
        tuner.close()
        plan_afresh()
        new = {key: _winners[key] for key in tuner.seen if _winners.get(key) != stored.get(key)}
        if file and new:
            tuning_file.save(file, new)

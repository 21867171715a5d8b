"""Looks for races: python -m tests.tools.stress

Several processes share the GPU, so that blocks are stopped and resumed at any point. Each repeats
launches into poisoned memory, and every repeat must give the same bits. Most processes walk through
every kernel and cluster shape, and then through the rings and passes as other cards launch them.
The others run the launches with the most hand-overs between blocks.
"""

import argparse
import ctypes
import itertools
import multiprocessing
import random
import sys
import time

import torch

import torchlass
from torchlass._plan import planner
from torchlass._plan.candidates import (
    all_configs,
    cluster_size,
    find_tiling,
    kernel_key,
    refusal,
    stream_parts,
    workspace_slices,
)
from torchlass._spec.dtypes import DTYPES, HALVES
from torchlass._spec.families import FAMILIES
from torchlass._spec.problem import Problem

from ..support.cards import CARDS, can_stand_in, planning_for
from .launching import kernels, launches, pass_launches

WALKERS, STORMERS = 4, 3
HANG_SECONDS = 120
MANY_STEPS = 14
# Tiles along each side of the output. An odd count leaves part of a cluster outside it.
GRID, SPLIT_GRID, TAILED_GRID = (27, 21), (5, 5), (17, 11)
# Stores that miss the TLB back up a block's memory queue, and its shared loads wait in there too.
STORM = 12000, 50257


def variants(name, tiling):
    return [config for config in all_configs(name) if kernel_key(config) == kernel_key(tiling)]


def runnable(config, problem):
    # The most tensors leave the fewest stages.
    family = FAMILIES[problem.family]
    fullest = problem._replace(
        sources=len(family.sources), outputs=len(family.outputs), out_aligned=problem.n % 8 == 0
    )
    return refusal(config, fullest, planner.describe_device(0)) is None


def every_case():
    """Each cluster shape has tiles of one, two and many K steps. Splits take these in turn."""
    rng = random.Random(0)
    for name, tiling, dtype in kernels():
        for config in variants(name, tiling):
            is_split, depths = config.split_k > 1, [1, 2, MANY_STEPS]
            if workspace_slices(config) > 2 or stream_parts(config) == 2:
                continue
            # With more than a wave of tiles, and a long K, some clusters take the others' tails.
            has_tails = stream_parts(config) > 3
            depths = [MANY_STEPS] if has_tails else depths
            for steps in [rng.choice(depths)] if is_split else depths:
                rows, cols = TAILED_GRID if has_tails else SPLIT_GRID if is_split else GRID
                short = rng.choice([0, 0, 8 if getattr(tiling, "is_lean", False) else 2])
                m, n = rows * config.tile[0], cols * config.tile[1] - short
                size = m, n, steps * config.split_k * config.tile[2]
                layouts = FAMILIES[name].majors
                problems = [
                    Problem(DTYPES.index(dtype), 1, *size, *j, family=name) for j in layouts
                ]
                if problems := [problem for problem in problems if runnable(config, problem)]:
                    yield rng.choice(problems), config, rng.random() < 0.5


def ring_cases():
    """The kernels whose ring has the length that the card allows, with several laps of it."""
    for problem, config, with_inputs in every_case():
        tiling = find_tiling(config, problem.family)
        if tiling.most_stages and problem.k >= MANY_STEPS * config.tile[2]:
            yield problem, config, with_inputs


def storm_cases(seed, seconds):
    """Large tiles of one step, in clusters. Each block that shares a mailbox adds to the odds."""
    cases = [
        (problem, config, False)
        for name, tiling, dtype in kernels()
        if name == "linear" and dtype in HALVES and tiling.schedule == "pingpong"
        for config in variants(name, tiling)
        for problem in [Problem(DTYPES.index(dtype), 1, *STORM, config.tile[2])]
        if runnable(config, problem)
        for _ in range(cluster_size(config) - 1)
    ]
    rng, deadline = random.Random(seed), time.monotonic() + seconds
    while cases and time.monotonic() < deadline:
        yield rng.choice(cases)


def checksum_and_poison(outputs):
    total = sum(output.view(-1).view(torch.int32).sum(dtype=torch.int32) for output in outputs)
    for output in outputs:
        output.fill_(torch.nan)
    return total


def work(index, options):
    if options.kernels:
        ctypes.CDLL(options.kernels)
    torchlass.set_flags(strict=True)
    # Small problems then draw their tiles from the counter too, in every other process.
    if index % 2:
        planner.DYNAMIC_STEPS = 0
    is_walker, start = index < WALKERS, time.monotonic()
    cases = list(every_case())[index::WALKERS] if is_walker else storm_cases(index, options.seconds)
    # One block for the allocator to cut up, since each cudaMalloc waits for a round of time slices.
    torch.empty(2**32, dtype=torch.uint8, device="cuda")

    unread, wrong, count, repeats = {}, 0, 0, 3 if is_walker else 20

    def read_back():
        """So does this, which is why a walker does it only once."""
        flags = torch.stack(list(unread.values())).tolist() if unread else []
        for _, case in itertools.compress(unread, flags):
            print(f"differing results after {time.monotonic() - start:.0f} s: {case}", flush=True)
        unread.clear()
        return sum(flags)

    def repeat(launch, case):
        nonlocal count
        sums = torch.stack([checksum_and_poison(launch()) for _ in range(repeats)])
        unread[count, case] = (sums != sums[0]).any()
        count += repeats

    def walk(cases):
        card = planner.describe_device(0).name
        for case, launch in pass_launches().items():
            repeat(launch, f"{case}, for {card}")
        for problem, config, with_inputs in cases:
            for launch in launches(problem, config, with_inputs, torch.randn):
                repeat(launch, f"{config}: {problem}, for {card}")

    if is_walker:
        walk(cases)
        for card in filter(can_stand_in, CARDS[index::WALKERS]):
            with planning_for(card):
                walk(ring_cases())
    else:
        for problem, config, with_inputs in cases:
            repeat(launches(problem, config, with_inputs, torch.randn)[0], f"{config}: {problem}")
            wrong += read_back()
    wrong += read_back()
    print(f"process {index}: {count} launches in {time.monotonic() - start:.0f} s", flush=True)
    sys.exit(bool(wrong))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="at least this long")
    parser.add_argument("--kernels", help="a library whose kernels replace those of the same names")
    options = parser.parse_args()
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=work, args=(index, options), daemon=True)
        for index in range(WALKERS + STORMERS)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + options.seconds + HANG_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    if failed := [process.exitcode for process in processes if process.exitcode != 0]:
        sys.exit(f"{len(failed)} processes failed, of which {failed.count(None)} hung")
    print("Every repeat gave the same bits.")


if __name__ == "__main__":
    main()

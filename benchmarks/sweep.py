"""Times configs on random layer shapes, for the cost model: python -m benchmarks.sweep FILE"""

import argparse
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from torchlass._contest import entrants, run_contest
from torchlass._cost_model import ranked
from torchlass._native import binding
from torchlass._planner import describe_device
from torchlass._problem import Device, Problem

from .workloads import Workload, load_workloads

WIDTHS = [256, 384, 512, 640, 768, 896, 1024, 1152, 1280, 1536, 1600, 2048, 2304, 2560, 3072, 3584, 4096, 5120, 7168, 8192]  # fmt: skip
EXPANSIONS = [1 / 8, 1 / 4, 1, 1, 1.25, 1.5, 2, 8 / 3, 3, 3.5, 4, 5.4]
MAX_FLOPS = 6e11


def random_workload(rng: random.Random) -> Workload:
    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    suite = rng.choices(["train", "prefill", "decode", "ragged"], [8, 9, 4, 1])[0]
    width = rng.choice(WIDTHS)
    other = max(1, round(width * rng.choice(EXPANSIONS) / 128)) * 128
    if suite == "train" and rng.random() < 0.12:
        other = rng.choice([8, 16, 32, 64, 128])  # A LoRA adapter.
    if suite == "ragged":
        other += rng.randrange(1, 8)
    n, k = rng.sample([width, other], 2)
    m = {
        "decode": log_uniform(1, 64),
        "prefill": rng.choice([log_uniform(65, 2048), 32 * log_uniform(3, 64)]),
        "train": rng.choice([2 ** rng.randrange(11, 16), 64 * log_uniform(32, 512)]),
        "ragged": log_uniform(8, 8192),
    }[suite]
    op = (
        rng.choice(["linear", "dgrad", "wgrad"])
        if suite in ("train", "ragged") or rng.random() < 0.15
        else "linear"
    )
    return Workload(suite, "random", op, "bf16", m, n, k)


def random_workloads(seed: int) -> Iterator[Workload]:
    """Never a row of the benchmark, so that those stay a test of the model."""
    rng = random.Random(seed)
    seen = {(row.op, row.m, row.n, row.k) for row in load_workloads()}
    while True:
        row = random_workload(rng)
        if row.flops <= MAX_FLOPS and (row.op, row.m, row.n, row.k) not in seen:
            seen.add((row.op, row.m, row.n, row.k))
            yield row


def time_configs(workload: Workload, device: Device, per_kernel: int, limit: int) -> dict[str, Any]:
    problem = Problem(*binding.matmul_problem(*workload.operand_sets(limit=1)[0]))
    configs = entrants(ranked(problem, device), per_kernel, limit)
    *laps, torch_lap = run_contest(problem, configs, lambda a, b: torch.mm(a[0], b[0]))
    return {
        "device": device,
        "suite": workload.suite,
        "problem": problem,
        "torch_us": round(torch_lap, 2),
        "us": {str(config): round(lap, 2) for config, lap in zip(configs, laps, strict=True)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON lines are appended to it")
    parser.add_argument("--shapes", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--per-kernel", type=int, default=1000, help="at most this many configs of each kernel"
    )
    parser.add_argument(
        "--configs", type=int, default=10000, help="at most this many configs for a shape"
    )
    options = parser.parse_args()

    device = describe_device(torch.cuda.current_device())
    workloads = random_workloads(options.seed)
    with options.file.open("a") as file:
        for _ in tqdm(range(options.shapes), unit="shape"):
            row = time_configs(next(workloads), device, options.per_kernel, options.configs)
            print(json.dumps(row), file=file, flush=True)


if __name__ == "__main__":
    main()

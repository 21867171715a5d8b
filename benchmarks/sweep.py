"""Times configs on random layer shapes, for the cost model: python -m benchmarks.sweep FILE"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from torchlass._plan.contest import entrants, run_contest
from torchlass._plan.cost_model import ranked
from torchlass._plan.planner import describe_device
from torchlass._plan.timing import GraphStopwatch
from torchlass._runtime.native import binding
from torchlass._spec.problem import Device, Problem

from .workloads import DTYPES, RANDOM_SUITES, Workload, random_workloads


def time_configs(workload: Workload, device: Device, options: argparse.Namespace) -> dict[str, Any]:
    workload.set_precision()
    problem = Problem(*binding.matmul_problem(*workload.operand_sets(limit=1)[0]))
    configs = entrants(
        ranked(problem, device, options.batch_invariant), options.per_kernel, options.configs
    )
    *laps, torch_lap = run_contest(
        problem, configs, GraphStopwatch(), lambda a, b: torch.mm(a[0], b[0].T), options.rounds
    )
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
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--per-kernel", type=int, default=1000, help="at most this many configs of each kernel"
    )
    parser.add_argument(
        "--configs", type=int, default=10000, help="at most this many configs for a shape"
    )
    parser.add_argument(
        "--rounds", type=int, default=30, help="of the final race; enough to reach the power limit"
    )
    parser.add_argument("--batch-invariant", action="store_true", help="only configs that are")
    parser.add_argument("--suites", nargs="+", choices=RANDOM_SUITES, default=RANDOM_SUITES)
    options = parser.parse_args()

    device = describe_device(torch.cuda.current_device())
    workloads = (
        w for w in random_workloads(options.seed, options.dtype) if w.suite in options.suites
    )
    with options.file.open("a") as file:
        for _ in tqdm(range(options.shapes), unit="shape"):
            row = time_configs(next(workloads), device, options)
            print(json.dumps(row), file=file, flush=True)


if __name__ == "__main__":
    main()

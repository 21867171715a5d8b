"""Times configs on drawn shapes, for the cost model: python -m benchmarks.sweep FILE.xz"""

import argparse
import itertools
import json
import random
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from torchlass._plan.contest import entrants, run_contest
from torchlass._plan.cost_model import ranked
from torchlass._plan.device import describe_device
from torchlass._plan.timing import GraphStopwatch
from torchlass._runtime.native import binding
from torchlass._spec.families import FAMILIES
from torchlass._spec.problem import Device, Problem

from .drawn import drawn_workloads
from .fit import open_sweep
from .workloads import DTYPES, RANDOM_SUITES, Workload, random_workloads

# The families that each of a layer's GEMMs may have, with their sources and outputs.
Families = dict[str, list[tuple[str, int, int]]]
FUSED = {
    "linear": [
        ("linears", 0, 1),
        ("float_linear", 1, 1),
        *(("activation", 0, outputs) for outputs in (1, 2)),
        *(("gated", 0, outputs) for outputs in (1, 3)),
    ],
    "dgrad": [
        ("products", 0, 1),
        ("activation_gradient", 1, 2),
        ("gated_gradient", 2, 3),
    ],
}
FP8 = {"linear": [(name, 0, 1) for name in ("fp8_rows", "fp8_fast", "fp8_squares", "fp8_squares")]}
# The model's favourites alone would never show it what it underrates.
OUTSIDERS = 0.25


def problem_of(workload: Workload, rng: random.Random, families: Families | None) -> Problem | None:
    workload.set_precision()
    problem = Problem(*binding.matmul_problem(*workload.operand_sets(limit=1)[0]))
    if families is None:
        return problem
    if workload.op not in families or workload.suite in ("lora", "narrow") or problem.n % 8:
        return None
    name, sources, outputs = rng.choice(families[workload.op])
    family, segments = FAMILIES[name], rng.randint(2, 4) if name == "products" else 1
    return problem._replace(
        family=name,
        k=problem.k + -problem.k % (64 * segments),
        segments=segments,
        activation="" if family.is_linear else "silu",
        float_output=name == "float_linear",
        sources=sources,
        outputs=outputs,
    )


def time_configs(
    problem: Problem, device: Device, rng: random.Random, options: argparse.Namespace
) -> dict[str, Any]:
    ranking = ranked(problem, device, options.batch_invariant)
    configs = entrants(ranking, options.per_kernel, round((1 - OUTSIDERS) * options.configs))
    others = [config for config in ranking[: 4 * options.configs] if config not in configs]
    configs += rng.sample(others, min(len(others), options.configs - len(configs)))
    rival = (lambda a, b: a @ b.mT) if problem.family == "linear" else None
    laps = [
        round(lap, 2)
        for lap in run_contest(problem, configs, GraphStopwatch(), rival, options.rounds)
    ]
    return {
        "device": device,
        "problem": problem,
        "torch_us": laps[-1] if rival else None,
        "us": {str(config): lap for config, lap in zip(configs, laps, strict=False)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON lines are appended; .xz compresses them")
    parser.add_argument("--shapes", type=int, default=400)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--per-kernel", type=int, default=3, help="favourites of each kernel")
    parser.add_argument("--configs", type=int, default=60, help="at most this many for a shape")
    parser.add_argument(
        "--rounds", type=int, default=30, help="of the final race; enough to reach the power limit"
    )
    parser.add_argument("--batch-invariant", action="store_true", help="only configs that are")
    for flag, families, text in ("--fused", FUSED, "a block's epilogues"), ("--fp8", FP8, "FP8"):
        parser.add_argument(
            flag, dest="families", action="store_const", const=families, help=f"with {text}"
        )
    parser.add_argument("--suites", nargs="+", choices=RANDOM_SUITES, help="random layers instead")
    options = parser.parse_args()
    if options.families and DTYPES[options.dtype].itemsize != 2:
        parser.error("--fused and --fp8 need a dtype of 16 bits")

    device, rng = describe_device(torch.cuda.current_device()), random.Random(options.seed)
    # The benchmark's seeds are numbers, so its shapes stay a test of the model.
    seed = f"sweep {options.seed}"
    workloads = drawn_workloads(seed, options.dtype)
    if options.suites:
        workloads = (w for w in random_workloads(seed, options.dtype) if w.suite in options.suites)
    problems = filter(None, (problem_of(w, rng, options.families) for w in workloads))
    with open_sweep(options.file, "at") as file:
        for problem in tqdm(itertools.islice(problems, options.shapes), total=options.shapes):
            print(json.dumps(time_configs(problem, device, rng, options)), file=file, flush=True)


if __name__ == "__main__":
    main()

"""Measures torchlass beside torch: python -m benchmarks.gemm [SUITE ...] [--json FILE]"""

import argparse
import itertools
import json
import random
import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import torchlass
from torchlass._plan.timing import time_calls

from .checking import check_product
from .drawn import drawn_workloads
from .experts import time_experts
from .fused import time_fused
from .loss import time_loss
from .profiling import gpu_events
from .scaled import time_fp8, time_packed
from .workloads import DTYPES, Workload, load_workloads, random_workloads

LOSS = 0.95
TIMERS = {"fused": time_fused, "loss": time_loss, "fp8": time_fp8}
TIMERS |= dict.fromkeys(["grouped", "moe", "skewed"], time_experts)
TIMERS |= dict.fromkeys(["int4", "int8", "int-prefill"], time_packed)


def measure_matmul(workload: Workload, kernel: str | None) -> tuple[float, float, str]:
    sets = workload.operand_sets()
    config = next(c for c in torchlass.configs(*sets[0]) if c.kernel == kernel) if kernel else None
    with torchlass.record() as calls:
        check_product(torchlass.matmul(*sets[0], config=config), *sets[0])
    sides: list[Callable[..., Any]] = [partial(torchlass.matmul, config=config), torch.matmul]
    if workload.suite == "ragged" and workload.name != "random":
        # The compiler pads such sizes.
        torch.compiler.reset()
        sides.append(torch.compile(torch.matmul, dynamic=False))
    torchlass_us, *peers = time_calls(
        [partial(lambda side, i: side(*sets[i % len(sets)]), side) for side in sides], len(sets)
    )
    detail = f"{workload.flops / torchlass_us / 1e6:3.0f} TFLOP/s, {calls[0].config}"
    return min(peers), torchlass_us, detail + f", eager {peers[0]:.1f}" * (len(peers) > 1)


def measure_fused(workload: Workload) -> tuple[float, float, str]:
    peers, torchlass_us = TIMERS[workload.suite](workload)
    return (
        min(peers.values()),
        torchlass_us,
        ", ".join(f"{peer} {us:.1f}" for peer, us in peers.items()),
    )


def measure(workload: Workload, kernel: str | None) -> dict[str, Any]:
    workload.set_precision()
    fused = workload.suite in TIMERS
    torch_us, torchlass_us, detail = (
        measure_fused(workload) if fused else measure_matmul(workload, kernel)
    )
    times = {"torch_us": round(torch_us, 2), "torchlass_us": round(torchlass_us, 2)}
    return asdict(workload) | times | {"ratio": round(torch_us / torchlass_us, 3), "detail": detail}


def peer_kernels(workload: Workload) -> list[str]:
    """cuBLAS's names give its tile, stages, cluster and split."""
    workload.set_precision()
    (operands,) = workload.operand_sets(limit=1)
    return [event.name() for event in gpu_events(lambda: torch.matmul(*operands))]


def print_table(rows: list[dict[str, Any]]) -> None:
    print(f"{'name':23}{'op':16}{'m':>6}{'n':>7}{'k':>7} torch us  ours us ratio")
    line = "{name:23}{op:16}{m:6}{n:7}{k:7}{torch_us:9.1f}{torchlass_us:9.1f}{ratio:6.2f}  {detail}"
    for row in rows:
        print(line.format_map(row), *row.get("peer_kernels", ()), sep="\n    against ")
    for suite in [*dict.fromkeys(row["suite"] for row in rows), "all"]:
        ratios = [row["ratio"] for row in rows if suite in (row["suite"], "all")]
        mean, losses = statistics.geometric_mean(ratios), sum(ratio < LOSS for ratio in ratios)
        print(
            f"{suite}: {len(ratios)} rows, geometric mean {mean:.3f}, {losses} under {LOSS}, "
            f"lowest {min(ratios):.3f}"
        )


def main() -> None:
    workloads = load_workloads()
    suites = list(dict.fromkeys(workload.suite for workload in workloads))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(suites)}")
    parser.add_argument("--kernel", choices=["hopper", "portable"], help="force it in plain GEMMs")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--random", type=int, metavar="N", help="N random layer shapes instead")
    instead.add_argument(
        "--drawn",
        type=int,
        nargs="?",
        const=300,
        metavar="N",
        help="N shapes of real models instead",
    )
    parser.add_argument("--seed", type=int, help="repeats a draw; by default each is new")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of random or drawn shapes")
    parser.add_argument("--batch-invariant", action="store_true", help="set it; forward rows only")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(suites):
        parser.error(f"no suite is named {', '.join(unknown)}; there are {', '.join(suites)}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")

    torchlass.set_flags(strict=True, batch_invariant=options.batch_invariant)
    if options.random:
        # No sweep has this seed, so the cost model has not been fitted to the draw.
        workloads = list(
            itertools.islice(random_workloads("benchmark", options.dtype), options.random)
        )
    if options.drawn:
        seed = random.randrange(10**6) if options.seed is None else options.seed
        print(f"Drawing with --seed {seed}")
        workloads = list(itertools.islice(drawn_workloads(seed, options.dtype), options.drawn))
    chosen = [w for w in workloads if not options.suites or w.suite in options.suites]
    if options.batch_invariant:
        chosen = [workload for workload in chosen if workload.op == "linear"]
    rows = [measure(workload, options.kernel) for workload in tqdm(chosen, unit="row")]
    # The profiler comes last, since it may slow what follows it.
    for workload, row in zip(chosen, rows, strict=True):
        if row["ratio"] < LOSS and workload.suite not in TIMERS:
            row["peer_kernels"] = peer_kernels(workload)
    print_table(rows)
    if options.json:
        report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": rows}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()

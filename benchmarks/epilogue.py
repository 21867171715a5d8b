"""A user's Epilogue beside the built-in that it imitates: python -m benchmarks.epilogue"""

import os
import tempfile
import time

import torchlass
from torchlass._plan.timing import time_calls

from .workloads import Workload

SILU = torchlass.Epilogue("return x * arch::reciprocal(1 + arch::exp2(-1.442695f * x));")


def compare(workload: Workload) -> None:
    sets = [(x, other.T) for x, other in workload.operand_sets()]
    bias = workload.normal(workload.n)
    calls = [
        lambda i, activation=activation: torchlass.linear(
            *sets[i % len(sets)], bias, activation=activation
        )
        for activation in ("silu", SILU)
    ]
    start = time.perf_counter()
    difference = (calls[0](0) - calls[1](0)).abs().max().item()
    seconds = time.perf_counter() - start
    built_in, custom = time_calls(calls, len(sets))
    print(
        f"{workload.m} x {workload.n} x {workload.k}: built-in {built_in:.1f} us, Epilogue "
        f"{custom:.1f} us, "
        f"largest difference {difference:.1g}, first call {seconds:.1f} s"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TORCH_EXTENSIONS_DIR"] = empty_cache
        for size in [(16384, 3072, 768), (8192, 4096, 4096), (8, 4096, 4096)]:
            compare(Workload("fused", "silu", "linear", "bf16", *size))


if __name__ == "__main__":
    main()

"""Large GEMMs while another stream's kernel, as NCCL's would, holds some SMs.

python -m benchmarks.busy_gpu [--held 8] [--json PATH]
"""

import argparse
import contextlib
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import torchlass
from torchlass._plan.timing import GraphStopwatch

from .checking import check_product

SHAPES = [(8192, 8192, 8192), (8192, 14336, 4096), (16384, 3072, 768), (16384, 768, 768)]
CONTESTANTS = {"torchlass": torchlass.linear, "cublas": torch.nn.functional.linear}
FLOPS_PER_GRAPH = 2e12
ROUNDS = 4
HOLD_LIMIT_SECONDS = 5

HOLDER = r"""
__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void hold(volatile int* sm_ids, volatile int* release, int* timed_out,
                                int limit_seconds) {
  int sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  sm_ids[blockIdx.x] = sm;
  __threadfence_system();
  const unsigned long long deadline = nanoseconds() + limit_seconds * 1000000000ull;
  while (*release == 0) {
    if (nanoseconds() > deadline) {
      *timed_out = 1;
      return;
    }
    __nanosleep(20000);
  }
}
"""


class Holder:
    """Blocks that each take all of an SM's shared memory, so no other block fits beside one."""

    def __init__(self, sms: int) -> None:
        self.stream = torch.cuda.Stream()
        self.sm_ids, self.release, self.timed_out = (
            torch.zeros(size, dtype=torch.int32, device="cuda") for size in (sms, 1, 1)
        )
        self.shared_bytes = torch.cuda.get_device_properties().shared_memory_per_block_optin
        self.kernel = torch.cuda._compile_kernel(HOLDER, "hold")
        self.kernel.set_shared_memory_config(self.shared_bytes)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self.sm_ids.fill_(-1)
        self.release.fill_(0)
        torch.cuda.synchronize()
        self.kernel(
            grid=(len(self.sm_ids), 1, 1),
            args=[self.sm_ids, self.release, self.timed_out, HOLD_LIMIT_SECONDS],
            shared_mem=self.shared_bytes,
            stream=self.stream,
        )
        try:
            deadline = time.monotonic() + HOLD_LIMIT_SECONDS
            while -1 in (ids := self.sm_ids.tolist()) and time.monotonic() < deadline:
                time.sleep(0.001)
            if -1 in ids or len(set(ids)) < len(ids):
                raise RuntimeError(f"the holder's blocks do not each have an SM: {ids}")
            yield
        finally:
            self.release.fill_(1)
            torch.cuda.synchronize()
        if self.timed_out.item():
            raise RuntimeError("the holder gave its SMs back before the GEMMs had ended")


def measure(m: int, n: int, k: int, holder: Holder) -> dict[str, Any]:
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(n, k, device="cuda", dtype=torch.bfloat16) * k**-0.5
    with torchlass.flags(strict=True), torchlass.record() as calls:
        undisturbed = torchlass.linear(x, weight)
    check_product(undisturbed, x, weight.T)
    with holder.holding():
        crowded = torchlass.linear(x, weight)
    if not torch.equal(crowded, undisturbed):
        raise AssertionError("torchlass gave another result on a busy GPU")

    torch.nn.functional.linear(x, weight)
    count = max(1, round(FLOPS_PER_GRAPH / (2 * m * n * k)))
    stopwatch = GraphStopwatch()
    graphs = [
        stopwatch.lap(lambda _, linear=linear: linear(x, weight), range(count))
        for linear in CONTESTANTS.values()
    ]
    free, busy = [], []
    for _ in range(ROUNDS):
        free.append(stopwatch.race(graphs, settle=10, rounds=20))
        with holder.holding():
            busy.append(stopwatch.race(graphs, settle=10, rounds=20))

    row: dict[str, Any] = {"m": m, "n": n, "k": k, "config": str(calls[0].config)}
    for index, name in enumerate(CONTESTANTS):
        for state, laps in (("free", free), ("busy", busy)):
            row[f"{name}_{state}_us"] = statistics.mean(lap[index] for lap in laps) / count
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held", type=int, default=8, help="SMs to hold")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    sms = torch.cuda.get_device_properties().multi_processor_count
    if not 0 < options.held < sms:
        parser.error(f"--held must be from 1 to {sms - 1}")

    device = torch.cuda.get_device_name()
    print(f"{device}: {options.held} of {sms} SMs held, which at a fixed clock would cost", end=" ")
    print(f"{sms / (sms - options.held) - 1:.1%}")
    holder, rows = Holder(options.held), []
    for m, n, k in SHAPES:
        rows.append(row := measure(m, n, k, holder))
        print(f"{m} x {n} x {k}  ({row['config']})")
        for name in CONTESTANTS:
            free, busy = row[f"{name}_free_us"], row[f"{name}_busy_us"]
            print(f"  {name:10} free {free:7.1f} us  busy {busy:7.1f} us  {busy / free - 1:+.1%}")
    if options.json:
        report = {"device": device, "held": options.held, "rows": rows}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()

"""Runs compute-sanitizer over every kernel on the menu: python -m tests.tools.sanitize"""

import argparse
import concurrent.futures
import itertools
import os
import subprocess
import sys

TOOLS = ["memcheck", "synccheck", "racecheck"]
SECONDS = 900


def run(tool, only, shard, shards):
    command = [
        *["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"],
        *["--kernel-name", "kns=torchlass"],
        *[sys.executable, "-m", "tests.tools.every_kernel", tool, only, str(shard), str(shards)],
    ]
    # Inside the caching allocator's blocks, memcheck could not see a tensor's end.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    print(f"{tool}, shard {shard} of {shards}", flush=True)
    return subprocess.run(command, env=environment, timeout=SECONDS).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--only", choices=["all", "hopper", "portable"], default="all")
    parser.add_argument("--shards", type=int, default=5, help="processes for each tool")
    options = parser.parse_args()
    jobs = list(itertools.product(options.tools, [options.only], range(options.shards)))
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        failed = sum(code != 0 for code in pool.map(lambda job: run(*job, options.shards), jobs))
    sys.exit(f"{failed} of {len(jobs)} runs were not clean" if failed else 0)


if __name__ == "__main__":
    main()

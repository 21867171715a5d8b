"""Runs compute-sanitizer over every kernel: python -m tests.tools.sanitize [TOOL ...]"""

import concurrent.futures
import os
import subprocess
import sys

TOOLS = ["memcheck", "synccheck", "racecheck"]
SHARDS = 5
SECONDS = 900


def run(tool, shard):
    command = [
        *["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"],
        *["--kernel-name", "kns=torchlass"],
        *[sys.executable, "-m", "tests.tools.every_kernel", str(shard), str(SHARDS)],
    ]
    # Inside the caching allocator's blocks, memcheck could not see a tensor's end.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=SECONDS)
    print(f"{tool}, shard {shard}:\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode


def main():
    jobs = [(tool, shard) for tool in sys.argv[1:] or TOOLS for shard in range(SHARDS)]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        failed = sum(code != 0 for code in pool.map(lambda job: run(*job), jobs))
    sys.exit(f"{failed} of {len(jobs)} runs were not clean" if failed else 0)


if __name__ == "__main__":
    main()

"""Compiles for the described cards that the build left out: python -m tests.tools.spills

It fails if ptxas spills a register for any of them. It takes the sources that `make build`
generated, and compiles only their device code.
"""

import concurrent.futures
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from torchlass._build.toolkit import (
    NVCC_FLAGS,
    find_toolkit,
    get_include,
    target_flags,
)
from torchlass._runtime.native import architectures

from ..support.cards import CARDS

BUILD = Path(__file__).parents[2] / "build"
_KERNEL = re.compile(r"Compiling entry function '(\w+)' for '(\w+)'(.*?)Used \d+ reg", re.DOTALL)
_SPILL = re.compile(r"[1-9]\d* bytes spill \w+")


def report_of(source, targets):
    """What ptxas says, with the flags of an install on those cards."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"-I{get_include()}", *NVCC_FLAGS, *target_flags("portable", targets)]
        command = [find_toolkit() / "bin" / "nvcc", *flags, "--fatbin", source]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return run.stderr


def main():
    targets = tuple(sorted({"{}{}".format(*card.capability) for card in CARDS} - {*architectures}))
    if not targets:
        return print("The build has code for every card.")
    sources = [path for path in BUILD.glob("temp*/*.cu") if not path.name.startswith("hopper")]
    if not sources:
        sys.exit(f"{BUILD} has no sources; run `make build` first")
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        report = "".join(pool.map(lambda source: report_of(source, targets), sources))
    kernels = _KERNEL.findall(report)
    if {target for _, target, _ in kernels} != {f"sm_{target}" for target in targets}:
        sys.exit(f"ptxas did not report on each of {targets}:\n{report}")
    for name, target, lines in kernels:
        if spills := _SPILL.findall(lines):
            print(f"{target}: {', '.join(spills)} in {name}")
    # A function that is not inlined has a report of its own.
    if _SPILL.search(report):
        sys.exit("ptxas spilled registers")
    print(f"{len(kernels)} kernels compiled for {', '.join(targets)} with no spill")


if __name__ == "__main__":
    main()

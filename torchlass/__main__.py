"""The command line."""

import argparse

import torch

from ._cli.bench import benchmark_layer
from ._cli.check import Check
from ._cli.info import describe_installation
from ._spec.dtypes import DTYPES


def size(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torchlass")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print what a bug report needs")
    commands.add_parser("check", help="test the kernels on this GPU, and race torch")
    bench = commands.add_parser("bench", help="time one linear layer beside torch")
    bench.add_argument("m", metavar="M", type=size, help="tokens")
    bench.add_argument("n", metavar="N", type=size, help="output features")
    bench.add_argument("k", metavar="K", type=size, help="input features")
    bench.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="default: %(default)s")
    options = parser.parse_args()

    if options.command == "info":
        print(describe_installation())
        return
    if not torch.cuda.is_available():
        parser.exit(1, f"torchlass: {options.command} needs a GPU, but torch finds none\n")
    try:
        if options.command == "bench":
            print(benchmark_layer(options.m, options.n, options.k, options.dtype))
            return
        print(describe_installation(), end="\n\n")
        for line in (check := Check()):
            print(line, flush=True)
        if check.failures:
            parser.exit(1, f"torchlass: {check.failures} results are wrong; please report this\n")
    except RuntimeError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()

"""The arguments that the benchmarks of whole models share."""

import argparse
from collections.abc import Collection

from .model_zoo import DEVICE


def parse_with_names(
    parser: argparse.ArgumentParser, kind: str, known: Collection[str]
) -> argparse.Namespace:
    """Adds `names`, which are all the known ones unless some are given, and `tiny`."""
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which need no GPU")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no {kind} is named {', '.join(unknown)}; choose from {', '.join(known)}")
    if DEVICE != "cuda" and not options.tiny:
        parser.error("the full sizes need a GPU; --tiny runs without one")
    options.names = options.names or list(known)
    return options

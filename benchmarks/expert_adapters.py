"""A converted mixture of experts with LoRA on every layer, beside LoRA on attention alone.

python -m benchmarks.expert_adapters [--tiny] [NAME ...]
"""

import argparse
import statistics

from .model_sides import Contest
from .model_zoo import MODELS, Entry, shrunk, sizes_of
from .options import parse_with_names

_QWEN3 = shrunk(MODELS["qwen3_moe"], layers=3)
_SMALL_MIXTRAL = sizes_of(2, 4096, 3584, (32, 8), 32000, tie_word_embeddings=False)
ENTRIES = {
    "qwen3_moe": _QWEN3,
    "qwen3_moe_short": _QWEN3._replace(batch=(2, 2048)),
    "small_mixtral": Entry("mixtral", _SMALL_MIXTRAL),
}
TARGETS = {"attention": ["q_proj", "k_proj", "v_proj", "o_proj"], "all-linear": "all-linear"}
ROUNDS, STEPS = 3, 5


def race(entry: Entry) -> list[float]:
    """Milliseconds a step, for each choice of targets."""
    contests = [
        Contest(entry._replace(lora={"r": 16, "target_modules": targets}))
        for targets in TARGETS.values()
    ]
    with contests[0].side("torchlass") as first, contests[1].side("torchlass") as second:
        sides = list(zip(contests, (first, second), strict=True))
        laps = [[contest.lap(step, STEPS)[0] for contest, step in sides] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*laps, strict=True)]


def main() -> None:
    options = parse_with_names(argparse.ArgumentParser(description=__doc__), "model", ENTRIES)
    print(f"{'Milliseconds a step':22}" + "".join(f"{name:>12}" for name in [*TARGETS, "ratio"]))
    for name in options.names:
        attention, every = race(shrunk(ENTRIES[name], tiny=True) if options.tiny else ENTRIES[name])
        print(f"{name:22}{attention:12.2f}{every:12.2f}{every / attention:12.2f}", flush=True)


if __name__ == "__main__":
    main()

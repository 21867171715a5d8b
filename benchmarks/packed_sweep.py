"""Times every way to multiply by a packed weight: python -m benchmarks.packed_sweep FILE

With --fit it reads such a file instead, and fits the packed kernels' costs, which needs no GPU.
"""

import argparse
import itertools
import json
import math
import random
import statistics
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchlass
from torchlass._ops.block.linears import frozen_linear
from torchlass._plan import cost_model, packed_costs
from torchlass._plan.candidates import find_tiling
from torchlass._plan.device import describe_device
from torchlass._plan.timing import ROTATION_BYTES, GraphStopwatch
from torchlass._runtime.activations import activated
from torchlass._spec.config import parse_config
from torchlass._spec.dtypes import DTYPES
from torchlass._spec.problem import Device, Problem
from torchlass._weights.few_rows import fits_few_bits
from torchlass._weights.format import Layer
from torchlass._weights.packed import PackedWeight
from torchlass._weights.packed_format import PACKED, few_rows_gemm, packed_gemm

from .drawn import MODELS
from .fit import open_sweep, read_sweeps

GROUP, MOST_VALUES, MOST_SETS = 128, 2**29, 48
# The configs that are timed: each kernel's best by the stored costs, and the best of all.
OF_EACH_KERNEL, OF_ALL = 2, 8
# A race of many rows has to last until the GPU is at its power limit.
MANY_ROWS, LONG_RACE_MICROSECONDS = 256, 100e3

# Rows, outputs, inputs, and whether there are two weights and a gate.
Shape = tuple[int, int, int, bool]


def drawn_shapes(seed: int, least_rows: int, most_rows: int) -> Iterator[Shape]:
    draw = random.Random(seed)
    models = [model for model in MODELS.values() if model.width >= 1024]
    while True:
        name, (n, k) = draw.choice(list(draw.choice(models).layers().items()))
        m = round(math.exp(draw.uniform(math.log(least_rows), math.log(most_rows))))
        if name != "head" and k % GROUP == 0:
            yield m, n, k, name == "up" and m <= 128 and draw.random() < 0.6


@cache
def _values() -> Tensor:
    return torch.randn(MOST_VALUES, device="cuda", dtype=torch.bfloat16)


@cache
def _rounded(bits: int) -> tuple[Tensor, Tensor]:
    groups = _values().view(-1, GROUP)
    scales = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    weight = PackedWeight.from_signed((groups / scales).round().char(), scales, None, bits)
    return weight.values.flatten(), scales.flatten()


def weight_sets(n: int, k: int, bits: int, count: int = 1) -> list[list[Any]]:
    """Sets of `count` weights, which are cut from one store and together overflow L2."""
    sets = math.ceil(ROTATION_BYTES * 8 / (count * n * k * bits))
    total = count * min(sets, MOST_SETS, MOST_VALUES // (count * n * k))

    def cut(store: Tensor, cols: int) -> Tensor:
        return store[: total * n * cols].view(total, n, cols)

    weights: list[Any] = [*cut(_values(), k)]
    if bits < 16:
        words, scales = _rounded(bits)
        parts = zip(cut(words, k * bits // 32), cut(scales, k // GROUP), strict=True)
        weights = [Layer(PackedWeight(*part, None, bits, k)) for part in parts]
    return [weights[i : i + count] for i in range(0, total, count)]


def race(
    sides: dict[str, tuple[Callable[[Any], Any], list[Any]]], is_long: bool = False
) -> dict[str, float]:
    """Microseconds for each function, which is called with each of its sets in turn."""
    stopwatch, laps, counts = GraphStopwatch(), [], []
    for side, sets in sides.values():
        side(sets[0])
        counts.append(len(sets) * math.ceil((2 if is_long else 12) / len(sets)))
        call = partial(lambda side, sets, i: side(sets[i % len(sets)]), side, sets)
        laps.append(stopwatch.lap(call, range(counts[-1])))
    times = stopwatch.race(laps, 1, 2)
    if is_long:
        rounds = max(2, round(LONG_RACE_MICROSECONDS / sum(times)))
        times = stopwatch.race(laps, rounds // 2, rounds)
    return {name: round(t / n, 2) for name, t, n in zip(sides, times, counts, strict=True)}


def _ways(x: Tensor, problem: Problem, device: Device) -> dict[str, Callable[[Any], Any]]:
    is_gated, ranked = problem.family != "packed", cost_model.ranked(problem, device)
    ranked = [config for config in ranked if config.kernel == ranked[0].kernel]
    activation, configs = "silu" * is_gated, ranked[:OF_ALL]
    for tile in {config.tile for config in ranked if config.tile[0] <= 2 * max(problem.m, 16)}:
        if 4 * tile[0] >= min(problem.m, 512):
            configs += [config for config in ranked if config.tile == tile][:OF_EACH_KERNEL]
    ways: dict[str, Callable[[Any], Any]] = {
        text: partial(packed_gemm, problem.family, x, config=text, activation=activation)
        for text in map(str, configs)
    }
    if fits_few_bits(x, ()):
        ways["few rows"] = partial(few_rows_gemm, x, activation=activation)
    if is_gated:
        ways["apart"] = lambda layers: activated("silu", packed_gemm("packed", x, layers, ""))
        return ways
    if problem.m >= 4 * MANY_ROWS:
        ways["unpacked"] = lambda layers: torchlass.linear(x, layers[0].weight.decoded(x.dtype))
    return ways | {"chosen": lambda layers: frozen_linear(x, PACKED, layers[0])}


@torch.no_grad()
def measure(shape: Shape) -> dict[str, Any]:
    m, n, k, is_gated = shape
    family, device = "packed_gated" if is_gated else "packed", describe_device(0)
    problem = Problem(DTYPES.index("bfloat16"), 1, m, n, k, family=family, outputs=1)
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    dense = weight_sets(n * (1 + is_gated), k, 16)
    record: dict[str, Any] = {"device": device, "problem": problem}
    for bits in (4, 8):
        sets = weight_sets(n, k, bits, 1 + is_gated)
        sides = {name: (way, sets) for name, way in _ways(x, problem, device).items()}
        sides["cuBLAS"] = lambda weights: x @ weights[0].T, dense
        record[f"int{bits}"] = race(sides, m >= MANY_ROWS)
    return record


def summary(record: dict[str, Any]) -> str:
    problem = Problem(*record["problem"])
    text = f"{problem.m:5} x {problem.n:5} x {problem.k:5}"
    for name in ("int4", "int8"):
        times = dict(record[name])
        peer, chosen = times.pop("cuBLAS"), times.pop("chosen", math.nan)
        best = min(times, key=times.__getitem__)
        text += f"  {name} {chosen:.1f} us ({peer / chosen:.2f}), best {times[best]:.1f} by {best}"
    return text


def _samples(record: dict[str, Any]) -> tuple[Problem, Device, dict[Any, float]]:
    """A problem does not say how many bits its weight has, so a config gets its mean time."""
    problem, device = Problem(*record["problem"]), Device(*record["device"])
    texts = [text for text in record["int4"] if text.startswith("hopper")]
    times = {parse_config(t): math.sqrt(record["int4"][t] * record["int8"][t]) for t in texts}
    return problem, device, {c: t for c, t in times.items() if find_tiling(c, problem.family)}


def regrets(records: list[dict[str, Any]]) -> list[float]:
    """How much slower than the best timed config the stored costs' pick among those is."""
    found = []
    for problem, device, times in map(_samples, records):
        if times:
            pick = [*times][packed_costs.times_of([*times], problem, device).argmin()]
            found.append(times[pick] / min(times.values()) - 1)
    return found


def fit(records: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Each kernel's costs. A new kernel needs a first guess among the stored ones."""
    stored = packed_costs.stored_costs()
    rows = [
        (
            [*stored].index(packed_costs.kernel_of(config)),
            packed_costs.count_work(config, problem, device),
            math.log(time),
            # What matters is the order of the configs that come near to winning.
            (min(times.values()) / time) ** 3,
        )
        for problem, device, times in map(_samples, records)
        for config, time in times.items()
    ]
    kernels, counts, log_times, weights = map(torch.tensor, zip(*rows, strict=True))
    start = torch.tensor([*stored.values()], dtype=torch.float64).log()
    logs = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([logs], max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> Any:
        optimizer.zero_grad()
        errors = packed_costs.estimate(logs.exp()[kernels], counts).log() - log_times
        total = (weights * (errors**2 + 0.02**2).sqrt()).sum() + 0.02 * (
            logs - start
        ).square().sum()
        total.backward()
        return total

    optimizer.step(loss)  # type: ignore[no-untyped-call]
    rounded = [[float(f"{cost:.3g}") for cost in row] for row in logs.exp().tolist()]
    return dict(zip(stored, rounded, strict=True))


def store(costs: dict[str, list[float]]) -> None:
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in costs.items())
    terms = json.dumps(packed_costs.TERMS)
    packed_costs.COSTS_FILE.write_text(f'{{"terms": {terms},\n "kernels": {{\n{rows}}}}}\n')
    packed_costs.stored_costs.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON lines, compressed if it ends in .xz")
    parser.add_argument("--fit", action="store_true", help="and overwrite the stored costs")
    parser.add_argument("--shapes", type=int, default=300, help="how many to draw from real models")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--layer", type=int, nargs=2, metavar=("N", "K"), help="this one instead, at 1 to 128 rows"
    )
    options = parser.parse_args()
    if options.fit:
        records = read_sweeps([options.file])
        store(fit(records))
        found = regrets(records)
        print(
            f"Behind the best: {statistics.mean(found):.1%} on average, {max(found):.1%} at worst"
        )
        return
    if not torch.cuda.is_available():
        parser.error("the sweep needs a GPU")
    shapes = list(itertools.islice(drawn_shapes(options.seed, 1, 4096), options.shapes))
    if options.layer:
        shapes = [(m, options.layer[0], options.layer[1], False) for m in range(1, 129)]
    with open_sweep(options.file, "wt") as file:
        for record in map(measure, shapes):
            print(json.dumps(record), file=file)
            print(summary(record))


if __name__ == "__main__":
    main()

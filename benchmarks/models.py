"""Whole models, stock against converted: time and peak memory.

python -m benchmarks.models [--compile] [--json PATH] [NAME ...]
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchlass

from .model_zoo import DEVICE, MODELS, build

SIDES = ("stock", "converted")
# bfloat16 gradients from two correct implementations differ by a few percent.
LARGEST_DIFFERENCE = 0.1


class CompiledButNotRun(Exception):
    pass


def synchronise() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class Side:
    """One model, stock or converted."""

    def __init__(self, name: str, side: str, compiled: bool, tiny: bool) -> None:
        torch.manual_seed(0)
        self.model, self.inputs = build(name, tiny)
        self.generates, self.compiled, self.may_run = name == "generate", compiled, False
        if side == "converted":
            torchlass.convert(self.model, keep_logits=not name.endswith("_no_logits"))
        self.forward: Callable[..., Any] = self.model
        if compiled:
            self.compile()

    def compile(self) -> None:
        """Stops short of a training step, since all the models' steps at once would not fit."""
        if self.generates:
            # With a static cache, transformers compiles the decoding step and uses CUDA graphs.
            self.inputs["cache_implementation"] = "static"
            self.step()
            return

        def inductor(graph: Any, example_inputs: list[Tensor]) -> Callable[..., Any]:
            function = torch._dynamo.lookup_backend("inductor")(graph, example_inputs)

            def run(*arguments: Any) -> Any:
                if not self.may_run:
                    raise CompiledButNotRun
                return function(*arguments)

            return run

        self.forward = torch.compile(self.model, backend=inductor)
        torch._functorch.config.force_non_lazy_backward_lowering = True
        with contextlib.suppress(CompiledButNotRun):
            self.step()
        self.may_run = True
        self.release_memory()

    def release_memory(self) -> None:
        self.model.zero_grad()
        # Compiled sides are separate processes, which cannot use each other's cached blocks.
        if self.compiled:
            torch.cuda.empty_cache()

    def step(self) -> None:
        self.model.zero_grad()
        with torchlass.flags(strict=DEVICE == "cuda"):
            if self.generates:
                self.model.generate(**self.inputs)
            elif "images" in self.inputs:
                logits = self.forward(self.inputs["images"])
                torch.nn.functional.cross_entropy(logits, self.inputs["labels"]).backward()
            else:
                self.forward(**self.inputs).loss.backward()

    def evidence(self) -> np.ndarray:
        """Values that the two sides must agree on: logits, or a part of every gradient."""
        torch.manual_seed(1)
        self.step()
        if self.generates:
            with torch.no_grad():
                values = self.model(self.inputs["input_ids"]).logits[0, -1]
        else:
            grads = [p.grad for p in self.model.parameters() if p.grad is not None]
            values = torch.cat([grad.flatten()[-4096:] for grad in grads])
        self.release_memory()
        return values.float().cpu().numpy()

    def lap(self, steps: int) -> tuple[float, float]:
        """Milliseconds per step, and the peak gigabytes of the weights and a step's tensors."""
        self.step()
        self.model.zero_grad()
        synchronise()
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        synchronise()
        milliseconds = (time.perf_counter() - start) * 1000 / steps
        weights = sum(parameter.nbytes for parameter in self.model.parameters())
        peak = torch.cuda.max_memory_allocated() - resident + weights
        self.release_memory()
        return milliseconds, peak / 1e9


_workers_side: list[Side] = []


def _start_in_worker(*arguments: Any) -> None:
    _workers_side.append(Side(*arguments))


def _call_in_worker(method: str, *arguments: Any) -> Any:
    return getattr(_workers_side[0], method)(*arguments)


class RemoteSide:
    """A `Side` in its own process, so that all can compile at once."""

    def __init__(self, *arguments: Any) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started: Future[None] = self.process.submit(_start_in_worker, *arguments)

    def evidence(self) -> np.ndarray:
        self.started.result()
        return self.process.submit(_call_in_worker, "evidence").result()

    def lap(self, steps: int) -> tuple[float, float]:
        return self.process.submit(_call_in_worker, "lap", steps).result()


def race(
    name: str, sides: list[Side] | list[RemoteSide], rounds: int, steps: int
) -> dict[str, Any]:
    stock, converted = (side.evidence() for side in sides)
    difference = float(np.linalg.norm(converted - stock) / np.linalg.norm(stock))
    row: dict[str, Any] = {"model": name, "difference": difference}
    laps: list[list[tuple[float, float]]] = [[], []]
    for number in range(rounds):
        for index in (0, 1) if number % 2 == 0 else (1, 0):
            laps[index].append(sides[index].lap(steps))
    for side, own in zip(SIDES, laps, strict=True):
        row[f"{side}_laps_ms"] = [milliseconds for milliseconds, _ in own]
        row[f"{side}_ms"] = statistics.median(row[f"{side}_laps_ms"])
        row[f"{side}_gb"] = max(gigabytes for _, gigabytes in own)
    row["speedup"] = row["stock_ms"] / row["converted_ms"]
    return row


def describe(row: dict[str, Any]) -> str:
    return (
        "{model:15} {stock_ms:8.1f} {converted_ms:12.1f} {speedup:8.3f} {stock_gb:9.3f} "
        "{converted_gb:13.3f} {difference:11.1e}"
    ).format(**row)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--compile", action="store_true", help="torch.compile on both sides")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--rounds", type=int, default=4, help="laps for each side")
    parser.add_argument("--steps", type=int, default=4, help="timed steps in a lap")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which need no GPU")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"no model is named {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    if DEVICE != "cuda" and not options.tiny:
        parser.error("the full sizes need a GPU; --tiny runs without one")
    options.names = list(dict.fromkeys(options.names or MODELS))
    return options


def compile_all(names: list[str], tiny: bool) -> dict[str, list[RemoteSide]]:
    # The processes already fill the cores.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    start = time.perf_counter()
    remote = {name: [RemoteSide(name, side, True, tiny) for side in SIDES] for name in names}
    for name, sides in remote.items():
        for side in sides:
            side.started.exception()
        print(f"{name} was compiled by {time.perf_counter() - start:.0f} s", flush=True)
    return remote


def main() -> None:
    options = parse_arguments()
    remote = compile_all(options.names, options.tiny) if options.compile else {}
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    report = {"device": device, "torch": torch.__version__, "compile": options.compile, "rows": []}
    print(f"{device}, torch {torch.__version__}, {'compiled' if options.compile else 'eager'}")
    print("model           stock ms converted ms  speedup  stock GB  converted GB  difference")

    failed = []
    for name in options.names:
        try:
            sides = remote.get(name) or [Side(name, side, False, options.tiny) for side in SIDES]
            row = race(name, sides, options.rounds, options.steps)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        finally:
            sides = []
            for worker in remote.get(name, []):
                worker.process.shutdown()
            torch.cuda.empty_cache()
        print(describe(row), flush=True)
        if not row["difference"] <= LARGEST_DIFFERENCE:
            failed.append(name)
        report["rows"].append(row)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
    if failed:
        raise SystemExit(f"These failed, or the two sides disagree: {', '.join(failed)}")


if __name__ == "__main__":
    main()

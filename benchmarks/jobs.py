"""Fine-tuning as people run it: a few padded rows at a time, with accumulation.

python -m benchmarks.jobs [--sides SIDE ...] [--card NAME] [--json PATH] [NAME ...]

Both converted sides have keep_logits=False. With --card, each runs again with the launches that
this card would get. Those show its launches and its host time, and nothing of its speed.
"""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchlass
from tests.support.cards import BY_NAME, planning_for

from .flat import FLAT_ATTENTION, flattened
from .model_builders import build
from .model_sides import compiled_blocks, synchronise
from .model_zoo import DEVICE, MODELS, Entry, shrunk, sizes_of
from .options import parse_with_names
from .profiling import gpu_milliseconds
from .reports import write_row

STEPS, MICRO_BATCHES, LONGEST = 2, 4, 2048
CONVERTED_SIDES = "converted", "skip_padding"
SIDES = "stock", "compiled_flat", *CONVERTED_SIDES
# From the first side's, as shares.
_MOST_DIFFERENCES = {"loss": 0.002, "norm": 0.05}
Batch = dict[str, Any]


class Job(NamedTuple):
    model: Entry
    rows: int
    median_length: int

    def tiny(self) -> "Job":
        return Job(shrunk(self.model, tiny=True), self.rows, 8)


_LORA = MODELS["llama_8b_lora"].lora
_DROPPING = {**(_LORA or {}), "lora_dropout": 0.05}
_QWEN2_3B = Entry("qwen2", sizes_of(36, 2048, 11008, (16, 2), 151936), lora=_LORA)
JOBS = {
    "qwen2_3b_lora": Job(_QWEN2_3B, 2, 250),
    "qwen2_3b_qlora": Job(_QWEN2_3B._replace(in_nf4=True), 2, 250),
    "qwen3": Job(MODELS["qwen3"], 4, 250),
    "llama_8b_lora": Job(MODELS["llama_8b_lora"], 4, 400),
    "llama_1b": Job(MODELS["llama_1b"], 8, 400),
    "llama_3b_dropout": Job(
        Entry("llama", sizes_of(28, 3072, 8192, (24, 8), 128256), lora=_DROPPING), 1, 450
    ),
}


def draw_lengths(rows: int, median: int) -> Tensor:
    """A column of log-normal ones."""
    return (median * (0.8 * torch.randn(rows, 1)).exp()).clamp(4, LONGEST).long()


def draw_batch(job: Job, vocabulary: int) -> Batch:
    """10 to 70% of each row is a prompt."""
    lengths = draw_lengths(job.rows, job.median_length)
    positions = torch.arange(int(lengths.max()))
    mask, is_prompt = (
        positions < lengths,
        positions < lengths * (0.1 + 0.6 * torch.rand(job.rows, 1)),
    )
    ids = torch.randint(3, vocabulary, mask.shape) * mask
    labels = ids.masked_fill(is_prompt | ~mask, -100)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


class Training:
    """The sides take turns on the same weights, which a learning rate of 0 leaves as they are."""

    def __init__(self, job: Job, seed: int) -> None:
        self.model = build(job.model)[0]
        self.inner = self.model.get_base_model() if job.model.lora else self.model
        if job.model.lora:
            self.inner.gradient_checkpointing_enable({"use_reentrant": False})
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=0.0, fused=True)
        torch.manual_seed(seed)
        vocabulary = self.inner.config.vocab_size
        self.batches = [draw_batch(job, vocabulary) for _ in range(STEPS * MICRO_BATCHES)]

    @contextlib.contextmanager
    def side(self, side: str, card: str | None) -> Iterator[Callable[[], Tensor]]:
        batches = self.batches
        with contextlib.ExitStack() as undo:
            if card:
                undo.enter_context(planning_for(BY_NAME[card]))
            if side == "compiled_flat":
                batches = [flattened(batch) for batch in batches]
                self.inner.set_attn_implementation(FLAT_ATTENTION)
                undo.callback(self.inner.set_attn_implementation, "sdpa")
                undo.enter_context(compiled_blocks(self.inner, dynamic=True, with_loss=True))
            elif side in CONVERTED_SIDES:
                torchlass.convert(
                    self.model, keep_logits=False, skip_padding=side == "skip_padding"
                )
                undo.callback(torchlass.revert, self.model)
            yield lambda: self.run(batches)

    def run(self, batches: list[Batch]) -> Tensor:
        """Returns the mean loss, and the last step's norm of the gradients."""
        losses = []
        for start in range(0, len(batches), MICRO_BATCHES):
            for batch in batches[start : start + MICRO_BATCHES]:
                loss = self.model(**batch).loss
                (loss / MICRO_BATCHES).backward()
                losses.append(loss.detach())
            norm = torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return torch.stack([torch.stack(losses).mean(), norm.float()])


def measure(run: Callable[[], Tensor], laps: int) -> dict[str, Any]:
    times, host_times = [], []
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for _ in range(1 + laps):
        synchronise()
        start = time.perf_counter()
        results = run()
        # This includes any wait for the device, so it is the host's own only if the GPU has slack.
        host_times.append(1000 * (time.perf_counter() - start))
        loss, norm = results.tolist()
        times.append(1000 * (time.perf_counter() - start))
    found = {"first_ms": times[0], "ms": min(times[1:]), "loss": loss, "norm": norm}
    found["host_ms"] = min(host_times[1:])
    if DEVICE != "cuda":
        return found | {"busy": 0.0, "launches": 0, "gib": 0.0}
    working, launches = gpu_milliseconds(run)
    busy, gib = working / found["ms"], torch.cuda.max_memory_allocated() / 2**30
    return found | {"busy": busy, "launches": launches, "gib": gib}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--card", choices=BY_NAME, help="to plan the converted sides for, too")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--laps", type=int, default=2, help="after the first")
    parser.add_argument("--seed", type=int, default=0, help="of the rows' lengths")
    options = parse_with_names(parser, "job", JOBS)
    if options.laps < 1:
        parser.error("--laps must be at least 1")
    if DEVICE != "cuda":
        options.sides = [side for side in options.sides if side != "compiled_flat"]
    return options


def main() -> None:
    options = parse_arguments()
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{device}, torch {torch.__version__}")
    times = f"{'ms':>8}{'host ms':>9}{'first lap':>11}"
    print(f"{'':40}{times}{'GPU busy':>10}{'launches':>10}{'GiB':>7}{'loss':>9}")
    runs: dict[str, tuple[str, str | None]] = {}
    for side in options.sides:
        runs[side] = side, None
        if options.card and side in CONVERTED_SIDES:
            runs[f"{side}, {options.card}"] = side, options.card
    failed = []
    for name in options.names:
        job = JOBS[name].tiny() if options.tiny else JOBS[name]
        training, row = Training(job, options.seed), {}
        for label, (side, card) in runs.items():
            with training.side(side, card) as run:
                row[label] = found = measure(run, options.laps)
            line = "{ms:8.0f}{host_ms:9.0f}{first_ms:11.0f}"
            line += "{busy:10.0%}{launches:10}{gib:7.1f}{loss:9.4f}"
            print(f"{name:18}{label:22}{line.format(**found)}", flush=True)
            first = row[options.sides[0]]
            if not all(
                abs(found[x] / first[x] - 1) < most for x, most in _MOST_DIFFERENCES.items()
            ):
                failed.append(f"{name} ({label})")
            if options.json:
                write_row(options.json, "jobs", name, row)
        del training, run
        torch.compiler.reset()
    if failed:
        raise SystemExit(f"These disagree with the first side: {', '.join(failed)}")


if __name__ == "__main__":
    main()

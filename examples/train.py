"""Trains a small Llama, stock and converted, and compares time, memory and loss.

python -m examples.train [--steps 200] [--plot losses.png]
"""

import argparse
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import torchlass

WARMUP_STEPS = 20


class Run(NamedTuple):
    losses: list[float]
    milliseconds: float
    # torch does not count the CPU's.
    peak_gib: float | None


def small_llama(device: str) -> Any:
    layers, width = (6, 512) if device == "cuda" else (2, 64)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config).to(device)


def train(model: nn.Module, batches: Tensor) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4, fused=True)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=WARMUP_STEPS)
    if batches.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, enabled=batch.is_cuda):
            loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        warmup.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**30 if batches.is_cuda else None
    return Run(losses, 1000 * statistics.median(seconds), peak)


def train_both(steps: int, device: str) -> tuple[Run, Run]:
    batch, length = (64, 512) if device == "cuda" else (8, 32)
    # The text is Python's own language reference, a byte to a token.
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    windows = text.unfold(0, length, 1)
    torch.manual_seed(0)
    batches = windows[torch.randint(len(windows), (steps, batch), device=device)]
    stock = train(small_llama(device), batches)
    model = torchlass.convert(small_llama(device))
    with torch.autocast("cuda", torch.bfloat16, enabled=batches.is_cuda):
        print(f"{torchlass.explain(model)}\n")
    return stock, train(model, batches)


def plot(stock: Run, converted: Run, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    curves, gap = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    curves.plot(stock.losses, label="stock", color="0.7", linewidth=4)
    curves.plot(converted.losses, label="torchlass.convert", linewidth=1)
    curves.set(title=title, ylabel="loss (nats per byte)")
    curves.legend()
    gap.plot([a - b for a, b in zip(converted.losses, stock.losses, strict=True)])
    gap.set(xlabel="step", ylabel="converted - stock")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--plot", type=Path, help="also draw both loss curves, to this file")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if torch.cuda.is_available():
        device, title = "cuda", f"A small Llama on {torch.cuda.get_device_name()}"
    else:
        device, title = "cpu", "A small Llama on the CPU"
        print("No GPU was found, so torchlass uses torch's ops, and gains nothing.")
    print(f"{title}, as torchlass.explain sees it:\n")

    runs = stock, converted = train_both(options.steps, device)
    rows = {
        f"loss at step {step}": [run.losses[step] for run in runs]
        for step in dict.fromkeys([*range(0, options.steps, 50), options.steps - 1])
    }
    rows["milliseconds a step"] = [run.milliseconds for run in runs]
    if stock.peak_gib and converted.peak_gib:
        rows["peak GiB"] = [stock.peak_gib, converted.peak_gib]
    print(f"{'':20}{'stock':>10}{'converted':>11}")
    for name, (theirs, ours) in rows.items():
        print(f"{name:20}{theirs:10.3f}{ours:11.3f}")
    if options.plot:
        plot(stock, converted, title, options.plot)


if __name__ == "__main__":
    main()

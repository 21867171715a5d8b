"""Trains a small Llama on padded text and has it write, stock and converted.

python -m examples.train [--steps 200] [--plot losses.png]

It starts from random weights, so that nothing is downloaded. A token is a byte.
"""

import argparse
import gc
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import torchlass

PROMPT, NEW_TOKENS = "The value of ", 64


class Run(NamedTuple):
    losses: list[float]
    figures: dict[str, float]
    text: str
    explanation: str


def small_llama(device: str) -> Any:
    layers, width = (6, 512) if device == "cuda" else (2, 64)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config).to(device)


def padded_batches(steps: int, device: str) -> list[Tensor]:
    """Paragraphs of Python's language reference, padded with zeros to each batch's longest."""
    rows, longest = (64, 768) if device == "cuda" else (4, 64)
    paragraphs = [" ".join(text.split()) for text in "\n\n".join(topics.values()).split("\n\n")]
    texts = [torch.tensor([*text.encode()[:longest]]) for text in paragraphs if len(text) > 20]
    torch.manual_seed(0)
    return [
        nn.utils.rnn.pad_sequence([texts[i] for i in picks], batch_first=True).to(device)
        for picks in torch.randint(len(texts), (steps, rows)).tolist()
    ]


def train(model: Any, batches: list[Tensor]) -> tuple[list[float], float]:
    """Returns each step's loss, and the median step's seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4, fused=True)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    losses, seconds = [], []
    for ids in batches:
        start = time.perf_counter()
        labels = ids.masked_fill(ids == 0, -100)
        with torch.autocast(ids.device.type, torch.bfloat16):
            loss = model(ids, attention_mask=ids != 0, labels=labels, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warmup.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def write(model: Any) -> tuple[str, float]:
    """Returns the text, and its seconds."""
    prompt = torch.tensor([[*PROMPT.encode()]], device=model.device)
    options = {"do_sample": True, "top_k": 3, "eos_token_id": [], "pad_token_id": 0}
    torch.manual_seed(0)
    start = time.perf_counter()
    ids = model.generate(prompt, max_new_tokens=NEW_TOKENS, **options)[0].tolist()
    return bytes(ids).decode(errors="replace"), time.perf_counter() - start


def run(batches: list[Tensor], converts: bool) -> Run:
    device = batches[0].device.type
    if device == "cuda":
        gc.collect()  # The previous run's model must not count in this one's peak.
        torch.cuda.reset_peak_memory_stats()
    model = small_llama(device)
    if converts:
        torchlass.convert(model, skip_padding=True)  # The only difference between the two runs.

    losses, step_seconds = train(model, batches)
    write(model.bfloat16().eval())  # The first call loads kernels, so the second is timed.
    text, text_seconds = write(model)
    figures = {
        "first loss": losses[0],
        "last loss": losses[-1],
        "ms a training step": 1000 * step_seconds,
        "ms a generated token": 1000 * text_seconds / NEW_TOKENS,
    }
    if device == "cuda":
        figures["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
    return Run(losses, figures, text, str(torchlass.explain(model)))


def train_both(steps: int, device: str) -> tuple[Run, Run]:
    batches = padded_batches(steps, device)
    return run(batches, converts=False), run(batches, converts=True)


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
    device = "cuda" if torch.cuda.is_available() else "cpu"
    title = f"A small Llama on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}"
    print(f"{title}: {options.steps} steps on padded text, then {NEW_TOKENS} new tokens\n")
    # cuDNN plans attention anew for each length, which would be most of the stock model's time.
    torch.backends.cuda.enable_cudnn_sdp(False)

    stock, converted = train_both(options.steps, device)
    if device == "cuda":
        print(f"{converted.explanation}\n")
    print(f"{'':22}{'stock':>10}{'converted':>11}")
    for name, theirs in stock.figures.items():
        print(f"{name:22}{theirs:10.3f}{converted.figures[name]:11.3f}")
    print(f"\nstock:     {stock.text!r}\nconverted: {converted.text!r}")
    if device == "cpu":
        print(
            "\nThere is no GPU, so torchlass's kernels did not run: both columns are torch's ops."
        )
    if options.plot:
        plot(stock, converted, title, options.plot)


if __name__ == "__main__":
    main()

"""Trains a Llama on text in bfloat16 and in FP8, from the same start and on the same batches.

python -m benchmarks.fp8_recipe [--steps 400] [--text FILE] [--plot losses.png]
"""

import argparse
import statistics
import sysconfig
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import torchlass

BATCH, LENGTH, WARMUP_STEPS = 32, 512, 50


def read_text(path: Path | None) -> Tensor:
    """A byte is a token. By default the text is the source of Python's standard library."""
    paths = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    data = bytearray(b"".join(path.read_bytes() for path in paths))
    return torch.frombuffer(data, dtype=torch.uint8)


def train(batches: Tensor, fp8: bool) -> list[float]:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=6, use_cache=False, **sizes)
    torch.manual_seed(0)
    # These layers are too small to gain, but it is their error that is wanted.
    with torch.device("cuda"), mock.patch("torchlass._convert.fp8.LEAST_GAIN", 0):
        model = torchlass.convert(LlamaForCausalLM(config), fp8=fp8)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1) * (1 - step / len(batches))
    )
    losses = []
    for batch in batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def plot(curves: dict[str, list[float]], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    both, gap = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    both.plot(curves["bfloat16"], label="bfloat16", color="0.7", linewidth=4)
    both.plot(curves["FP8"], label="fp8=True", linewidth=1)
    both.set(ylabel="loss (nats per byte)", title=f"A Llama on {device}")
    both.legend()
    gap.plot([100 * (a / b - 1) for a, b in zip(curves["FP8"], curves["bfloat16"], strict=True)])
    gap.set(xlabel="step", ylabel="FP8 is over by, %")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--plot", type=Path, help="also draw both loss curves, to this file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    text = read_text(options.text)
    if len(text) < LENGTH or options.steps < 1:
        parser.error(f"it needs at least one step, and {LENGTH} bytes of text")
    windows = text.cuda().long().unfold(0, LENGTH, 1)
    torch.manual_seed(0)
    batches = windows[torch.randint(len(windows), (options.steps, BATCH), device="cuda")]
    curves = {"bfloat16": train(batches, False), "FP8": train(batches, True)}
    for name, losses in curves.items():
        print(f"{name}: {statistics.mean(losses[-50:]):.4f} over the last 50 steps")
    if options.plot:
        plot(curves, torch.cuda.get_device_name(), options.plot)


if __name__ == "__main__":
    main()

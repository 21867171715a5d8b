"""Trains a small GPT-2 for 200 steps, stock and converted, and plots both loss curves.

python -m examples.convert_gpt [--losses losses.json] [--plot losses.png]
"""

import argparse
import copy
import json
import logging
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import torchlass

STEPS = 200
WARMUP_STEPS = 20


def train(model: nn.Module, batches: Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=WARMUP_STEPS)
    losses = []
    for batch in batches:
        with torch.autocast("cuda", torch.bfloat16, enabled=batch.is_cuda):
            logits = model(batch[:, :-1]).logits
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        warmup.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def train_both() -> dict[str, Any]:
    from transformers import GPT2Config, GPT2LMHeadModel

    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        print("No GPU was found, so this trains on the CPU, where torchlass uses torch's ops.")
    device, layers, width, batch, length = (
        ("cuda", 6, 384, 64, 256) if on_gpu else ("cpu", 2, 64, 8, 32)
    )
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=256,
        n_positions=length,
        n_embd=width,
        n_layer=layers,
        n_head=width // 64,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    stock = GPT2LMHeadModel(config).to(device)
    converted = torchlass.convert(copy.deepcopy(stock))

    # The text is Python's own language reference, a byte to a token.
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    windows = text.unfold(0, length + 1, 1)
    batches = windows[torch.randint(len(windows), (STEPS, batch), device=device)]
    with torchlass.flags(strict=on_gpu):
        return {
            "device": torch.cuda.get_device_name() if on_gpu else "CPU",
            "stock": train(stock, batches),
            "converted": train(converted, batches),
        }


def plot(losses: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    curves, gap = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    curves.plot(losses["stock"], label="stock", color="0.7", linewidth=4)
    curves.plot(losses["converted"], label="torchlass.convert", linewidth=1)
    curves.set(title=f"A small GPT-2 on {losses['device']}", ylabel="loss (nats per byte)")
    curves.legend()
    gap.plot([a - b for a, b in zip(losses["converted"], losses["stock"], strict=True)])
    gap.set(xlabel="step", ylabel="converted - stock")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--losses", type=Path, help="also write the losses here, as JSON")
    parser.add_argument("--load", type=Path, help="read the losses from here instead of training")
    parser.add_argument("--plot", type=Path, default="losses.png", help="default: %(default)s")
    options = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("torchlass").setLevel(logging.INFO)

    losses = json.loads(options.load.read_text()) if options.load else train_both()
    if options.losses:
        options.losses.write_text(json.dumps(losses) + "\n")
    stock, converted = losses["stock"], losses["converted"]
    gap = max(abs(a - b) / b for a, b in zip(converted, stock, strict=True))
    print(
        f"The loss falls from {stock[0]:.3f} to {stock[-1]:.3f}, or {converted[-1]:.3f} converted."
    )
    print(f"The two differ by at most {gap:.2%} at any step.")
    try:
        plot(losses, options.plot)
        print(f"The plot is {options.plot}.")
    except ModuleNotFoundError as error:
        print(f"There is no plot, as {error.name} is missing. --losses and --load carry it over.")


if __name__ == "__main__":
    main()

"""Trains a small MLP with torchlass.Linear and with nn.Linear, from the same start."""

import time

import torch
from torch import Tensor, nn

import torchlass

STEPS = 200


def make_model(linear: type[nn.Linear], width: int, device: str) -> nn.Module:
    torch.manual_seed(0)
    layers = [linear(width, 4 * width), nn.GELU(), linear(4 * width, width)]
    return nn.Sequential(*layers).to(device)


def loss_of(model: nn.Module, x: Tensor, target: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        return nn.functional.mse_loss(model(x), target)


def train(model: nn.Module, x: Tensor, target: Tensor) -> tuple[list[float], float]:
    """The loss at each step, and the milliseconds per step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    losses = []
    start = time.perf_counter()
    for _ in range(STEPS):
        loss = loss_of(model, x, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist(), (time.perf_counter() - start) * 1000 / STEPS


def main() -> None:
    if torch.cuda.is_available():
        device, tokens, width = "cuda", 16384, 1024
        print(f"Training on {torch.cuda.get_device_name()}, under bfloat16 autocast.")
    else:
        device, tokens, width = "cpu", 512, 64
        print("No GPU was found, so this trains on the CPU, where torchlass uses torch's ops.")
    torch.manual_seed(1)
    x = torch.randn(tokens, width, device=device)
    target = torch.tanh(x @ torch.randn(width, width, device=device) * width**-0.5)

    with torchlass.record() as calls:
        loss_of(make_model(torchlass.Linear, width, device), x, target).backward()
    print(f"\nThe GEMMs of one step:\n{calls}\n")

    train(make_model(nn.Linear, width, device), x, target)  # Warms up the libraries and the GPU.
    ours, our_time = train(make_model(torchlass.Linear, width, device), x, target)
    theirs, their_time = train(make_model(nn.Linear, width, device), x, target)
    print("step  torchlass.Linear  nn.Linear")
    for step in [*range(0, STEPS, 25), STEPS - 1]:
        print(f"{step:4}  {ours[step]:16.5f}  {theirs[step]:9.5f}")
    gap = max(abs(a - b) / b for a, b in zip(ours, theirs, strict=True))
    print(f"\nParity: the two losses differ by at most {gap:.2%} at any step.")
    print(f"Time per step: torchlass.Linear {our_time:.2f} ms, nn.Linear {their_time:.2f} ms.")


if __name__ == "__main__":
    main()

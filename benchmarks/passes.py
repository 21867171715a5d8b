"""A GEMM and the pass after it, beside one launch that does both: python -m benchmarks.passes"""

import torch
from torch import Tensor

from torchlass._ops.block.decoding import Ending, normed_linears, rotating
from torchlass._ops.block.layers import Layer
from torchlass._ops.block.linears import project
from torchlass._ops.block.norm import Norm
from torchlass._ops.block.rope import Rotation
from torchlass._plan.timing import ROTATION_BYTES, Call, time_calls
from torchlass._runtime.native import binding

from .model_zoo import DEVICE, MODELS

DTYPE = torch.bfloat16


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def layer_sets(depth: int, *widths: int) -> list[list[Layer]]:
    count = 1 + int(ROTATION_BYTES / (2 * depth * sum(widths)))
    return [[Layer(normal(n, depth) * depth**-0.5) for n in widths] for _ in range(count)]


def race(label: str, apart: Call, joined: Call, sets: int) -> None:
    times = time_calls([apart, joined], sets, settle=10, rounds=30)
    print(f"{label}: with a pass {times[0]:.1f} us, in one launch {times[1]:.1f} us", flush=True)


def queries_and_keys(name: str, batch: int, positions: int) -> None:
    sizes, has_norms = MODELS[name].settings, "llama" not in name
    depth, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    width, keys = sizes.get("head_dim", depth // heads), sizes["num_key_value_heads"]
    sets = layer_sets(depth, heads * width, keys * width, keys * width)
    inputs, is_decoding = [normal(batch, positions, depth) for _ in sets], positions == 1
    weights = [normal(width) if has_norms else None for _ in "qk"]
    rotation = Rotation(*normal(2, 1, positions, width), *weights, 1e-6, 0.0, False, DTYPE)

    def apart(number: int) -> object:
        x, layers = inputs[number % len(sets)], sets[number % len(sets)]
        outputs = normed_linears(x, None, layers, Ending()) if is_decoding else project(x, layers)
        return rotation.run(*(y.unflatten(-1, (-1, width)).transpose(1, 2) for y in outputs[:2]))

    def joined(number: int) -> object:
        x, layers = inputs[number % len(sets)], sets[number % len(sets)]
        if is_decoding:
            return normed_linears(x, None, layers, rotating(rotation, width))
        matrices = [layer.weight for layer in layers]
        return binding.rotated_linears(x, matrices, [None] * 3, *rotation[:6], has_norms, "")

    race(f"{name}, Q, K, V and RoPE of {batch * positions} tokens", apart, joined, len(sets))


def normed_branch(depth: int, width: int) -> None:
    sets, x, residual = layer_sets(depth, width), normal(1, depth), normal(1, width)
    norm = Norm(normal(width), None, 1e-6, 1.0, False, DTYPE)
    ending = Ending("", residual, [norm.weight], norm.eps, norm.weight_offset)
    race(
        f"1 x {width} x {depth}, a norm and a residual",
        lambda number: norm.run(project(x, sets[number % len(sets)])[0], residual),
        lambda number: normed_linears(x, None, sets[number % len(sets)], ending),
        len(sets),
    )


@torch.no_grad()
def main() -> None:
    for tokens in [(4, 2048), (1, 1)]:
        for name in ("llama_1b", "llama_8b", "qwen3", "gemma3_1b"):
            queries_and_keys(name, *tokens)
    # The last layers of Gemma 3 1B's branches, and of Gemma 2 9B's.
    for size in [(1024, 1152), (6912, 1152), (4096, 3584), (14336, 3584)]:
        normed_branch(*size)


if __name__ == "__main__":
    main()

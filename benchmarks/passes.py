"""A GEMM and the pass after it, beside one launch that does both: python -m benchmarks.passes"""

import torch
from torch import Tensor

from torchlass._ops.block.decoding import Ending, normed_linears, rotating
from torchlass._ops.block.layers import Layer, sum_of_products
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
    print(f"{label}: with a pass {times[0]:.1f} us, without {times[1]:.1f} us", flush=True)


def attention_of(name: str, positions: int) -> tuple[list[list[Layer]], Rotation]:
    """Sets of Q, K and V, and their rotation."""
    sizes, has_norms = MODELS[name].settings, "llama" not in name
    depth, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    width, keys = sizes.get("head_dim", depth // heads), sizes["num_key_value_heads"]
    weights = [normal(width) if has_norms else None for _ in "qk"]
    rotation = Rotation(*normal(2, 1, positions, width), *weights, 1e-6, 0.0, False, DTYPE)
    return layer_sets(depth, heads * width, keys * width, keys * width), rotation


def rotated(input: Tensor, layers: list[Layer], rotation: Rotation) -> object:
    matrices, has_norms = [layer.weight for layer in layers], rotation.query_weight is not None
    return binding.rotated_linears(input, matrices, [None] * 3, *rotation[:6], has_norms, "")


def queries_and_keys(name: str, batch: int, positions: int) -> None:
    sets, rotation = attention_of(name, positions)
    depth, width = sets[0][0].weight.size(1), rotation.cos.size(-1)
    inputs, is_decoding = [normal(batch, positions, depth) for _ in sets], positions == 1

    def apart(number: int) -> object:
        x, layers = inputs[number % len(sets)], sets[number % len(sets)]
        outputs = normed_linears(x, None, layers, Ending()) if is_decoding else project(x, layers)
        return rotation.run(*(y.unflatten(-1, (-1, width)).transpose(1, 2) for y in outputs[:2]))

    def joined(number: int) -> object:
        x, layers = inputs[number % len(sets)], sets[number % len(sets)]
        if is_decoding:
            return normed_linears(x, None, layers, rotating(rotation, width))
        return rotated(x, layers, rotation)

    race(f"{name}, Q, K, V and RoPE of {batch * positions} tokens", apart, joined, len(sets))


def norm_before_attention(name: str, batch: int, positions: int) -> None:
    """A bound on what folding it would gain, since Q, K and V do not apply the row's factor."""
    sets, rotation = attention_of(name, positions)
    width, depth = (MODELS[name].settings[key] for key in ("hidden_size", "intermediate_size"))
    hidden, residual = normal(batch, positions, depth), normal(batch, positions, width)
    operands, weight = [hidden, normal(width, depth) * depth**-0.5], normal(width)

    def apart(number: int) -> object:
        stream = sum_of_products(operands, None, residual, "")
        normed, _ = binding.normalize(stream, weight, None, None, 1e-6, 0.0, False, DTYPE, True)
        return rotated(normed, sets[number % len(sets)], rotation)

    def joined(number: int) -> object:
        _, weighted, _ = binding.gemm_fused(
            "weighting", operands, [weight], [], [residual], "", [1 / width, 0.0], 3, False, ""
        )
        return rotated(weighted, sets[number % len(sets)], rotation)

    race(f"{name}, from the MLP's last layer to RoPE", apart, joined, len(sets))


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
    for name in ("llama_1b", "llama_8b", "qwen3"):
        norm_before_attention(name, 4, 2048)
    # The last layers of Gemma 3 1B's branches, and of Gemma 2 9B's.
    for size in [(1024, 1152), (6912, 1152), (4096, 3584), (14336, 3584)]:
        normed_branch(*size)


if __name__ == "__main__":
    main()

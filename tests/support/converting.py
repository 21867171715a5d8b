"""Small models, and ways to see what a converted model really runs."""

import contextlib
import copy
import unittest.mock
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from torchlass._convert.rules import launches
from torchlass._runtime import routing
from torchlass._spec.families import FAMILIES

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WIDTH, HIDDEN = 16, 40


def _missing_kernel_but_for_the_device(device, dtype, real=routing._missing_kernel):
    is_cast = dtype == torch.float32 and torch.is_autocast_enabled("cpu")
    is_sixteen_bits = is_cast or dtype in (torch.float16, torch.bfloat16)
    return None if device.type == "cpu" and is_sixteen_bits else real(device, dtype)


@contextlib.contextmanager
def kernels_on(device):
    """On the CPU, sends 16-bit tensors to the operators' reference kernel instead of to torch."""
    seam = _missing_kernel_but_for_the_device if device == "cpu" else routing._missing_kernel
    with unittest.mock.patch.object(routing, "_missing_kernel", seam):
        yield device


def packed_layers_in_parts():
    """As they are trained with many rows."""
    return unittest.mock.patch.object(launches, "MOST_OF_WHOLE", 0)


class Gemms(TorchDispatchMode):
    """Counts GEMMs: "torch", "plain" for torchlass's, and each fused family by its name.

    The loss's operators count as "fused loss", or as "stored loss" if they are given the logits.
    `passes` counts the forward passes of norms and rotations, and `grouped` the experts' operators.
    """

    def __init__(self):
        super().__init__()
        self.counts, self.passes, self.grouped = Counter(), Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        name = func.name()
        if name == "torchlass::gemm_fused":
            family = FAMILIES.get(args[0], FAMILIES["linear"])
            is_adapted = (
                family.segments_k == 2 and len(args[1]) > 1 + family.stacked * family.segments_n
            )
            self.counts["adapted_" * is_adapted + args[0]] += 1
        elif name == "torchlass::packed_gemm":
            self.counts[args[0]] += 1
        elif name == "torchlass::scaled_gemm":
            self.counts["fp8"] += 1
        elif name.startswith("torchlass::") and name.endswith("few_rows"):
            self.counts[name.removeprefix("torchlass::")] += 1
        elif name.startswith("torchlass::gemm"):
            self.counts["plain"] += 1
        elif name in ("torchlass::normalize", "torchlass::rotate"):
            self.passes[name.removeprefix("torchlass::")] += 1
        elif name == "torchlass::expert_layer":
            self.grouped["experts"] += 1
        elif name == "torchlass::grouped_mm":
            self.grouped["grouped_mm"] += 1
        elif "loss" in name and name.startswith("torchlass"):
            self.counts["stored loss" if name.endswith("token_losses") else "fused loss"] += 1
        elif name in ("aten::mm", "aten::addmm", "aten::linear"):
            self.counts["torch"] += 1
        return func(*args, **(kwargs or {}))


class Mlp(nn.Module):
    def __init__(self, act=None, dropout=0.0, norm=None):
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, HIDDEN)
        self.act = act or nn.GELU()
        self.drop = nn.Dropout(dropout)
        self.norm = norm or nn.Identity()
        self.fc2 = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.fc2(self.norm(self.drop(self.act(self.fc1(x)))))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, HIDDEN)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.act = nn.SiLU()
        self.scale = 1.0

    def forward(self, x):
        return self.down(self.act(self.gate(x) * self.scale) * self.up(x))


SMALL_MODEL_GEMMS = {"activation": 1, "gated": 1, "plain": 3}


def small_model(device="cpu", dtype=torch.bfloat16):
    return nn.Sequential(Mlp(), Gated(), nn.Linear(WIDTH, 13)).to(device, dtype)


def tokens(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(*(shape or (4, 6)), WIDTH, device=device, dtype=dtype)


def without_cudnn_attention():
    """In torch 2.11 its backward keeps the first gradient's strides, and Flux has two kinds."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def output_and_gradients(model, run):
    """`run(model)`, and the gradients of a fixed random weighting of it, by name."""
    model.zero_grad()
    output = run(model)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    output.backward(weights.bfloat16().to(output))
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), **grads}


def assert_as_accurate(ours, stock, truth):
    """Each tensor is about as near the truth as the stock model's is."""
    assert ours.keys() == stock.keys() == truth.keys()
    for name, exact in truth.items():
        assert ours[name].dtype == stock[name].dtype, name
        error, stock_error = ((side[name] - exact).norm() for side in (ours, stock))
        assert error <= 3 * stock_error + 2**-8 * exact.norm(), name


def check_against_stock(converted, stock, run):
    """For bfloat16 models. `run` casts its input. Returns the converted model's GEMMs."""
    with Gemms() as gemms:
        ours = output_and_gradients(converted, run)
    truth = output_and_gradients(copy.deepcopy(stock).float(), run)
    assert_as_accurate(ours, output_and_gradients(stock, run), truth)
    return gemms.counts


def on(x):
    return lambda model: model(x.to(next(model.parameters()).dtype))


def forward_gemms(model, x):
    with Gemms() as gemms:
        model(x)
    return gemms.counts


def slope_at(embeddings):
    """A first derivative, to be differentiated again."""

    def slope(model):
        x = embeddings.to(model.dtype).requires_grad_()
        total = model(inputs_embeds=x).logits.square().sum()
        return torch.autograd.grad(total, x, create_graph=True)[0]

    return slope

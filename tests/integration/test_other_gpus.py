"""Converted models and decoding's kernel, as they run on GPUs other than Hopper."""

import copy

import pytest
import torch

import torchlass
from support.branches import Ending, few_rows
from support.cards import L4, kernels_in, on_other_gpus, planning_for
from support.checking import assert_exact, assert_rounded_once, integers
from support.converting import Gemms, assert_as_accurate, output_and_gradients
from support.generating import (
    REPLAYED,
    assert_as_stock,
    generate,
    outcome,
    prompts,
    replay_on_the_host,
)
from support.language_models import language_model, mixture_of_experts
from support.packing import WIDE, decoded_twin, random_weight, with_adapters
from support.padding import REAL, padded, tokens_in_blocks
from torchlass._weights.few_rows import FEW_BITS, SIXTEEN_BITS
from torchlass._weights.format import Layer

SETTINGS = WIDE | {"attention": "sdpa", "num_hidden_layers": 2}


def llama(device):
    return language_model("llama", device, **SETTINGS)


def mixture(device):
    return mixture_of_experts("qwen3_moe", device, **SETTINGS)


def lora(device):
    return with_adapters(llama(device))


@on_other_gpus
@pytest.mark.parametrize(
    ("make", "skips", "families"),
    [
        (llama, False, {"linears", "gated", "gated_gradient", "products"}),
        (llama, True, {"linears", "gated", "gated_gradient", "products"}),
        (lora, False, {"adapted_linears", "adapted_gated", "weight_gradients"}),
        (lora, True, {"adapted_linears", "adapted_gated", "weight_gradients"}),
        (mixture, False, {"linears", "experts"}),
    ],
    ids=["full", "full, no padding", "LoRA", "LoRA, no padding", "experts"],
)
def test_training(make, skips, families, device, other_gpu):
    stock, batch = make(device), padded(device=device)
    ours = torchlass.convert(copy.deepcopy(stock), keep_logits=False, skip_padding=skips)

    def results(model):
        return output_and_gradients(model, lambda model: model(**batch).loss)

    with torchlass.record() as calls:
        found = results(ours)
    assert_as_accurate(found, results(stock), results(copy.deepcopy(stock).float()))
    assert device == "cpu" or "portable" in kernels_in(calls, other_gpu)

    with Gemms() as gemms:
        results(ours)
    assert {*gemms.counts, *gemms.grouped} >= {*families, "fused loss"}
    assert not skips or tokens_in_blocks(ours, batch) == REAL


@on_other_gpus
@pytest.mark.parametrize(
    ("make", "scheme", "lengths", "kernel"),
    [
        (llama, None, (9, 4, 7), "normed"),
        (llama, "int4", (9, 4, 7), "normed"),
        # With more than eight rows, a step's GEMMs are the portable kernel's.
        (llama, "int4", (5,) * 11, "portable"),
        (mixture, None, (9,), "experts"),
    ],
    ids=["bfloat16", "int4", "int4, 11 rows", "experts"],
)
def test_captured_generation(make, scheme, lengths, kernel, device, other_gpu, monkeypatch):
    replay_on_the_host(monkeypatch)
    model, batch = make(device).eval(), prompts(device, lengths)
    ours = torchlass.convert(torchlass.quantize(model, scheme) if scheme else model)
    stock = decoded_twin(ours)
    with torchlass.record() as calls:
        output = generate(ours, batch, 6)
    assert outcome(ours) == REPLAYED
    assert device == "cpu" or kernel in kernels_in(calls, other_gpu)
    assert_as_stock(output, stock, batch)


@on_other_gpus
def test_moe_does_not_wait_for_the_device(device, other_gpu):
    shapes = [(70, 40), (70, 2), (8, 48, 40), (8, 40, 24)]
    leaves = [integers(*shape, device=device, grad=True) for shape in shapes]
    indices = torch.randint(8, (70, 2), device=device)

    def run():
        output = torchlass.moe(leaves[0], indices, *leaves[1:])
        return output, *torch.autograd.grad(output, leaves, output.detach())

    with Gemms() as gemms, torchlass.record() as calls:
        expected = run()
    assert gemms.grouped == {"experts": 1}
    if device == "cuda":
        assert kernels_in(calls, other_gpu) == {"portable"}
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(map(torch.equal, found, expected))


@on_other_gpus
@pytest.mark.parametrize("scheme", [None, ("int4", 32, True), ("int8", 32, True)], ids=str)
def test_the_largest_inputs_of_decodings_kernel(scheme, device, other_gpu):
    """They leave the shortest ring, and small groups have the largest stages."""
    footprint = FEW_BITS if scheme else SIXTEEN_BITS
    # On a GPU, a block has several units of outputs.
    outputs = 16 if device == "cpu" else 6000
    depths = range(footprint.step, 2**16, footprint.step)
    for rows in (7, 8):
        depth = max(k for k in depths if footprint.holds(torch.empty(rows, k, device=device)))
        x = integers(rows, depth, device=device)
        weight = exact = integers(outputs, depth, device=device)
        if scheme:
            weight, exact = random_weight(scheme, outputs, depth, device=device)
        (found,) = few_rows(x, None, [Layer(weight)], Ending())
        assert_rounded_once(found, x.double() @ exact.double().T)


@on_other_gpus
def test_a_norm_keeps_its_pass_if_its_rows_do_not_fit(device, other_gpu):
    model = torchlass.convert(language_model("llama", device, hidden_size=8192).eval())
    with torch.no_grad(), Gemms() as gemms:
        model(torch.ones(8, 1, dtype=torch.long, device=device))
    assert bool(gemms.counts["few_rows"]) == (other_gpu.sm_shared_bytes > 100 * 1024)


@pytest.mark.gpu
def test_the_description_reaches_the_launches(hopper):
    x, weight = integers(8, 8192), integers(16, 8192)
    with planning_for(L4):
        with pytest.raises(ValueError, match="does not fit in shared memory"):
            few_rows(x, None, [Layer(weight)], Ending())
        with pytest.raises(ValueError, match="FP8 needs a GPU"):
            torch.ops.torchlass.to_fp8([x], False, 1, 128, False)
    assert_exact(few_rows(x, None, [Layer(weight)], Ending())[0], x.double() @ weight.double().T)

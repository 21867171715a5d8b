"""A plan is made once, costs the host little, and is the same in both passes of a checkpoint."""

import functools
import inspect
import sys
import time
from collections import Counter

import pytest
import torch

import torchlass
from support.converting import Gemms, Mlp, check_against_stock, output_and_gradients, tokens
from support.language_models import (
    converted_and_stock,
    labelled,
    language_model,
    logits_on,
    mixture_of_experts,
)
from torchlass._convert import plan

MOST_FRAMES = 40
# Not counted: transformers' lookup of attention, attention itself, the cache, and the function that
# stands in for a GPU.
NOT_COUNTED = (
    *("__getattribute__", "get_interface", "sdpa_attention_forward", "update"),
    "_missing_kernel_but_for_the_device",
)


def frames_of(run):
    frames, skipped = Counter(), []

    def note(frame, event, _):
        if event == "call" and (skipped or frame.f_code.co_name in NOT_COUNTED):
            skipped.append(frame)
        elif event == "call":
            frames[frame.f_code.co_filename.rpartition("/")[2], frame.f_code.co_name] += 1
        elif event == "return" and skipped:
            skipped.pop()

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return frames


@pytest.mark.parametrize("trains", [False, True])
def test_a_qwen3_layer_makes_few_python_frames(trains, device):
    from transformers import DynamicCache

    model = torchlass.convert(language_model("qwen3", device, attention="sdpa")).train(trains)
    positions = torch.arange(12 if trains else 1, device=device)[None]
    x = model.model.embed_tokens(positions)
    layer, angles = model.model.layers[0], model.model.rotary_emb(x, positions)
    cache = None if trains else DynamicCache(config=model.config)
    # transformers has renamed it.
    name = "cache" if "cache" in inspect.signature(layer.forward).parameters else "past_key_values"
    run = functools.partial(layer.forward, x, position_embeddings=angles, **{name: cache})

    with torch.set_grad_enabled(trains):
        with Gemms() as gemms:
            run()
        frames = frames_of(run)
    assert gemms.counts.total() == 4 and not gemms.counts["torch"]
    assert frames.total() <= MOST_FRAMES, frames


@pytest.mark.parametrize("name", ["qwen3", "bert", "gpt2"])
def test_plain_blocks_have_no_node_in_python(name, reference_kernels):
    model = torchlass.convert(language_model(name, "cpu", attention="sdpa")).train()
    total = model.base_model(labelled("cpu")["input_ids"])[0].sum()
    assert not frames_of(total.backward)["function.py", "apply"]
    assert all(parameter.grad is not None for parameter in model.base_model.parameters())


def test_a_deep_model_is_read_and_planned_as_often_as_a_shallow_one(reference_kernels, monkeypatch):
    counts = []
    for depth in (2, 100):
        monkeypatch.setattr(plan, "_readings", {})
        monkeypatch.setattr(plan, "_plans", {})
        model = language_model("qwen3", num_hidden_layers=depth)
        start = time.process_time()
        torchlass.convert(model)
        seconds = time.process_time() - start
        model(**labelled())
        counts.append([sum(map(len, table.values())) for table in (plan._readings, plan._plans)])
    # `convert` takes a fraction of this limit, which leaves room for a busy machine.
    assert counts[0] == counts[1] and seconds < 1.5


@pytest.mark.parametrize("calls", [1, 3])
def test_a_hook_that_calls_the_head_in_forward_only(calls, device):
    (ours, _), run = converted_and_stock("gpt2", device), logits_on(device)
    expected = output_and_gradients(ours, run)
    ours.gradient_checkpointing_enable({"use_reentrant": False})

    @torch.no_grad()
    def peek(block, arguments):
        for _ in range(calls):
            ours.lm_head(arguments[0])

    def hooked(model):
        with model.transformer.h[0].register_forward_pre_hook(peek):
            return run(model)

    torch.testing.assert_close(output_and_gradients(ours, hooked), expected, rtol=0, atol=0)


def test_what_one_model_cannot_fuse_does_not_hold_back_the_next(reference_kernels, monkeypatch):
    monkeypatch.setattr(plan, "_readings", {})
    monkeypatch.setattr(plan, "_plans", {})
    model = language_model("llama")
    attention = model.model.layers[0].self_attn
    attention.q_proj = torch.nn.Sequential(attention.q_proj)
    torchlass.convert(model)(**labelled())
    rows = torchlass.explain(torchlass.convert(language_model("llama")))
    assert any("RMSNorm, one GEMM of q_proj" in row.outcome for row in rows)


def test_a_parametrised_router_does_not_hold_back_the_next(reference_kernels, monkeypatch):
    monkeypatch.setattr(plan, "_readings", {})
    monkeypatch.setattr(plan, "_plans", {})
    first, second = (torchlass.convert(mixture_of_experts("mixtral")) for _ in range(2))
    router = first.model.layers[0].mlp.gate
    torch.nn.utils.parametrize.register_parametrization(router, "weight", torch.nn.Identity())
    first(**labelled())
    assert "fused as a router's GEMM" in [row.outcome for row in torchlass.explain(second)]


def test_one_name_is_one_class(reference_kernels):
    """ModernBERT's first block has no norm before attention."""
    from accelerate.utils.dataclasses import get_module_class_from_name

    ours, stock = converted_and_stock("modernbert", num_hidden_layers=3)
    kind = get_module_class_from_name(ours, "ModernBertEncoderLayer")
    assert [type(block) for block in ours.model.layers] == [kind] * 3
    assert check_against_stock(ours, stock, logits_on("cpu"))["gated"] == 3


def test_a_replica_runs_its_own_weights(reference_kernels):
    """DataParallel copies a module's attributes, and gives its parameters as plain ones."""
    (ours, stock), run = converted_and_stock("qwen3"), logits_on("cpu")
    run(ours)

    def replica(module):
        twin = module._replicate_for_data_parallel()
        for name, child in module._modules.items():
            twin._modules[name] = replica(child)
        for name, parameter in module._parameters.items():
            setattr(twin, name, None if parameter is None else parameter * 0.5)
        return twin

    gemms = check_against_stock(ours, stock, lambda model: run(replica(model)))
    assert not gemms["torch"]


CHANGES = {
    "a hook": lambda mlp: mlp.fc2.register_forward_hook(lambda *_: None),
    "a hook before": lambda mlp: mlp.act.register_forward_pre_hook(lambda *_: None),
    "a hook in backward": lambda mlp: mlp.fc1.register_full_backward_hook(lambda *_: None),
    "a hook before backward": lambda mlp: mlp.fc1.register_full_backward_pre_hook(lambda *_: None),
    "another forward": lambda mlp: setattr(mlp.fc2, "forward", torch.neg),
    "compiled": lambda mlp: setattr(mlp.fc2, "_compiled_call_impl", torch.neg),
    "a dtype": lambda mlp: setattr(mlp.fc2.bias, "data", mlp.fc2.bias.half()),
    "a shape": lambda mlp: setattr(mlp.fc2.weight, "data", mlp.fc2.weight[:8]),
    "a device": lambda mlp: mlp.fc2.to("meta"),
    "a layout": lambda mlp: mlp.fc2._parameters.update(weight=mlp.fc2.weight.to_sparse()),
    "no bias": lambda mlp: setattr(mlp.fc2, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_quick_part_of_a_guard_notices_each_change(change, reference_kernels):
    mlp = torchlass.convert(Mlp().bfloat16())
    mlp(tokens())
    (plan,) = mlp._torchlass_plans
    assert plan.launches and plan.holds(mlp)
    CHANGES[change](mlp)
    assert not plan.holds(mlp)

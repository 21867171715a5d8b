"""quantize, and the models that it makes."""

import copy
import io
from collections import Counter

import pytest
import torch
from torch import nn

import torchlass
from support.converting import Gemms, Mlp, tokens
from support.fp8 import error
from support.language_models import labelled, language_model, mixture_of_experts
from support.packing import WIDE, decoded_twin, outcomes

transformers = pytest.importorskip("transformers")
FUSED = {12: Counter(packed=3, packed_gated=1, plain=1), 1: Counter(packed_few_rows=4, plain=1)}
# The error of a normal weight.
ROUNDING = {"int4": 0.115, "int8": 0.008, "fp8": 0.027}


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("group_size", [32, 128, None])
def test_rounding_to_nearest(dtype, group_size):
    layer = nn.Linear(256, 37, dtype=torch.bfloat16)
    weight = nn.init.normal_(layer.weight).detach().clone()
    weight[0] = layer.weight.data[0] = 0
    x = torch.randn(3, 256).bfloat16()
    output = torchlass.quantize(layer, dtype, group_size=group_size)(x)
    steps = layer.weight_scale.repeat_interleave(group_size or 256, 1).float()
    decoded = torchlass.revert(layer).weight
    assert type(layer) is nn.Linear and list(layer.state_dict()) == ["weight", "bias"]
    assert torch.equal(layer(x), output) and not decoded[0].any()
    assert error(decoded, weight.double()) < 1.15 * ROUNDING[dtype]
    if dtype != "fp8":
        assert ((decoded.float() - weight).abs() <= steps / 2 + weight.abs() * 2**-7).all()


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("name", ["qwen2", "phi3", "gemma3_text", "olmo2"])
@pytest.mark.parametrize("converts_first", [False, True])
def test_a_block_stays_fused(device, dtype, name, converts_first):
    model, ids = language_model(name, device, **WIDE).eval(), labelled(device)["input_ids"]
    steps = [lambda m: torchlass.quantize(m, dtype), torchlass.convert]
    for step in steps[:: -1 if converts_first else 1]:
        step(model)
    exact = decoded_twin(model).float()(ids).logits.double()
    for rows in (1, 2):
        for count, launches in FUSED.items():
            with torch.no_grad(), Gemms() as gemms:
                assert error(model(ids[:rows, :count]).logits, exact[:rows, :count]) < 0.03
            assert gemms.counts == launches
        # At decode the final norm is a pass, as are those of a layer's output and RoPE after them.
        norms = {"gemma3_text": 2, "olmo2": 4}.get(name, 0)
        assert gemms.passes == Counter(normalize=1 + norms, rotate=int(norms > 0))
    found = outcomes(model)
    assert f"in {dtype} with groups of 128" in found["model.layers.0.mlp.down_proj"]
    assert "not quantised, as it is the output head" in found["lm_head"]
    assert not any("not fused" in outcome for outcome in found.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_any_number_of_rows(device, dtype):
    model = language_model("llama", device, **WIDE).model.layers[0].mlp.to(dtype)
    twin = decoded_twin(torchlass.convert(torchlass.quantize(model, "int4"))).double()
    for rows in (1, 2, 3, 64, 65, 3072):
        x = torch.randn(rows, 128, device=device, dtype=dtype)
        with torch.no_grad():
            assert error(model(x), twin(x.double())) < 0.01


def test_adapters_train_on_top(device):
    peft = pytest.importorskip("peft")
    model = torchlass.convert(torchlass.quantize(language_model("llama", device, **WIDE), "int4"))
    twin, inputs, grads = decoded_twin(model).float(), labelled(device), []
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    model, twin = (peft.get_peft_model(side, copy.deepcopy(config)) for side in (model, twin))
    twin.load_state_dict({k: v for k, v in model.state_dict().items() if "lora" in k}, False)
    model.gradient_checkpointing_enable()
    for side in (model, twin):
        with Gemms() as gemms:
            side(**inputs).loss.backward()
        grads.append(torch.cat([p.grad.flatten() for p in side.parameters() if p.requires_grad]))
        assert (gemms.counts["packed"] > 0) == (side is model)
    assert error(grads[0], grads[1].double()) < 0.06
    merged = model.merge_and_unload()
    assert error(merged(**inputs).logits, twin(**inputs).logits.double()) < 0.05


def test_autocast_compiling_casts_and_copies(device):
    model = torchlass.quantize(Mlp().to(device), "fp8", group_size=None)
    torchlass.convert(model)
    x, twin = tokens(device=device, dtype=torch.float32).requires_grad_(), decoded_twin(model)
    exact = twin(x).double()
    of_x, of_bias = torch.autograd.grad(exact.sum(), [x, twin.fc1.bias])
    torch.compiler.reset()
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, torch.bfloat16):
            with torch.no_grad():
                assert error(run(x), exact) < 0.02
            found = torch.autograd.grad(run(x).sum(), [x, model.fc1.bias])
        assert max(map(error, found, [of_x.double(), of_bias.double()])) < 0.02
    torch.save(model.half(), file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert loaded.state_dict()["fc1.weight"].dtype == torch.float8_e4m3fn
    assert torch.equal(loaded(x.half()), model(x.half())) and error(model(x.half()), exact) < 0.01


def test_what_cannot_be_taken_is_left_whole_and_named():
    model = nn.ModuleDict(
        {name: nn.Linear(128, 8) for name in ("fit", "tied", "twin", "nan", "no")}
    )
    model["odd"], model["conv"] = nn.Linear(100, 8), transformers.Conv1D(8, 128)
    model["twin"].weight, model["nan"].weight.data[0, 0] = model["tied"].weight, torch.nan
    before = {name: layer.weight for name, layer in model.items()}
    with pytest.warns(UserWarning, match="1 of 2 layers whole.*group_size=None fits"):
        torchlass.quantize(model, "int4", module_filter_fn=lambda _, name: name != "no")
    found = outcomes(model)
    reasons = dict(tied="shares", nan="not finite", no="refused", odd="divide", conv="Conv1D")
    assert all(
        words in found[name] and model[name].weight is before[name]
        for name, words in reasons.items()
    )
    assert "int4" in found["fit"]
    with pytest.warns(UserWarning, match="found no layer"):
        torchlass.quantize(model["nan"], "int4")
    for options, words in [
        ({"dtype": "int3"}, "'int4', 'int8' or"),
        ({"group_size": 48}, "32, 64"),
    ]:
        with pytest.raises(ValueError, match=words):
            torchlass.quantize(model, **{"dtype": "int4"} | options)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model["fit"](torch.ones(2, 64))


@pytest.mark.gpu
def test_it_takes_less_than_one_layer_of_extra_memory():
    model = nn.Sequential(*(nn.Linear(4096, 4096, False, "cuda", torch.bfloat16) for _ in range(3)))
    torch.cuda.reset_peak_memory_stats()
    before, layer = torch.cuda.memory_allocated(), model[0].weight.nbytes
    torchlass.quantize(model, "int8")
    assert torch.cuda.max_memory_allocated() - before <= layer
    assert before - torch.cuda.memory_allocated() > 1.4 * layer


def test_it_names_the_largest_group_that_fits():
    model = nn.Sequential(nn.Linear(576, 1536), nn.Linear(1536, 576), nn.Linear(576, 8))
    with pytest.warns(UserWarning, match="2 of 3 layers whole.*group_size=64 fits"):
        torchlass.quantize(model, "int8")


@pytest.mark.filterwarnings("ignore:torchlass. quantize leaves")
@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe"])
def test_experts(device, name):
    sizes = WIDE | dict(moe_intermediate_size=128)
    model = torchlass.convert(mixture_of_experts(name, device, **sizes).eval())
    torchlass.quantize(model, "int4", group_size=64)
    ids, twin = labelled(device)["input_ids"], decoded_twin(model).float()
    exact = twin(ids).logits.double()
    with torch.no_grad(), Gemms() as gemms:
        assert error(model(ids).logits, exact) < 0.05
    assert gemms.counts["packed_grouped"] == 2
    assert "in int4 with groups of 64" in outcomes(model)["model.layers.0.mlp.experts"]
    for side in (model, twin):
        side(ids, labels=ids).loss.backward()
    ours, truth = (side.model.embed_tokens.weight.grad for side in (model, twin))
    assert error(ours, truth.double()) < 0.1
    if name == "qwen2_moe":
        assert "it is a router" in outcomes(model)["model.layers.0.mlp.shared_expert_gate"]

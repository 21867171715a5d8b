"""quantize, and checkpoints to and from the compressed-tensors library."""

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

transformers = pytest.importorskip("transformers")
WIDE = dict(hidden_size=128, intermediate_size=256, head_dim=64)
FUSED = {12: Counter(packed=3, packed_gated=1, plain=1), 1: Counter(packed_rows=4, plain=1)}
# The error of a normal weight.
ROUNDING = {"int4": 0.115, "int8": 0.008, "fp8": 0.027}


def outcomes(model):
    found = {}
    for row in torchlass.explain(model):
        for name in row.modules:
            found[name] = f"{found.get(name, '')}{row.outcome}. "
    return found


def decoded_twin(model):
    return torchlass.revert(copy.deepcopy(model))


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
    for rows, later_norms in [(1, 0), (2, 2 * (name in ("gemma3_text", "olmo2")))]:
        for count, launches in FUSED.items():
            with torch.no_grad(), Gemms() as gemms:
                assert error(model(ids[:rows, :count]).logits, exact[:rows, :count]) < 0.03
            assert gemms.counts == launches
        # At decode the final norm is a pass, and with several rows so are those after a branch.
        assert gemms.passes == {"normalize": 1 + later_norms}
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
    with pytest.raises(RuntimeError, match="revert"):
        model.merge_adapter()
    merged = torchlass.revert(model).merge_and_unload()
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
    assert loaded.fc1.weight.dtype == torch.float8_e4m3fn
    assert torch.equal(loaded(x.half()), model(x.half())) and error(model(x.half()), exact) < 0.01


def test_what_cannot_be_taken_is_left_whole_and_named():
    model = nn.ModuleDict(
        {name: nn.Linear(128, 8) for name in ("fit", "tied", "twin", "nan", "no")}
    )
    model["odd"], model["conv"] = nn.Linear(100, 8), transformers.Conv1D(8, 128)
    model["twin"].weight, model["nan"].weight.data[0, 0] = model["tied"].weight, torch.nan
    before = {name: layer.weight for name, layer in model.items()}
    torchlass.quantize(model, "int4", module_filter_fn=lambda _, name: name != "no")
    found = outcomes(model)
    reasons = dict(tied="shares", nan="not finite", no="refused", odd="divide", conv="Conv1D")
    assert all(
        words in found[name] and model[name].weight is before[name]
        for name, words in reasons.items()
    )
    assert "int4" in found["fit"]
    with pytest.warns(UserWarning, match="found no layer"):
        torchlass.quantize(model["odd"], "int4")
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


@pytest.fixture
def library():
    return pytest.importorskip("compressed_tensors")


def stock_weights(kind, folder):
    """As transformers and compressed-tensors unpack them, in a first forward."""
    model = kind.from_pretrained(folder, dtype=torch.bfloat16, experts_implementation="eager")
    model(labelled()["input_ids"])
    return model.state_dict()


def assert_same_weights(ours, theirs):
    assert all(torch.equal(value.cpu(), theirs[name]) for name, value in ours.state_dict().items())


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize(("name", "group_size"), [("qwen2", 64), ("llama", None)])
def test_ours_loads_without_torchlass(library, tmp_path, dtype, name, group_size):
    model = torchlass.convert(language_model(name, **WIDE))
    torchlass.quantize(model, dtype, group_size=group_size).save_pretrained(tmp_path)
    assert "torchlass" not in (tmp_path / "config.json").read_text()
    assert_same_weights(torchlass.revert(model), stock_weights(type(model), tmp_path))
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_load_without_torchlass(library, tmp_path, name):
    """The model is first a new one, then one that was loaded whole, and then a packed one."""
    model = mixture_of_experts(name, **WIDE, moe_intermediate_size=128)
    kind = type(model)
    model.save_pretrained(tmp_path / "whole", save_original_format=False)
    for dtype, source in [("int4", None), ("int8", "whole"), ("int8", "whole-int8")]:
        if source:
            model = kind.from_pretrained(tmp_path / source, dtype=torch.bfloat16)
        folder = tmp_path / f"{source}-{dtype}"
        torchlass.quantize(torchlass.convert(model), dtype, group_size=32)
        copy.deepcopy(model).save_pretrained(folder)
        assert_same_weights(torchlass.revert(model), stock_weights(kind, folder))
        model.save_pretrained(tmp_path / "reverted")
        assert_same_weights(model, stock_weights(kind, tmp_path / "reverted"))


def test_fp8_experts_are_saved_one_by_one(tmp_path):
    from safetensors.torch import load_file

    model = mixture_of_experts("qwen3_moe", **WIDE, moe_intermediate_size=128)
    torchlass.quantize(model, "fp8", group_size=64).save_pretrained(tmp_path)
    saved, name = (
        load_file(tmp_path / "model.safetensors"),
        "model.layers.0.mlp.experts.1.up_proj.weight",
    )
    found = saved[name].bfloat16() * saved[f"{name}_scale"].repeat_interleave(64, 1)
    assert torch.equal(
        found, torchlass.revert(model).model.layers[0].mlp.experts.gate_up_proj[1, 128:]
    )


def test_two_formats_in_one_checkpoint(library, tmp_path):
    model = language_model("llama", **WIDE)
    torchlass.quantize(model, "fp8", module_filter_fn=lambda _, name: "down" in name)
    torchlass.quantize(model, "int4").save_pretrained(tmp_path)
    assert_same_weights(torchlass.revert(model), stock_weights(type(model), tmp_path))


def save_with_the_library(folder, scheme, others=None):
    """A Llama, rounded and packed by compressed-tensors alone. `others` is for its down layer."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, groups = language_model("llama", **WIDE), {"most": {"targets": ["Linear"], **scheme}}
    groups |= {"down": {"targets": ["re:.*down_proj"], **others}} if others else {}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            blocks = layer.weight.detach().view(*layer.weight_scale.shape, -1)
            found = calculate_qparams(*blocks.aminmax(dim=-1), layer.quantization_scheme.weights)
            layer.weight_scale.data, layer.weight_zero_point.data = found
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return type(model)


def weights(bits, group_size=None, **more):
    strategy = "group" if group_size else "channel"
    return {"weights": {"num_bits": bits, "group_size": group_size, "strategy": strategy, **more}}


@pytest.mark.parametrize(
    "scheme",
    [
        weights(4, 128),
        weights(4, 32, symmetric=False),
        weights(4),
        weights(8, symmetric=False),
        weights(8, 64),
        weights(8, type="float"),
    ],
    ids=str,
)
def test_the_librarys_stays_packed(library, device, tmp_path, scheme):
    kind, ids = save_with_the_library(tmp_path, scheme), labelled(device)["input_ids"]
    model = torchlass.convert(
        kind.from_pretrained(tmp_path, dtype=torch.bfloat16, device_map=device)
    )
    before = {name: (t.dtype, t.shape) for name, t in model.state_dict().items()}
    with torch.no_grad(), Gemms() as gemms:
        logits = model(ids).logits
    assert gemms.counts == FUSED[12]
    assert before == {name: (t.dtype, t.shape) for name, t in model.state_dict().items()}
    model.save_pretrained(tmp_path / "again")
    torchlass.revert(model)
    for folder in (tmp_path, tmp_path / "again"):
        assert_same_weights(model, stock_weights(kind, folder))
    assert error(logits, model.float()(ids).logits.double()) < 0.03


@pytest.mark.parametrize(
    ("others", "words"),
    [
        (weights(2, 128), "2-bit int"),
        (weights(4, 16), "whole groups of 32"),
        (
            weights(8) | {"input_activations": {"strategy": "token", "dynamic": True}},
            "quantises activations",
        ),
    ],
)
def test_another_scheme_keeps_its_layer(library, reference_kernels, tmp_path, others, words):
    kind, ids = save_with_the_library(tmp_path, weights(4, 128), others), labelled()["input_ids"]
    stock, model = (kind.from_pretrained(tmp_path, dtype=torch.bfloat16) for _ in range(2))
    assert words in outcomes(torchlass.convert(model))["model.layers.0.mlp.down_proj"]
    with torch.no_grad(), Gemms() as gemms:
        assert error(model(ids).logits, stock(ids).logits.double()) < 0.03
    assert gemms.counts["packed"] == 3
    for change in (lambda model: model, torchlass.revert):
        change(model).save_pretrained(tmp_path / "again")
        again = kind.from_pretrained(tmp_path / "again", dtype=torch.bfloat16)
        assert torch.equal(again(ids).logits, stock(ids).logits)

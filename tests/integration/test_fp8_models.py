"""convert(fp8=True), and transformers' FP8 checkpoints."""

import copy
import io
import json
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn

import torchlass
from support.converting import Gemms
from support.fp8 import E4M3, decoded, error, in_blocks
from support.language_models import labelled, language_model, mixture_of_experts
from torchlass._convert import fp8 as marks
from torchlass._convert import plan, rules
from torchlass._convert.classes import Converted
from torchlass._convert.rules.projection import join_norms
from torchlass._nn import fp8_selection as selection
from torchlass._ops.experts import encoded
from torchlass._weights import scaled

transformers = pytest.importorskip("transformers")


@pytest.fixture
def small_layers_gain():
    with (
        mock.patch.object(marks, "LEAST_GAIN", 0),
        mock.patch.object(selection, "FEWEST_TOKENS", 0),
    ):
        yield


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return loss.detach(), torch.cat(grads).double()


def outcomes(model):
    return {name: row.outcome for row in torchlass.explain(model) for name in row.modules}


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3_text", "phi3", "gpt2", "bert"])
def test_training_keeps_the_fusions(device, small_layers_gain, name):
    stock, inputs = language_model(name, device), labelled(device)
    model = torchlass.convert(copy.deepcopy(stock), fp8=True)
    with Gemms() as gemms:
        loss, grads = step(model, inputs)
    expected, exact = step(stock, inputs)
    assert abs(loss - expected) < 0.02 * expected and 0.01 < error(grads, exact) < 0.2
    # Three for each of a block's four launches, and for BERT's layer before its head.
    assert gemms.counts["fp8"] == 12 + 3 * (name == "bert")
    assert gemms.counts["plain"] == 3 and not gemms.counts["torch"]
    assert model.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize(
    ("name", "apart"), [("llama", 0), ("qwen2", 0), ("gemma3_text", 2), ("phi3", 0)]
)
@pytest.mark.parametrize("frozen", ["nothing", "norm", "proj", "embed"])
def test_the_pass_that_rounds_applies_the_norms(device, small_layers_gain, name, apart, frozen):
    """Those that follow a layer stay apart, as does the model's last."""
    model, inputs = torchlass.convert(language_model(name, device), fp8=True), labelled(device)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in key)
    with Gemms() as gemms:
        loss, grads = step(model, inputs)
    assert gemms.passes["normalize"] == apart + 1
    with torch.no_grad():
        assert torch.equal(model(**inputs).loss, loss)
    with (
        mock.patch.object(rules, "_RULES", [x for x in rules._RULES if x is not join_norms]),
        mock.patch.multiple(plan, _readings={}, _plans={}),
        Gemms() as gemms,
    ):
        assert torch.equal(grads, step(copy.deepcopy(model), inputs)[1])
    assert gemms.passes["normalize"] > apart + 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(device, small_layers_gain, reentrant):
    model = torchlass.convert(language_model("llama", device, torch.float32), fp8=True)
    inputs = labelled(device)
    with torch.autocast(device, torch.bfloat16), Gemms() as gemms:
        expected = step(model, inputs)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert all(map(torch.equal, step(model, inputs), expected))
    assert gemms.counts["fp8"] == 12 + 16


def test_a_compiled_block(device, small_layers_gain):
    model, inputs = torchlass.convert(language_model("llama", device), fp8=True), labelled(device)
    _, expected = step(model, inputs)
    torch.compiler.reset()
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert error(step(model, inputs)[1], expected) < 0.02


def with_adapters(model):
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    torch.manual_seed(1)
    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_adapters_stay_in_sixteen_bits(device, small_layers_gain):
    stock, inputs = with_adapters(language_model("llama", device)), labelled(device)
    model = torchlass.convert(copy.deepcopy(stock), fp8=True)
    with Gemms() as gemms:
        _, grads = step(model, inputs)
    assert gemms.counts["fp8"] == 7 + 4 and error(grads, step(stock, inputs)[1]) < 0.2


def test_explain_names_what_stays_in_sixteen_bits():
    config = transformers.AutoConfig.for_model(
        "qwen2_moe",
        hidden_size=2048,
        num_hidden_layers=1,
        num_attention_heads=32,
        num_key_value_heads=4,
        shared_expert_intermediate_size=5632,
    )
    with torch.device("meta"):
        model = torchlass.convert(transformers.AutoModelForCausalLM.from_config(config), fp8=True)
    found = outcomes(model)
    assert "not in FP8, as it is the output head" in found["lm_head"]
    assert "too small" in found["model.layers.0.mlp.shared_expert_gate"]
    for name in ("self_attn.k_proj", "self_attn.o_proj", "mlp.shared_expert.down_proj"):
        assert found[f"model.layers.0.{name}"] == "converted, in FP8 from 1024 tokens on"
    assert "FP8" not in str(torchlass.explain(torchlass.convert(torchlass.revert(model))))


def test_few_tokens_stay_in_sixteen_bits_and_copies_keep_the_choice(device):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to(device, torch.bfloat16)
    with mock.patch.object(marks, "LEAST_GAIN", 0):
        torchlass.convert(model, fp8=True)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for twin in (model, copy.deepcopy(model), torch.load(file, weights_only=False)):
        for tokens, launches in ((1023, 0), (1024, 2)):
            with Gemms() as gemms:
                twin(torch.randn(tokens, 8, device=device).bfloat16())
            assert gemms.counts["fp8"] == launches


@pytest.mark.gpu
def test_a_trainer_follows_bfloat16(hopper, small_layers_gain, tmp_path):
    sizes = dict(hidden_size=1024, intermediate_size=2048, num_attention_heads=16, head_dim=64)
    config = transformers.LlamaConfig(vocab_size=67, num_hidden_layers=2, **sizes)
    ids = (torch.randint(67, (160, 1)) + 3 * torch.arange(301)) % 67
    arguments = transformers.TrainingArguments(
        tmp_path,
        bf16=True,
        gradient_checkpointing=True,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=1e-4,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    losses = []
    for fp8 in (False, True):
        torch.manual_seed(0)
        model = torchlass.convert(transformers.LlamaForCausalLM(config), fp8=fp8)
        data = [{"input_ids": row, "labels": row} for row in ids]
        with torchlass.record() as calls:
            result = transformers.Trainer(model, arguments, train_dataset=data).train()
        losses.append(result.training_loss)
        assert any(call.dtype == "float8" for call in calls) == fp8
    assert losses[0] < 1 and losses[1] == pytest.approx(losses[0], rel=0.03)


def save_in_fp8(model, folder, block=(128, 128), scheme="dynamic"):
    """As published checkpoints are. The model is left with the weights that the file decodes to."""
    from safetensors.torch import load_file, save_file

    model.save_pretrained(folder)
    stored, wide = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        stored[name] = wide[name] = tensor
        if not name.endswith("proj.weight"):
            continue
        rows, cols = tensor.shape
        if block is None:
            scales = tensor.float().abs().max() / 448
            values = (tensor / scales).clamp(-448, 448).to(E4M3)
            wide[name] = values.float() * scales
        else:
            values, scales = in_blocks(tensor, block[0], power_of_two=False)
            values, scales = values[:rows, :cols], scales[: -(-rows // block[0])]
            wide[name] = decoded(values, scales, block[0]).float()
        stored |= {name: values.contiguous(), f"{name}_scale_inv": scales}
        if scheme == "static":
            stored[name.replace("weight", "activation_scale")] = torch.tensor(0.25)
    save_file(wide, folder / "model.safetensors")
    truth = type(model).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": scheme,
        "weight_block_size": block,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return truth


def checkpoint(stock, folder, device, **format):
    """The converted model, and a float32 one with the same weights."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    with torch.no_grad():
        for name, weight in stock.named_parameters():
            if "proj" in name and weight.dim() > 1:
                # Each block gets a scale of its own.
                weight[..., :128, :] *= 0.3
                weight[..., 128:] *= 0.4
    truth = save_in_fp8(stock, folder, **format).to(device)
    # Without a GPU, transformers would decode the weights as it loads them.
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model = type(stock).from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    return torchlass.convert(model), truth


WIDE = dict(hidden_size=256, intermediate_size=320, head_dim=64)


@pytest.mark.parametrize(
    ("name", "format", "launches"),
    [
        ("qwen3", {}, 4),
        ("qwen2", {"block": None}, 4),
        ("phi3", {}, 5),
        ("llama", {"block": (1, 128)}, 7),
        ("llama", {"block": None, "scheme": "static"}, 7),
    ],
)
def test_a_checkpoint_runs_on_its_own_scales(device, tmp_path, name, format, launches):
    model, truth = checkpoint(language_model(name, **WIDE), tmp_path, device, **format)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    ids = labelled(device)["input_ids"]
    with torch.no_grad(), Gemms() as gemms:
        logits = model(ids).logits
    assert gemms.counts == Counter(fp8=launches, plain=1)
    assert error(logits, truth(ids).logits.double()) < 0.1
    assert "FP8 with its own scales" in outcomes(model)["model.layers.0.mlp.down_proj"]
    assert model.generate(ids[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 15)
    after = torchlass.revert(model).state_dict()
    assert all(torch.equal(after[key].float(), value.float()) for key, value in before.items())
    assert not any(isinstance(module, Converted) for module in model.modules())


def test_adapters_train_on_a_checkpoint(device, tmp_path):
    model, truth = checkpoint(language_model("llama", **WIDE), tmp_path, device)
    model, truth, inputs = with_adapters(model), with_adapters(truth), labelled(device)
    model.load_state_dict({k: v for k, v in truth.state_dict().items() if "lora" in k}, False)
    assert error(step(model, inputs)[1], step(truth, inputs)[1]) < 0.2


def test_a_checkpoints_block_compiles(device, tmp_path):
    model, _ = checkpoint(language_model("qwen3", **WIDE), tmp_path, device)
    inputs = labelled(device)
    expected = model(**inputs).logits
    torch.compiler.reset()
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    for records in (False, True):
        with torch.set_grad_enabled(records):
            assert error(model(**inputs).logits, expected.double()) < 0.05


def test_other_blocks_are_left_and_named(device, tmp_path):
    model, _ = checkpoint(language_model("llama", **WIDE), tmp_path, device)
    model.model.layers[0].mlp.down_proj.block_size = (64, 64)
    assert "skipped, as its blocks are 64x64" in outcomes(model)["model.layers.0.mlp.down_proj"]


def test_fp8_experts(device, tmp_path):
    stock = mixture_of_experts("qwen3_moe", **WIDE, moe_intermediate_size=256)
    model, truth = checkpoint(stock, tmp_path, device)
    ids, experts = labelled(device)["input_ids"], model.model.layers[0].mlp.experts
    exact = truth(ids).logits.double()
    with torch.no_grad(), Gemms() as gemms:
        assert error(model(ids).logits, exact) < 0.1
    assert gemms.counts["fp8"] == 4 and experts.down_proj.dtype == E4M3
    assert outcomes(model)["model.layers.0.mlp.experts"] == "fused as experts with silu, in FP8"
    assert error(model(ids).logits, exact) < 0.1

    # Expert parallelism's indices that name no expert, and a gate of the model's own.
    x, weights = (torch.randn(9, n, device=device).bfloat16() for n in (256, 2))
    indices = torch.randint(5, (9, 2), device=device)
    for limit in (None, 1e4):
        experts.limit = limit
        with torch.no_grad():
            wide = x.float(), indices % 4, weights.float() * (indices < 4)
            exact = truth.model.layers[0].mlp.experts(*wide).double()
            assert error(experts(x, indices, weights), exact) < 0.08


@pytest.fixture
def without_fp8_gemms(monkeypatch):
    for module in (scaled, encoded):
        monkeypatch.setattr(module, "has_fp8_kernels", lambda _: False)


@pytest.mark.parametrize("block", [(128, 128), (1, 128), None], ids=str)
def test_without_fp8_gemms_a_checkpoint_runs_as_packed(device, tmp_path, without_fp8_gemms, block):
    model, truth = checkpoint(language_model("llama", **WIDE), tmp_path, device, block=block)
    ids = labelled(device)["input_ids"]
    exact = truth(ids).logits.double()
    with torch.no_grad(), Gemms() as gemms:
        assert error(model(ids).logits, exact) < 0.02
    # The last layer's 320 inputs are not whole blocks, so it is decoded.
    assert gemms.counts == Counter(packed=2, packed_gated=1, plain=2)
    with torch.no_grad(), Gemms() as gemms:
        assert error(model(ids[:1, :1]).logits, exact[:1, :1]) < 0.02
    assert gemms.counts["packed_few_rows"] == 3

    torch.compiler.reset()
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert error(model(ids).logits, exact) < 0.02


def test_without_fp8_gemms_adapters_train_on_a_checkpoint(device, tmp_path, without_fp8_gemms):
    test_adapters_train_on_a_checkpoint(device, tmp_path)


def test_without_fp8_gemms_experts_run_as_packed(device, tmp_path, without_fp8_gemms):
    stock = mixture_of_experts("qwen3_moe", **WIDE, moe_intermediate_size=256)
    model, truth = (x.model.layers[0].mlp.experts for x in checkpoint(stock, tmp_path, device))
    x, weights = (torch.randn(9, n, device=device).bfloat16() for n in (256, 2))
    indices = torch.randint(4, (9, 2), device=device)
    with torch.no_grad():
        exact = truth(x.float(), indices, weights.float()).double()
        with Gemms() as gemms:
            assert error(model(x, indices, weights), exact) < 0.02
    assert gemms.counts == {"packed_grouped": 2}

"""Checkpoints to and from the compressed-tensors library."""

import copy
import json
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch

import torchlass
from support.converting import Gemms
from support.fp8 import error
from support.language_models import labelled, language_model, mixture_of_experts
from support.packing import DTYPES, WIDE, decoded_twin, outcomes, tiny_t5, with_adapters

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")


def stock_weights(kind, folder):
    """As transformers and compressed-tensors unpack them, in a first forward."""
    model = kind.from_pretrained(folder, dtype=torch.bfloat16, experts_implementation="eager")
    model(labelled()["input_ids"])
    return model.state_dict()


def assert_same_weights(ours, theirs):
    assert all(torch.equal(value.cpu(), theirs[name]) for name, value in ours.state_dict().items())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "group_size"), [("qwen2", 64), ("llama", None)])
def test_ours_loads_without_torchlass(tmp_path, dtype, name, group_size):
    model = torchlass.convert(language_model(name, **WIDE))
    torchlass.quantize(model, dtype, group_size=group_size).save_pretrained(tmp_path)
    assert "torchlass" not in (tmp_path / "config.json").read_text()
    assert_same_weights(torchlass.revert(model), stock_weights(type(model), tmp_path))
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_load_without_torchlass(tmp_path, name):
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


def test_two_formats_in_one_checkpoint(tmp_path):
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
def test_the_librarys_stays_packed(device, tmp_path, scheme):
    kind, ids = save_with_the_library(tmp_path, scheme), labelled(device)["input_ids"]
    model = torchlass.convert(
        kind.from_pretrained(tmp_path, dtype=torch.bfloat16, device_map=device)
    )
    before = {name: (t.dtype, t.shape) for name, t in model.state_dict().items()}
    with torch.no_grad(), Gemms() as gemms:
        logits = model(ids).logits
    assert gemms.counts == Counter(packed=3, packed_gated=1, plain=1)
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
def test_another_scheme_keeps_its_layer(reference_kernels, tmp_path, others, words):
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


def saved(folder):
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")


def check_it_loads_back(model, folder, decoded=None, **options):
    """`decoded` has words of the one warning that it gives. Returns what stock loaded."""
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = model.config.to_json_string()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(folder, **options)
    # Whether an image encoder is saved decoded depends on the release of transformers.
    ours = [
        text for w in caught if "torchlass" in (text := str(w.message)) and "generate" not in text
    ]
    assert [decoded in message for message in ours] == [True] * bool(decoded)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.config.to_json_string() == config

    twin = decoded_twin(model).eval()
    loaded, report = type(twin).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    ids = labelled()["input_ids"]
    inputs = {"decoder_input_ids": ids} if twin.config.is_encoder_decoder else {}
    assert error(loaded(ids, **inputs).logits, twin(ids, **inputs).logits.double()) < 0.02
    return loaded


def moe(name="qwen3_moe", **sizes):
    return mixture_of_experts(name, **WIDE | {"moe_intermediate_size": 128} | sizes)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize(
    ("dtype", "group_size", "decoded"),
    [
        ("int8", None, None),
        ("int4", 128, None),
        ("fp8", None, None),
        ("fp8", 64, "group_size=None"),
    ],
)
def test_experts_of_any_scheme(tmp_path, name, dtype, group_size, decoded):
    model = torchlass.quantize(moe(name), dtype, group_size=group_size)
    loaded = check_it_loads_back(model, tmp_path, decoded)
    assert any(".experts.3." in key and "scale" in key for key in saved(tmp_path)) != bool(decoded)
    assert_same_weights(torchlass.revert(model), loaded.state_dict())


@pytest.mark.parametrize(
    ("name", "dtype", "group_size", "wanted"),
    [
        ("mixtral", "int4", 32, "layers"),
        ("qwen3_moe", "int8", 64, "experts"),
        ("qwen3_moe", "fp8", None, "experts"),
    ],
)
def test_experts_come_back_packed(device, tmp_path, name, dtype, group_size, wanted):
    model, ids = moe(name).to(device).eval(), labelled(device)["input_ids"]
    options = dict(group_size=group_size, module_filter_fn=lambda _, name: wanted in name)
    torchlass.convert(torchlass.quantize(model, dtype, **options)).save_pretrained(tmp_path)
    for folder in (tmp_path, tmp_path / "again"):
        again = torchlass.convert(type(model).from_pretrained(folder, device_map=device))
        with torch.no_grad(), Gemms() as gemms:
            assert error(again(ids).logits, model(ids).logits.double()) < 0.02
        assert gemms.counts["packed_grouped"] == 4
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        again.save_pretrained(tmp_path / "again")
    with_adapters(model).save_pretrained(tmp_path / "adapter")
    again = pytest.importorskip("peft").PeftModel.from_pretrained(again, tmp_path / "adapter")
    torch.testing.assert_close(again.get_base_model().state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("how", "words"), [("dequantize", None), ("forward", "unpacked"), ("write", "have changed")]
)
def test_loaded_experts_that_stay_whole(tmp_path, how, words):
    model = torchlass.quantize(moe(), "int4")
    model.save_pretrained(tmp_path)
    config = transformers.CompressedTensorsConfig(dequantize=how == "dequantize")
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config)
    if how == "forward":
        loaded(labelled()["input_ids"])
    experts = loaded.model.layers[0].mlp.experts
    experts.down_proj.data[3, 5, 7] += 1e-3 * (how == "write")
    before = copy.deepcopy(experts.state_dict())
    outcome = outcomes(torchlass.convert(loaded))["model.layers.0.mlp.experts"]
    assert words in outcome if words else "not quantised" not in outcome
    torch.testing.assert_close(experts.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("wanted", ["self_attn", "experts", "layers.1"])
@pytest.mark.parametrize("original", [True, False])
def test_some_experts_or_layers_stay_whole(tmp_path, wanted, original):
    model = moe("mixtral", num_hidden_layers=2)
    torchlass.quantize(model, "int8", module_filter_fn=lambda _, name: wanted in name)
    check_it_loads_back(model, tmp_path, save_original_format=original, max_shard_size="300KB")


def test_experts_of_two_schemes(tmp_path):
    model = moe("qwen2_moe", num_hidden_layers=2, shared_expert_intermediate_size=128)
    torchlass.quantize(
        model, "int4", module_filter_fn=lambda _, name: name.endswith("0.mlp.experts")
    )
    check_it_loads_back(torchlass.quantize(model, "int8"), tmp_path, "only one scheme")


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp", "lm_head"])
@pytest.mark.parametrize("build", [moe, lambda **sizes: language_model("llama", **WIDE, **sizes)])
def test_a_part_is_quantised(tmp_path, part, build):
    model = build(num_hidden_layers=2)
    torchlass.quantize(model.get_submodule(part), "int4")
    check_it_loads_back(model, tmp_path / "packed", state_dict=model.state_dict())
    assert any(key.endswith("_packed") for key in saved(tmp_path / "packed"))
    torchlass.revert(model.get_submodule(part))
    check_it_loads_back(model, tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()


def test_a_tied_head_is_quantised_alone(tmp_path):
    model = language_model("llama", **WIDE, tie_word_embeddings=True)
    torchlass.quantize(model.lm_head, "int4")
    check_it_loads_back(model, tmp_path, "ties its weight")


def test_it_loads_under_another_head(tmp_path):
    model = torchlass.quantize(language_model("llama", **WIDE).eval(), "int4")
    model.save_pretrained(tmp_path)
    ids = labelled()["input_ids"]
    expected = decoded_twin(model).model(ids).last_hidden_state.double()
    for factory in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        output = factory.from_pretrained(tmp_path)(ids, output_hidden_states=True)
        assert error(output.hidden_states[-1], expected) < 0.02


def test_a_model_that_is_built_from_the_config_is_not_quantised(tmp_path):
    model = torchlass.quantize(language_model("llama", **WIDE), "int4")
    transformers.AutoModelForCausalLM.from_config(model.config).save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


def test_the_head_of_an_fp8_checkpoint(tmp_path):
    from integration.test_fp8_models import checkpoint

    model, _ = checkpoint(language_model("qwen3", **WIDE), tmp_path, "cpu")
    torchlass.quantize(model, "int8", module_filter_fn=lambda _, name: name == "lm_head")
    with pytest.warns(UserWarning, match="lm_head decoded, as the rest is in the format fp8"):
        model.save_pretrained(tmp_path / "again")
    quantizer = type(model.hf_quantizer)
    with mock.patch.object(quantizer, "validate_environment"):
        loaded = transformers.Qwen3ForCausalLM.from_pretrained(tmp_path / "again")
    ids = labelled()["input_ids"]
    assert torch.equal(torchlass.convert(loaded)(ids).logits, model(ids).logits)
    assert torchlass.revert(model).config.quantization_config.quant_method == "fp8"


@pytest.mark.parametrize("dtype", DTYPES)
def test_t5_generates_in_stock_and_comes_back_packed(tmp_path, dtype):
    model, ids = torchlass.quantize(tiny_t5(), dtype, group_size=32), labelled()["input_ids"]
    check_it_loads_back(model, tmp_path)
    stock = type(model).from_pretrained(tmp_path)
    options = {"max_new_tokens": 2, "do_sample": False}
    assert torch.equal(stock.generate(ids, **options), model.generate(ids, **options))

    config = transformers.CompressedTensorsConfig(dequantize=False)
    again = torchlass.convert(type(model).from_pretrained(tmp_path, quantization_config=config))
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert error(*(m(ids, labels=ids).logits.double() for m in (again, model))) < 0.02


def test_an_encoder_decoder_of_two_schemes(tmp_path):
    model = tiny_t5()
    torchlass.quantize(model.encoder, "int4", group_size=32)
    check_it_loads_back(torchlass.quantize(model, "int8", group_size=32), tmp_path, "one scheme")


@pytest.mark.parametrize("name", ["gemma3", "llama4_text"])
def test_it_survives_several_round_trips(tmp_path, name):
    from integration.test_every_checkpoint import tiny

    model = tiny(transformers.AutoModelForCausalLM, name)
    for step in ("first", "second"):
        check_it_loads_back(torchlass.quantize(model, "int4", group_size=32), tmp_path / step)
        model = torchlass.convert(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / step)
        )
        assert not any("compressed-tensors" in outcome for outcome in outcomes(model).values())
    check_it_loads_back(torchlass.revert(model), tmp_path / "plain")


@pytest.mark.parametrize("how", ["dequantize", "forward"])
@pytest.mark.parametrize("build", [moe, lambda: language_model("llama", **WIDE)])
def test_an_unpacked_checkpoint_is_quantised_afresh(reference_kernels, tmp_path, how, build):
    model, ids = torchlass.quantize(build(), "int8"), labelled()["input_ids"]
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="dequantize=True"):
        torchlass.quantize(type(model).from_pretrained(tmp_path), "int4")
    config = transformers.CompressedTensorsConfig(dequantize=how == "dequantize")
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    if how == "forward":
        loaded(ids)
    torchlass.convert(torchlass.quantize(loaded, "int4", group_size=64))
    torchlass.convert(torchlass.quantize(torchlass.revert(model), "int4", group_size=64))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert outcomes(loaded) == outcomes(model)
    check_it_loads_back(loaded, tmp_path / "again")


ACTIVATIONS = {"input_activations": {"strategy": "token", "dynamic": True}}


@pytest.mark.parametrize("others", [None, weights(2, 128), weights(8) | ACTIVATIONS], ids=str)
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]])
@pytest.mark.parametrize("reverts", [False, True])
def test_a_merge_into_a_checkpoint_is_kept(tmp_path, others, targets, reverts):
    kind, ids = save_with_the_library(tmp_path, weights(4, 128), others), labelled()["input_ids"]
    model = with_adapters(torchlass.convert(kind.from_pretrained(tmp_path)), target_modules=targets)
    expected = model(ids).logits.double()
    model.state_dict()
    model = (torchlass.revert(model) if reverts else model).merge_and_unload()
    model.state_dict()
    model.save_pretrained(tmp_path / "merged")
    logits = model(ids).logits
    assert error(logits, expected) < 0.05
    assert error(kind.from_pretrained(tmp_path / "merged")(ids).logits, logits.double()) < 0.02
    is_plain = others is None and (reverts or targets == "all-linear")
    config = json.loads((tmp_path / "merged" / "config.json").read_text())
    assert not is_plain or "quantization_config" not in config


def test_what_could_not_be_built_again_is_refused_before_anything_is_written(tmp_path):
    class Sized(transformers.PreTrainedModel):
        def __init__(self, config, size):
            super().__init__(config)
            self.layer = torch.nn.Linear(size, size)

    model = torchlass.quantize(Sized(transformers.PretrainedConfig(), 128), "int8")
    with pytest.raises(RuntimeError, match=r"from its config alone.*revert"):
        model.save_pretrained(tmp_path / "new")
    assert not list(tmp_path.iterdir())

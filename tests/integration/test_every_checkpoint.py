"""Every text and vision-language family, at a tiny size: quantised, saved, and loaded by stock."""

import contextlib
import copy
import warnings
from pathlib import Path

import pytest
import torch

import torchlass

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

TASKS = {
    "causal": "CausalLM",
    "masked": "MaskedLM",
    "encoder-decoder": "Seq2SeqLM",
    "vision-language": "ImageTextToText",
}
# Configs name the same size in many ways. Each gets those of these that it has.
SIZES = {
    32: """hidden_size d_model n_embd dim emb_dim embed_dim word_embed_proj_dim embedding_size
        moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank
        q_lora_rank out_hidden_size projection_dim vision_output_dim projector_input_dim
        projector_output_dim shared_intermediate_size mm_embed_dim text_hidden_size image_size
        true_hidden_size intra_bottleneck_size pooler_hidden_size projector_hidden_size
        d_latents shape_embed_dim pronunciation_embed_dim base_channels""",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers n_head n_heads
        num_attention_heads num_heads decoder_attention_heads encoder_attention_heads depth
        num_decoder_layers num_encoder_layers num_key_value_heads num_kv_heads num_experts_per_tok
        num_encoder_attention_heads num_decoder_attention_heads moe_topk moe_k linear_num_heads
        linear_num_key_heads linear_num_value_heads""",
    1: "n_group n_groups topk_group first_k_dense_replace",
    16: """head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim d_kv chunk_size
        mamba_chunk_size ssm_state_size mamba_d_state state_size linear_head_dim mamba_head_dim
        linear_key_head_dim linear_value_head_dim""",
    64: """intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim d_ff ffn_hidden_size
        intermediate_size_mlp mlp_dim dff d_inner hidden_dim max_position_embeddings""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_num_heads",
    67: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size",
    0: "pad_token_id",
}
# What some families need besides.
OWN = {
    "bamba": {"mamba_n_heads": 4, "attn_layer_indices": [1]},
    "granitemoehybrid": {"mamba_n_heads": 4, "layer_types": ["mamba", "attention"]},
    "mamba2": {"hidden_size": 32, "num_heads": 4, "head_dim": 16},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "lfm2_moe": {
        "num_hidden_layers": 2,
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
    },
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
    "luke": {"entity_vocab_size": 8},
    "chameleon": {"vocabulary_map": {"<image>": 66}},
    "cohere2_vision": {"alignment_intermediate_size": 64},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
}
MOST_PARAMETERS = 5e6
PINNED = Path(__file__).with_name("families_that_load.txt")


def shrunk(config):
    """The arguments that make it and its parts tiny."""
    default = config.to_dict()
    sizes = {
        key: size
        for size, keys in SIZES.items()
        for key in keys.split()
        if key in default and not isinstance(default[key], list | tuple | dict)
    }
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PretrainedConfig):
            sizes[name] = shrunk(part) | {"model_type": part.model_type}
    return sizes


def tiny(factory, name):
    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**shrunk(kind(**OWN.get(name, {}))) | OWN.get(name, {}))
    with torch.device("meta"):
        size = sum(p.numel() for p in factory.from_config(copy.deepcopy(config)).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError("its sizes have other names")
    model = factory.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


@torch.no_grad()
def logits_of(model):
    ids = torch.arange(3, 11).view(2, 4)
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    return model(input_ids=ids, use_cache=False, **more).logits.float()


def check_round_trip(model, folder):
    model.save_pretrained(folder)
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    decoded = torchlass.revert(model)
    try:
        expected = logits_of(decoded)
    except Exception:
        # It needs an image, or sizes that agree. The library's hook unpacks before the call fails.
        with contextlib.suppress(Exception):
            logits_of(loaded)
    else:
        assert (logits_of(loaded) - expected).norm() <= 0.03 * expected.norm(), "its logits differ"
    found = loaded.state_dict()
    for name, tensor in decoded.state_dict().items():
        # Llama 4's experts come back as a list, which its logits have checked.
        if name in found or ".feed_forward.experts." not in name:
            assert torch.equal(found[name].to(tensor.dtype), tensor), name


def outcome(factory, name, folder, dtype="int4", group_size=32):
    """True if it loads back, None if it cannot be tried, and otherwise the error."""
    torch.manual_seed(0)
    try:
        model = tiny(factory, name)
    except Exception:
        return None
    torchlass.quantize(model, dtype, group_size=group_size)
    if not any(name.endswith("_packed") for name, _ in model.named_parameters()):
        return None
    try:
        check_round_trip(model, folder)
    except Exception as error:
        try:
            check_round_trip(tiny(factory, name), folder)
        except Exception:
            return None  # Nor does the stock model come back.
        return f"{error!r:.300}"
    return True


@pytest.mark.parametrize("task", TASKS)
def test_every_family_loads_back(task, tmp_path):
    warnings.simplefilter("ignore")
    factory = getattr(transformers, f"AutoModelFor{TASKS[task]}")
    names = list(factory._model_mapping._model_mapping)
    outcomes = {name: outcome(factory, name, tmp_path / name) for name in names}
    assert not {name: error for name, error in outcomes.items() if isinstance(error, str)}
    sections = dict(part.split(":") for part in PINNED.read_text().split("\n\n"))
    pinned = set(sections[task].split()) & set(names)
    assert pinned and not {name for name in pinned if not outcomes[name]}

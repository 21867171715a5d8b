"""Builds a model of the zoo with random weights, and its inputs."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .model_zoo import DEVICE, Entry
from .own_gpt import Gpt


def build(entry: Entry) -> tuple[Any, dict[str, Any]]:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, inputs = _BUILDERS.get(entry.architecture, _language_model)(entry)
    return model.train(entry.work == "train"), inputs


def has_language_head(entry: Entry) -> bool:
    return _BUILDERS.get(entry.architecture, _encoder_decoder) is _encoder_decoder


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """What is compiled. People compile a model of their own whole."""
    if isinstance(model, Gpt):
        return [model]
    if isinstance(model, (nn.ModuleList, nn.Sequential)):
        return list(model)
    return [block for child in model.children() for block in blocks_of(child)]


def _vision_model(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    settings, name = dict(entry.settings), "vit_base_patch16_224"
    if entry.architecture == "swin":
        # Each of its four stages gets that many blocks.
        settings["depths"], name = (settings["depths"],) * 4, "swin_base_patch4_window7_224"
    model, size = timm.create_model(name, **settings).to(entry.dtype), settings.get("img_size", 224)
    return model, {"images": _images(entry, size), "labels": torch.randint(1000, entry.batch)}


def _images(entry: Entry, size: int) -> Tensor:
    return torch.randn(entry.batch[0], 3, size, size, dtype=entry.dtype)


def _image_classifier(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    config = transformers.AutoConfig.for_model(entry.architecture, **entry.settings)
    model = transformers.AutoModelForImageClassification.from_config(config, dtype=entry.dtype)
    labels = torch.randint(config.num_labels, entry.batch)
    return model, {"pixel_values": _images(entry, config.image_size), "labels": labels}


def _siglip(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    config = transformers.SiglipConfig(text_config=entry.settings, vision_config=entry.settings)
    model = transformers.AutoModel.from_config(config, dtype=entry.dtype)
    ids = torch.randint(3, config.text_config.vocab_size, entry.batch)
    return model, {
        "input_ids": ids,
        "pixel_values": _images(entry, config.vision_config.image_size),
    }


def _speech_recogniser(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    config, (rows, frames) = transformers.Wav2Vec2Config(**entry.settings), entry.batch
    model = transformers.AutoModelForCTC.from_config(config, dtype=entry.dtype)
    # As it is fine-tuned.
    model.freeze_feature_encoder()
    sound = torch.randn(rows, 320 * frames + 80, dtype=entry.dtype)
    labels = torch.randint(1, config.vocab_size, (rows, frames // 4))
    return model, {"input_values": sound, "labels": labels}


class _Embedder(nn.Module):
    """A sentence encoder that is trained on pairs, with the batch's other rows as negatives."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, masks: Tensor) -> Tensor:
        embeddings = []
        for side, mask in zip(ids.unbind(1), masks.unbind(1), strict=True):
            states = self.encoder(side, mask).last_hidden_state
            embeddings.append(nn.functional.normalize((states * mask[..., None]).sum(1)))
        if not self.training:
            return torch.cat(embeddings)
        scores = 20 * embeddings[0] @ embeddings[1].T
        pairs = torch.arange(len(scores), device=scores.device)
        return nn.functional.cross_entropy(scores, pairs)


def _embedding_model(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    kind = "bert" if entry.architecture == "embedder" else entry.architecture
    config, (rows, length) = transformers.AutoConfig.for_model(kind, **entry.settings), entry.batch
    encoder = transformers.AutoModel.from_config(config, add_pooling_layer=False)
    model = _Embedder(encoder).to(entry.dtype)
    masks = torch.arange(length) < torch.randint(length // 4, length + 1, (rows, 2, 1))
    return model, {"ids": torch.randint(3, config.vocab_size, masks.shape), "masks": masks.long()}


def _quantize_to_nf4(model: Any) -> None:
    """As loading a checkpoint would."""
    from bitsandbytes.nn import LinearNF4, Params4bit

    for name, old in [*model.base_model.named_modules()]:
        if type(old) is nn.Linear:
            new = LinearNF4(old.in_features, old.out_features, False, model.dtype, device="meta")
            weight = Params4bit(old.weight.data, False, quant_type="nf4", module=new)
            new.weight, new.bias = weight.to(DEVICE), old.bias
            model.base_model.set_submodule(name, new)
    model.is_loaded_in_4bit = True


def _language_model(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    task = "MaskedLM" if entry.architecture.endswith("bert") else "CausalLM"
    config = transformers.AutoConfig.for_model(
        entry.architecture, use_cache=entry.work != "train", **entry.settings
    )
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=entry.dtype)
    # GPT-2 otherwise logs a warning about its loss.
    model.loss_type = f"For{task}"
    if entry.architecture == "gemma4_text":
        # It does not scale its scores. With random weights, 16 bits would then be far from 32.
        for block in blocks_of(model):
            nn.init.constant_(block.self_attn.q_norm.weight, 1 / 16)
    if entry.in_nf4:
        _quantize_to_nf4(model)
    if entry.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**entry.lora))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(parameter, std=0.01)
    ids = torch.randint(3, config.vocab_size, entry.batch)
    return model, {"input_ids": ids} | ({"labels": ids} if entry.work == "train" else {})


def _encoder_decoder(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    config = transformers.AutoConfig.for_model(
        entry.architecture, use_cache=False, **entry.settings
    )
    rows, *lengths = entry.batch
    inputs = {"labels": torch.randint(3, config.vocab_size, (rows, lengths[-1]))}
    if entry.architecture == "whisper":
        factory, frames = transformers.AutoModelForSpeechSeq2Seq, 2 * config.max_source_positions
        inputs["input_features"] = torch.randn(rows, config.num_mel_bins, frames, dtype=entry.dtype)
    else:
        factory = transformers.AutoModelForSeq2SeqLM
        inputs["input_ids"] = torch.randint(3, config.vocab_size, (rows, lengths[0]))
    return factory.from_config(config, dtype=entry.dtype), inputs


def _flux(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import diffusers

    model = diffusers.FluxTransformer2DModel(**entry.settings).to(entry.dtype)
    (rows, patches, words), config = entry.batch, model.config
    shapes = {
        "hidden_states": (rows, patches, config.in_channels),
        "encoder_hidden_states": (rows, words, config.joint_attention_dim),
        "pooled_projections": (rows, config.pooled_projection_dim),
        "timestep": (rows,),
        "img_ids": (patches, 3),
        "txt_ids": (words, 3),
    }
    return model, _noise(entry, shapes)


def _noise(entry: Entry, shapes: dict[str, Any]) -> dict[str, Any]:
    return {name: torch.randn(shape, dtype=entry.dtype) for name, shape in shapes.items()}


def _latent_size(patches: int) -> tuple[int, int]:
    """The squarest with this many patches of 2x2."""
    height = next(n for n in range(math.isqrt(patches), 0, -1) if patches % n == 0)
    return 2 * height, 2 * patches // height


def _sd3(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import diffusers

    model = diffusers.SD3Transformer2DModel(**entry.settings).to(entry.dtype)
    (rows, patches, words), config = entry.batch, model.config
    shapes = {
        "hidden_states": (rows, config.in_channels, *_latent_size(patches)),
        "encoder_hidden_states": (rows, words, config.joint_attention_dim),
        "pooled_projections": (rows, config.pooled_projection_dim),
        "timestep": (rows,),
    }
    return model, _noise(entry, shapes)


def _wan(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import diffusers

    model = diffusers.WanTransformer3DModel(**entry.settings).to(entry.dtype)
    (rows, patches, words), config = entry.batch, model.config
    shapes = {
        "hidden_states": (rows, config.in_channels, 2, *_latent_size(patches // 2)),
        "encoder_hidden_states": (rows, words, config.text_dim),
        "timestep": (rows,),
    }
    return model, _noise(entry, shapes)


def _own_gpt(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    ids = torch.randint(entry.settings["vocabulary"], entry.batch)
    return Gpt(**entry.settings).to(entry.dtype), {"ids": ids, "labels": ids}


_BUILDERS = {
    "vit": _vision_model,
    "swin": _vision_model,
    "dinov2": _image_classifier,
    "siglip": _siglip,
    "wav2vec2": _speech_recogniser,
    "embedder": _embedding_model,
    "mpnet": _embedding_model,
    "whisper": _encoder_decoder,
    "t5": _encoder_decoder,
    "flux": _flux,
    "sd3": _sd3,
    "wan": _wan,
    "own": _own_gpt,
}


def result_of(entry: Entry, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    """The loss, if it trains. A denoiser's target is zero."""
    trains = entry.work == "train"
    inputs = {name: value for name, value in inputs.items() if trains or name != "labels"}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=entry.autocast):
        if "images" in inputs:
            scores: Tensor = model(inputs["images"])
            return nn.functional.cross_entropy(scores, inputs["labels"]) if trains else scores
        output = model(
            **inputs, **{"return_loss": trains} if entry.architecture == "siglip" else {}
        )
    if isinstance(output, Tensor):
        return output
    if not trains:
        # Scores of random embeddings are near zero, and so mostly rounding.
        result: Tensor = output.get("image_embeds", output[0])
    else:
        result = output["loss"] if "loss" in output else output[0].float().square().mean()
    return result

"""Builds a model of the zoo with random weights, and its inputs."""

from types import SimpleNamespace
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


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """What is compiled. People compile a model of their own whole."""
    if isinstance(model, Gpt):
        return [model]
    if isinstance(model, (nn.ModuleList, nn.Sequential)):
        return list(model)
    return [block for child in model.children() for block in blocks_of(child)]


def _vision_model(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    model = timm.create_model("vit_base_patch16_224", **entry.settings).to(entry.dtype)
    size = entry.settings.get("img_size", 224)
    images = torch.randn(*entry.batch, 3, size, size, dtype=entry.dtype)
    return model, {"images": images, "labels": torch.randint(1000, entry.batch)}


class _Embedder(nn.Module):
    """A sentence encoder that is trained on pairs, with the batch's other rows as negatives."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, masks: Tensor) -> SimpleNamespace:
        embeddings = []
        for side, mask in zip(ids, masks, strict=True):
            states = self.encoder(side, mask).last_hidden_state
            embeddings.append(nn.functional.normalize((states * mask[..., None]).sum(1)))
        scores = 20 * embeddings[0] @ embeddings[1].T
        pairs = torch.arange(len(scores), device=scores.device)
        return SimpleNamespace(loss=nn.functional.cross_entropy(scores, pairs))


def _embedding_model(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    config, (rows, length) = transformers.BertConfig(**entry.settings), entry.batch
    model = _Embedder(transformers.BertModel(config, add_pooling_layer=False)).to(entry.dtype)
    masks = torch.arange(length) < torch.randint(length // 4, length + 1, (2, rows, 1))
    return model, {"ids": torch.randint(3, config.vocab_size, masks.shape), "masks": masks.long()}


def _language_model(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    task = "MaskedLM" if entry.architecture.endswith("bert") else "CausalLM"
    config = transformers.AutoConfig.for_model(
        entry.architecture, use_cache=entry.work != "train", **entry.settings
    )
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=entry.dtype)
    # GPT-2 otherwise logs a warning about its loss.
    model.loss_type = f"For{task}"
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
    return model, {name: torch.randn(shape, dtype=entry.dtype) for name, shape in shapes.items()}


def _own_gpt(entry: Entry) -> tuple[nn.Module, dict[str, Any]]:
    ids = torch.randint(entry.settings["vocabulary"], entry.batch)
    return Gpt(**entry.settings).to(entry.dtype), {"ids": ids, "labels": ids}


_BUILDERS = {
    "vit": _vision_model,
    "embedder": _embedding_model,
    "whisper": _encoder_decoder,
    "t5": _encoder_decoder,
    "flux": _flux,
    "own": _own_gpt,
}


def result_of(entry: Entry, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    """The loss, if it trains."""
    with torch.autocast(DEVICE, torch.bfloat16, enabled=entry.autocast):
        if "images" in inputs:
            return nn.functional.cross_entropy(model(inputs["images"]), inputs["labels"])
        output = model(**inputs)
    if isinstance(output, Tensor):
        return output
    result: Tensor = output.loss if entry.work == "train" else output[0]
    return result

"""The layouts in which transformers loads experts from a compressed-tensors checkpoint."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..._weights.packed import PackedWeight
from . import loader

_PLAIN_JOINS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


def part_names(rules: list[Any], key: str) -> list[str] | None:
    """The names of an expert's matrices that transformers joins into this weight, if it does."""
    if find_spec("transformers.integrations.compressed_tensors") is None:
        return None
    for rule in filter(loader.joins_experts, rules):
        names = [source.rpartition("*.")[2] for source in rule.source_patterns]
        parts = [f"{key.rpartition('.')[0]}.0.{name}" for name in names]
        is_plain = [type(op).__name__ for op in rule.operations] in _PLAIN_JOINS
        if is_plain and all(rule.rename_source_key(part)[0] == key for part in parts):
            return names
    return None


def obstacle(weight: PackedWeight) -> str | None:
    if not weight.values.is_floating_point():
        return None
    if weight.scales.size(-1) > 1:
        return "transformers loads FP8 experts only with group_size=None"
    is_bfloat16 = weight.scales.dtype is torch.bfloat16
    return None if is_bfloat16 else "transformers loads FP8 experts only into bfloat16"


def cut(key: str, weight: PackedWeight, names: list[str]) -> dict[str, Tensor]:
    """Each expert's matrices, on the CPU, since saving copies tensors that share a storage."""
    tensors, owner = {}, key.rpartition(".")[0]
    is_float, rows = weight.values.is_floating_point(), weight.size(0) // len(names)
    for index, wholes in enumerate(zip(weight.values.cpu(), weight.scales.cpu(), strict=True)):
        for name, values, scales in zip(names, *(t.split(rows) for t in wholes), strict=True):
            part = f"{owner}.{index}.{name}"
            tensors[part if is_float else f"{part}_packed"] = values
            tensors[f"{part}_scale"] = scales
            tensors |= {} if is_float else {f"{part}_shape": torch.tensor([rows, weight.depth])}
    return tensors


def is_llama4_list(module: Any) -> bool:
    """transformers loads Llama 4's experts as a list of MLPs if the checkpoint is quantised."""
    return type(module).__name__ == "SequentialLlama4TextExperts"


def lay_out_llama4(model: Any, state: dict[str, Tensor], *, as_list: bool) -> None:
    for name, module in model.named_modules():
        if as_list and type(module).__name__ == "Llama4TextExperts":
            gates, ups = state.pop(f"{name}.gate_up_proj").cpu().chunk(2, -1)
            stacks = {"gate": gates, "up": ups, "down": state.pop(f"{name}.down_proj").cpu()}
            for part, stack in stacks.items():
                for index, matrix in enumerate(stack):
                    state[f"{name}.{index}.{part}_proj.weight"] = matrix.T.contiguous()
        elif not as_list and is_llama4_list(module):
            gates, ups, downs = (
                torch.stack(
                    [state.pop(f"{name}.{i}.{part}_proj.weight").cpu() for i in range(len(module))]
                ).mT
                for part in ("gate", "up", "down")
            )
            state[f"{name}.gate_up_proj"] = torch.cat([gates, ups], -1)
            state[f"{name}.down_proj"] = downs.contiguous()

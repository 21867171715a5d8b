"""Finds the packed form of experts that transformers has unpacked from a checkpoint.

Loading stays as it is, but each module keeps the checkpoint's scales. Its values follow from those.
"""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._runtime.import_hook import extending, when_imported
from ..._weights.packed import GROUP_SIZES, PackedWeight

_SOURCE = "transformers.integrations.compressed_tensors"
# An attribute with each weight's scales, and its bits or None for FP8.
LOADED = "_scales_when_loaded"


def _note(tensors: dict[str, Any], sources: list[str], model: Any, key: str) -> None:
    """Each source that the checkpoint has is a list, with a tensor for each expert."""
    found = {name: tensors[name] for name in sources if isinstance(tensors.get(name), list)}
    scales = [torch.stack(parts).cpu() for name, parts in found.items() if "weight_scale" in name]
    owner, _, name = key.rpartition(".")
    module = model.get_submodule(owner)
    if not scales or getattr(module, name).dim() != 3 or any(s.dim() != 3 for s in scales):
        return
    words = [parts[0].size(-1) for source, parts in found.items() if "weight_packed" in source]
    bits = 32 * words[0] // getattr(module, name).size(-1) if words else None
    vars(module).setdefault(LOADED, {})[name] = torch.cat(scales, 1), bits


def _wrap_unpacking(source: ModuleType) -> None:
    kind = source.DecompressExperts
    stock = kind.convert

    @functools.wraps(stock)
    def convert(self: Any, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with extending(_SOURCE):
            if not self.hf_quantizer.quantization_config.dequantize:
                places = (kwargs[name] for name in ("source_patterns", "model", "full_layer_name"))
                _note(input_dict, *places)
        return stock(self, input_dict, *args, **kwargs)

    kind.convert = convert


def _divided(matrix: Tensor, scales: Tensor, bits: int | None) -> PackedWeight:
    groups = matrix.float().unflatten(-1, (scales.size(-1), -1))
    values = (groups / scales.float().unsqueeze(-1)).nan_to_num_(0).flatten(-2)
    if bits is None:
        values = values.clamp_(-448, 448).to(torch.float8_e4m3fn)
        return PackedWeight(values, scales, None, 8, matrix.size(-1))
    values = values.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return PackedWeight.from_signed(values, scales, None, bits)


@torch.no_grad()
def packed_again(weight: Tensor, scales: Tensor, bits: int | None) -> PackedWeight | None:
    """None unless there are kernels for it, and it decodes to exactly this weight."""
    depth, groups = weight.size(-1), scales.size(-1)
    has_kernels = bits in (4, 8, None) and (groups == 1 or depth / groups in GROUP_SIZES)
    if not has_kernels or scales.shape[:2] != weight.shape[:2]:
        return None
    scales, values = scales.to(weight), []
    # One expert at a time, since the float32 copies are large.
    for matrix, own in zip(weight, scales, strict=True):
        packed = _divided(matrix, own, bits)
        if not torch.equal(packed.decoded(weight.dtype), matrix):
            return None
        values.append(packed.values)
    return packed._replace(values=torch.stack(values), scales=scales)


when_imported(_SOURCE, _wrap_unpacking)

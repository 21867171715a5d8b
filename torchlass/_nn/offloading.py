"""Lets accelerate offload FP8 values, which have another name in a `state_dict`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


class _BySavedName(Mapping[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._tensors[name]
        except KeyError:
            return self._tensors[name.removesuffix("_packed")]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def notice(attribute: str, value: Any) -> None:
    """accelerate's hook looks each parameter's name up in a `state_dict`."""
    if attribute == "_hf_hook":
        for hook in getattr(value, "hooks", [value]):
            if getattr(hook, "weights_map", None) is not None:
                hook.weights_map = _BySavedName(hook.weights_map)

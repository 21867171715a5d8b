"""A `DynamicCache` with room to append in place, and the masks that go with it."""

import sys
from typing import Any

from torch import Tensor

from ...._convert.assumptions import Obstacle
from ...._ops.decoding import Appended, History, Slots, Unrotated, Visible


def require_dynamic(cache: Any) -> None:
    home = sys.modules["transformers.cache_utils"]
    if type(cache) is not home.DynamicCache or cache.offloading:
        raise Obstacle(
            "it has no cache" if cache is None else "its cache is not a plain DynamicCache"
        )
    for layer in cache.layers:
        is_plain = type(layer) in (home.DynamicLayer, home.DynamicSlidingWindowLayer)
        if not is_plain or getattr(layer, "record_past", False):
            raise Obstacle(f"its cache has a {type(layer).__name__}")


def masks_for(config: Any, history: History) -> Visible | dict[str, Visible]:
    """Stand-in masks, in the form that transformers passes to a model with a static cache."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    windows = {"full_attention": 0, "sliding_attention": window}
    is_chunked = kinds is None and not window and getattr(config, "attention_chunk_size", None)
    if is_chunked or not windows.keys() >= set(kinds or ()):
        raise Obstacle("it has a layer that is neither full nor sliding attention")
    if not getattr(config, "is_causal", True) or getattr(
        config, "use_bidirectional_attention", False
    ):
        raise Obstacle("its attention is not causal")
    if kinds is None:
        return Visible.of(history, window or 0)
    return {kind: Visible.of(history, windows[kind] or 0) for kind in kinds}


def _with_room(held: Tensor, room: int) -> Tensor:
    batch, heads, length, width = held.shape
    grown = held.new_empty(batch, heads, length + room, width)
    grown[:, :, :length] = held
    return grown


class GrownCache:
    """Copies a cache's layers into larger tensors. `publish` updates the cache's views of those."""

    def __init__(self, cache: Any, room: int) -> None:
        self.cache, self.length = cache, cache.get_seq_length()
        self.end, self.slots = self.length + room, list[Slots]()
        if not self.length or any(x.get_seq_length() != self.length for x in cache.layers):
            raise Obstacle("not every layer of its cache has the prompt")
        for layer in cache.layers:
            first = self.length - layer.keys.size(2)
            self.slots.append(
                Slots(_with_room(layer.keys, room), _with_room(layer.values, room), first)
            )
            self._publish(layer, self.slots[-1])

    def _publish(self, layer: Any, slots: Slots) -> None:
        begin, end = 0, self.length - slots.first_position
        if layer.is_sliding:
            begin, layer.cumulative_length = max(end - layer.sliding_window + 1, 0), self.length
        layer.keys, layer.values = slots.keys[:, :, begin:end], slots.values[:, :, begin:end]

    def publish(self) -> None:
        for layer, slots in zip(self.cache.layers, self.slots, strict=True):
            self._publish(layer, slots)


class CacheInStep:
    """What the model is given for its cache, in one call."""

    def __init__(self, slots: list[Slots]) -> None:
        self._unwritten = dict(enumerate(slots))

    def update(
        self, key: Tensor | Unrotated, value: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Appended, Appended]:
        slots = self._unwritten.pop(layer)
        return Appended(slots, key), Appended(slots, value)

    def get_seq_length(self, *_: Any, **__: Any) -> object:
        """An opaque value, since some models ask for the length and never use it."""
        return object()

    def require_written(self) -> None:
        if self._unwritten:
            raise Obstacle("a layer of its cache is not written")

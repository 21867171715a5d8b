"""A model's forward on one token a row, captured for as many tokens as its cache has room for."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...._convert.assumptions import Obstacle
from ...._ops.block.nodes import uncached_casts
from ...._ops.decoding import History, this_thread
from ...._runtime import graphs
from ..padding import TEXT_MODELS
from .cache import CacheInStep, GrownCache, masks_for, require_dynamic

# Growing copies the cache and captures again, so it adds at least this many tokens, or this share
# of its length if that is more.
LEAST_GROWTH, _GROWTH = 512, 0.25
_TENSORS = "input_ids", "position_ids", "attention_mask"
_SETTINGS = frozenset({"use_cache", "return_dict", "logits_to_keep"})


def cache_name(inputs: dict[str, Any]) -> str:
    return next((name for name in inputs if name in TEXT_MODELS.caches), "")


def _check(inputs: dict[str, Any], cache: Any, device: torch.device) -> None:
    for name, value in inputs.items():
        is_known = name in _TENSORS or (name in _SETTINGS and not isinstance(value, Tensor))
        if not (is_known or value is cache or value is None or value is False):
            raise Obstacle(f"its forward is given {name}")
    require_dynamic(cache)
    tokens, positions, mask = map(inputs.get, _TENSORS)
    if tokens is None or positions is None or tokens.size(-1) != 1 or tokens.device != device:
        raise Obstacle("its forward is not given one token and its position")
    shape = len(tokens), cache.get_seq_length() + 1
    if mask is not None and (type(mask) is not Tensor or mask.shape != shape):
        raise Obstacle("its mask is not one row for each sequence")


@contextlib.contextmanager
def _failures_as_obstacles() -> Iterator[None]:
    """Any error refuses the capture: a misused stand-in may raise anything, as may a host wait."""
    try:
        yield
    except Obstacle:
        raise
    except Exception as error:
        raise Obstacle(f"a capture failed: {str(error).partition(os.linesep)[0]}") from None


class Step:
    """One captured decoding step. `inputs` are its first call's, and at most `calls` are made."""

    def __init__(
        self, model: nn.Module, inputs: dict[str, Any], device: torch.device, calls: int
    ) -> None:
        self._model, self._name, self._given = model, cache_name(inputs), set(inputs)
        _check(inputs, cache := inputs.get(self._name), device)
        config, length = model.config.get_text_config(decoder=True), cache.get_seq_length()  # type: ignore[union-attr, operator]
        room = min(calls, max(LEAST_GROWTH, int(_GROWTH * length)))
        self._tokens, self._positions = inputs["input_ids"].clone(), inputs["position_ids"].clone()
        mask = inputs.get("attention_mask")
        mask = self._tokens.new_ones(len(self._tokens), length + 1) if mask is None else mask
        self._history = History.of(mask.to(device), room, config.num_attention_heads)
        own = self._tokens, self._positions, masks_for(config, self._history)
        self._inputs = inputs | dict(zip(_TENSORS, own, strict=True))
        self.cache = GrownCache(cache, room)
        with _failures_as_obstacles():
            self._graph = graphs.capture(self._forward, device)

    def _forward(self) -> Any:
        cache, this_thread.is_decoding = CacheInStep(self.cache.slots), True
        try:
            # A cast that autocast had kept could be freed while the graph still reads it.
            with uncached_casts():
                output = self._model(**self._inputs | {self._name: cache})
        finally:
            this_thread.is_decoding = False
        cache.require_written()
        if others := output.keys() - {"logits", self._name}:
            raise Obstacle(f"its forward returns {min(others)}")
        self._positions += 1
        self._history.position.add_(1)
        output[self._name] = self.cache.cache
        return output

    @property
    def is_full(self) -> bool:
        return bool(self.cache.length == self.cache.end)

    def takes(self, inputs: dict[str, Any]) -> bool:
        is_alike = inputs.keys() == self._given and inputs[self._name] is self.cache.cache
        return is_alike and inputs["input_ids"].shape == self._tokens.shape

    def start(self, tokens: Tensor | None = None, positions: Tensor | None = None) -> None:
        """Starts a replay. By default it keeps the last tokens, and the positions have advanced."""
        for own, given in ((self._tokens, tokens), (self._positions, positions)):
            if given is not None:
                own.copy_(given)
        self._graph.start()

    def finish(self) -> Any:
        """Commits the step, which could be abandoned until now. Its logits last until `start`."""
        self._graph.join()
        self.cache.length += 1
        return self._graph.result

    def close(self) -> None:
        """Frees the graph. The cache's layers are then the only owners of their memory."""
        self._graph.close()
        self.cache.slots.clear()

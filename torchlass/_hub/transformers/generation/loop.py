"""Gives transformers' sampling loop a model whose decoding calls are replays."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...._convert.assumptions import Obstacle
from .attention import without_cudnn_attention
from .cache import require_dynamic
from .coverage import Snapshot, are_transformers_own, require_covered, snapshot_of, tensors_of
from .step import Step, cache_name

# Why each model's latest `generate` ran its own forward for some tokens, if it did.
latest_obstacles: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
# A capture takes the host about as long as one step does.
_FEWEST_STEPS = 3
_MAKING_INPUTS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
_OTHER_LOOPS = {"_beam_search": "it searched with beams", "_assisted_decoding": "it was assisted"}


def _mixin() -> Any:
    return getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)


class _Replaying:
    """It stands for the model during one call of the loop. Nothing of it outlives that call."""

    def __init__(self, model: Any, calls: int, is_watched: bool) -> None:
        self._model, self._calls, self._is_watched = model, calls, is_watched
        self._modules = list(model.modules())
        self._device = require_covered(self._modules)
        self._step: Step | None = None
        self._is_on, self._has_started = True, False
        # Of the model and of its cache, if other code runs between tokens.
        self._snapshots: list[Snapshot] = []
        makers = (getattr(getattr(model, name), "__func__", None) for name in _MAKING_INPUTS)
        self._knows_inputs = [*makers] == [getattr(_mixin(), name) for name in _MAKING_INPUTS]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        with without_cudnn_attention():
            return self._model._prefill(*args, **kwargs)

    def __call__(self, **inputs: Any) -> Any:
        if self._is_on:
            try:
                return self._replay(inputs)
            except Obstacle as obstacle:
                latest_obstacles[self._model], self._is_on = str(obstacle), False
                self.close()
        return self._model(**inputs)

    def _new_step(self, inputs: dict[str, Any]) -> Step:
        if self._is_watched:
            self._modules = list(self._model.modules())
            require_covered(self._modules)
        self.close()
        # Whatever becomes of the parameters, a replay must not read memory that has been freed.
        self._weights = [tensor.detach() for tensor in tensors_of(self._modules)]
        self._step = Step(self._model, inputs, self._device, self._calls)
        return self._step

    def _replay(self, inputs: dict[str, Any]) -> Any:
        step, is_watched = self._step, self._is_watched or not self._knows_inputs
        if step and not (step.takes(inputs) and all(x.holds() for x in self._snapshots[1:])):
            raise Obstacle("its cache or its inputs changed between two tokens")
        if step is None or step.is_full:
            step = self._new_step(inputs)
            step.start()
        elif not self._has_started:
            step.start(inputs["input_ids"], inputs["position_ids"])
        # Checking the model is slow, so it comes after the GPU has been given its work.
        if not all(each.holds() for each in self._snapshots[:1]):
            raise Obstacle("it changed between two tokens")
        output, self._has_started = step.finish(), False
        self._calls -= 1
        if is_watched:
            step.cache.publish()
            of_model = self._snapshots[:1] or [snapshot_of(self._modules)]
            self._snapshots = [*of_model, Snapshot(step.cache.cache.layers, [])]
        return output

    def run_ahead(self, input_ids: Tensor) -> None:
        """Starts the next step before the loop waits to learn whether it is wanted."""
        step = self._step
        if step and not step.is_full and self._knows_inputs and not self._is_watched:
            step.start(input_ids[:, -1:])
            self._has_started = True

    def close(self) -> None:
        if step := self._step:
            # Other code may have changed a cache that is up to date.
            if not self._snapshots:
                step.cache.publish()
            step.close()
        self._step, self._snapshots = None, []


class _WithHeadStart:
    """Stands for the stopping criteria, which are the first to see each new token."""

    def __init__(self, criteria: Any, start: Callable[[Tensor], None]) -> None:
        self._criteria, self._start = criteria, start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._criteria, name)

    def __iter__(self) -> Iterator[Any]:
        yield from self._criteria

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._start(input_ids)
        return self._criteria(input_ids, *args, **kwargs)


def _sample(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **kwargs: Any,
) -> Any:
    def loop(decoder: Any, criteria: Any) -> Any:
        arguments = input_ids, logits_processor, criteria, generation_config
        return model._stock_class._sample(decoder, *arguments, **kwargs)

    calls = (stopping_criteria.max_length or sys.maxsize) - input_ids.size(1) - 1
    callbacks = [*logits_processor, *stopping_criteria, *filter(None, [kwargs.get("streamer")])]
    try:
        if calls < _FEWEST_STEPS:
            raise Obstacle(f"it was for fewer than {_FEWEST_STEPS + 1} tokens")
        if generation_config.is_assistant or kwargs.get("synced_gpus"):
            raise Obstacle("it was an assistant's, or had synced_gpus=True")
        if model.config.is_encoder_decoder or torch.compiler.is_compiling():
            raise Obstacle("it has an encoder, or is being compiled")
        require_dynamic(kwargs.get(cache_name(kwargs)))
        decoder = _Replaying(model, calls, not are_transformers_own(callbacks))
    except Obstacle as obstacle:
        latest_obstacles[model], decoder = str(obstacle), None
    if decoder is None:
        return loop(model, stopping_criteria)
    latest_obstacles[model] = None
    try:
        return loop(decoder, _WithHeadStart(stopping_criteria, decoder.run_ahead))
    finally:
        decoder.close()


def _noting(stock_loop: Callable[..., Any], why: str) -> Callable[..., Any]:
    @functools.wraps(stock_loop)
    def loop(model: Any, *args: Any, **kwargs: Any) -> Any:
        latest_obstacles[model] = why
        return stock_loop(model, *args, **kwargs)

    return loop


def generation_members(stock: Any) -> dict[str, Any]:
    """Methods for a converted class. Empty if it has its own loop, or transformers is too old."""
    mixin = _mixin()
    if not hasattr(mixin, "_prefill") or getattr(stock, "_sample", None) is not mixin._sample:
        return {}
    others = {name: _noting(getattr(stock, name), why) for name, why in _OTHER_LOOPS.items()}
    return {"_sample": _sample, **others}

"""How transformers' text models call their blocks and attention, and what their losses read."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..._convert.assumptions import Assumptions, Obstacle
from ..._convert.graph import Effect, Node
from ..._convert.padding.arguments import parameters_of
from ..._convert.padding.stack import expects_packing
from ..._convert.patterns import assume, maker
from ..._convert.read.operations import torch_op
from ..._convert.registry import Calling
from ..._ops.sequences import UNLIMITED, Sequences, attend
from . import expert_formats, experts
from .eager import CHANGING_ATTENTION, require_plain_attention

# SDPA's function either follows these keywords as `_attention` does, or ignores them.
_KEYWORDS = {"dropout", "scaling", "is_causal", "sliding_window", "position_ids", "**"}
_MASK_MAKERS = frozenset({"create_causal_mask", "create_sliding_window_causal_mask"})
# Unless this keyword is false, those makers wait for the device, to return None without padding.
_SKIPS = "allow_is_causal_skip"
_OTHER_TARGETS = "start_positions", "next_sentence_label", "sentence_order_label", "mc_labels"


def _attention(
    is_module_causal: bool,
    _module: None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    window = sequences.window
    if window is None:
        is_causal = is_module_causal if is_causal is None else is_causal
        window = UNLIMITED, 0 if is_causal else UNLIMITED
    return attend((query, key, value), sequences, window, dropout, scaling), None


def _eager_attention(
    is_training: bool, *args: Any, dropout: float = 0.0, scaling: float | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Unlike SDPA, eager attention is causal only if its mask is."""
    return _attention(False, *args, dropout * is_training, scaling)  # type: ignore[call-arg]


def _make_mask(scope: dict[str, Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    maker, hidden = scope[name], kwargs.get("inputs_embeds")
    may_wait = kwargs.get("attention_mask") is not None and kwargs.get("past_key_values") is None
    if (
        may_wait
        and hidden is not None
        and _SKIPS in parameters_of(maker)
        and expects_packing(hidden)
    ):
        kwargs.setdefault(_SKIPS, False)
    return maker(*args, **kwargs)


def mask_makers(forward: Any) -> dict[str, Callable[..., Any]]:
    names = _MASK_MAKERS.intersection(forward.__code__.co_names, forward.__globals__)
    return {name: functools.partial(_make_mask, forward.__globals__, name) for name in names}


def _pooled_positions(model: Any, ids: Tensor | None, hidden: Tensor) -> Tensor:
    """What a classifier reads: a decoder's last token that is not padding, or else the first."""
    positions = torch.arange(hidden.size(1), device=hidden.device).expand(hidden.shape[:2])
    if not hasattr(model, "score"):
        return positions == 0
    pad = model.config.get_text_config().pad_token_id
    counted = positions if ids is None or pad is None else positions * (ids != pad).to(positions)
    return positions == counted.amax(1, keepdim=True)


def _chosen_attention(call: Node) -> str | None:
    """Code for the callee, if that is `ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)`.

    It gives None for the model's own eager function.
    """
    choice = maker(call.inputs[0], "call")
    method = choice and maker(choice.inputs[0], ".get_interface")
    name = choice and method and maker(choice.inputs[1], "._attn_implementation")
    table, config = (node and node.inputs[0].known for node in (method, name))
    if not (table and config):
        return None
    return f"{table.code}.get_interface({config.code}._attn_implementation, None)"


def calls_sdpa(call: Node, seen: Assumptions) -> bool | None:
    """None unless it calls the attention that a config names."""
    if (chosen := _chosen_attention(call)) is None:
        return None
    sdpa = sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward
    return seen.decide(f"{chosen} is {seen.scope.name_of(sdpa)}")


def _require_known_keywords(call: Node, seen: Assumptions) -> None:
    for keyword, value in zip(call.keywords[6:], call.inputs[6:], strict=True):
        is_none = value.known and value.known.value is None and assume(value.known, seen) is None
        if keyword not in _KEYWORDS and not is_none:
            if value.known:
                seen.require(f"{value.known.code} is not None")
            raise Obstacle(f"its attention is given {keyword or 'further arguments'}")


def _experts_obstacle(module: Any) -> str | None:
    return experts.version_obstacle(module) or expert_formats.obstacle(module)


class TextModels:
    mask, angles = "attention_mask", "position_embeddings"
    caches = frozenset({"past_key_values", "cache", "layer_past"})
    given = frozenset({mask, angles, *caches, "position_ids", "cache_position", "use_cache"})
    withheld = frozenset({"key_value_states"})

    def attention(self, call: Node, seen: Assumptions) -> Callable[..., Any] | None:
        choice, module = call.inputs[0].node, call.inputs[1].known
        if not (choice and module) or (is_sdpa := calls_sdpa(call, seen)) is None:
            return None
        eager = choice.inputs[-1].known
        if not is_sdpa and not (eager and seen.decide(f"{_chosen_attention(call)} is None")):
            raise Obstacle('its attn_implementation is neither "sdpa" nor "eager"')
        if not torch_op(seen.fix(f"{seen.scope.name_of(F)}.scaled_dot_product_attention")):
            raise Obstacle("F.scaled_dot_product_attention is patched")
        _require_known_keywords(call, seen)
        # The choice is now an assumption, so the plan need not make it.
        choice.effect = Effect.NONE
        if eager and not is_sdpa:
            keywords = dict(zip(call.keywords[6:], call.inputs[6:], strict=True))
            require_plain_attention(assume(eager, seen), module.code, keywords, seen)
            return functools.partial(_eager_attention, seen.decide(f"{module.code}.training"))
        return functools.partial(
            _attention, seen.decide(f"getattr({module.code}, 'is_causal', True)")
        )

    def unwrapped(self, module: str, seen: Assumptions) -> str:
        kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)
        while seen.fix(f"type({module})") is kind:
            module = seen.child(module, "base_layer")
        return module

    def are_experts(self, module: str, seen: Assumptions) -> bool:
        if not experts.has_experts(seen.modules[module]):
            return False
        if why := seen.fix(f"{seen.scope.name_of(_experts_obstacle)}({module})"):
            raise Obstacle(f"{seen.label(module)} keeps its own code: {why}")
        seen.fix(f"type({module}).forward")
        return True

    def check_argument(self, model: Any, name: str, value: Any) -> None:
        is_boolean = name == self.mask and getattr(value, "dtype", None) is torch.bool
        if is_boolean and model.config._attn_implementation == "eager":
            raise Obstacle("its eager attention would add a boolean mask to the scores")
        is_refused = name in CHANGING_ATTENTION or name in self.withheld
        if is_refused and value is not None and value is not False:
            raise Obstacle(f"its blocks are given {name}")
        if name in self.caches and value is not None:
            if type(value) is not sys.modules["transformers.cache_utils"].DynamicCache:
                raise Obstacle(f"its cache is a {type(value).__name__}")
            if value.get_seq_length():
                raise Obstacle("its cache already holds tokens")

    def calling(self, block: Any) -> Calling:
        base = sys.modules["transformers.modeling_layers"].GradientCheckpointingLayer
        if type(block).__call__ not in (nn.Module.__call__, base.__call__):
            return Calling.OTHER
        if not (isinstance(block, base) and block.gradient_checkpointing and block.training):
            return Calling.PLAIN
        function = block._gradient_checkpointing_func
        is_torchs = type(function) is functools.partial and function.func is checkpoint
        is_usual = is_torchs and function.keywords.keys() <= {"use_reentrant"}
        return Calling.CHECKPOINTED if is_usual else Calling.OTHER

    def counted_positions(
        self, model: nn.Module, arguments: dict[str, Any], hidden: Tensor
    ) -> Tensor | None:
        for target in _OTHER_TARGETS:
            if arguments.get(target) is not None:
                raise Obstacle(f"the loss of {target} may read padded positions")
        name = type(model).__name__
        has_pooler = model._modules.get("pooler") is not None and "labels" not in arguments
        if has_pooler or name.endswith("ForSequenceClassification"):
            return _pooled_positions(model, arguments.get("input_ids"), hidden)
        labels, shifted = arguments.get("labels"), arguments.get("shift_labels")
        if labels is None:
            return None
        targets = labels if shifted is None else shifted
        if targets.shape != hidden.shape[:2]:
            raise Obstacle("its labels are not one for each position")
        counted: Tensor = targets.to(hidden.device) != arguments.get("ignore_index", -100)
        if shifted is not None or name.endswith(("MaskedLM", "TokenClassification")):
            return counted
        # A position predicts the next label. Not every model says so, and both readings are safe.
        return counted | F.pad(counted[:, 1:], (0, 1))

    def with_hidden_states(self, output: Any, change: Callable[[Tensor], Tensor]) -> Any:
        if isinstance(output, tuple):
            return change(output[0]), *output[1:]
        if getattr(output, "last_hidden_state", None) is not None:
            output.last_hidden_state = change(output.last_hidden_state)
        return output


TEXT_MODELS = TextModels()

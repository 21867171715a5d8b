"""Lays a quantised model's tensors out so that stock transformers loads them back.

Each weight gets the first layout that would load: packed words, a byte for each value, or decoded.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ..._nn.packed_module import SUFFIXES, PackedModule, PackedStack, stored
from ..._weights.packed import PackedWeight
from ..compressed_tensors import config as compressed_config
from ..compressed_tensors import layers as compressed
from ..compressed_tensors.config import METHOD, Scheme, scheme_of
from . import expert_saving, loader


class Checkpoint:
    """The tensors, config and rules to save. Making it changes nothing in the model."""

    def __init__(self, model: Any, state: Mapping[str, Tensor]) -> None:
        self.state = dict(state)
        # transformers reverses these rules as it saves.
        self.rules = loader.saving_rules(model)
        # For each reason, the modules that are saved decoded.
        self.decoded: dict[str, list[str]] = defaultdict(list)
        # None if the model's own config stays.
        self.quantization_config: dict[str, Any] | None = None
        self._model = model
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._packed = {n: m for n, m in self._modules.items() if isinstance(m, PackedModule)}
        # The keys that it would have with plain weights, and some more.
        self._plain_keys = {key.removesuffix("_packed") for key in state}
        self._decoded_weights: dict[tuple[int, str], Tensor] = {}
        self._schemes: dict[str, Scheme] = {}
        self._experts_scheme: Scheme | None = None

        loaded = compressed_config.stored_config(model.config)
        if (method := loaded.get("quant_method", METHOD)) != METHOD:
            for name in self._packed:
                self._decode(name, f"the rest is in the format {getattr(method, 'value', method)}")
            return
        if self._packed:
            self._add_layers()
        self._add_experts()
        self._add_the_librarys_layers()
        is_quantized = bool(self._schemes or self._experts_scheme)
        expert_saving.lay_out_llama4(model, self.state, as_list=is_quantized)
        self.quantization_config = {}
        if is_quantized:
            self.rules = list(filter(self._is_needed, self.rules))
            self.quantization_config = compressed_config.config_for(
                self._skeleton, self._schemes, self._experts_scheme, loaded
            )

    @cached_property
    def _skeleton(self) -> Any:
        try:
            return loader.skeleton_of(self._model)
        except Exception as error:
            raise RuntimeError(
                "torchlass: transformers could not load this quantised model back, as it cannot "
                f"be built from its config alone ({error!r}). Call torchlass.revert(model) before "
                "saving, or save its state_dict."
            ) from error

    def _weight(self, name: str, attribute: str) -> PackedWeight:
        module, key = self._packed[name], f"{name}.{attribute}"
        tensors = {k: _whole(self.state[k]) for k in self._keys_of(key)}
        if f"{key}_scale" not in tensors:
            raise ValueError(f"torchlass: the state_dict to be saved lacks {key}_scale")
        return stored(tensors, key, module.bits, module.depth_of(attribute))

    def _keys_of(self, key: str) -> list[str]:
        return [key + suffix for suffix in ("", *SUFFIXES) if key + suffix in self.state]

    def _replace(self, key: str, tensors: dict[str, Tensor]) -> None:
        for old in self._keys_of(key):
            del self.state[old]
        self.state |= tensors

    def _decode(self, name: str, why: str) -> None:
        self.decoded[why].append(name)
        for attribute in self._packed[name].packed_names:
            # A module that has two names must give one tensor, as tied weights do.
            identity, key = (id(self._packed[name]), attribute), f"{name}.{attribute}"
            if identity not in self._decoded_weights:
                weight = self._weight(name, attribute)
                self._decoded_weights[identity] = weight.decoded(weight.scales.dtype).cpu()
            self._replace(key, {key: self._decoded_weights[identity]})

    def _is_needed(self, rule: Any) -> bool:
        """Whether saving must reverse this rule.

        One that reshapes is needed only if it matches the model's own keys. Otherwise tensors that
        are saved under those keys load unchanged.
        """
        if not loader.reshapes(rule):
            return True
        return not loader.joins_experts(rule) and bool(loader.matches(rule, self._plain_keys))

    def _layer_obstacles(self, names: list[str]) -> dict[str, str]:
        skeleton, keys = self._skeleton, {f"{name}.weight" for name in names}
        built, tied = (
            dict(skeleton.named_modules(remove_duplicate=False)),
            loader.tied_layers(skeleton),
        )
        rules = [rule.reverse_transform() for rule in filter(self._is_needed, self.rules)]
        rules = list(filter(loader.reshapes, rules + loader.default_rules(self._model)))
        reshaped = {key for rule in rules for key in loader.matches(rule, keys)}
        early, obstacles = loader.image_encoders(skeleton), {}
        for name in names:
            dtype = self._packed[name].packed_weight("weight").scales.dtype
            if type(built.get(name)) is not nn.Linear:
                obstacles[name] = "transformers would not build it as a linear layer"
            elif loader.widens_scales(skeleton, name, dtype):
                obstacles[name] = "transformers would unpack it to float32"
            elif name in tied:
                obstacles[name] = "transformers ties its weight"
            elif f"{name}.weight" in reshaped:
                obstacles[name] = "transformers reshapes its weight on loading"
            elif built[name] in early:
                obstacles[name] = "generate would call it before it is unpacked"
        return obstacles

    def _add_layers(self) -> None:
        names = [name for name, m in self._packed.items() if not isinstance(m, PackedStack)]
        obstacles = self._layer_obstacles(names)
        asked_for, changed = loader.initialised_layers(self._skeleton, set(names) - set(obstacles))
        obstacles |= dict.fromkeys(changed, "transformers changes its weight on loading")
        weights = {name: self._weight(name, "weight") for name in names if name not in obstacles}

        has_one_scheme = compressed_config.unpacks_on_loading(self._skeleton)
        in_bytes = set(weights) if has_one_scheme and asked_for else asked_for
        sizes = {w.depth // w.scales.size(-1) for w in weights.values() if w.scales.size(-1) > 1}
        schemes = {
            name: scheme_of(weight, sizes, in_words=name not in in_bytes)
            for name, weight in weights.items()
        }
        if has_one_scheme and schemes:
            commonest = Counter(map(repr, schemes.values())).most_common(1)[0][0]
            others = (name for name, scheme in schemes.items() if repr(scheme) != commonest)
            obstacles |= dict.fromkeys(others, "transformers unpacks only one scheme on loading")

        kept = {f"{name}.weight" for name in names if name not in obstacles}
        if not loader.can_load(self._model, self._plain_keys - kept):
            obstacles = dict.fromkeys(self._packed, "this family does not load when quantised")
        for name, obstacle in obstacles.items():
            self._decode(name, obstacle)
            del self._packed[name]
        for name in filter(self._packed.__contains__, schemes):
            key, weight, self._schemes[name] = f"{name}.weight", weights[name], schemes[name]
            if name in in_bytes and not weight.values.is_floating_point():
                values, zeros = weight.signed()
                tensors = {key: values.cpu(), f"{key}_scale": weight.scales}
                tensors |= {} if zeros is None else {f"{key}_zero_point": zeros}
                self._replace(key, tensors)

    def _add_experts(self) -> None:
        rules = loader.default_rules(self._model)
        for name, module in self._packed.items():
            if not isinstance(module, PackedStack):
                continue
            weights = {f"{name}.{a}": self._weight(name, a) for a in module.packed_names}
            parts = {key: expert_saving.part_names(rules, key) or [] for key in weights}
            schemes = [scheme_of(weight) for weight in weights.values()]
            # One whole group is also a scale for each output, so the scheme with groups fits both.
            scheme = max(schemes, key=lambda scheme: scheme["weights"]["group_size"] or 0)
            obstacle = next(filter(None, map(expert_saving.obstacle, weights.values())), None)
            if not all(parts.values()):
                obstacle = "transformers loads no packed experts of this family"
            elif self._experts_scheme not in (None, scheme):
                obstacle = "transformers loads packed experts of only one scheme"
            if obstacle:
                self._decode(name, obstacle)
                continue
            self._experts_scheme = scheme
            for key, weight in weights.items():
                self._replace(key, expert_saving.cut(key, weight, parts[key]))

    def _add_the_librarys_layers(self) -> None:
        for name, layer in self._modules.items():
            if not (
                isinstance(layer, nn.Linear | nn.Embedding) and compressed.is_compressed(layer)
            ):
                continue
            scheme, key = compressed_config.scheme_in(layer), f"{name}.weight"
            if not compressed.is_still_packed(layer):
                weight = _whole(self.state[key])
                tensors = compressed.packed_tensors(layer, weight)
                for own in layer._parameters:
                    if own.startswith("weight"):
                        self.state.pop(f"{name}.{own}", None)
                self.state |= {f"{name}.{k}": t for k, t in (tensors or {"weight": weight}).items()}
                scheme |= {} if tensors else {"weights": None, "format": "dense"}
            if any(scheme[part] for part in ("weights", "input_activations", "output_activations")):
                self._schemes[name] = scheme


def _whole(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if type(tensor).__name__ == "DTensor" else tensor
    return whole

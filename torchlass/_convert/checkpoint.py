"""Lays a quantised model's tensors out so that stock transformers loads them back.

Each weight gets the first layout that would load: packed words, a byte for each value, or decoded.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from .._nn.packed_module import SUFFIXES, PackedModule, PackedStack, stored
from .._ops.packed.weight import PackedWeight
from . import compressed, compressed_config, expert_saving, loader
from .compressed_config import METHOD, Scheme, scheme_of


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
        self._decoded_weights: dict[tuple[int, str], Tensor] = {}
        self._schemes: dict[str, Scheme] = {}
        self._experts_scheme: Scheme | None = None

        loaded = compressed_config.stored_config(model.config)
        if (method := loaded.get("quant_method", METHOD)) != METHOD:
            for name in self._packed:
                self._decode(name, f"the rest is in the format {getattr(method, 'value', method)}")
            return
        if model.config.model_type in loader.UNLOADABLE_FAMILIES:
            for name in self._packed:
                self._decode(name, "this family does not run once compressed-tensors has loaded it")
            self._packed = {}
        self._add_layers()
        self._add_experts()
        self._add_the_librarys_layers()
        is_quantized = bool(self._schemes or self._experts_scheme)
        expert_saving.lay_out_llama4(model, self.state, as_list=is_quantized)
        self.quantization_config = {}
        if is_quantized:
            self.rules = [rule for rule in self.rules if not loader.joins_experts(rule)]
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

    def _reshaped_layers(self, names: list[str]) -> set[str]:
        """Those that the loader would reshape. Rules that it can do without are dropped."""
        keys, reshaped = {f"{name}.weight" for name in names}, set()
        for rule in filter(loader.reshapes, loader.default_rules(self._model)):
            reshaped |= loader.matches(rule, keys)
        for rule in list(filter(loader.reshapes, self.rules)):
            if taken := loader.matches(rule.reverse_transform(), keys):
                # The loader would apply it even to tensors that are saved as the model has them.
                if loader.matches(rule, self.state.keys() | keys):
                    reshaped |= taken
                else:
                    self.rules.remove(rule)
        return {key.removesuffix(".weight") for key in reshaped}

    def _add_layers(self) -> None:
        names = [name for name, m in self._packed.items() if not isinstance(m, PackedStack)]
        if not names:
            return
        built = dict(self._skeleton.named_modules(remove_duplicate=False))
        tied, reshaped = loader.tied_layers(self._skeleton), self._reshaped_layers(names)

        def obstacle_of(name: str) -> str | None:
            dtype = self._packed[name].packed_weight("weight").scales.dtype
            if type(built.get(name)) is not nn.Linear:
                return "transformers would not build it as a linear layer"
            if loader.widens_scales(self._skeleton, name, dtype):
                return "transformers would unpack it to float32"
            if name in tied:
                return "transformers ties its weight"
            return "transformers reshapes its weight on loading" if name in reshaped else None

        obstacles = {name: obstacle_of(name) for name in names}
        asked_for, changed = loader.initialised_layers(
            self._skeleton, [name for name in names if not obstacles[name]]
        )
        obstacles |= dict.fromkeys(changed, "transformers changes its weight on loading")
        for name, obstacle in obstacles.items():
            if obstacle:
                self._decode(name, obstacle)
                continue
            key, weight = f"{name}.weight", self._weight(name, "weight")
            self._schemes[name] = scheme_of(weight, in_words=name not in asked_for)
            if name in asked_for and not weight.values.is_floating_point():
                values, zeros = weight.signed()
                tensors = {key: values.cpu(), f"{key}_scale": weight.scales}
                self._replace(
                    key, tensors | ({} if zeros is None else {f"{key}_zero_point": zeros})
                )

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

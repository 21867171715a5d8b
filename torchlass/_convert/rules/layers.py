"""The step that runs layers: a `Branch`, with all that can be chosen beforehand."""

from dataclasses import dataclass

import torch

from ..._ops.block.branch import Branch
from ..._ops.block.composed import adapter_dtype
from ..._runtime.routing import KERNEL_DTYPES
from ..._weights.blocks import warn_of_no_fp8
from ..._weights.dense import DENSE
from ..assumptions import Obstacle
from ..site import RESIDUAL, Launch, LayerFacts, Site
from . import launches
from .launches import Branches, Cut, Run
from .norm import NormFacts, NormForm


@dataclass(frozen=True)
class Layers:
    """Runs `residual + last(activation(first(norm(input))))`, of which only `first` is needed.

    The step's inputs are the input, and then a residual or the sizes of `cut.heads`. The layers are
    given by their variables, and `names` has their names for `explain`. With `forks`, its last
    output is an alias of the input: see `residual.fork_streams`.
    """

    first: tuple[str, ...]
    names: tuple[str, ...]
    cut: Cut | None = None
    activation: str = ""
    last: str | None = None
    norm: NormForm | None = None
    has_residual: bool = False
    forks: bool = False
    copies_input: bool = False
    is_output_unread: bool = False

    @property
    def is_lone(self) -> bool:
        """Whether it is one layer, perhaps with a residual."""
        return len(self.first) == 1 and not (self.cut or self.activation or self.norm or self.forks)

    @property
    def is_incidental(self) -> bool:
        return self.is_lone and not self.has_residual

    def __str__(self) -> str:
        first = self.names[: len(self.first)] * (2 if self.cut and self.activation else 1)
        if self.activation:
            text = " * ".join([f"{self.activation}({first[0]})", *first[1:]])
            text = f"{self.names[-1]}({text})" if self.last else text
        elif self.cut:
            text = f"{first[0]} in three parts"
        else:
            text = f"one GEMM of {', '.join(first)}" if first[1:] else first[0]
        return (f"{self.norm}, " if self.norm else "") + text + " + residual" * self.has_residual

    @property
    def ends_in_activation(self) -> bool:
        """Whether it ends in an activation, with no last layer."""
        return bool(self.activation) and not self.last

    @property
    def has_several_outputs(self) -> bool:
        return not self.last and (len(self.first) > 1 or self.cut is not None)

    def facts(self, site: Site) -> list[LayerFacts]:
        layers = [site.layer(module) for module in (*self.first, self.last) if module]
        first, last = layers[: len(self.first)], layers[len(self.first) :]
        formats = {(x.format, x.is_marked_fp8, site.autocast or x.dtype) for x in layers}
        if len(formats) > 1:
            raise Obstacle("its layers differ in their weights' format")
        hidden = {x.outputs // (2 if self.cut else 1) for x in first} | {x.inputs for x in last}
        if len({x.inputs for x in first}) > 1 or (self.activation and len(hidden) > 1):
            raise Obstacle("its layers differ in their sizes")
        # Dropout needs its layer's input as a tensor, and these inputs never exist as one.
        for layer in layers if self.norm else last:
            if layer.drops_input:
                raise Obstacle(f"the adapter of {layer.label} has dropout")
        return layers

    def branches(self, site: Site, layer: LayerFacts) -> Branches:
        results = self.norm.facts(site).dtypes if self.norm else {x: x for x in KERNEL_DTYPES}
        fixed = site.autocast or layer.dtype
        site.require_kernels(fixed or torch.bfloat16)
        return {
            given: Branch(
                dtype=fixed or result,
                activation=self.activation if self.last else "",
                config=site.config,
                format=layer.format,
                norm=self.norm.settings if self.norm else None,
                forks=self.forks,
                is_output_unread=self.is_output_unread,
            )
            for given, result in results.items()
            if site.autocast or result is fixed or (fixed is None and result is not torch.float32)
        }

    def _joining_obstacle(
        self, layers: list[LayerFacts], branch: Branch, in_fp8: bool
    ) -> str | None:
        """Why its layers and their adapters cannot share launches, if they cannot."""
        adapters = [layer.adapter for layer in layers if layer.adapter is not None]
        if not branch.is_half and (adapters or (self.has_several_outputs and not in_fp8)):
            return "that needs 16 bits"
        if adapters and in_fp8:
            return "an adapter stays in 16 bits, beside a layer in FP8"
        if any(adapter_dtype(branch.dtype, down) is not branch.dtype for down in adapters):
            return "a float32 adapter's gradients would underflow in float16"
        return None

    def _launch(self, site: Site, layers: list[LayerFacts], branch: Branch) -> Run:
        if self.ends_in_activation and (self.norm or self.forks):
            raise Obstacle("no layer follows the activation")
        first, is_adapted = layers[0], any(layer.adapter is not None for layer in layers)
        in_fp8 = first.is_marked_fp8 and site.has_fp8_gemms()
        if first.is_marked_fp8 and not in_fp8:
            warn_of_no_fp8()
        is_plain = first.format is DENSE and not (is_adapted or in_fp8)
        if is_plain and (self.ends_in_activation or (self.is_lone and first.dtype is branch.dtype)):
            return launches.plain(self.activation, site.config)
        launch = launches.in_fp8(branch, self.has_several_outputs) if in_fp8 else Branch.run
        if obstacle := self._joining_obstacle(layers, branch, in_fp8):
            if not (self.is_lone and is_adapted):
                raise Obstacle(obstacle)
            launch = launches.with_adapter_apart(launch)
        return launches.activating(launch, self.activation) if self.ends_in_activation else launch

    def _around(self, launch: Run, layers: list[LayerFacts]) -> Run:
        """Wraps the GEMMs' launch in the adapters' dropout and the cut."""
        if self.cut:
            launch = launches.cutting(launch, self.cut, layers[0], self.activation)
        if any(layer.drops_input for layer in layers):
            launch = launches.dropping(launch)
        if self.cut and (self.cut.rank or self.cut.heads):
            launch = launches.checking_cut(launch, self.cut)
        return launch

    def _copied_dtypes(
        self, layers: list[LayerFacts], norm: NormFacts | None, branches: Branches
    ) -> set[torch.dtype]:
        """The input's dtypes with which it saves a tensor that the model's own code would not."""
        if not self.copies_input:
            return set()
        if norm:
            return set(branches).difference(norm.saved_dtypes)
        # A layer saves its input too, but PEFT may save only a cast of it.
        is_adapted = any(layer.adapter is not None for layer in layers[: len(self.first)])
        return {branch.dtype for branch in branches.values() if is_adapted}

    def resolve(self, site: Site) -> Launch:
        layers, norm = self.facts(site), self.norm.facts(site) if self.norm else None
        branches = self.branches(site, layers[0])
        if not branches or (norm and norm.width not in (None, layers[0].inputs)):
            raise Obstacle("its norm's result is not what the layers take")
        choices = {}
        for given, branch in branches.items():
            try:
                launch = self._around(self._launch(site, layers, branch), layers)
                result = norm.dtypes[given] if norm else given
                # Q, K, V and a hidden layer stay in autocast's dtype, since GEMMs read them next.
                is_inner = self.has_several_outputs or self.ends_in_activation
                if layers[-1].casts_back and result is not branch.dtype and not is_inner:
                    launch = launches.casting_back(launch, result)
                choices[given] = branch, launch
            except Obstacle:
                # A frozen format also takes the other 16-bit dtype, which the model does not use.
                if branch.dtype is site.usual_dtype or (not choices and given is [*branches][-1]):
                    raise
        copied = self._copied_dtypes(layers, norm, branches)
        run = launches.checking(choices, site.device, layers, copied)

        arguments = ["{0}", RESIDUAL if self.has_residual else "None"]
        arguments += norm.arguments if norm else ["None", "None"]
        arguments.append(f"({', '.join(layer.row for layer in layers)},)")
        if self.cut and self.cut.heads:
            arguments.append(self.cut.heads.sizes)
        return Launch(run, arguments, None if self.is_incidental else str(self))

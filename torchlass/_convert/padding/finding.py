"""Which modules of a model skip padding, for `convert` and `explain`."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ..assumptions import Assumptions, Obstacle
from ..candidates import planning_obstacle
from ..classes import Converted, stock_forward
from ..registry import Conventions, ask
from ..site import Site
from ..wrapping import class_forward, replacement_of_forward
from .arguments import parameters_of
from .blocks import packed_plan
from .loop import Call, with_detour
from .stack import conventions_of, latest_obstacles, offer, require_sixteen_bits


class Stack(NamedTuple):
    """A module with a list of blocks, in a text model."""

    module: nn.Module
    blocks: nn.ModuleList
    # The text models around it, from the outermost on. The last may be the stack itself.
    models: tuple[nn.Module, ...]
    conventions: Conventions

    @property
    def is_asked(self) -> bool:
        return isinstance(self.module, Converted) and self.module._options.skips_padding

    def class_obstacle(self) -> str | None:
        """Why it, or a model around it, cannot be given another class.

        Each model needs one, to tell the stack which positions its loss reads.
        """
        for module in (*self.models, self.module):
            if why := planning_obstacle(module):
                return f"in {type(module).__name__}, {why}"
        return None

    def obstacle(self) -> str | None:
        """Why the converted stack would keep its padding, whatever it is given."""
        if why := replacement_of_forward(self.module) or replacement_of_forward(self.models[-1]):
            return why
        try:
            with_detour(stock_forward(type(self.module)), offer)
            for index, block in enumerate(self.blocks):
                packed_plan(Call(block, (), {}), index, self.conventions)
        except Obstacle as obstacle:
            return str(obstacle)
        return None

    def present_obstacle(self) -> str | None:
        """`obstacle`, or else one from its weights as they are now, or from its latest call."""
        site = Site(Assumptions(self.blocks[0]))
        try:
            site.require_kernels(site.autocast or site.usual_dtype)
            require_sixteen_bits(site.autocast or site.usual_dtype)
        except Obstacle as obstacle:
            return self.obstacle() or str(obstacle)
        latest = latest_obstacles.get(self.module)
        return self.obstacle() or (latest and f"in its latest call {latest}")


def stacks_in(module: nn.Module, models: tuple[nn.Module, ...] = ()) -> Iterator[Stack]:
    if ask(lambda library: library.is_model(module)):
        models = (*models, module)
    conventions = conventions_of(models[-1]) if models else None
    for child in module.children():
        # A block may be inside another library's wrapper.
        parts = child[0].modules() if isinstance(child, nn.ModuleList) and child else ()
        forwards = filter(None, (class_forward(type(part)) for part in parts))
        if conventions and any(conventions.mask in parameters_of(each) for each in forwards):
            assert isinstance(child, nn.ModuleList)
            yield Stack(module, child, tuple(filter(conventions_of, models)), conventions)
        else:
            yield from stacks_in(child, models)

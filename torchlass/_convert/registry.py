"""What other libraries add to `convert`. Each registers a `Library` in `_hub`."""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

from .._weights.format import WeightFormat
from .assumptions import Assumptions
from .graph import Node

Answer = TypeVar("Answer")
# Pairs of a fusion's description and its obstacle, which is None if it runs right now.
Report = Iterator[tuple[str, str | None]]


class Decorator(NamedTuple):
    """A wrapper around a forward, which may be copied to go around a plan instead."""

    # Keywords that it renames. Without those it adds nothing, so a parent may inline the forward.
    renamed: frozenset[str] = frozenset()
    is_transparent: bool = True
    # Whether it acts only while it is the class's own forward.
    is_outermost: bool = False
    # Code that is true if it acts on this `{module}`, whose forward then cannot be inlined.
    acts_if: str | None = None


class Adapter(NamedTuple):
    """A low-rank adapter: the variables of its modules, and code for its scale."""

    down: str
    up: str
    dropout: str
    scale: str


class Encoding(NamedTuple):
    """How to read the weight of a layer that stores it in few bits."""

    format: WeightFormat
    weight_of: Callable[[Any], Any]
    describe: Callable[[Any], str]
    # Why a layer's weight cannot be read as it is now, if it cannot.
    obstacle: Callable[[Any], str | None] | None = None
    # The objects beside the layer whose attributes hold parts of its weight. A parameter among
    # them may be of any class.
    holders_of: Callable[[Any], list[Any]] = lambda _: []
    # The attribute with the dtype that it multiplies in, if it then casts back to its input's.
    compute_dtype: str | None = None


class LayerKind(NamedTuple):
    # The attributes that hold its sizes.
    outputs: str = "out_features"
    inputs: str = "in_features"
    # Whether its weight is `[inputs, outputs]`.
    is_transposed: bool = False
    encoding: Encoding | None = None
    # The converted class's forward, if it needs another than the usual one.
    forward: Callable[..., Any] | None = None


class Calling(enum.Enum):
    """What calling a block that has no hook does around its forward."""

    PLAIN = enum.auto()
    # It runs under `torch.utils.checkpoint`, with the default options.
    CHECKPOINTED = enum.auto()
    OTHER = enum.auto()


class Conventions(Protocol):
    """What skipping padding must know of a library's text models. Methods may raise `Obstacle`."""

    # The names of a block's parameters. Any that is not `given` must keep its default of None.
    mask: str
    angles: str
    caches: frozenset[str]
    given: frozenset[str]
    # Keywords that a block would pass on to its parts, and that `check_argument` refuses.
    withheld: frozenset[str]

    def attention(self, call: Node, seen: Assumptions) -> Callable[..., Any] | None:
        """If this calls attention, a function that takes None for its module, and `Sequences` for
        its mask."""

    def unwrapped(self, module: str, seen: Assumptions) -> str:
        """The module inside any wrappers that only add to its weights while they call it."""

    def are_experts(self, module: str, seen: Assumptions) -> bool:
        """Whether it takes rows, and their choices and weights, and computes each row by itself."""

    def check_argument(self, model: nn.Module, name: str, value: Any) -> None:
        """Raises `Obstacle` if this argument of a block's call rules out packing."""

    def __hash__(self) -> int: ...

    def calling(self, block: Any) -> Calling: ...

    def counted_positions(
        self, model: nn.Module, arguments: dict[str, Any], hidden: Tensor
    ) -> Tensor | None:
        """Marks the positions that the model's loss or its pooling reads in this call."""

    def with_hidden_states(self, output: Any, change: Callable[[Tensor], Tensor]) -> Any:
        """A backbone's output, with its last hidden states changed."""


class Library:
    """Answers `convert`'s questions about one library. Each default is for "not mine".

    A module that is passed as a `str` is its variable in `seen.modules`.
    """

    def decorator(self, function: Any) -> Decorator | None:
        return None

    def function_in(self, wrapper: Any, code: str, seen: Assumptions, caller: str) -> Any:
        """The plain function that a callable object stands for, while `caller` calls it."""

    def class_in(self, table: Any, code: str, key: str, seen: Assumptions) -> Any:
        """The class of the module that a table makes for a key, if it makes one at each lookup."""

    def mask_makers(self, forward: Any) -> dict[str, Callable[..., Any]]:
        """Replacements for the global functions that make masks. See `stack.expects_packing`."""
        return {}

    def cached_attention(self, call: Node) -> Callable[..., Any] | None:
        """If this calls attention, what runs in its place while the mask is a `Visible`.

        That takes the function, and then the call's arguments.
        """
        return None

    def takes_any_strides(self, call: Node, seen: Assumptions) -> bool:
        """Whether this calls an attention whose result is the same for any layout of its heads."""
        return False

    def is_setting(self, owner: object, name: str) -> bool:
        """Whether this property only returns what was assigned to it."""
        return False

    def leaves_forward_alone(self, module: str, seen: Assumptions) -> bool:
        """Whether the forward that the library has put on this one module adds nothing."""
        return False

    def follow_class(self, module: nn.Module, previous: Any) -> None:
        """The module's class has changed. A wrapper may still hold `previous`, the old forward."""

    def layer_kinds(self) -> dict[type[nn.Module], LayerKind]:
        """Its own classes of linear layer."""
        return {}

    def wraps_layer(self, module: nn.Module) -> bool:
        return False

    def unwrap_layer(self, module: str, seen: Assumptions) -> tuple[str, Adapter | None] | None:
        """The layer that a wrapper runs now, and its adapter. Raises `Obstacle` if it does more."""
        return None

    def experts_in(self, module: str, seen: Assumptions) -> Callable[..., Any] | None:
        """If its forward is a pure layer of experts, a function that also adds to its output.

        That takes the module, its three arguments, the addends, and whether the input may change
        before backward. It returns None if it cannot take these tensors.
        """
        return None

    def own_parts(self, module: nn.Module) -> Iterator[nn.Module]:
        """The modules inside a wrapper that `explain` does not list."""
        return iter(())

    def head_of(self, module: nn.Module) -> nn.Module | None:
        """The output layer, if this is a model that computes a loss from it."""
        return None

    def is_model(self, module: nn.Module) -> bool:
        """Whether it is a whole model of this library, or a backbone or a tower of one."""
        return False

    def conventions(self, module: nn.Module) -> Conventions | None:
        """The conventions for skipping padding, if the module is a text model of this library."""
        return None

    def output_layers(self, model: nn.Module) -> Iterator[nn.Module]:
        """The model's output layers, which are kept out of FP8 since their results are choices."""
        return iter(())

    def loss_functions(self, attribute: str) -> tuple[Callable[..., Any], ...]:
        """What a model's attribute of this name may be, if it computes the loss."""
        return ()

    def is_output_class(self, kind: Any) -> bool:
        """Whether it only holds its keyword arguments."""
        return False

    def around_hooks(self, layer: nn.Module) -> Callable[..., Any] | None:
        """For a layer whose hooks only gather its weights: what runs a function between those.

        It takes the layer, its input, and a function of the input, the weight and the bias.
        """
        return None

    def hooks_only_gather(self, module: str, seen: Assumptions) -> bool:
        """Whether the module has hooks, and all that they do is fetch its weights."""
        return False

    def class_members(self, stock: type[nn.Module]) -> dict[str, Any]:
        """Further attributes for the class that `convert` derives from `stock`."""
        return {}

    def manages(self, module: nn.Module) -> bool:
        """Whether `convert` leaves it to the methods below, and neither reads nor subclasses it."""
        return False

    def layer_obstacle(self, layer: nn.Module) -> str | None:
        """Why a layer that it manages cannot be converted, if it cannot."""
        return None

    def convert_layer(self, layer: nn.Module) -> bool:
        """Whether it manages this layer, and has converted it."""
        return False

    def convert(self, model: nn.Module, fuses: bool) -> None:
        """Its own part of `convert`, which runs after the layers are converted."""

    def revert(self, model: nn.Module) -> list[nn.Module]:
        """Its own part of `revert`, which runs first. Returns the modules that it has changed."""
        return []

    def report(self, module: nn.Module) -> Report:
        """What `explain` says of a module that the library manages."""
        return iter(())

    def advice(self, model: nn.Module) -> Iterator[str]:
        """What `explain` says of the whole model."""
        return iter(())


LIBRARIES: list[Library] = []


def ask(question: Callable[[Library], Answer]) -> Answer | None:
    """The first library's answer that is not false."""
    return next(filter(None, map(question, LIBRARIES)), None)

"""Heads that are cut up or joined along their width, as around DeepSeek's attention."""

from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..._ops.block import joining
from ..._ops.block.nodes import is_recorded
from ..._runtime.routing import fallback_reason
from ..graph import Effect, Node, Value, enclose, fuse
from ..patterns import assume, maker, match, number, without_list
from ..read.reader import Graph
from ..site import Launch, Site
from .layouts import goes_to_attention
from .projection import view_sizes

# With fewer elements, an autograd node in Python costs the host more time than the copies take.
FEWEST_ELEMENTS = 2**23


def _are_heads(*tensors: Any) -> bool:
    """Whether they are large, plain, 4-D, and differ only in their widths.

    It is false under torch.compile, which joins them by itself.
    """
    if is_compiling() or not all(type(x) is Tensor for x in tensors) or fallback_reason(*tensors):
        return False
    kinds = {(x.shape[:-1], x.dtype, x.device) for x in tensors}
    is_large = sum(x.numel() for x in tensors) >= FEWEST_ELEMENTS
    return len(kinds) == 1 and tensors[0].dim() == 4 and is_large


@dataclass(frozen=True)
class _Joined:
    """Replaces a `cat` of attention's inputs, and keeps each token's heads together in memory."""

    is_shortcut = True

    def __str__(self) -> str:
        return "heads joined in place of `cat`"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)

        def run(first: Any, second: Any) -> Any:
            return (joining.join(True, first, second),) if _are_heads(first, second) else None

        return Launch(run, ["{0}", "{1}"], str(self))


@dataclass(frozen=True)
class _Filled:
    """Replaces two copies into a new tensor. Its inputs are the parts, then `new_empty`'s."""

    split: int
    sizes: str
    is_shortcut = True

    def __str__(self) -> str:
        return "heads joined in place of copies into slices"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)
        split = self.split

        def run(first: Any, second: Any, like: Any, sizes: Any) -> Any:
            if not (_are_heads(first, second) and type(like) is Tensor and first.size(3) == split):
                return None
            shape = *first.shape[:3], split + second.size(3)
            if (sizes, like.dtype, like.device) != (shape, first.dtype, first.device):
                return None
            return (joining.join(False, first, second),)

        return Launch(run, ["{0}", "{1}", "{2}", self.sizes], str(self))


@dataclass(frozen=True)
class _Cut:
    """`split` or `chunk`, with its argument and the number of parts that the code unpacks."""

    method: str
    amount: Any
    count: int
    is_shortcut = True

    def __str__(self) -> str:
        return "gradients of heads' parts joined without `cat`"

    def resolve(self, site: Site) -> Launch:
        site.require_kernels(site.autocast or site.usual_dtype)
        cut, count = methodcaller(self.method, self.amount, -1), self.count

        def run(heads: Any) -> Any:
            parts = _are_heads(heads) and is_recorded([heads]) and joining.cut(heads, cut)
            return parts if parts and len(parts) == count else None

        return Launch(run, ["{0}"], str(self))


def _is_step_output(heads: Value) -> bool:
    """Whether the heads are a view of a step's output."""
    view = maker(
        turn.inputs[0] if (turn := maker(heads, "transpose")) else heads, "view", "reshape"
    )
    return bool(view and maker(view.inputs[0], "step"))


def _take_cut(node: Node, graph: Graph) -> None:
    found = match(f"{node.op}(X, N, dim=-1)", node.output, graph.seen)
    parts = node.output.only_user
    if not (found and _is_step_output(found["X"]) and parts and parts.op == "unpack"):
        return
    known = without_list(found["N"]).known
    if known and type(known.value) in (int, tuple) and "*" not in parts.code:
        step = _Cut(node.op, assume(known, graph.seen), len(parts.outputs))
        fuse(step, [found["X"]], parts.outputs)


def _take_filled(new: Node, graph: Graph) -> None:
    """`whole = x.new_empty(...)`, `whole[..., :n].copy_(a)` and `whole[..., n:].copy_(b)`."""
    block, whole, seen = new.block, new.output, graph.seen
    start = block.nodes.index(new)
    copies = [node for node in block.nodes[start + 1 :] if node.effect][:2]
    if [(node.op, len(node.inputs), any(node.keywords)) for node in copies] != [
        ("copy_", 2, False)
    ] * 2:
        return
    places = zip(("X[..., :N]", "X[..., N:]"), copies, strict=True)
    found = [match(place, node.inputs[0], seen, X=whole) for place, node in places]
    split, *others = {each and number(each["N"], seen) for each in found}
    if others or type(split) is not int or not (sizes := view_sizes(new, 3)):
        return
    nodes = block.nodes[start : block.nodes.index(copies[1]) + 1]
    inner = [value for node in nodes[1:] for value in node.outputs]
    parts = [node.inputs[1] for node in copies]
    if not {whole, *inner}.isdisjoint(parts) or any(node.blocks for node in nodes):
        return
    if all(user in nodes for value in inner for user in value._users):
        step = enclose(_Filled(split, sizes), [*parts, *new.inputs], [whole], nodes)
        block.nodes[start : start + len(nodes)] = [step]


def find_parts(graph: Graph) -> None:
    for node in graph.body.each("split", "chunk"):
        if node.effect is Effect.NONE:
            _take_cut(node, graph)
    for node in graph.body.each("cat"):
        found = match("cat((A, B), dim=-1)", node.output, graph.seen)
        if found and goes_to_attention(node.output, graph):
            fuse(_Joined(), [found["A"], found["B"]], node.outputs)
    for node in graph.body.each("new_empty"):
        _take_filled(node, graph)

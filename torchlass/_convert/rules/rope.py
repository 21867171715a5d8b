"""The rotation of queries and keys, with the RMSNorms of their heads if those come just before."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._ops.block.rope import MAX_HEAD_WIDTH, Rotation
from ..._ops.decoding import Unrotated, this_thread
from ..._runtime.routing import KERNEL_DTYPES, PLAIN_TYPES
from ..assumptions import Obstacle
from ..graph import Node, Value, fuse, new_node
from ..patterns import cast_of, is_same, maker, match
from ..read.operations import SIZE_QUERIES
from ..read.reader import Graph
from ..site import Launch, Site
from .dtypes import Sources, Typing, widest
from .heads import as_torch_would, for_each_column, for_plain_tensors, in_any_layout, is_usual
from .layouts import hides_strides
from .norm import Normalize, NormForm
from .pairs import Rotated, RotationForm, rotation_in, views_in_pairs

# How many later rotations may be the keys'. One is found again inside each of its casts.
_NEAREST = 6


@dataclass(frozen=True)
class Rotate:
    """Its inputs are the queries, the keys, and the cosines and sines.

    If it rotates only one tensor, that is given as both the queries and the keys.
    """

    form: RotationForm
    sources: Sources
    results: int
    # Whether later code could tell its results' strides or dtype.
    is_exposed: bool
    # Whether the model's own code would save casts of the angles, and so may change them.
    copies_angles: bool
    norms: tuple[NormForm, ...] = ()
    # Whether dimensions 1 and 2 change places between the norms and the rotation.
    is_transposed: bool = False
    copies_input: bool = False
    # Whether only the cache and attention see its results, so that decoding may leave it to them.
    may_wait: bool = False

    def __str__(self) -> str:
        return "RoPE" + " with its heads' norms" * bool(self.norms)

    @property
    def is_usual(self) -> bool:
        """Whether the kernel takes its heads as they are."""
        return self.results == 2 and is_usual(self.form)

    @property
    def saved_inputs(self) -> int:
        return len(self.norms)

    def dtypes(self, site: Site) -> dict[tuple[torch.dtype, torch.dtype], torch.dtype]:
        """The results' dtype, for each pair of the queries' dtype and the angles'."""
        normed = {dtype: dtype for dtype in KERNEL_DTYPES}
        if self.norms:
            normed, others = (self.norms[i].facts(site).dtypes for i in (0, -1))
            if normed != others or self.norms[0].facts(site).width is None:
                raise Obstacle("its heads' norms differ in their dtypes")
        return {
            # Attention would cast them to autocast's dtype anyway.
            (given, angles): given
            if given is site.autocast and not self.is_exposed
            else widest(self.sources, {"X": dtype, "C": angles, "S": angles})
            for given, dtype in normed.items()
            for angles in KERNEL_DTYPES
        }

    def resolve(self, site: Site) -> Launch:
        if (device := site.device) is None:
            raise Obstacle("it has no weight to tell its device by")
        site.require_kernels(site.autocast or site.usual_dtype)
        dtypes, form, copies_angles = self.dtypes(site), self.form, self.copies_angles
        is_transposed = self.is_usual and self.is_transposed
        changes_angles = self.is_usual and form.changes_angles
        settings = *(self.norms[0].settings[:2] if self.norms else (0.0, 0.0)), form.interleaved
        copies, may_wait = self.copies_input, self.may_wait and not self.is_exposed

        def run(query: Any, key: Any, cos: Any, sin: Any, *weights: Any) -> Any:
            for tensor, rank in ((query, 4), (key, 4), (cos, 3), (sin, 3)):
                if type(tensor) not in PLAIN_TYPES or tensor.is_nested or tensor.dim() != rank:
                    return None
            dtype = dtypes.get((query.dtype, cos.dtype))
            if dtype is None or query.device != device or sin.dtype is not cos.dtype:
                return None
            if changes_angles:
                cos, sin = for_each_column(form, cos, sin)
            if copies_angles and torch.is_grad_enabled():
                cos, sin = cos.clone(), sin.clone()
            if not form.is_partial and cos.shape[-1] != query.shape[-1]:
                return None
            if is_transposed:
                query, key = query.transpose(1, 2), key.transpose(1, 2)
            rotation = tuple.__new__(Rotation, (cos, sin, *weights, *settings, dtype))
            if not rotation.fits(query, key):
                return None
            if may_wait and this_thread.is_decoding and query.shape[3] <= MAX_HEAD_WIDTH:
                return Unrotated(query, rotation), Unrotated(key, rotation)
            if copies and torch.is_grad_enabled():
                query, key = query.clone(), key.clone()
            return rotation.run(query, key)

        weights = [*(str(norm.weight) for norm in self.norms), "None", "None"][:2]
        launch: Callable[..., Any] = run
        if not self.is_usual:
            launch = for_plain_tensors(
                in_any_layout(launch, form, self.is_transposed, self.results)
            )
        if self.is_exposed:
            launch = as_torch_would(launch, form, self.is_transposed)
        return Launch(launch, ["{0}", "{1}", "{2}", "{3}", *weights], str(self))


def _join_norms(node: Node, graph: Graph) -> None:
    heads, form = node.inputs[: len(node.outputs)], node.step.form
    found = [match("transpose(X, 1, 2)", each, graph.seen) for each in heads]
    normed = [each["X"] for each in found if each] if all(found) else heads
    makers = [
        value.node for value in normed if value.node and isinstance(value.node.step, Normalize)
    ]
    norms = tuple(maker.step.form for maker in makers)
    if len(norms) < len(heads) or form.interleaved != form.reads_interleaved:
        return
    if all(
        x.weight and not (x.bias or x.centers) and x.settings == norms[0].settings for x in norms
    ):
        step = replace(node.step, norms=norms, is_transposed=all(found))
        fuse(step, [makers[0].inputs[0], makers[-1].inputs[0], *node.inputs[2:]], node.outputs)


def _is_cast(angles: Value) -> bool:
    users = [user for user in angles._users if user.outputs]
    return any(cast_of(x.output) or (x.op == "unsqueeze" and _is_cast(x.output)) for x in users)


def _ask_the_heads_for_sizes(heads: Value, graph: Graph) -> None:
    """Points size queries of a tensor inside the rotation to a new view of the heads.

    The code may shape its angles after that tensor, which the step never makes.
    """
    for inner, code in [*views_in_pairs(heads, graph.seen)]:
        queries = [user for user in inner.users if user.op.lstrip(".") in SIZE_QUERIES]
        if queries and inner.node and inner.node.outermost is inner.node:
            block, view = inner.node.block, new_node("stand-in", code, [heads], inner.node)
            block.add(view, block.nodes.index(inner.node))
            for query in queries:
                query.replace_input(inner, view.output)


def _pick_once(angles: Value) -> None:
    """Code may pick the same angles from a table for each use. Later uses get the first pick."""
    if (node := maker(angles, "getitem")) is None or node.outermost is not node:
        return
    nodes = node.block.nodes
    for twin in node.inputs[0].users:
        is_later = twin.block is node.block and nodes.index(twin) > nodes.index(node)
        is_same_pick = is_later and twin.op == "getitem" and is_same(twin.output, angles)
        # In a later era, the first pick may have been changed in place.
        if is_same_pick and all(
            user.op in ("mul", "neg") and user.era == node.era for user in twin.output.users
        ):
            for user in twin.output.users:
                user.replace_input(twin.output, angles)


def _take(graph: Graph, *rotations: Rotated) -> bool:
    """Fuses the rotations of the queries and the keys, or a single one. Returns whether it did."""
    query, key, results = rotations[0], rotations[-1], [each.result for each in rotations]
    if any(not x.node or x.node.step or x.node.outermost is not x.node for x in results):
        return False
    # Keys may be cast back to the queries' dtype. The kernel takes them only if it is theirs too.
    typing = Typing({"X": query.heads, "K": key.heads, "C": query.cos, "S": query.sin}, graph.seen)
    sources, *others = {
        frozenset(name.replace("K", "X") for name in typing.sources_of(x)) for x in results
    }
    if others or not typing.is_understood:
        return False
    is_exposed = not all(map(hides_strides, results))
    step = Rotate(query.form, sources, len(results), is_exposed, _is_cast(query.cos))
    for rotation in rotations:
        _ask_the_heads_for_sizes(rotation.heads, graph)
    _pick_once(query.cos)
    _pick_once(query.sin)
    if fused := fuse(step, [query.heads, key.heads, query.cos, query.sin], results):
        _join_norms(fused, graph)
    return fused is not None


def _are_a_pair(query: Rotated, key: Rotated) -> bool:
    """Whether they rotate different heads in the same way."""
    return (
        key.form == query.form
        and is_same(key.cos, query.cos)
        and is_same(key.sin, query.sin)
        and not is_same(query.heads, key.heads)
    )


def find_rotations(graph: Graph) -> None:
    later: list[Rotated] = []
    # From the end, so that a rotation takes in its last cast, and a partial one is found whole.
    for node in graph.body.formulas():
        query = rotation_in(node.output, graph.seen)
        keys = later[-_NEAREST:]
        if query and not any(_are_a_pair(query, key) and _take(graph, query, key) for key in keys):
            later.append(query)
    for lone in later:
        _take(graph, lone)
    graph.body.drop_unused()

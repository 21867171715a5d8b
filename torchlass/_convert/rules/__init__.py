"""The rules, in the order in which they are tried. Each file has one thing that `convert` knows.

A rule finds some nodes and puts a step in their place. Later rules join steps to larger ones. This
is what becomes of a Llama block, with the source on the left:

    h = input_layernorm(x)                   Layers(norm, q_proj, k_proj, v_proj), which forks x
    q, k, v = q_proj(h), k_proj(h), v_proj(h)
    q, k = apply_rotary_pos_emb(q, k, ...)   Rotate
    a = attention_interface(q, k, v, ...)    (the model's own, but in generate's captured step)
    x = x + o_proj(a)                        Layers(o_proj, residual)
    h = post_attention_layernorm(x)          Layers(norm, gate_proj, up_proj, silu, down_proj,
    x = x + down_proj(silu(gate_proj(h)) * up_proj(h))                               residual)
"""

from typing import NamedTuple

from ..read.reader import Graph
from ..registry import Conventions
from . import (
    attention,
    cached_attention,
    concatenation,
    decoding,
    experts,
    gated_norm,
    head_parts,
    layouts,
    loss,
    mlp,
    modulation,
    norm,
    own_loss,
    projection,
    residual,
    rope,
    router,
    saving,
    scaled_residual,
)
from .loss import wanted_modules

__all__ = ["Options", "apply", "wanted_modules"]


class Options(NamedTuple):
    # Whether the module is a model that computes a loss from an output layer.
    has_head: bool = False
    keep_logits: bool = True
    # Whether it is a stack of blocks that skips padding, or a model around one.
    skips_padding: bool = False
    # For a block that such a stack calls with packed tokens.
    packed: Conventions | None = None
    # Whether that block may be given a cache.
    has_cache: bool = True
    # Whether that block is checkpointed, so that autograd records it only when backward reruns it.
    is_recomputed: bool = False


_RULES = (
    norm.find_norms,
    rope.find_rotations,
    projection.take_layers,
    projection.share_inputs,
    projection.cut_packed_layers,
    mlp.find_hidden_layers,
    experts.add_in_combination,
    residual.add_in_steps,
    mlp.join_last_layers,
    residual.fork_streams,
    projection.join_norms,
    modulation.join_modulations,
    gated_norm.join_gates,
    scaled_residual.find_sums,
    scaled_residual.join_norms,
    concatenation.skip_concatenations,
    layouts.drop_copies,
    head_parts.find_parts,
    decoding.join_rotations,
    router.find_scores,
    attention.find_multi_head_attention,
)


def apply(graph: Graph, options: Options) -> str | None:
    """Runs all the rules. Returns why the model's loss is not fused, if it has one that is not."""
    obstacle = loss.find_loss(graph, options.keep_logits) if options.has_head else None
    if not options.has_head:
        own_loss.find_own_losses(graph)
    for rule in _RULES:
        rule(graph)
    # Packed tokens are the stack's own copy, and no unknown code gets them.
    if options.packed is None:
        saving.copy_what_may_change(graph)
        cached_attention.find_attention(graph)
    if options.is_recomputed:
        saving.skip_unread_output(graph)
    return obstacle

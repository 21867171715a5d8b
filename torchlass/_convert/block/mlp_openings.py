"""A block runs its MLP's layers itself, so that the norm before them can join them."""

from typing import Any

from torch import Tensor

from ..._ops.block.decoding import Ending, can_fold, few_rows, is_decoding
from ..._ops.block.encoded import feed_forward_normed
from ..._ops.block.layers import Layer
from ..._ops.block.norm import Norm
from ..._runtime.recomputation import as_in_forward
from ..fusion import Fusion, Mlp
from ..layers import bare_layers_of
from ..norms import feeding_gemms
from ..stream import Stream, run_last_layer


def _bare_fusion(mlp: Mlp, module: Any, input: Tensor) -> Fusion | None:
    """The one that holds, if it is an MLP and nothing more."""
    for fusion in mlp.fusions:
        is_bare = not (fusion.before or fusion.later) and fusion.after == (fusion.down,)
        if is_bare and as_in_forward(module, fusion.trace.holds(module, input)):
            return fusion
    return None


def _layers_of(fusion: Fusion, children: Any, input: Tensor) -> list[Layer] | None:
    layers = bare_layers_of([children.get(n) for n in (*fusion.first_names(), fusion.down)], input)
    return layers and [*fusion.gate_and_up(layers[:-1]), layers[-1]]


def open_mlp(mlp: Mlp, module: Any, norm: Norm, stream: Stream) -> Any:
    """None, with nothing run, if the MLP has to be called."""
    fusion = _bare_fusion(mlp, module, stream.value)
    run = _decode_mlp if is_decoding(stream.value) else _normed_mlp
    return fusion and run(fusion, module._modules, norm, stream)


def _decode_mlp(fusion: Fusion, children: Any, norm: Norm, stream: Stream) -> Any:
    input, modules = stream.value, [children.get(name) for name in fusion.first_names()]
    layers = fusion.gate and bare_layers_of(modules, input)
    if not layers or not can_fold(input, norm, layers := fusion.gate_and_up(layers)):
        return None
    (hidden,) = few_rows(input, norm, layers, Ending(fusion.activation))
    return run_last_layer(children[fusion.down], hidden, stream, ())


def _normed_mlp(fusion: Fusion, children: Any, given: Norm, stream: Stream) -> Any:
    input, layers = stream.value, _layers_of(fusion, children, stream.value)
    if layers is None or (norm := feeding_gemms(given, input)) is None:
        return None
    adds_input = stream.take_residual(input, layers[-1], ()) is not None
    outputs = feed_forward_normed(input, norm, layers, fusion.activation, adds_input)
    return stream.keep_alias(outputs, 1)[0]

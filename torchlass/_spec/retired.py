"""What earlier releases built. Exported programs and tuning files may still name it."""

from dataclasses import replace

from .config import Config
from .dtypes import FLOATS
from .problem import Problem

RETIRED_FAMILIES = (
    "weighting",
    "weighting_float",
    "weighting_gradient",
    "weighting_gradient_float",
    "normed_gated",
    "normed_gated_gradient",
    "grouped_gated_biased",
    "gathered_gated_biased",
)
_ADAPTED = (
    "linears",
    "float_linear",
    "activation",
    "gated",
    "activation_gradient",
    "gated_gradient",
)
# Their kernels are now another family's, with two segments along K.
MERGED_FAMILIES = {"pair": "products", **{f"adapted_{name}": name for name in _ADAPTED}}
# By tile, schedule and swap: the nearest tile that is built.
_SUCCESSORS = {
    ((128, 112, 64), "cooperative", False): (128, 96, 64),
    # Only the plain GEMM has this one.
    ((128, 128, 64), "cooperative", False): (192, 128, 64),
    ((128, 192, 64), "cooperative", False): (128, 224, 64),
    ((128, 192, 128), "cooperative", False): (192, 128, 128),
    ((64, 96, 64), "streaming", False): (64, 64, 64),
    ((112, 64, 64), "cooperative", True): (128, 64, 64),
    ((176, 128, 64), "cooperative", True): (160, 128, 64),
    ((8, 64, 64), "streaming", True): (16, 64, 64),
    ((80, 64, 64), "streaming", True): (64, 64, 64),
    ((16, 64, 64), "cooperative", True): (16, 64, 256),
    ((96, 192, 64), "cooperative", True): (96, 128, 64),
    ((144, 128, 64), "cooperative", True): (160, 128, 64),
    ((176, 192, 64), "cooperative", True): (144, 192, 64),
    ((256, 128, 64), "cooperative", True): (224, 128, 64),
    ((8, 128, 64), "streaming", True): (16, 64, 64),
}


def successor(config: Config) -> Config | None:
    """None unless its tile is retired."""
    tile = _SUCCESSORS.get((config.tile, config.schedule, config.swap))
    return replace(config, tile=tile) if tile and config.kernel == "hopper" else None


def earlier_keys(problem: Problem) -> list[Problem]:
    """The problem as tuning files of versions 2 and 1 give it."""
    keys = [problem]
    if problem.segments > 1:
        # Their k was a share of the depth, by the most segments that the family could take.
        shares = {old: 2 for old, new in MERGED_FAMILIES.items() if new == problem.family}
        shares |= {"products": 4} if problem.family == "products" else {}
        keys = [
            problem._replace(family=family, k=-(-problem.k // share), segments=1)
            for family, share in shares.items()
        ]
    # Sources had no say in `out_aligned`, and it was always true in float32.
    if not problem.out_aligned and (problem.sources or problem.dtype in FLOATS):
        keys += [key._replace(out_aligned=True) for key in keys]
    # Version 1 has no field after the family. No launch has its default of zero outputs.
    later = Problem._fields[Problem._fields.index("family") + 1 :]
    defaults = {name: Problem._field_defaults[name] for name in later}
    return keys + [key._replace(**defaults) for key in keys]

"""What earlier releases built. Exported programs and tuning files may still name it."""

from dataclasses import replace

from .config import Config

RETIRED_FAMILIES = (
    "weighting",
    "weighting_float",
    "weighting_gradient",
    "weighting_gradient_float",
    "normed_gated",
    "normed_gated_gradient",
)
# By tile, schedule and swap: the nearest tile that is built.
_SUCCESSORS = {
    ((128, 112, 64), "cooperative", False): (128, 96, 64),
    ((128, 128, 64), "cooperative", False): (192, 128, 64),
    ((128, 192, 64), "cooperative", False): (128, 224, 64),
    ((64, 96, 64), "streaming", False): (64, 64, 64),
    ((112, 64, 64), "cooperative", True): (128, 64, 64),
    ((176, 128, 64), "cooperative", True): (160, 128, 64),
    ((8, 64, 64), "streaming", True): (16, 64, 64),
}


def successor(config: Config) -> Config | None:
    """None unless its tile is retired."""
    tile = _SUCCESSORS.get((config.tile, config.schedule, config.swap))
    return replace(config, tile=tile) if tile and config.kernel == "hopper" else None

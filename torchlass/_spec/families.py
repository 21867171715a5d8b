"""The kernels that are built. The C++ tables, the binding and the planner all read this."""

from .dense_families import DENSE_FAMILIES
from .float8_families import FLOAT8_FAMILIES
from .grouped_families import GROUPED_FAMILIES
from .loss_families import LOSS_FAMILIES
from .menus import FEW_ROWS, MEDIUM, PORTABLE_FLOAT, SMALL, floats
from .packed_families import PACKED_FAMILIES
from .portable import with_portable_tilings
from .tilings import general

FAMILIES = DENSE_FAMILIES | LOSS_FAMILIES | GROUPED_FAMILIES | FLOAT8_FAMILIES | PACKED_FAMILIES
FAMILIES = {name: with_portable_tilings(name, family) for name, family in FAMILIES.items()}
BUILT_IN = tuple(FAMILIES)

# A user's Epilogue joins FAMILIES under this plus a digest of its code.
CUSTOM_PREFIX = "custom_"
# Its named inputs' gradients take many registers, so they get no large tile.
CUSTOM_GRADIENT_TILINGS = general(
    *MEDIUM,
    *SMALL,
    *FEW_ROWS,
    *(tiling for tiling in FAMILIES["activation"].tilings if tiling.schedule == "multistage"),
    *floats(128, 128),
    *floats(128, 16, swap=True),
    *PORTABLE_FLOAT,
)

"""What only stored files need. Importing it is enough, and nothing else calls it."""

from . import families, modules, nodes, operators, primitives  # noqa: F401

"""What only stored files need. Importing it is enough, and nothing else calls it."""

from . import families, modules, operators, primitives  # noqa: F401

"""Code generation and compilation, at install time and on first use."""

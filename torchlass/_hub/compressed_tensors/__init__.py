"""compressed-tensors: the layers that it loads, and its config."""

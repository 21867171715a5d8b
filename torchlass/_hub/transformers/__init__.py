"""transformers: its layers, decorators, losses, experts and checkpoints."""

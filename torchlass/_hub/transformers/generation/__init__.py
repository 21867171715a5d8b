"""`generate` on a captured decoding step. The loop around that step stays transformers' own."""
